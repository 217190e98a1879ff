"""Stateless keyed hashing for all random sampling, bit-identical in NumPy and on every torch device."""

import hashlib
import json
from typing import TYPE_CHECKING

import numpy as np

from lit_seq.core.types import Ints

if TYPE_CHECKING:
    from torch import Tensor

# SplitMix64's constants as signed integers, since torch supports little unsigned arithmetic.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64


def hash_to_key(*parts: int | str) -> int:
    """Hash ``parts`` on the host into one signed 64-bit key.

    >>> hash_to_key(7, "train") == hash_to_key(7, "train") != hash_to_key(7, "val")
    True
    """
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def top_bits[Keys: (Ints, "Tensor")](keys: Keys, bit_count: int) -> Keys:
    """Return the highest ``bit_count`` (1 to 63) bits of the int64 ``keys`` as non-negative integers.

    >>> top_bits(np.array([-1, 1]), 4)
    array([15,  0])
    """
    if isinstance(keys, np.ndarray):
        return (keys.view(np.uint64) >> (64 - bit_count)).view(np.int64)
    shifted = keys >> (64 - bit_count)
    shifted &= (1 << bit_count) - 1  # Undo the sign extension of the arithmetic shift.
    return shifted


def fold_in[Keys: (Ints, "Tensor")](keys: Keys, values: Keys | int) -> Keys:
    """Return new int64 keys derived from ``keys`` and ``values``, which broadcast, as JAX's ``fold_in`` does.

    For one key, distinct values give distinct results: ``fold_in(key, n)`` is output ``n`` of the SplitMix64
    generator seeded with ``key``.

    >>> hex(fold_in(np.array([0]), 1).view(np.uint64)[0])
    '0xe220a8397b1dcdaf'
    """
    if isinstance(values, int):
        state = keys + ((values * _GAMMA + 2**63) % 2**64 - 2**63)
    else:
        state = keys + values * _GAMMA
    state ^= top_bits(state, 34)
    state *= _FIRST_MULTIPLIER
    state ^= top_bits(state, 37)
    state *= _SECOND_MULTIPLIER
    state ^= top_bits(state, 33)
    return state
