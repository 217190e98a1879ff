"""Offset arithmetic for ragged arrays, and for sliding windows without enumerating them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_seq.core.types import Ints
from lit_seq.core.validation import check_integer


def count_windows(lengths: Ints, width: int, stride: int = 1, *, partial: bool = False) -> Ints:
    """Return the number of sliding windows of each sequence.

    Args:
        lengths: [sequences].
        width: The length of a window.
        stride: The distance between the starts of consecutive windows.
        partial: Whether to count a shorter last window if the full ones end before the sequence does.

    >>> count_windows(np.array([5, 3, 2]), 3)
    array([3, 1, 0])
    >>> count_windows(np.array([7, 6, 2]), 3, stride=3, partial=True)
    array([3, 2, 1])
    """
    check_integer("width", width, 1)
    check_integer("stride", stride, 1)
    if not partial:
        return np.maximum((lengths - width) // stride + 1, 0)
    covering_counts = 1 - np.minimum(width - lengths, 0) // stride
    counts: Ints = np.minimum(covering_counts, -(-lengths // stride))
    return counts


def locate_in_groups(offsets: Ints, items: Ints) -> tuple[Ints, Ints]:
    """Return the group of each index in ``items``, and its index within that group.

    Group ``i`` consists of the indices ``offsets[i]:offsets[i + 1]``.

    >>> locate_in_groups(np.array([0, 3, 3, 4]), np.array([2, 3]))
    (array([0, 2]), array([2, 0]))
    """
    group = np.searchsorted(offsets, items, side="right") - 1
    return group, items - offsets[group]


def compute_offsets(counts: NDArray[Any]) -> Ints:
    """Return the prefix sums of ``counts`` with a leading 0, [len(counts) + 1].

    >>> compute_offsets(np.array([3, 0, 1]))
    array([0, 3, 3, 4])
    """
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def concat_ranges(starts: Ints | int, counts: Ints) -> Ints:
    """Return the concatenation of ``range(starts[i], starts[i] + counts[i])`` for every ``i``.

    >>> concat_ranges(np.array([10, 20]), np.array([3, 2]))
    array([10, 11, 12, 20, 21])
    """
    offsets = compute_offsets(counts)
    result = np.repeat(starts - offsets[:-1], counts)
    result += np.arange(offsets[-1])
    return result
