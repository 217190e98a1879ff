"""Masked language modeling objectives that select tokens, whole words or spans."""

import operator
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from lit_seq.augment.base import Objective
from lit_seq.augment.field_info import TextFieldInfo
from lit_seq.augment.random_context import Context
from lit_seq.augment.ratios import Ratio
from lit_seq.augment.segments import scatter_sum, shift_right
from lit_seq.augment.spans import Distribution, build_length_table, check_span_arguments, sample_spans
from lit_seq.augment.token_batch import Tokens
from lit_seq.batch import TokenCounts
from lit_seq.core.types import IGNORE
from lit_seq.ops.random_bits import (
    RATIO_SCALE,
    Subset,
    select_where,
    take_flat,
    to_fixed_point,
    use_numpy_on_cpu,
)
from lit_seq.ops.selection import SORT_KEY_BITS

# One hash per token provides three samples. The low SORT_KEY_BITS select the token, the next 16 bits select
# the action (mask, randomize or keep), and the top bits select the random id.
_ACTION_RANGE = 2**16
_xor = use_numpy_on_cpu(operator.xor)


@dataclass(frozen=True)
class MaskTokens(Objective):
    """BERT's objective: label an exact fraction of each segment's non-special tokens, and mask most of them.

    A fractional count is rounded stochastically. If the ratio is positive, a segment with a maskable token
    has at least one target. ``batch["meta"]["ratio"][field]``, float32 [S], is each segment's ratio.

    Args:
        ratio: A fraction, a ``(low, high)`` range from which each segment samples one, or a `Schedule`.
        mask_share: The probability that the mask token replaces a target.
        random_share: The probability that a random non-special token replaces a target; by default
            ``(1 - mask_share) / 2``. The remaining targets are unchanged.

    Raises:
        ValueError: If an argument is outside [0, 1], or the two probabilities sum to more than 1.
    """

    ratio: Ratio = 0.15
    mask_share: float = 0.8
    random_share: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_ratio(self.ratio)
        total = to_fixed_point(self._qualify_name("mask_share"), self.mask_share)
        total += to_fixed_point(self._qualify_name("random_share"), self._random_probability)
        if total > RATIO_SCALE:
            raise ValueError(
                f"`{self._qualify_name('mask_share')}` and `random_share` must sum to at most 1,"
                f" got {self.mask_share} and {self.random_share}."
            )

    @property
    def _random_probability(self) -> float:
        return (1 - self.mask_share) / 2 if self.random_share is None else self.random_share

    def prepare(self, field: TextFieldInfo) -> dict[str, Tensor]:
        if self.mask_share:
            field.require_role("mask", self)
        if self._random_probability:
            field.require_non_special_ids(self)
        return {}

    def count_targets(self, counts: TokenCounts, context: Context) -> Tensor | None:
        return context.sample_counts(counts.maskable, self.ratio, at_least_one=True)

    def apply(self, tokens: Tokens, context: Context) -> Tokens:
        ratios = context.resolve_ratio(self.ratio)
        bits = context.token_bits("choose", tokens.segments)
        if isinstance(ratios, Tensor):
            selected = self._sample_mask(tokens, context, ratios, bits)
            # CUDA multiplies by the reciprocal of a scalar divisor, which rounds differently from the CPU.
            ratios = ratios / torch.full_like(ratios, RATIO_SCALE, dtype=torch.float32)
        else:
            selected = self._sample_mask(tokens, context, self.ratio, bits)
            ratios = torch.full_like(context.keys, ratios / RATIO_SCALE, dtype=torch.float32)

        targets = Subset(selected)
        ids = targets.gather(tokens.ids)
        clean_ids = ids if tokens.clean is tokens.ids else targets.gather(tokens.clean)
        labels = IGNORE if tokens.labels is None else tokens.labels
        # `selected` contains only maskable tokens, so `label` and `mask_tokens` would add redundant passes.
        return tokens.set_metadata("ratio", ratios)._replace(
            ids=targets.scatter(self._corrupt_ids(ids, targets.gather(bits), context.field), tokens.ids),
            labels=targets.scatter(clean_ids, labels),
            non_special=_xor(tokens.non_special, selected),
        )

    def _corrupt_ids(self, ids: Tensor, bits: Tensor, field: TextFieldInfo) -> Tensor:
        actions = (bits >> SORT_KEY_BITS) & (_ACTION_RANGE - 1)
        if self._random_probability:
            is_replaced = actions < round((self.mask_share + self._random_probability) * _ACTION_RANGE)
            ids = select_where(is_replaced, field.require_non_special_ids(self).sample_ids(bits), ids)
        if self.mask_share:
            ids = select_where(actions < round(self.mask_share * _ACTION_RANGE), field.roles["mask"], ids)
        return ids

    def _sample_mask(self, tokens: Tokens, context: Context, ratio: Ratio | Tensor, bits: Tensor) -> Tensor:
        maskable = tokens.maskable
        counts = context.sample_counts(tokens.segments.total(maskable), ratio, at_least_one=True)
        return tokens.segments.sample_tokens(bits, maskable, counts)


