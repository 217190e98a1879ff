"""Measure what shards cost and save: appending a file, loading from many, and the build's serial fraction."""

import importlib.util
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil

from benchmarks.harness import Metric
from benchmarks.random_corpus import TOKENIZERS, read_novel_lines, write_files
from benchmarks.ray_cluster import start_ray_cluster
from lit_seq import Buckets, Packing, SequenceDataModule, Text
from lit_seq.build import Builder
from lit_seq.preprocessing import tasks
from lit_seq.sources import PlainText, partitioning
from lit_seq.store import readahead


def time_build(paths: list[Path], tokenizer: str | None, cache_dir: Path, executor: str = "threads") -> float:
    """Return the CPU time that this process spends on a build."""
    start_time = time.process_time()
    Builder({"text": Text(tokenizer=tokenizer)}, cache_dir, executor=executor).fit([PlainText(paths)])
    return time.process_time() - start_time


def measure_append(paths: list[Path], directory: Path) -> Iterator[Metric]:
    for name, tokenizer in TOKENIZERS.items():
        time_build(paths[-1:], tokenizer, directory / "warm-up")
        first, second = (time_build(paths[:count], tokenizer, directory / name) for count in (20, 21))
        alone = time_build(paths[-1:], tokenizer, directory / "alone")
        yield Metric(
            f"{name}: a 21st file",
            f"{second:.1f} CPU-s: {second / first:.0%} of the first build, {second / alone:.1f}× it alone",
        )


def measure_loading(lines: list[bytes], directory: Path, shard_count: int = 10_000) -> Iterator[Metric]:
    documents = [b" ".join(lines[start : start + 70]) for start in range(0, len(lines), 70)]
    for name, records, modes in (
        ("lines", lines, [Buckets(16_384)]),
        ("documents", documents, [Buckets(16_384), Packing(4096, 16_384)]),
    ):
        (path,) = write_files(directory, records, range(1), 250_000_000)
        cache_dirs = [directory / f"{name}-one", directory / f"{name}-many"]
        for cache_dir, size in zip(cache_dirs, (1 << 40, path.stat().st_size // shard_count), strict=True):
            with (
                patch.object(partitioning, "PARTITION_BYTES", size),
                patch.object(tasks, "MAX_SHARD_BYTES", 1 << 40),
                patch.object(os, "fsync", lambda _: None),  # this build is not measured
            ):
                time_build([path], None, cache_dir)
        for batching in modes:
            modules = [SequenceDataModule(path, batching=batching, cache_dir=each) for each in cache_dirs]
            loaders, speeds = [data.train_dataloader() for data in modules], np.zeros((15, 2))
            for epoch in range(len(speeds)):
                for index, loader in enumerate(loaders):
                    start_time = time.process_time()
                    token_count = sum(
                        batch["meta"]["tokens"] for batch in islice(loader.batches(epoch), 2000)
                    )
                    speeds[epoch, index] = token_count / (time.process_time() - start_time)
            ratio = np.median(speeds[:, 1] / speeds[:, 0])  # of adjacent runs, which have the same host load
            yield Metric(
                f"{type(batching).__name__} of {name} from {shard_count:,} partitions",
                f"{np.median(speeds[:, 1]) / 1e6:.0f}M tokens per CPU-s, {ratio:.2f}× that from one",
            )


def measure_background_threads() -> float:
    """Return the CPU time of the other threads that are running. Between builds, those are Ray's."""
    threads = psutil.Process().threads()
    return sum(each.user_time + each.system_time for each in threads if each.id != threading.get_native_id())


def measure_serial_fraction(paths: list[Path], directory: Path) -> Iterator[Metric]:
    """Divide the CPU time of Ray's driver by that of a complete build, and apply Amdahl's law.

    Ray's own threads are reported apart, because they mostly request workers for queued tasks while the
    workers are busy.
    """
    with start_ray_cluster(2):
        for name, tokenizer in TOKENIZERS.items():
            time_build(paths[:4], tokenizer, directory / "warm-up", "ray")
            total = time_build(paths, tokenizer, directory / f"{name}-threads")
            background = measure_background_threads()
            driver = time_build(paths, tokenizer, directory / f"{name}-ray", "ray")
            serial = driver - (measure_background_threads() - background)
            size = sum(path.stat().st_size for path in paths)
            yield Metric(
                f"{name}: serial fraction of {size / 1e9:.1f} GB in {len(paths)} files",
                f"{serial / total:.1%} ({serial:.2f} of {total:.0f} CPU-s; {driver:.2f} with Ray's threads), "
                f"which allows {1 / (serial / total + (1 - serial / total) / 64):.0f}× on 64 cores",
            )


def run_suite(corpora_dir: Path) -> Iterator[Metric]:
    lines = read_novel_lines(corpora_dir)
    with tempfile.TemporaryDirectory() as directory:
        yield from measure_append(write_files(Path(directory), lines, range(21), 20_000_000), Path(directory))
    # The shards are in the page cache, and an unrelated page fault would make one loader prefetch them.
    with tempfile.TemporaryDirectory() as directory, patch.object(readahead, "_MIN_FILE_BYTES", 1 << 60):
        yield from measure_loading(lines, Path(directory))
    if importlib.util.find_spec("ray"):
        with tempfile.TemporaryDirectory() as directory:
            paths = write_files(Path(directory), lines, range(64), 64_000_000)
            yield from measure_serial_fraction(paths, Path(directory))
