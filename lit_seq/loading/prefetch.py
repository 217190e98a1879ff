"""Collate batches ahead of the training loop."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from time import perf_counter
from typing import Any

import torch

from lit_seq.batch import Batch

MIN_STEP_SECONDS = 0.002


def prefetch_batches(
    batches: Iterator[Batch], chunk_size: int, device: torch.device | None
) -> Iterator[Batch]:
    """Yield ``batches``, computed ``chunk_size`` at a time on a thread, and pinned for any ``device``.

    A thread suffices because NumPy copies without the GIL, and unlike a forked worker it cannot deadlock. It
    starts once the consumer's mean step time exceeds `MIN_STEP_SECONDS`: with shorter steps, moving a batch
    between cores costs as much as collating it.
    """
    if device is not None:
        batches = _pin_batches(batches, device)
    excess_seconds = 0.0
    for batch in batches:
        start_time = perf_counter()
        yield batch
        excess_seconds += perf_counter() - start_time - MIN_STEP_SECONDS
        if excess_seconds > 0:
            yield from _prefetch_on_thread(batches, chunk_size)


def _prefetch_on_thread(batches: Iterator[Batch], chunk_size: int) -> Iterator[Batch]:
    with ThreadPoolExecutor(1, "lit_seq-prefetch") as executor:
        future = executor.submit(list, islice(batches, chunk_size))
        while chunk := future.result():
            future = executor.submit(list, islice(batches, chunk_size))
            yield from chunk


def _pin_batches(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    for batch in batches:
        # A new thread starts on device 0, where pinning would create a context for every rank.
        with torch.accelerator.device_index(device.index):
            pinned = _pin_tensors(batch)
        yield pinned


def _pin_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _pin_tensors(item) for key, item in value.items()}
    return value.pin_memory() if isinstance(value, torch.Tensor) else value
