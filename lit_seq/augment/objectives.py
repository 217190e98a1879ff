"""Objectives that label the entire text: causal, sequence-to-sequence, and replaced-token detection."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from lit_seq.augment.base import Objective, PredictionType
from lit_seq.augment.field_info import TextFieldInfo
from lit_seq.augment.noise import RandomizeTokens
from lit_seq.augment.random_context import Context
from lit_seq.augment.ratios import Ratio
from lit_seq.augment.token_batch import Tokens
from lit_seq.batch import TokenCounts
from lit_seq.core.validation import check_choice

PACKED_DECODER_REASON = "a decoder would attend to every segment of its row"


def set_target_sequences(source: Tokens, target: Tokens) -> Tokens:
    """Return ``source`` with the tokens in ``target``'s loss mask as right-padded decoder labels."""
    ids, loss_mask, segments = target.clean, target.scored, target.segments
    if segments.pad_left:
        columns = (segments.columns - segments.lengths[:, None]) % ids.shape[1]
        ids, loss_mask = ids.gather(1, columns), loss_mask.gather(1, columns)
    return source.set_decoder_labels(loss_mask, ids)


@dataclass(frozen=True)
class CausalLM(Objective):
    """Label every token except the first of each segment. The model shifts the labels."""

    predicts: ClassVar[PredictionType] = "next"

    def count_targets(self, counts: TokenCounts, context: Context) -> Tensor:
        return counts.continuations

    def apply(self, tokens: Tokens, context: Context) -> Tokens:
        return tokens.label(tokens.segments.positions > 0, tokens.clean)


@dataclass(frozen=True)
class SeqToSeq(Objective):
    """Use the tokens of ``target`` as the ``labels`` of ``field``, for ``model(**batch[field])``.

    With two text fields, ``field`` defaults to the first and ``target`` to the other.

    Args:
        target: The name of the text field that the decoder produces.
    """

    predicts: ClassVar[PredictionType] = "sequence"

    target: str | None = None

    def get_default_field(self, text_names: tuple[str, ...]) -> str | None:
        candidates = [name for name in text_names if name != self.target]
        return candidates[0] if candidates and len(text_names) <= 2 else None

    def get_target_field(self, field: TextFieldInfo) -> str:
        candidates = [name for name in field.text_names if name != field.name]
        if self.target is None and len(candidates) == 1:
            return candidates[0]
        check_choice("SeqToSeq.target", self.target, field.text_names)
        return str(self.target)

    def prepare(self, field: TextFieldInfo) -> dict[str, Tensor]:
        self.get_target_field(field)  # Validates `target`.
        field.require_unpacked(self, PACKED_DECODER_REASON)
        return {}

    def count_targets(self, counts: TokenCounts, context: Context) -> Tensor:
        return counts.scored

    def apply(self, tokens: Tokens, context: Context) -> Tokens:
        return set_target_sequences(tokens, context.texts[self.get_target_field(context.field)])


@dataclass(frozen=True)
class DetectReplaced(RandomizeTokens, Objective):
    """ELECTRA's objective: apply `RandomizeTokens`, and label a token 1 if it differs from the original.

    Other tokens are labeled 0. Replacements by earlier noise count too; with ``ratio=0``, only those do.
    """

    predicts: ClassVar[PredictionType] = "replaced"

    ratio: Ratio = 0.15

    def count_targets(self, counts: TokenCounts, context: Context) -> Tensor:
        return counts.scored

    def apply(self, tokens: Tokens, context: Context) -> Tokens:
        tokens = self._replace_ids(tokens, context, tokens.maskable, at_least_one=True)
        return tokens.label(tokens.scored, (tokens.ids != tokens.clean).long())
