"""The result types, and the timing and file helpers that the suites share."""

import gc
import gzip
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

NOVELS = "english-novels/*.txt.gz"
VERSE = "tiny-shakespeare/input.txt.gz"
SPEECHES = "state-of-the-union/*.txt.gz"


@dataclass(frozen=True)
class Comparison:
    """The times that lit_seq and a baseline take to process ``amount`` units of the same workload."""

    workload: str
    baseline: str
    unit: str
    amount: float
    seconds: float
    baseline_seconds: float | None
    """None if the baseline is not installed."""
    target: float | None = None
    """The target speedup over the baseline."""


@dataclass(frozen=True)
class Metric:
    """A measurement without a baseline time, such as padding or peak memory."""

    name: str
    value: str


def time_functions(*functions: Callable[[], object], repeats: int = 5) -> list[float]:
    """Return each function's minimum wall time. Calls are interleaved, so host load affects all equally."""
    min_seconds = [float("inf")] * len(functions)
    for _ in range(repeats):
        for index, function in enumerate(functions):
            gc.collect()
            start_time = time.perf_counter()
            function()
            min_seconds[index] = min(min_seconds[index], time.perf_counter() - start_time)
    return min_seconds


def read_decompressed(path: Path) -> bytes:
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
