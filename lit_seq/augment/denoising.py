"""The span denoising objectives of T5 and BART, in which a decoder restores spans removed from the input."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lit_seq.augment.base import ChangeType, Objective, PredictionType
from lit_seq.augment.field_info import TextFieldInfo
from lit_seq.augment.objectives import PACKED_DECODER_REASON, set_target_sequences
from lit_seq.augment.random_context import Context
from lit_seq.augment.ratios import Ratio, get_max_ratio
from lit_seq.augment.segments import shift_right
from lit_seq.augment.spans import Distribution, build_length_table, check_span_arguments, sample_spans
from lit_seq.augment.token_batch import Tokens
from lit_seq.batch import TokenCounts
from lit_seq.core.types import IGNORE
from lit_seq.ops.random_bits import RATIO_SCALE, select_where, take_flat


@dataclass(frozen=True)
class SpanDenoisingObjective(Objective):
    """The base class of objectives that remove spans from an encoder's input."""

    changes: ClassVar[ChangeType] = "length"
    predicts: ClassVar[PredictionType] = "sequence"

    ratio: Ratio = 0.15
    mean_length: float = 3.0
    distribution: Distribution = "geometric"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_ratio(self.ratio)
        check_span_arguments(type(self).__name__, self.distribution, self.mean_length)

    def _sample_spans(self, tokens: Tokens, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Return masks of the tokens in spans, the first token of each, and the tokens before empty spans."""
        maskable = tokens.maskable
        counts = context.sample_counts(tokens.segments.total(maskable), self.ratio, at_least_one=True)
        in_span, precedes_empty = sample_spans(tokens.segments, maskable, counts, context)
        return in_span, in_span & ~shift_right(in_span, 0), precedes_empty


@dataclass(frozen=True)
class CorruptSpans(SpanDenoisingObjective):
    """T5's objective: a sentinel replaces each span, and the labels are each sentinel followed by its span.

    The labels end with the field's end token, or with the next sentinel if it has none. Sentinels are
    reused cyclically if a text has more spans than there are sentinels.

    Args:
        ratio: The exact fraction of tokens to remove, as in `MaskTokens`.
        mean_length: The mean of the distribution of span lengths.
        distribution: ``"geometric"``, or ``"poisson"`` without empty spans.
    """

    def prepare(self, field: TextFieldInfo) -> dict[str, Tensor]:
        field.require_unpacked(self, PACKED_DECODER_REASON)
        if not field.sentinel_ids:
            raise ValueError(
                f"CorruptSpans needs sentinel tokens, but the vocabulary of field {field.name!r} has none."
                " Set `sentinels=100` on the field, or use a tokenizer such as T5's."
            )
        lengths = build_length_table(self.distribution, self.mean_length)
        return {"lengths": lengths, "sentinels": torch.tensor(field.sentinel_ids)}

    def get_label_width(self, field: TextFieldInfo, width: int) -> int:
        # The width must not depend on the data, so it covers the worst case, where every span is one token.
        max_span_count = min(width * get_max_ratio(self.ratio) // RATIO_SCALE + 1, width)
        return 2 * max_span_count + max(len(field.suffix), 1)

    def apply(self, tokens: Tokens, context: Context) -> Tokens:
        in_span, is_start, _ = self._sample_spans(tokens, context)
        table, suffix = context.tables["sentinels"], context.field.suffix
        span_counts = is_start.cumsum(1)
        sentinels = take_flat(table, (span_counts - 1) % len(table))
        label_ends = in_span.cumsum(1) + span_counts

        width = self.get_label_width(context.field, in_span.shape[1])
        labels = label_ends.new_full((len(label_ends), width + 1), IGNORE)  # The last column is discarded.
        labels.scatter_(1, select_where(in_span, label_ends - 1, width), tokens.clean)
        labels.scatter_(1, select_where(is_start, label_ends - 2, width), sentinels)
        for offset, token_id in enumerate(suffix):
            labels.scatter_(1, label_ends[:, -1:] + offset, token_id)
        if not suffix:
            labels.scatter_(1, label_ends[:, -1:], take_flat(table, span_counts[:, -1:] % len(table)))
        labels = labels[:, :-1]
        tokens = tokens.set_decoder_labels((labels != IGNORE) & (span_counts[:, -1:] > 0), labels)
        return tokens.mask_tokens(is_start, sentinels).delete(in_span)


@dataclass(frozen=True)
class InfillSpans(SpanDenoisingObjective):
    """BART's objective: one mask token replaces each span, and the labels are the original text.

    An empty span inserts a mask token, unless the text would exceed its original length.

    Args:
        ratio: The exact fraction of tokens to remove, as in `MaskTokens`.
        mean_length: The mean of the distribution of span lengths.
        distribution: ``"poisson"`` or ``"geometric"``.
    """

    ratio: Ratio = 0.3
    distribution: Distribution = "poisson"

    def prepare(self, field: TextFieldInfo) -> dict[str, Tensor]:
        field.require_unpacked(self, PACKED_DECODER_REASON)
        field.require_role("mask", self)
        return {"lengths": build_length_table(self.distribution, self.mean_length, allow_empty=True)}

    def count_targets(self, counts: TokenCounts, context: Context) -> Tensor:
        return counts.scored

    def apply(self, tokens: Tokens, context: Context) -> Tokens:
        in_span, is_start, precedes_empty = self._sample_spans(tokens, context)
        mask_id, removed = context.field.roles["mask"], in_span ^ is_start
        precedes_empty &= precedes_empty.cumsum(1) <= removed.sum(1, keepdim=True)
        tokens = set_target_sequences(tokens, tokens).mask_tokens(is_start, mask_id)
        repeats = (tokens.segments.mask ^ removed).long() + precedes_empty
        segments, columns = tokens.segments.repeat_tokens(repeats)
        # The token before an empty span is now duplicated, and the mask token replaces the duplicate.
        is_duplicate = (columns == shift_right(columns, -1)) & shift_right(segments.mask, 0)
        return tokens.reorder(columns, segments).mask_tokens(is_duplicate, mask_id)
