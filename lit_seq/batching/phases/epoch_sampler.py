"""The batches of one phase in one epoch: a complete epoch, or the rest of one that earlier phases began."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import pairwise
from typing import Any

import numpy as np

from lit_seq.batching.batch_sampler import BatchSampler, MicroBatchRanges, SegmentTable
from lit_seq.batching.layout import BatchLayout, concat_layouts
from lit_seq.batching.phases.prefix_draws import EpochPrefix
from lit_seq.core.types import Ints
from lit_seq.ops.windows import compute_offsets


class EpochSampler:
    """The batches of ``samplers`` in ``epoch``, one sampler after the other. It can be sharded like one.

    Attributes:
        samplers: The rounds.
        batch_count: The batches of all rounds.
        segment_count: Their segments.
        end_position: The position after the last row, as `EpochSharding` counts it.
    """

    def __init__(self, samplers: Sequence[BatchSampler], epoch: int) -> None:
        self.samplers, self._epoch = samplers, epoch
        self._batch_offsets = compute_offsets(np.array([each.batch_count for each in samplers], np.int64))
        layouts = [each.get_layout(epoch) for each in samplers]
        self.batch_count = int(self._batch_offsets[-1])
        self.segment_count = sum(each.segment_count for each in samplers)
        self._row_stride = max((int(each.rows_per_batch.max()) for each in layouts), default=1)
        self.end_position = self.batch_count * self._row_stride

    def get_layout(self, epoch: int) -> BatchLayout:
        """Return a layout with the buckets of all rounds."""
        return concat_layouts([each.get_layout(self._epoch) for each in self.samplers])

    def get_shapes(self, epoch: int, batch_indices: Ints) -> tuple[Ints, Ints]:
        """Return the row count and the maximum width of each of the ascending ``batch_indices``."""
        shapes = np.empty((2, len(batch_indices)), np.int64)
        for sampler, selected, indices in self._group_by_round(batch_indices):
            shapes[:, selected] = sampler.get_shapes(self._epoch, indices)
        return shapes[0], shapes[1]

    def get_segments(self, epoch: int, ranges: MicroBatchRanges) -> SegmentTable:
        """Return the segments of the micro-batches ``ranges``."""
        arrays: Sequence[Any] = ranges[1:]
        tables = [
            sampler.get_segments(self._epoch, MicroBatchRanges(indices, *(each[selected] for each in arrays)))
            for sampler, selected, indices in self._group_by_round(ranges.batch_index)
        ]
        return tables[0] if len(tables) == 1 else _concat_tables(tables)

    def get_prefixes(self, position: int) -> Iterator[EpochPrefix]:
        """Yield the rows before ``position`` of each round that has any."""
        batch_index, row_count = divmod(position, self._row_stride)
        for sampler, start in zip(self.samplers, self._batch_offsets.tolist(), strict=False):
            if (batch_index, row_count) > (start, 0):
                stop = min((batch_index - start, row_count), (sampler.batch_count, 0))
                yield EpochPrefix(sampler, self._epoch, *stop)

    def _group_by_round(self, batch_indices: Ints) -> Iterator[tuple[BatchSampler, slice, Ints]]:
        """Yield each round's sampler, its part of the ascending ``batch_indices``, and their own indices."""
        bounds = pairwise(np.searchsorted(batch_indices, self._batch_offsets).tolist())
        for sampler, offset, (start, stop) in zip(self.samplers, self._batch_offsets, bounds, strict=False):
            if start < stop:
                yield sampler, slice(start, stop), batch_indices[start:stop] - offset


def _concat_tables(tables: Sequence[SegmentTable]) -> SegmentTable:
    def concat(values: Sequence[Any]) -> Any:
        if isinstance(values[0], dict):
            return {name: concat([each[name] for each in values]) for name in values[0]}
        return None if values[0] is None else np.concatenate(values)

    names = {each.name for each in fields(SegmentTable)} - {"batch_offsets", "loss_range"}
    loss_range = None
    if any(table.loss_range for table in tables):
        ranges = [
            table.loss_range or (table.start * 0, np.max([*table.lengths.values()], 0)) for table in tables
        ]
        loss_range = concat([low for low, _ in ranges]), concat([high for _, high in ranges])
    return SegmentTable(
        batch_offsets=compute_offsets(concat([np.diff(table.batch_offsets) for table in tables])),
        loss_range=loss_range,
        **{name: concat([getattr(table, name) for table in tables]) for name in names},
    )
