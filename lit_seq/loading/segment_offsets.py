"""Map sampled segments to offsets in the store and to positions in their batch."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from lit_seq.batching import FieldLengths, SegmentTable
from lit_seq.core.types import Ints
from lit_seq.loading.gather import ContiguousGather, Gather, IndexedGather, Mask, copy_ranges, gather_values
from lit_seq.ops.windows import concat_ranges


class SegmentOffsets:
    """The store offsets of the segments of ``table`` in the field ``name``.

    A segment is a contiguous range of stored tokens, except that a part of a long text takes its prefix and
    suffix from the ends of that text. It so gets the special tokens, and aligned fields their values there.

    Attributes:
        starts: [segments]: the offset of the contiguous range in its corpus.
        lengths: [segments]: the token counts, prefix and suffix included.
        is_packed: Whether a row has several segments.
        pad_left: Whether padding precedes the tokens.
        loss_range: The `SegmentTable.loss_range` of this field.
    """

    def __init__(
        self, table: SegmentTable, name: str, corpora: Sequence[FieldLengths], pad_left: bool
    ) -> None:
        self.is_packed = table.row is not None and name == next(iter(table.lengths))
        self._table, self._corpora, self.pad_left = table, corpora, pad_left and not self.is_packed
        self.lengths, self._widths = table.lengths[name], table.widths[name]
        self.loss_range = table.loss_range
        self._example_starts = self._get_example_offsets(table.example)
        self.starts = self._example_starts + table.start

    @cached_property
    def regions(self) -> list[tuple[Ints | int, Ints, Ints]]:
        """The prefix, body and suffix as (start, stop, shift): token ``i`` is stored at ``i + shift``."""
        field = self._corpora[0]
        if not field.special_token_count:
            return [(0, self.lengths, self.starts)]
        body_start = np.minimum(field.prefix_length, self.lengths)
        body_stop = np.maximum(self.lengths - field.suffix_length, body_start)
        return [
            (0, body_start, self._example_starts),
            (body_start, body_stop, self.starts),
            (body_stop, self.lengths, self._get_example_offsets(self._table.example + 1) - self.lengths),
        ]

    def create_gather(self, batch_index: int, segments: slice) -> Gather:
        """Return the gather for the table's batch ``batch_index``, which consists of ``segments``."""
        _, is_contiguous, has_padding = self._batch_properties[batch_index]
        mask = self.create_mask(batch_index, segments)
        if is_contiguous:
            return ContiguousGather(mask, self._row_starts[segments], has_padding)
        starts, lengths = self._region_ranges
        sources = (
            self._table.source[segments].repeat(self.lengths[segments]) if len(self._corpora) > 1 else None
        )
        return IndexedGather(
            mask, concat_ranges(starts[segments].ravel(), lengths[segments].ravel()), sources
        )

    def create_mask(self, batch_index: int, segments: slice) -> Mask:
        """Return [R, W]: true at the real positions of a batch. See `create_gather`."""
        width, _, has_padding = self._batch_properties[batch_index]
        if not has_padding:
            mask = np.empty((segments.stop - segments.start, width), bool)
            mask.fill(True)  # in a third of the time of `np.ones`
            return mask
        lengths = self.lengths[segments]
        if self.is_packed and self._table.row is not None:
            lengths = np.bincount(self._table.row[segments], lengths).astype(np.int64)
        middle = len(self._mask_template) // 2
        starts = lengths + (middle - width) if self.pad_left else middle - lengths
        return copy_ranges(self._mask_template, starts, width)

    def get_ranges(self) -> tuple[Ints, Ints]:
        """Return the store offset and the length of each segment's ranges, both [segments, ranges]."""
        if all(shift is self.starts or np.array_equal(shift, self.starts) for *_, shift in self.regions):
            return self.starts[:, None], self.lengths[:, None]
        return self._region_ranges

    def flag_contiguous_batches(self) -> Mask:
        """Return [batches]: true where each row is one contiguous range of the only corpus."""
        return np.array([is_contiguous for _, is_contiguous, _ in self._batch_properties])

    def get_padding(self) -> tuple[Ints | int, Ints]:
        """Return the padding before each unpacked segment, and the width of its row."""
        return self._row_widths - self.lengths if self.pad_left else 0, self._row_widths

    def _get_example_offsets(self, examples: Ints) -> Ints:
        return gather_values([corpus.offsets for corpus in self._corpora], self._table.source, examples)

    @cached_property
    def _mask_template(self) -> Mask:
        """A step function, of which every mask row is a contiguous range."""
        return np.repeat([not self.pad_left, self.pad_left], self._widths.max())

    @cached_property
    def _row_widths(self) -> Ints:
        return np.repeat(self._widths, np.diff(self._table.batch_offsets))

    @cached_property
    def _row_starts(self) -> Ints:
        return self.starts + self.lengths - self._row_widths if self.pad_left else self.starts

    @cached_property
    def _region_ranges(self) -> tuple[Ints, Ints]:
        """The store offset and the length of each region, both [segments, regions]."""
        starts = np.stack([start + shift for start, _, shift in self.regions], axis=1)
        return starts, np.stack([stop - start for start, stop, _ in self.regions], axis=1)

    @cached_property
    def _batch_properties(self) -> list[tuple[int, bool, bool]]:
        """Each batch's width, whether its rows are stored contiguously, and whether it may have padding."""
        table, widths = self._table, self._widths.tolist()
        if self.is_packed:
            return [(width, False, True) for width in widths]
        needs_indices = (self._row_starts < 0) | (
            self._row_starts + self._row_widths > self._corpora[0].offsets[-1]
        )
        for *_, shift in self.regions:
            needs_indices |= shift != self.starts
        is_contiguous = (table.sum_per_batch(needs_indices) == 0) & (len(self._corpora) == 1)
        has_padding = table.sum_per_batch(self.lengths) != self._widths * np.diff(table.batch_offsets)
        return list(zip(widths, is_contiguous.tolist(), has_padding.tolist(), strict=True))
