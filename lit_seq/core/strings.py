"""Convert between Arrow's strings and NumPy's bytes without a copy."""

from collections.abc import Buffer
from typing import Any, Final

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_seq.core.types import Ints

STRING: Final = pa.large_string()
_BYTE_MASKS: Final = np.array([256**size - 1 for size in range(9)], np.uint64)


def get_utf8_buffers(strings: pa.Array) -> tuple[NDArray[np.uint8], Ints]:
    """Return a view of the concatenated bytes of the `STRING` array, and offsets [strings + 1] into it."""
    if not len(strings):
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    _, offsets, data = strings.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(strings) + 1, strings.offset * 8)
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def view_strings(data: Buffer | NDArray[Any], offsets: Ints) -> pa.Array:
    """Return a `STRING` array of the bytes of ``data`` between consecutive ``offsets``, unvalidated."""
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


def count_bytes(strings: pa.Array) -> Ints:
    """Return the length of each of ``strings`` in bytes."""
    return np.diff(get_utf8_buffers(strings)[1])


def view_words(data: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Return the little-endian 8-byte word at each offset of ``data``, and at its end, padded with zeros."""
    return np.ndarray(len(data) + 1, "<u8", np.concatenate([data, np.zeros(8, np.uint8)]), 0, (1,))


def get_byte_masks(sizes: Ints) -> NDArray[np.uint64]:
    """Return the masks that keep the first ``sizes`` bytes of a word, or all 8."""
    return _BYTE_MASKS.take(sizes, mode="clip")
