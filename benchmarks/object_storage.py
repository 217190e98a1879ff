"""Prepare a corpus in a bucket, and load it through a local cache a tenth of its size, beside litdata.

It needs ``rclone``, which serves the bucket. Each measurement has a new process and an empty local cache.
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.build_scale import get_peak_memory
from benchmarks.harness import NOVELS, Metric, read_decompressed
from benchmarks.s3_server import BUCKET, serve_bucket
from lit_seq import Buckets, SequenceDataModule, Text
from lit_seq.augment import MaskTokens

TOKENIZER = "FacebookAI/roberta-base"
WORDS_PER_DOCUMENT = 770  # about 1,000 tokens
FILE_BYTES = 10_000_000
TOKENS_PER_BATCH = 16_384
RESUMED_BATCH = 200
TIMED_BATCH_COUNT = int(os.environ.get("LIT_SEQ_TIMED_BATCHES", 3000))


class LoadResult(NamedTuple):
    first_batch_seconds: float
    first_batch_cpu_seconds: float
    token_count: int
    seconds: float
    cpu_seconds: float
    peak_disk_bytes: int


def write_corpus(corpora_dir: Path, directory: Path, file_indices: range) -> None:
    """Write files whose lines are random passages of the novels."""
    text = b" ".join(b"\n".join(map(read_decompressed, sorted(corpora_dir.glob(NOVELS)))).split())
    spaces = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(" "))
    directory.mkdir(exist_ok=True)
    line_count = FILE_BYTES * len(spaces) // (len(text) * WORDS_PER_DOCUMENT)
    for index in file_indices:
        words = np.random.default_rng(index).integers(len(spaces) - WORDS_PER_DOCUMENT, size=line_count)
        ranges = zip(spaces[words] + 1, spaces[words + WORDS_PER_DOCUMENT], strict=True)
        (directory / f"{index:05}.txt").write_bytes(b"\n".join(text[start:stop] for start, stop in ranges))


@cache
def load_tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(TOKENIZER, model_max_length=2048)


def create_datamodule(cache_dir: str, **options: Any) -> SequenceDataModule:
    fields = {"text": Text(tokenizer=load_tokenizer())}
    batching = Buckets(TOKENS_PER_BATCH)
    return SequenceDataModule(
        "corpus/*.txt", fields=fields, batching=batching, cache_dir=cache_dir, **options
    )


def count_bytes(directory: Path) -> int:
    total = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):  # a temporary or evicted file
            total += path.stat().st_size * path.is_file()
    return total


def enter_directory(directory: Path, environment: dict[str, str]) -> None:
    """Use ``directory`` as a machine's working directory, with its own local cache."""
    directory.mkdir(exist_ok=True)
    os.chdir(directory)
    os.environ |= environment | {"LIT_SEQ_CACHE": str(directory / "cache")}
    load_tokenizer()


