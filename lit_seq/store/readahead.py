"""Prefetch random reads from a memory-mapped file that is not in the page cache."""

import mmap
import resource
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MIN_FILE_BYTES = 64 << 20
_ADVISED_CALLS_PER_FAULT = 256


class ReadAhead:
    """A prefetcher that requests many byte ranges of ``mapping`` at once, to avoid sequential page faults.

    ``madvise`` costs one system call per range, which is more than reading a cached range. It is therefore
    used only for a limited number of calls after a major page fault.
    """

    def __init__(self, mapping: mmap.mmap) -> None:
        self._mapping = mapping
        self._fault_count = _count_major_faults()
        # The kernel's own readahead loads all of a small file after a few page faults.
        self._is_enabled = len(mapping) > _MIN_FILE_BYTES
        self._remaining_calls = 1
        if self._is_enabled:
            mapping.madvise(mmap.MADV_RANDOM)

    def is_needed(self) -> bool:
        """Return whether a request would have an effect."""
        previous_count, self._fault_count = self._fault_count, _count_major_faults()
        if self._fault_count > previous_count:
            self._remaining_calls = _ADVISED_CALLS_PER_FAULT
        return self._is_enabled and self._remaining_calls > 0

    def request_rows(self, array: NDArray[Any], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> None:
        """Start asynchronous reads of ``array[starts[i]:stops[i]]``, where ``array`` is a view of the map."""
        if self._is_enabled:
            position = array.ctypes.data - np.frombuffer(self._mapping, np.uint8).ctypes.data
            self.request(position + starts * array.strides[0], position + stops * array.strides[0])

    def request(self, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> None:
        """Start asynchronous reads of the bytes ``starts[i]:stops[i]``."""
        if not self.is_needed():
            return
        self._remaining_calls -= 1
        page_starts = starts // mmap.PAGESIZE * mmap.PAGESIZE
        sizes = np.minimum(stops, len(self._mapping)) - page_starts
        is_valid = (sizes > 0) & (page_starts >= 0)
        for start, size in zip(page_starts[is_valid].tolist(), sizes[is_valid].tolist(), strict=True):
            self._mapping.madvise(mmap.MADV_WILLNEED, start, size)


def _count_major_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
