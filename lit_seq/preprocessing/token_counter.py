"""Count tokens over all chunks, in memory that is proportional to the number of distinct tokens."""

from collections import Counter
from functools import partial
from typing import Any, Final

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_seq.core.types import Ints
from lit_seq.fields import TokenFrequencies
from lit_seq.preprocessing.distinct_strings import encode_distinct
from lit_seq.preprocessing.spill_buffer import DeferredArray, SpillBuffer

_MIN_PENDING_TOKENS = 1 << 21
_BINCOUNT_SIZE: Final = 1 << 22


class TokenCounter:
    """Merges the local vocabularies of chunks into one list, in the order of first occurrence.

    Args:
        buffer: Stores the mapping of each chunk's local ids to that list.
        distinct: Whether the tokens of each chunk are distinct, so that a single chunk needs no merge.
    """

    def __init__(self, buffer: SpillBuffer, *, distinct: bool = False) -> None:
        self._distinct = distinct
        self.statistics: Counter[str] = Counter()
        self._buffer = buffer
        self._tokens: pa.Array | None = None
        self._counts = np.zeros(0, np.int64)
        self._pending: list[tuple[pa.Array, Ints]] = []
        self._pending_token_count = 0
        self._token_indices: list[DeferredArray] = []

    def add_ids(self, counts: Ints) -> None:
        """Add the ``counts`` of a chunk whose values are final ids. Higher ids than it covers count as 0."""
        self._counts = np.pad(self._counts, (0, max(len(counts) - len(self._counts), 0)))
        self._counts[: len(counts)] += counts

    def add_tokens(self, tokens: pa.Array, counts: Ints) -> int:
        """Add the ``counts`` of a chunk's local ``tokens``, and return its index for `get_token_indices`."""
        self._pending.append((tokens, counts))
        self._pending_token_count += len(tokens)
        chunk_index = len(self._token_indices) + len(self._pending) - 1
        # Arrow cannot keep a hash table. Merging only when the list may double keeps the work linear.
        if self._pending_token_count >= max(len(self._counts), _MIN_PENDING_TOKENS):
            self._merge_pending()
        return chunk_index

    def get_frequencies(self) -> TokenFrequencies:
        """Return the totals of all added chunks."""
        self._merge_pending()
        return TokenFrequencies(self._tokens, self._counts, self.statistics)

    def get_token_indices(self, chunk_index: int) -> NDArray[np.int32]:
        """Return the index in the result of `get_frequencies` of each local token of a chunk."""
        return self._token_indices[chunk_index]()

    def _merge_pending(self) -> None:
        if not self._pending:
            return
        if self._distinct and self._tokens is None and len(self._pending) == 1:
            (self._tokens, self._counts), self._pending_token_count = self._pending.pop(), 0
            self._token_indices.append(partial(np.arange, len(self._counts), dtype=np.int32))
            return
        known = [] if self._tokens is None else [self._tokens]
        start, strings = (
            len(self._counts),
            pa.concat_arrays([*known, *(tokens for tokens, _ in self._pending)]),
        )
        self._tokens, indices = encode_distinct(strings)
        self._counts = np.pad(self._counts, (0, len(self._tokens) - start))
        for tokens, counts in self._pending:
            chunk_indices = indices[start : start + len(tokens)].copy()
            np.add.at(self._counts, chunk_indices, counts)
            self._token_indices.append(self._buffer.add_array(chunk_indices))
            start += len(tokens)
        self._pending, self._pending_token_count = [], 0


def count_ids(ids: NDArray[Any], size: int) -> Ints:
    """Return the frequency [size] of each integer below ``size`` among the non-negative ``ids``."""
    counts = np.zeros(size, np.int64)
    for start in range(0, len(ids), _BINCOUNT_SIZE):  # bincount converts its whole input to 64 bits
        counts += np.bincount(ids[start : start + _BINCOUNT_SIZE], minlength=size)[:size]
    return counts
