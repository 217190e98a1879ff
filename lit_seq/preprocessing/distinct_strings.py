"""Dictionary-encode millions of strings, of which most may be distinct.

Arrow's hash table cannot be reserved, and takes up to 128 bytes for each distinct string while it grows. So
an array of indices resolves most strings, and Arrow gets only those that collide in it.
"""

from typing import Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.strings import STRING, get_byte_masks, get_utf8_buffers, view_words
from lit_seq.core.types import Ints

_MIN_STRING_COUNT = 1 << 20
_MULTIPLIER: Final = np.uint64(0x9E3779B97F4A7C15)


def encode_distinct(strings: pa.Array) -> tuple[pa.Array, NDArray[np.int32]]:
    """Return the distinct ``strings`` in the order of first occurrence, and each string's index in them."""
    if len(strings) < _MIN_STRING_COUNT:
        encoded = strings.dictionary_encode()
        return encoded.dictionary, encoded.indices.to_numpy()
    positions, bit_count = np.arange(len(strings), dtype=np.int32), len(strings).bit_length() + 1
    slots, first_by_slot = _hash_strings(strings, bit_count), np.full(1 << bit_count, len(strings), np.int32)
    np.minimum.at(first_by_slot, slots, positions)
    first_positions = first_by_slot.take(slots)
    repeats = np.flatnonzero(first_positions != positions)
    is_collision = pc.not_equal(strings.take(repeats), strings.take(first_positions[repeats]))
    collisions = repeats[np.asarray(is_collision)]  # equal strings share a slot, so all or none are here
    colliding = strings.take(collisions)
    first_positions[collisions] = collisions[pc.index_in(colliding, colliding).to_numpy()]
    is_first = first_positions == positions
    return strings.filter(is_first), (np.cumsum(is_first, dtype=np.int32) - 1).take(first_positions)


def _hash_strings(strings: pa.Array, bit_count: int) -> Ints:
    """Return a hash of ``bit_count`` bits of the first and the last 8 bytes of each of ``strings``."""
    data, offsets = get_utf8_buffers(strings.cast(STRING))
    words, masks = view_words(data), get_byte_masks(np.diff(offsets))
    hashes = words[offsets[:-1]]
    hashes &= masks
    hashes ^= hashes >> 32
    hashes *= _MULTIPLIER
    ends = words[np.maximum(offsets[1:] - 8, offsets[:-1])]
    ends &= masks
    hashes += ends
    hashes *= _MULTIPLIER
    hashes >>= 64 - bit_count
    return hashes.view(np.int64)
