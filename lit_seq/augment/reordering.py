"""Noise transforms that delete or move tokens."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lit_seq.augment.base import ChangeType, Transform
from lit_seq.augment.field_info import TextFieldInfo
from lit_seq.augment.random_context import Context
from lit_seq.augment.ratios import Ratio
from lit_seq.augment.segments import SegmentLayout, scatter_sum, shift_right
from lit_seq.augment.token_batch import Tokens
from lit_seq.core.validation import is_integer
from lit_seq.ops.hashing import top_bits
from lit_seq.ops.random_bits import sample_below
from lit_seq.ops.selection import sort_rows

_POSITION_SCALE = 2**10  # The fixed-point value of one position in a shuffle's sort keys.
_MAX_DISTANCE = 1000


@dataclass(frozen=True)
class DeleteTokens(Transform):
    """Delete an exact fraction of each segment's non-special tokens. At least one token remains.

    Args:
        ratio: A fraction, a ``(low, high)`` range from which each segment samples one, or a `Schedule`.
    """

    changes: ClassVar[ChangeType] = "length"

    ratio: Ratio = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_ratio(self.ratio)

    def apply(self, tokens: Tokens, context: Context) -> Tokens:
        segments, editable = tokens.segments, tokens.editable
        counts = context.sample_counts(segments.total(editable), self.ratio)
        counts = counts.minimum((segments.lengths - 1).clamp_(min=0))
        return tokens.delete(segments.sample_tokens(context.token_bits("choose", segments), editable, counts))


@dataclass(frozen=True)
class ShuffleTokens(Transform):
    """Shuffle tokens locally, by sorting on each position plus a uniform sample from [0, distance + 1).

    Tags move with their tokens. No token crosses a special token or the boundary of a prompt.

    Args:
        distance: The maximum number of positions that a token moves.

    Raises:
        ValueError: If ``distance`` is not an integer from 0 to 1000.
    """

    changes: ClassVar[ChangeType] = "order"

    distance: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_integer(self.distance) or not 0 <= self.distance <= _MAX_DISTANCE:
            raise ValueError(
                f"`ShuffleTokens.distance` must be an integer in [0, {_MAX_DISTANCE}], got {self.distance!r}."
            )
        self._set_argument("distance", int(self.distance))

    def apply(self, tokens: Tokens, context: Context) -> Tokens:
        segments, editable, width = tokens.segments, tokens.editable, tokens.ids.shape[1]
        noise_range = (self.distance + 1) * _POSITION_SCALE
        can_swap = editable & shift_right(editable, 0) & (tokens.scored == shift_right(tokens.scored, 0))
        # The key increases by the full noise range at each boundary, so that no token can cross it.
        sort_keys = torch.where(can_swap & (segments.positions > 0), _POSITION_SCALE, noise_range).cumsum(1)
        sort_keys += sample_below(context.token_bits("shuffle", segments), noise_range)
        return tokens.reorder(sort_rows(sort_keys * width + segments.columns) % width)


@dataclass(frozen=True)
class SwapField(Transform):
    """Create negative pairs by replacing each row's text in this field with that of another row.

    The rows are permuted by a random cycle, so each one changes unless it is the only example in its batch.
    ``batch["meta"]["swapped"][field]``, bool [R], marks the changed rows; ``p`` below 1 keeps some positive
    pairs. This is the only transform whose result for an example depends on the rest of the batch.
    """

    changes: ClassVar[ChangeType] = "length"

    def prepare(self, field: TextFieldInfo) -> dict[str, Tensor]:
        field.require_unpacked(self, "segments of different lengths cannot be swapped in packed rows")
        return {}

    def apply(self, tokens: Tokens, context: Context) -> Tokens:
        rows, layout = torch.arange(len(tokens.ids), device=tokens.ids.device), tokens.segments
        is_example = rows >= 0 if context.index is None else context.index >= 0
        # Padding rows sort last and are excluded from the cycle.
        order = top_bits(context.bits("cycle"), 62).masked_fill_(~is_example, 2**62).argsort(stable=True)
        if context.first_rows is None:
            positions, counts = rows, is_example.sum()
        else:  # Each batch of a stack has its own cycle.
            order = order[context.first_rows[order].argsort(stable=True)]
            positions = rows - context.first_rows
            counts = scatter_sum(len(rows), context.first_rows, is_example.long())[context.first_rows]
        successors = torch.where(positions == counts - 1, rows - positions, rows + (positions < counts))
        source_rows = torch.empty_like(rows).scatter_(0, order, order[successors])
        if tokens.active is not None:
            source_rows = torch.where(tokens.active, source_rows, rows)
        mask, lengths = layout.mask[source_rows], layout.lengths[source_rows]
        segments = SegmentLayout.from_padded(mask, lengths, layout.pad_left)
        index = source_rows[:, None] * tokens.ids.shape[1] + layout.columns
        return tokens.gather_tokens(index, segments).set_metadata("swapped", source_rows != rows)
