"""Measure how the time and memory of a build scale. This takes minutes and about 20 GB of disk."""

import multiprocessing
import resource
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import NOVELS, Comparison, Metric, read_decompressed
from lit_seq.build import Builder
from lit_seq.fields import Text
from lit_seq.sources import PlainText


def get_peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_build(path: Path, copy_count: int, tokenizer: str | None) -> tuple[float, int, int]:
    """Build copies of a file. Return the seconds, the peak bytes above the imports and the token count."""
    with tempfile.TemporaryDirectory() as cache_dir:
        corpus = Path(cache_dir, "corpus.txt")
        with corpus.open("wb") as file:  # as separate files, the copies would share one shard
            for _ in range(copy_count):
                with path.open("rb") as original:
                    shutil.copyfileobj(original, file)
        initial_memory, start_time = get_peak_memory(), time.perf_counter()
        builder = Builder({"text": Text(tokenizer=tokenizer)}, cache_dir)
        _, (store,) = builder.fit([PlainText(corpus)])
        seconds, memory = time.perf_counter() - start_time, get_peak_memory() - initial_memory
        values, offsets = store.columns["text"].values, store.columns["text"].offsets
        example_count, token_count = len(store) // copy_count, len(values) // copy_count
        last_offsets = offsets[-example_count - 1 :] - (len(values) - token_count)
        if not (
            np.array_equal(values[:token_count], values[-token_count:])
            and np.array_equal(offsets[: example_count + 1], last_offsets)
        ):
            raise AssertionError(f"The first and the last copy of {path} differ in the store.")
        return seconds, memory, len(values)


def measure_in_subprocess(*arguments: object) -> tuple[float, int, int]:
    """Call `measure_build` in a new process, so that earlier builds do not affect the peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as executor:
        return executor.submit(measure_build, *arguments).result()


def compare_large_build(corpora_dir: Path, path: Path, copy_count: int) -> Comparison:
    # Imported here, so that the subprocesses whose memory is measured do not load the baseline's libraries.
    import datasets

    from benchmarks.build import compare_builds, read_lines, write_lines

    datasets.disable_progress_bars()
    write_lines(path, read_lines(corpora_dir, NOVELS) * copy_count)
    return compare_builds(f"Words: the novels {copy_count} times", [path], None, 10)


def run_suite(corpora_dir: Path) -> Iterator[Comparison | Metric]:
    with tempfile.TemporaryDirectory() as temp_dir:
        novels, long_record = Path(temp_dir, "novels.txt"), Path(temp_dir, "record.txt")
        byte_count = novels.write_bytes(b"\n".join([*map(read_decompressed, corpora_dir.glob(NOVELS)), b""]))
        small, large = measure_in_subprocess(novels, 16, None), measure_in_subprocess(novels, 160, None)
        for copy_count, (seconds, memory, _) in ((16, small), (160, large)):
            name = f"Words, the novels {copy_count} times ({copy_count * byte_count / 1e9:.1f} GB)"
            yield Metric(name, f"{seconds:.1f} s, {memory / 1e6:.0f} MB above the imports")
        yield Metric("Time for ten times the text", f"{large[0] / small[0]:.1f}×")
        seconds, memory, token_count = measure_in_subprocess(novels, 140, "bytes")
        yield Metric(f"Bytes, {token_count:,} tokens, read back", f"{seconds:.1f} s, {memory / 1e6:.0f} MB")
        long_record.write_bytes(b"ACGTTGCAAC" * 25_000_000)
        seconds, memory, _ = measure_in_subprocess(long_record, 1, "chars")
        yield Metric("Characters, one record of 250 MB", f"{seconds:.1f} s, {memory / 1e6:.0f} MB")
        yield compare_large_build(corpora_dir, Path(temp_dir, "large.txt"), 32)
