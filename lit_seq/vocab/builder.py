"""Build a vocabulary from token counts, with ids that do not depend on the order of the corpus."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from lit_seq.core.parallel import map_in_threads
from lit_seq.core.strings import get_byte_masks, get_utf8_buffers, view_words
from lit_seq.core.types import Ints
from lit_seq.core.validation import check_integer
from lit_seq.vocab.special import PAD, UNK, Special
from lit_seq.vocab.token_conversion import iter_token_lists, to_string_array
from lit_seq.vocab.vocabulary import Vocabulary, validate_counts

type Specials = Iterable[Special] | Mapping[Special, int]

_SLICE_SIZE = 1 << 13


def build_vocabulary(
    tokens: Any,
    counts: ArrayLike,
    *,
    specials: Specials = (UNK, PAD),
    min_count: int = 1,
    max_size: int | None = None,
) -> Vocabulary:
    """Return a vocabulary of the special tokens, then ``tokens`` by descending count and by code point.

    Args:
        tokens: Distinct strings, as an Arrow array or a list.
        counts: [len(tokens)], the frequency of each token.
        specials: Special tokens, which get consecutive ids from 0, or a mapping ``{special: id}``.
        min_count: The minimum count of an included token.
        max_size: The maximum number of non-special tokens.

    Raises:
        TypeError: An item of ``specials`` is not a `Special`.
        ValueError: Tokens, roles or ids are duplicated, or a number is out of range.

    >>> print(*build_vocabulary(["a", "b", "c"], [1, 2, 3], max_size=2))
    <unk> <pad> c b
    """
    tokens = to_string_array(tokens)
    return assign_token_ids(tokens, counts, specials, min_count, max_size, distinct=False)[0]


def assign_token_ids(
    tokens: pa.Array,
    counts: ArrayLike,
    specials: Specials,
    min_count: int,
    max_size: int | None,
    *,
    distinct: bool,
) -> tuple[Vocabulary, NDArray[np.int32]]:
    """Return the result of `build_vocabulary`, and the id of each of ``tokens``, or -1 if it is excluded.

    ``distinct=True`` skips the check for duplicate tokens.
    """
    check_integer("min_count", min_count, 0)
    check_integer("max_size", max_size, 0, optional=True)
    counts = validate_counts(counts, len(tokens))
    if max_size and max_size < len(counts):  # avoid sorting tokens that max_size excludes
        min_count = max(min_count, int(np.partition(counts, -max_size)[-max_size]))
    selected = _sort_by_code_point(tokens, np.flatnonzero(counts >= min_count))
    selected = selected[np.argsort(-counts[selected], kind="stable")][:max_size]

    special_ids = _assign_special_ids(specials, len(selected))
    insert_indices = [index - offset for offset, index in enumerate(special_ids.values())]
    order = np.insert(selected, insert_indices, np.arange(len(special_ids)) + len(tokens))
    ids = np.full(len(tokens) + len(special_ids), -1, np.int32)
    ids[order] = np.arange(len(order))
    vocab = Vocabulary(
        pa.concat_arrays([tokens, to_string_array(list(special_ids))]).take(order),
        np.insert(counts[selected], insert_indices, 0),
        roles={special.role: index for special, index in special_ids.items()},
        distinct=distinct,
    )
    return vocab, ids[: len(tokens)]


def _sort_by_code_point(tokens: pa.Array, indices: Ints) -> Ints:
    """Sort ``indices`` by token. Sorting 8-byte prefixes as integers first is many times faster."""
    data, offsets = get_utf8_buffers(tokens)
    prefixes = view_words(data)[offsets[indices]]
    prefixes &= get_byte_masks(np.diff(offsets)[indices])
    order = np.argsort(prefixes.byteswap(inplace=True))
    indices, prefixes = indices.take(order), prefixes.take(order)
    is_tie = prefixes[1:] == prefixes[:-1]
    ties = np.flatnonzero(np.append(is_tie, False) | np.append(False, is_tie))

    def sort_ties(positions: Ints) -> None:
        tied = indices[positions]
        indices[positions] = tied[pc.sort_indices(tokens.take(tied)).to_numpy()]

    # Each slice starts with a new prefix, so it is sorted independently, and it fits the CPU's cache.
    prefixes = prefixes[ties]
    slices = np.split(ties, np.unique(np.searchsorted(prefixes, prefixes[_SLICE_SIZE::_SLICE_SIZE])))
    deque(map_in_threads(sort_ties, slices), maxlen=0)
    return indices


def _assign_special_ids(specials: Specials, regular_count: int) -> dict[Special, int]:
    """Return the id of each special token, in ascending order of id."""
    pairs = list(specials.items() if isinstance(specials, Mapping) else zip(specials, count()))
    size = regular_count + len(pairs)
    for special, index in pairs:
        if not isinstance(special, Special):
            raise TypeError(f"`specials` must be Special tokens, got {special!r}. Use `Special(role)`.")
        if not 0 <= index < size:
            raise ValueError(f"`specials` must have ids from 0 to {size - 1}, got {index} for {special!r}.")
    ids = dict(sorted(pairs, key=lambda pair: pair[1]))
    if len(set(ids.values())) < len(pairs):
        raise ValueError(f"`specials` must have distinct roles and distinct ids, got {pairs}.")
    return ids


class VocabularyBuilder:
    """An incremental token counter that builds a `Vocabulary`.

    Attributes:
        counts: The number of occurrences of each token so far.

    >>> builder = VocabularyBuilder().add([["b", "a", "b"], ["c"]])
    >>> builder.counts
    Counter({'b': 2, 'a': 1, 'c': 1})
    >>> print(*builder.build())
    <unk> <pad> b a c
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def add(self, tokens: Any) -> Self:
        """Count ``tokens``, which is one token or arbitrarily nested tokens, and return this builder.

        Raises:
            TypeError: ``tokens`` is a mapping, or a token is not a string, bytes or an integer.
        """
        if isinstance(tokens, Mapping):
            raise TypeError("`tokens` must not be a mapping. To add counts, call `builder.counts.update`.")
        for token_list in iter_token_lists(tokens):
            self.counts.update(token_list)
        return self

    def build(
        self, *, specials: Specials = (UNK, PAD), min_count: int = 1, max_size: int | None = None
    ) -> Vocabulary:
        """Call `build_vocabulary` with these arguments on the current counts of the non-special tokens."""
        counts = {token: total for token, total in self.counts.items() if not isinstance(token, Special)}
        return build_vocabulary(
            list(counts), list(counts.values()), specials=specials, min_count=min_count, max_size=max_size
        )
