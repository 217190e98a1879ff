"""Noise transforms that replace tokens without moving them."""

from dataclasses import dataclass
from math import inf
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lit_seq.augment.base import Transform
from lit_seq.augment.field_info import TextFieldInfo
from lit_seq.augment.random_context import Context
from lit_seq.augment.ratios import Ratio
from lit_seq.augment.token_batch import Tokens
from lit_seq.core.types import Ints
from lit_seq.core.validation import is_integer
from lit_seq.ops.hashing import top_bits
from lit_seq.ops.random_bits import IdRange, sample_below, select_where, take_flat


def _get_token_counts(field: TextFieldInfo, transform: Transform) -> Ints:
    """Return the frequency of each id in the training data, with 0 for special ids."""
    counts = None if field.vocab is None else field.vocab.counts
    if counts is not None:
        counts = np.where(np.isin(np.arange(len(counts)), field.special_ids), 0, counts)
    if counts is None or not counts.any():
        raise ValueError(
            f"{type(transform).__name__} needs token counts, but the vocabulary of field {field.name!r} has"
            " none. Use a vocabulary built from the corpus, or a setting that does not use frequencies."
        )
    return counts


def _build_alias_tables(counts: Ints) -> dict[str, Tensor]:
    """Build Walker's alias tables: bin i gives i with probability ``thresholds[i] / 2**31``, else its alias.

    The next overfull bin fills each underfull one. A bin that becomes underfull by doing so is filled by
    the overfull bin after it. Prefix sums find all pairs without a loop.
    """
    capacity = 2**31
    mass = np.floor(counts / counts.sum() * len(counts) * capacity).astype(np.int64)
    mass[mass.argmax()] += len(counts) * capacity - mass.sum()
    underfull, overfull = np.flatnonzero(mass < capacity), np.flatnonzero(mass >= capacity)
    deficit = np.append(0, np.cumsum(capacity - mass[underfull]))
    surplus = np.cumsum(mass[overfull] - capacity)
    thresholds, aliases = mass.copy(), np.arange(len(counts))
    aliases[underfull] = overfull[np.searchsorted(surplus, deficit[:-1], side="right")]
    thresholds[overfull] = capacity - (deficit[np.searchsorted(deficit, surplus)] - surplus)
    aliases[overfull[:-1]] = overfull[1:]
    return {"thresholds": torch.from_numpy(thresholds), "aliases": torch.from_numpy(aliases)}


@dataclass(frozen=True)
class RandomizeTokens(Transform):
    """Replace an exact fraction of each segment's non-special tokens with random non-special tokens.

    A replacement may equal the original.

    Args:
        ratio: A fraction, a ``(low, high)`` range from which each segment samples one, or a `Schedule`.
        ids: The distribution of replacements: ``"uniform"`` or ``"unigram"`` over the vocabulary, or uniform
            over the half-open id range ``(low, high)``. All three exclude special ids.

    Raises:
        ValueError: If ``ratio`` or ``ids`` is invalid.
    """

    ratio: Ratio = (0.1, 1.0)
    ids: Literal["uniform", "unigram"] | tuple[int, int] = "uniform"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_ratio(self.ratio)
        if not isinstance(self.ids, str) or self.ids not in ("uniform", "unigram"):
            bounds = tuple(self.ids) if hasattr(self.ids, "__len__") else ()
            if list(map(is_integer, bounds)) != [True, True] or not 0 <= bounds[0] < bounds[1]:
                raise ValueError(
                    f"`{self._qualify_name('ids')}` must be 'uniform', 'unigram' or integers (low, high) with"
                    f" 0 <= low < high, got {self.ids!r}."
                )
            self._set_argument("ids", tuple(map(int, bounds)))

    def prepare(self, field: TextFieldInfo) -> dict[str, Tensor]:
        if self.ids == "unigram":
            return _build_alias_tables(_get_token_counts(field, self))
        if self.ids == "uniform":
            field.require_non_special_ids(self)
        elif field.vocab is not None and self.ids[1] > len(field.vocab):
            raise ValueError(
                f"`{self._qualify_name('ids')}` must be within the {len(field.vocab):,} ids of field"
                f" {field.name!r}, got {self.ids!r}."
            )
        else:
            IdRange(*self.ids, field.special_ids)  # Raises if the range contains only special ids.
        return {}

    def apply(self, tokens: Tokens, context: Context) -> Tokens:
        return self._replace_ids(tokens, context, tokens.editable, at_least_one=False)

    def _replace_ids(self, tokens: Tokens, context: Context, eligible: Tensor, at_least_one: bool) -> Tokens:
        segments = tokens.segments
        bits = context.token_bits("choose", segments)
        counts = context.sample_counts(segments.total(eligible), self.ratio, at_least_one)
        if self.ids == "unigram":
            thresholds, aliases = context.tables["thresholds"], context.tables["aliases"]
            bins = sample_below(bits, len(thresholds))
            keeps_bin = top_bits(context.token_bits("alias", segments), 31) < take_flat(thresholds, bins)
            ids = select_where(keeps_bin, bins, take_flat(aliases, bins))
        elif self.ids == "uniform":
            ids = context.field.require_non_special_ids(self).sample_ids(bits)
        else:
            ids = IdRange(*self.ids, context.field.special_ids).sample_ids(bits)
        return tokens.corrupt(segments.sample_tokens(bits, eligible, counts), ids)


@dataclass(frozen=True)
class WordDropout(Transform):
    """Replace tokens with the unknown token, so that its embedding is trained.

    Args:
        ratio: The exact fraction to replace, as in `RandomizeTokens`. The default is 0.1.
        alpha: If set, replace a token that occurs n times in training with probability alpha / (alpha + n).

    Raises:
        ValueError: If both arguments are set, or one is out of range.
    """

    ratio: Ratio | None = None
    alpha: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha is None:
            self._set_ratio(0.1 if self.ratio is None else self.ratio)
        elif self.ratio is not None:
            raise ValueError(f"`WordDropout.ratio` must be None when `alpha` is set, got {self.ratio!r}.")
        elif not isinstance(self.alpha, int | float) or not 0 < self.alpha < inf:
            raise ValueError(f"`WordDropout.alpha` must be a finite positive number, got {self.alpha!r}.")

    def prepare(self, field: TextFieldInfo) -> dict[str, Tensor]:
        field.require_role("unk", self)
        if self.alpha is None:
            return {}
        probabilities = self.alpha / (self.alpha + _get_token_counts(field, self))
        return {"thresholds": torch.from_numpy(np.rint(probabilities * 2**32).astype(np.int64))}

    def apply(self, tokens: Tokens, context: Context) -> Tokens:
        if self.ratio is not None:
            dropped = context.choose(tokens.segments, tokens.editable, self.ratio)
        else:
            thresholds = take_flat(context.tables["thresholds"], tokens.ids * tokens.non_special)
            dropped = top_bits(context.token_bits("choose", tokens.segments), 32) < thresholds
        return tokens.corrupt(dropped, context.field.roles["unk"])
