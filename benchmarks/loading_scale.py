"""Measure sampling and loading with 100M examples, 1,024 ranks and a cold page cache. Linux only."""

import multiprocessing
import os
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.harness import NOVELS, Metric, read_decompressed, time_functions
from benchmarks.planning import get_lengths, load_resumed_batch, write_random_lines
from lit_seq import Buckets, SequenceDataModule, Text
from lit_seq.augment import CorruptSpans, MaskTokens, MaskWords
from lit_seq.batching import EpochSharding


def call_in_subprocess(function: Callable, *arguments: object) -> object:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def measure_resume(path: Path, cache_dir: str, world_size: int) -> str:
    (seconds,) = time_functions(lambda: load_resumed_batch(path, cache_dir, world_size), repeats=1)
    tracemalloc.start()  # counts NumPy arrays but not memory-mapped files, which the ranks share
    load_resumed_batch(path, cache_dir, world_size)
    return f"{seconds:.2f} s, and at most {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB allocated"


def measure_load_balance(path: Path, cache_dir: str, world_size: int) -> str:
    data = SequenceDataModule(path, cache_dir=cache_dir)
    loaders = [data.loader("train", rank=rank, ranks=world_size) for rank in range(world_size)]
    sampler, imbalances, example_count = loaders[0].rank_sampler.batch_sampler, [], 0
    sharding = EpochSharding(sampler, 0, world_size)
    for step in range(sharding.step_count):
        table = sampler.get_segments(0, sharding.get_micro_batches(step * world_size + np.arange(world_size)))
        padded_counts = np.diff(table.batch_offsets) * table.widths["text"]
        imbalances.append(padded_counts.max() / padded_counts.mean() - 1)
        example_count += table.is_real.sum()
    return (
        f"{example_count:,} examples in {sorted(set(map(len, loaders)))} steps; a step's largest batch "
        f"is at most {max(imbalances[:-1]):.1%} above the mean, and {imbalances[-1]:.0%} in the last step"
    )


def measure_cold_throughput(path: Path, cache_dir: str) -> str:
    for cached_path in filter(Path.is_file, Path(cache_dir).rglob("*")):
        with cached_path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start_time = time.perf_counter()
    loader = SequenceDataModule(path, batching=Buckets(16_384), cache_dir=cache_dir).train_dataloader()
    token_count = sum(batch["meta"]["tokens"] for batch in islice(loader, len(loader) // 100))
    return f"{token_count / (time.perf_counter() - start_time) / 1e6:.1f}M tokens/s"


def measure_batch_seconds(data: SequenceDataModule, batches: Iterator[dict]) -> float:
    """Return the mean CPU time to load and transform one of ``batches``."""
    start_time = time.process_time()
    batch_count = sum(1 for batch in batches if data.on_after_batch_transfer(batch, 0))
    return (time.process_time() - start_time) / batch_count


def measure_world_size_cost(path: Path, cache_dir: str) -> Iterator[Metric]:
    def all_reduce(counts: np.ndarray) -> np.ndarray:
        return counts * 1024  # a stand-in for the collective, whose communication is not measured

    fields = {"text": Text(eos=True, sentinels=100)}
    for transform in (MaskTokens(), MaskWords(), CorruptSpans()):
        data = SequenceDataModule(path, fields=fields, augment=[transform], cache_dir=cache_dir)
        single_loader, sharded_loader = (data.loader("train", rank=0, ranks=ranks) for ranks in (1, 1024))
        # Every iterator is exhausted, so no time goes to batches that are sampled but not counted.
        runs = [
            (
                measure_batch_seconds(data, single_loader.batches(epoch, stop=len(sharded_loader))),
                measure_batch_seconds(data, sharded_loader.iterate(all_reduce)),
            )
            for epoch in range(10)
        ]
        single, exchanged = np.median(runs, axis=0)
        replayed = measure_batch_seconds(data, sharded_loader.batches(0, stop=4))
        yield Metric(
            f"CPU time per batch, {type(transform).__name__}",
            f"{single * 1e6:,.0f} µs on 1 rank; on 1,024 ranks, {exchanged * 1e6:,.0f} µs "
            f"({exchanged / single:.2f}×, target 1.5×) with a stand-in for the all-reduce, and "
            f"{replayed * 1e6:,.0f} µs ({replayed / single:,.0f}×) without one",
        )


def build_store(path: Path, cache_dir: str) -> None:
    SequenceDataModule(path, batching=Buckets(16_384), cache_dir=cache_dir).prepare_data()


def run_suite(corpora_dir: Path) -> Iterator[Metric]:
    with tempfile.TemporaryDirectory() as temp_dir:
        path, cache_dir = Path(temp_dir, "novels.txt"), f"{temp_dir}/cache"
        path.write_bytes(b"\n".join(map(read_decompressed, sorted(corpora_dir.glob(NOVELS)))) * 60)
        call_in_subprocess(build_store, path, cache_dir)
        name = "Loading the first 1% of an epoch of 60 × the novels, cold page cache"
        yield Metric(name, call_in_subprocess(measure_cold_throughput, path, cache_dir))
        yield from measure_world_size_cost(path, cache_dir)

        lengths = get_lengths(SequenceDataModule(corpora_dir / NOVELS, cache_dir=cache_dir))
        for line_count in (10**7, 10**8):
            write_random_lines(path, lengths // 8 + 1, line_count)
            load_resumed_batch(path, cache_dir)
            for world_size in (8, 1024):
                name = f"First batch of a resume, {line_count // 10**6}M examples, {world_size:,} ranks"
                yield Metric(name, call_in_subprocess(measure_resume, path, cache_dir, world_size))
        yield Metric("An epoch of 100M examples on 1,024 ranks", measure_load_balance(path, cache_dir, 1024))
