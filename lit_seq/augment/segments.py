"""Per-segment tensor operations that work on both padded and packed batches."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_seq.ops.random_bits import compile_as_custom_op, take_flat, use_numpy_on_cpu
from lit_seq.ops.selection import sample_positions


def shift_right(values: Tensor, fill_value: int) -> Tensor:
    """Shift [R, W] ``values`` right by one column, with ``fill_value`` in the first."""
    return pad(values[:, :-1], (1, 0), value=fill_value)


# Inductor has generated code that read the sums before it computed them.
@compile_as_custom_op
def scatter_sum(size: int, index: Tensor, values: Tensor) -> Tensor:
    """Sum the int64 ``values`` by ``index``, of the same shape, into a last dimension of length ``size``."""
    return values.new_zeros(*values.shape[:-1], size).scatter_add_(-1, index, values)


def spread_values(values: Tensor, segment_ids: Tensor | None) -> Tensor:
    """Compute `SegmentLayout.spread` for the `SegmentLayout.ids` ``segment_ids``, on tensors or arrays."""
    return values[:, None] if segment_ids is None else take_flat(values, segment_ids)


@use_numpy_on_cpu
def _count_per_row(mask: Tensor, /) -> Tensor:
    if isinstance(mask, Tensor):
        return mask.sum(1)
    # NumPy's `sum` takes twice as long.
    starts = np.arange(0, mask.size, mask.shape[1])
    return np.add.reduceat(mask.ravel(), starts, dtype=np.int32).astype(np.int64)


class SegmentLayout(NamedTuple):
    """The positions of S segments in R rows of width W. In a padded batch, each row is one segment."""

    mask: Tensor
    """bool [R, W]: false on padding."""
    lengths: Tensor
    """int64 [S]."""
    positions: Tensor
    """int64, broadcastable to [R, W]: the index of each token in its segment. Undefined on padding."""
    starts: Tensor
    """int64, broadcastable to [R, W]: the first column of each token's segment."""
    ids: Tensor | None = None
    """int64 [R, W]: the index of each token's segment, -1 on padding. None in a padded batch."""
    pad_left: bool = False

    @classmethod
    def from_padded(cls, mask: Tensor, lengths: Tensor, pad_left: bool) -> "SegmentLayout":
        """Create the layout of a batch with one segment per row. The arguments are the attributes."""
        columns = torch.arange(mask.shape[1], device=mask.device)
        if not pad_left:
            return cls(mask, lengths, columns, columns[:1])
        starts = mask.shape[1] - lengths[:, None]
        return cls(mask, lengths, columns - starts, starts, pad_left=True)

    @classmethod
    def from_packed(cls, mask: Tensor, lengths: Tensor, positions: Tensor, ids: Tensor) -> "SegmentLayout":
        """Create the layout of a batch with several segments per row. ``positions`` must be 0 on padding."""
        return cls(mask, lengths, positions, torch.arange(mask.shape[1], device=mask.device) - positions, ids)

    @property
    def columns(self) -> Tensor:
        """The column indices: int64 [W]."""
        return torch.arange(self.mask.shape[1], device=self.mask.device)

    def spread(self, values: Tensor) -> Tensor:
        """Expand per-segment ``values``, [S], to per-token values that are broadcastable to [R, W]."""
        return spread_values(values, self.ids)

    def total(self, values: Tensor) -> Tensor:
        """Sum [R, W] ``values``, which must be 0 on padding, over each segment: int64 [S]."""
        if self.ids is None:
            return _count_per_row(values) if values.dtype == torch.bool else values.sum(1)
        return scatter_sum(len(self.lengths) + 1, self.ids.flatten() + 1, values.flatten().long())[1:]

    def sum_preceding(self, values: Tensor) -> Tensor:
        """Return the exclusive prefix sum of [R, W] ``values`` within each segment: int64 [R, W]."""
        sums = values.cumsum(1) - values.long()
        return sums if self.ids is None else sums - sums.gather(1, self.starts)

    def gather_values(self, values: Tensor, positions: Tensor) -> Tensor:
        """Gather ``values`` at ``positions``, which are relative to each token's segment. All are [R, W]."""
        return values.gather(1, (self.starts + positions).clamp_(0, self.mask.shape[1] - 1))

    def sample_tokens(self, bits: Tensor, eligible: Tensor, counts: Tensor) -> Tensor:
        """Sample ``counts[s]`` eligible tokens of each segment ``s`` uniformly, and return bool [R, W].

        Args:
            bits: int64 [R, W] random bits.
            eligible: bool [R, W].
            counts: int64 [S].
        """
        if self.ids is None:
            return sample_positions(bits, eligible, counts)
        # Padding has the segment index -1, so it reads the appended count of 0.
        return sample_positions(bits, eligible, self.spread(pad(counts, (0, 1))), self.starts)

    def repeat_tokens(self, repeats: Tensor) -> tuple["SegmentLayout", Tensor]:
        """Compute the layout after repeating each token, like ``repeat_interleave`` at a constant width.

        Args:
            repeats: int64 [R, W], 0 on padding. The sum of each row must be at most W.

        Returns:
            The new layout, and the source column of each position: int64 [R, W].
        """
        width, lengths, ends = self.mask.shape[1], self.total(repeats), repeats.cumsum(1)
        row_lengths = ends[:, -1:]
        if self.pad_left:
            ends, mask = ends + (width - row_lengths), self.columns >= width - row_lengths
        else:
            mask = self.columns < row_lengths
        # The source column of a position is the number of tokens that end at or before it.
        end_counts = scatter_sum(width + 1, ends, torch.ones_like(ends))
        source_columns = end_counts[:, :-1].cumsum(1).clamp_(max=width - 1)
        if self.ids is None:
            return SegmentLayout.from_padded(mask, lengths, self.pad_left), source_columns
        ids = self.ids.gather(1, source_columns).masked_fill_(~mask, -1)
        starts = (self.columns * (ids != shift_right(ids, -1))).cummax(1).values
        return SegmentLayout.from_packed(mask, lengths, (self.columns - starts) * mask, ids), source_columns