def get_process_context() -> Any:
    """Return a context whose processes start with the imports done, which are not timed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "s3fs", "litdata"])
    return context


def run_in_subprocess[T](directory: Path, function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(
        1, get_process_context(), enter_directory, (directory, dict(os.environ))
    ) as executor:
        return executor.submit(function, *arguments).result()


def prepare_corpus(cache_dir: str) -> tuple[float, int, int, dict[str, Any]]:
    """Return the seconds, the peak memory above the imports, the bytes of the ids, and a data state."""
    initial_memory, start_time, data = get_peak_memory(), time.perf_counter(), create_datamodule(cache_dir)
    data.prepare_data()
    peak_memory = get_peak_memory() - initial_memory
    id_bytes = data.store("train").columns["text"].values.nbytes
    return time.perf_counter() - start_time, peak_memory, id_bytes, data.state_dict()


def time_batches(token_counts: Iterator[int], start_times: tuple[float, float]) -> LoadResult:
    """Time the first item of ``token_counts`` from the wall and CPU ``start_times``, and then the rest."""
    next(token_counts)
    first_time, first_cpu_time = time.perf_counter(), time.process_time()
    token_count = peak_disk_bytes = 0
    for index, count in enumerate(islice(token_counts, TIMED_BATCH_COUNT), 1):
        token_count += count
        if index % 250 == 0:
            peak_disk_bytes = max(peak_disk_bytes, count_bytes(Path("cache")))
    seconds, cpu_seconds = time.perf_counter() - first_time, time.process_time() - first_cpu_time
    return LoadResult(
        first_time - start_times[0],
        first_cpu_time - start_times[1],
        token_count,
        seconds,
        cpu_seconds,
        peak_disk_bytes,
    )


def resume_lit_seq(cache_dir: str, cache_size: int, state: dict[str, Any], masks: bool) -> LoadResult:
    start_times = time.perf_counter(), time.process_time()
    options = {"augment": [MaskTokens()], "allow_changes": ["augment"]} if masks else {}
    data = create_datamodule(cache_dir, local_cache_size=cache_size, **options)
    data.load_state_dict(state)
    loader = data.train_dataloader()
    loader.load_state_dict(loader.rank_sampler.get_state(0, RESUMED_BATCH))
    return time_batches((batch["meta"]["tokens"] for batch in loader), start_times)


def create_litdata_loader(url: str, cache_size: int) -> Any:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # the local server has no TLS
    options = {name.lower(): os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    dataset = StreamingDataset(
        url,
        str(Path("cache").absolute()),
        TokensLoader(1024),
        shuffle=True,
        max_cache_size=cache_size,
        force_override_state_dict=True,  # its state names the local directory of the first machine
        storage_options=options | {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]},
    )
    return StreamingDataLoader(dataset, batch_size=TOKENS_PER_BATCH // 1024)


def prepare_litdata(cache_dir: str, url: str, cache_size: int) -> dict[str, Any]:
    """Upload the same ids as litdata's chunks, and return the state of a loader at `RESUMED_BATCH`."""
    import fsspec
    from litdata import TokensLoader
    from litdata.streaming import Cache

    ids = create_datamodule(cache_dir, local_cache_size=0).store("train").columns["text"].values
    with tempfile.TemporaryDirectory() as directory:
        cache = Cache(directory, chunk_bytes="64MB", item_loader=TokensLoader())
        for index, start in enumerate(range(0, len(ids), 1 << 22)):
            cache[index] = torch.from_numpy(ids[start : start + (1 << 22)].copy())
        cache.done()
        cache.merge()
        fsspec.filesystem("s3").put(f"{directory}/", url, recursive=True, batch_size=2)
    loader = create_litdata_loader(url, cache_size)
    for _ in islice(loader, RESUMED_BATCH):
        pass
    return loader.state_dict()


def resume_litdata(url: str, cache_size: int, state: dict[str, Any]) -> LoadResult:
    start_times = time.perf_counter(), time.process_time()
    loader = create_litdata_loader(url, cache_size)
    loader.load_state_dict(state)
    return time_batches((batch.numel() for batch in loader), start_times)


def describe_result(name: str, result: LoadResult) -> Metric:
    return Metric(
        name,
        f"first batch in {result.first_batch_seconds:.1f} s ({result.first_batch_cpu_seconds:.1f} s CPU), "
        f"{result.token_count / result.seconds / 1e6:.2f}M tokens/s "
        f"({result.token_count / result.cpu_seconds / 1e6:.2f}M per CPU second), "
        f"{result.peak_disk_bytes / 1e6:.0f} MB of disk",
    )


def measure_loading(directory: Path, url: str, id_bytes: int, state: dict[str, Any]) -> Iterator[Metric]:
    """Resume on machines that have no source files."""
    yield Metric(
        "Ids in the bucket, and the local limit", f"{id_bytes / 1e6:,.0f} MB, {id_bytes / 1e7:,.0f} MB"
    )
    for name, masks in ("lit_seq", False), ("lit_seq, with MaskTokens", True):
        result = run_in_subprocess(directory / name, resume_lit_seq, url, id_bytes // 10, state, masks)
        yield describe_result(name, result)


def run_suite(corpora_dir: Path, file_count: int = 200) -> Iterator[Metric]:
    with tempfile.TemporaryDirectory() as temp_dir, serve_bucket(Path(temp_dir, "server")):
        directory, url, litdata_url = Path(temp_dir), f"s3://{BUCKET}/cache", f"s3://{BUCKET}/litdata"
        write_corpus(corpora_dir, directory / "corpus", range(file_count))
        seconds, _, id_bytes, state = run_in_subprocess(directory, prepare_corpus, url)
        yield Metric(f"Preparing {file_count} files of 10 MB", f"{seconds:.0f} s")
        yield from measure_loading(directory, url, id_bytes, state)
        result = run_in_subprocess(directory / "large", resume_lit_seq, url, 2 * id_bytes, state, False)
        yield describe_result("lit_seq, with a cache that fits the corpus", result)
        state = run_in_subprocess(directory, prepare_litdata, url, litdata_url, id_bytes // 10)
        result = run_in_subprocess(directory / "litdata", resume_litdata, litdata_url, id_bytes // 10, state)
        yield describe_result("litdata, 64 MB chunks", result)
