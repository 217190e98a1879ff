"""Count the flagged tokens in ranges of a store."""

from collections.abc import Callable

import numpy as np

from lit_seq.core.types import Ints
from lit_seq.loading.dataset import get_cached_arrays
from lit_seq.loading.gather import Array, Mask
from lit_seq.ops.windows import compute_offsets, concat_ranges
from lit_seq.store import Store

_TOKENS_PER_CHUNK = 2**20  # a multiple of 64


class BitmapPrefixCount:
    """A bitmap of the flags, with a prefix sum for each 64-bit word: two bits per token. It reads no tokens.

    Args:
        store: Caches the arrays.
        cache_key: Identifies what is flagged.
        token_count: The number of tokens.
        get_flags: Returns the flags of a slice of the tokens.
    """

    def __init__(
        self, store: Store, cache_key: str, token_count: int, get_flags: Callable[[slice], Mask]
    ) -> None:
        word_count = token_count // 64 + 1

        def compute_arrays() -> dict[str, Array]:
            words = np.zeros(word_count, "<u8")
            for start in range(0, token_count, _TOKENS_PER_CHUNK):
                bits = np.packbits(get_flags(slice(start, start + _TOKENS_PER_CHUNK)), bitorder="little")
                words.view(np.uint8)[start // 8 :][: len(bits)] = bits
            return {"words": words, "before": compute_offsets(np.bitwise_count(words))} if words.any() else {}

        # Existing caches contain "tally", "words" and "before".
        self._arrays = get_cached_arrays(store, f"tally-{cache_key}", compute_arrays, word_count)

    def __bool__(self) -> bool:
        """Return whether any token is flagged."""
        return bool(self._arrays)

    def count_ranges(self, starts: Ints, stops: Ints) -> Ints:
        """Return the number of flagged tokens in each range ``starts[i]:stops[i]``."""
        return self._count_before(stops) - self._count_before(starts)

    def _count_before(self, offsets: Ints) -> Ints:
        word, low_bits = offsets >> 6, (np.uint64(1) << (offsets & 63).astype(np.uint64)) - np.uint64(1)
        counts: Ints = self._arrays["before"][word] + np.bitwise_count(self._arrays["words"][word] & low_bits)
        return counts


class DirectCount:
    """Reads the tokens of each range, for a remote store, whose bitmap would be an eighth of its size.

    Args:
        get_flags: Returns the flags of the tokens with some indices.
    """

    def __init__(self, get_flags: Callable[[Ints], Mask]) -> None:
        self._get_flags = get_flags

    def count_ranges(self, starts: Ints, stops: Ints) -> Ints:
        """Return the number of flagged tokens in each range ``starts[i]:stops[i]``."""
        lengths = stops - starts
        if not lengths.any():
            return lengths
        flagged = np.flatnonzero(self._get_flags(concat_ranges(starts, lengths)))
        return np.diff(np.searchsorted(flagged, compute_offsets(lengths)))


type FlagCount = BitmapPrefixCount | DirectCount