def _build_word_boundary_tables(field: TextFieldInfo) -> dict[str, Tensor]:
    """Return which ids are whitespace and which end a word, if the tokens are characters or bytes."""
    if field.vocab is None:
        return {}
    strings, ids = field.vocab.spellings, np.arange(len(field.vocab))
    is_special = np.isin(ids, field.special_ids)
    is_character = np.array(pc.match_substring_regex(strings, r"(?s)^(.|<0x..>)$"))
    is_space = np.array(pc.or_(pc.utf8_is_space(strings), pc.match_substring_regex(strings, "^<0x0[9-D]>$")))
    if not (is_character | is_special).all() or not is_space.any():
        return {}
    ends_word = is_special & (ids != field.roles.get("unk", -1))
    return {"is_space": torch.from_numpy(is_space), "ends_word": torch.from_numpy(ends_word)}


@dataclass(frozen=True)
class MaskWords(MaskTokens):
    """Whole-word masking: `MaskTokens` on all the subwords of an exact fraction of each segment's words.

    A subword tokenizer provides the word boundaries. With characters or bytes, a word includes the
    whitespace before it. In any other field, each token is a word.
    """

    def prepare(self, field: TextFieldInfo) -> dict[str, Tensor]:
        return {**super().prepare(field), **_build_word_boundary_tables(field)}

    def count_targets(self, counts: TokenCounts, context: Context) -> None:
        return None

    def _sample_mask(self, tokens: Tokens, context: Context, ratio: Ratio | Tensor, bits: Tensor) -> Tensor:
        word_ids, segments, maskable = tokens.word_ids, tokens.segments, tokens.maskable
        if word_ids is not None:
            is_start = (word_ids != shift_right(word_ids, -1)) | (word_ids < 0)
        elif "is_space" in context.tables:
            ids = tokens.clean * segments.mask
            is_space, ends_word = (take_flat(context.tables[name], ids) for name in ("is_space", "ends_word"))
            is_start = (is_space & ~shift_right(is_space, 0)) | shift_right(ends_word, 1)
        else:
            return super()._sample_mask(tokens, context, ratio, bits)
        word_starts = (segments.columns * (is_start | (segments.positions == 0))).cummax(1).values
        # A word's first token represents it, and is eligible if any token of the word is maskable.
        eligible = scatter_sum(word_starts.shape[1], word_starts, maskable.long()) > 0
        counts = context.sample_counts(segments.total(eligible), ratio, at_least_one=True)
        return segments.sample_tokens(bits, eligible, counts).gather(1, word_starts) & maskable


@dataclass(frozen=True)
class MaskSpans(MaskTokens):
    """SpanBERT's masking: `MaskTokens` on spans of consecutive tokens, with the same exact token count.

    Args:
        mean_length: The mean of the distribution of span lengths.
        distribution: ``"geometric"``, or ``"poisson"`` without empty spans.
    """

    mean_length: float = 3.0
    distribution: Distribution = "geometric"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_span_arguments(type(self).__name__, self.distribution, self.mean_length)

    def prepare(self, field: TextFieldInfo) -> dict[str, Tensor]:
        return {**super().prepare(field), "lengths": build_length_table(self.distribution, self.mean_length)}

    def _sample_mask(self, tokens: Tokens, context: Context, ratio: Ratio | Tensor, bits: Tensor) -> Tensor:
        maskable = tokens.maskable
        counts = context.sample_counts(tokens.segments.total(maskable), ratio, at_least_one=True)
        return sample_spans(tokens.segments, maskable, counts, context)[0]
