"""Compute a vectorized 64-bit hash of each value of an Arrow array.

Held-out splits and cache keys depend on these hashes, so they must never change.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.strings import get_byte_masks, get_utf8_buffers, view_words
from lit_seq.core.types import Ints

type Hashes = NDArray[np.uint64]

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_NULL_HASH = np.uint64(0)


def mix_bits(values: Hashes) -> Hashes:
    """Apply MurmurHash3's finalizer to each of ``values``."""
    values = values ^ (values >> np.uint64(33))
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        values *= np.uint64(factor)
        values ^= values >> 33
    return values


def hash_rows(array: pa.Array) -> Hashes:
    """Return a hash for each row of ``array``, which has a `Chunk` type. 1 and 1.0 have the same hash."""
    data_type = array.type
    if pa.types.is_null(data_type):
        return np.full(len(array), _NULL_HASH)
    if pa.types.is_struct(data_type):
        result = np.zeros(len(array), np.uint64)
        for field, values in zip(data_type, array.flatten(), strict=True):
            # A null contributes 0, because the fields of a struct type depend on the chunk's other rows.
            result += mix_bits(
                hash_rows(values) * (_hash_strings(pa.array([field.name], pa.large_string())) | 1)
            )
    elif pa.types.is_large_list(data_type):
        lengths = np.asarray(pc.list_value_length(array).fill_null(0))
        result = _combine_in_order(hash_rows(array.flatten()), lengths, _compute_positions(lengths), lengths)
    elif pa.types.is_integer(data_type) or pa.types.is_floating(data_type):
        result = _hash_numbers(np.asarray(array.fill_null(0)))
    else:
        result = _hash_strings(array.cast(pa.large_string()).fill_null(""))
    return np.where(np.asarray(array.is_valid()), result, _NULL_HASH) if array.null_count else result


def _hash_numbers(values: NDArray[Any]) -> Hashes:
    with np.errstate(invalid="ignore"):
        bits = values.astype(np.int64)
    if values.dtype.kind == "f":
        bits = np.where(bits == values, bits, values.astype(np.float64).view(np.int64))
    return mix_bits(bits.view(np.uint64) + _GOLDEN_GAMMA)


def _hash_strings(array: pa.LargeStringArray) -> Hashes:
    """Hash each string as unaligned 8-byte words."""
    data, offsets = get_utf8_buffers(array)
    sizes = np.diff(offsets)
    counts = (sizes + 7) >> 3
    positions = _compute_positions(counts)
    words = view_words(data)[np.repeat(offsets[:-1], counts) + 8 * positions]
    is_non_empty = counts > 0
    words[np.cumsum(counts)[is_non_empty] - 1] &= get_byte_masks((sizes[is_non_empty] - 1) % 8 + 1)
    return _combine_in_order(words, counts, positions, sizes)


def _compute_positions(counts: Ints) -> Ints:
    """Return the position of each item within its row, for rows of ``counts`` items."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def _combine_in_order(items: Hashes, counts: Ints, positions: Ints, sizes: Ints) -> Hashes:
    """Combine the ``items`` of each row into a hash that depends on their order."""
    totals = np.zeros(len(items) + 1, np.uint64)
    np.cumsum(mix_bits(items + (positions.view(np.uint64) + 1) * _GOLDEN_GAMMA), out=totals[1:])
    return mix_bits(
        np.diff(totals[np.cumsum(counts)], prepend=_NULL_HASH) + sizes.astype(np.uint64) + _GOLDEN_GAMMA
    )
