"""Divide an epoch's batches into complete optimizer steps."""

import heapq
import math
from bisect import bisect_left
from typing import Protocol

import numpy as np

from lit_seq.batching.batch_sampler import MicroBatchRanges, SegmentTable
from lit_seq.batching.layout import BatchLayout
from lit_seq.core.types import Ints
from lit_seq.ops.windows import concat_ranges


class ShardableSampler(Protocol):
    """What sharding needs of a `BatchSampler`."""

    batch_count: int
    segment_count: int

    def get_layout(self, epoch: int) -> BatchLayout: ...

    def get_shapes(self, epoch: int, batch_indices: Ints) -> tuple[Ints, Ints]: ...

    def get_segments(self, epoch: int, ranges: MicroBatchRanges) -> SegmentTable: ...


class EpochSharding:
    """The remainder of an epoch as ``step_count`` steps of ``batches_per_step`` micro-batches each.

    A micro-batch is a complete batch, except near the end, where batches are split by rows until the last
    step is complete. Dummy batches come last, and only if no batch can be split further. With
    ``batches_per_gather`` none is split, because the ranks would then gather parts of unrelated batches.

    A *position* identifies a row of the epoch. Positions ascend from 0 and are the same in every sharding.

    Args:
        sampler: The batches of the split.
        epoch: The zero-based epoch.
        batches_per_step: The world size × the accumulated batches. Only this product affects the result.
        start_position: The position of the first row to shard.
    """

    def __init__(
        self, sampler: ShardableSampler, epoch: int, batches_per_step: int, start_position: int = 0
    ) -> None:
        self._sampler, self.start_position = sampler, start_position
        self.epoch, self.batches_per_step = int(epoch), int(batches_per_step)
        layout = sampler.get_layout(self.epoch)
        self._row_stride, self._row_count = int(layout.rows_per_batch.max()), int(layout.row_counts.sum())
        self._end_position = sampler.batch_count * self._row_stride
        self._first_batch, self._first_row = divmod(start_position, self._row_stride)
        # After a change of the world size, a start within a gather is completed by dummy batches.
        self._batches_per_gather = layout.batches_per_gather
        alignment = math.gcd(layout.batches_per_gather, batches_per_step)
        self._gap_start, self._gap_size = -self._first_batch % alignment, self._first_batch % alignment
        batch_count = sampler.batch_count - self._first_batch + self._gap_size
        self.step_count = -(-batch_count // batches_per_step)
        self._tail = self._split_tail(batch_count, -batch_count % batches_per_step)
        self._tail_start = self.step_count * batches_per_step - len(self._tail.batch_index)

    def get_micro_batches(self, indices: Ints) -> MicroBatchRanges:
        """Return the micro-batches at the ascending ``indices``. Step s starts at s × batches_per_step."""
        head_count = np.searchsorted(indices, self._tail_start)
        head, tail_indices = self._get_batches(indices[:head_count]), indices[head_count:] - self._tail_start
        return MicroBatchRanges(
            *(np.append(a, b[tail_indices]) for a, b in zip(head, self._tail, strict=True))
        )

    def get_positions(self, ranges: MicroBatchRanges) -> Ints:
        """Return the position of each micro-batch's first row, or the epoch's end for a dummy batch."""
        positions = ranges.batch_index * self._row_stride + ranges.first_row
        return np.where(ranges.is_dummy, self._end_position, positions)

    def get_step_position(self, step: int) -> int:
        """Return the position at which ``step`` starts, or the epoch's end after the last step."""
        if step >= self.step_count:
            return self._end_position
        return int(self.get_positions(self.get_micro_batches(np.array([step * self.batches_per_step])))[0])

    def find_step(self, position: int) -> int:
        """Return the step that starts at ``position``."""
        return bisect_left(range(self.step_count), position, key=self.get_step_position)

    def _get_batches(self, indices: Ints) -> MicroBatchRanges:
        """Return the unsplit batches at ``indices``, counted from ``start_position``."""
        is_dummy = (self._gap_start <= indices) & (indices < self._gap_start + self._gap_size)
        batch_indices = (
            self._first_batch + indices - np.clip(indices + 1 - self._gap_start, 0, self._gap_size)
        )
        first_rows = self._first_row * (indices == 0)
        row_counts, _ = self._sampler.get_shapes(self.epoch, batch_indices)
        return MicroBatchRanges(
            batch_indices, first_rows, np.where(is_dummy, 1, row_counts - first_rows), is_dummy
        )

    def _split_tail(self, batch_count: int, missing_count: int) -> MicroBatchRanges:
        """Return the last batches, with ``missing_count`` more micro-batches from splits or dummy batches."""
        tail_count = batch_count % self.batches_per_step
        tail = self._get_batches(np.arange(batch_count - tail_count, batch_count))
        max_splits = missing_count if self._batches_per_gather == 1 else 0
        split_count = min(max_splits, self._row_count - self._sampler.batch_count)
        while (tail.row_count - 1).sum() < split_count and tail_count < batch_count:
            tail_count = min(2 * tail_count + self.batches_per_step, batch_count)
            tail = self._get_batches(np.arange(batch_count - tail_count, batch_count))
        _, widths = self._sampler.get_shapes(self.epoch, tail.batch_index)
        counts = _allocate_splits(tail.row_count, widths, max_splits)
        parts = concat_ranges(0, counts)
        batch_indices, first_rows, row_counts, part_counts = (a.repeat(counts) for a in (*tail[:3], counts))
        starts, stops = row_counts * parts // part_counts, row_counts * (parts + 1) // part_counts
        # A dummy batch copies one row of the last real micro-batch.
        indices = np.arange(tail_count + missing_count)
        is_dummy, indices = indices >= len(parts), np.minimum(indices, len(parts) - 1)
        is_dummy |= np.repeat(tail.is_dummy, counts)[indices]
        row_counts = np.where(is_dummy, 1, (stops - starts)[indices])
        return MicroBatchRanges(batch_indices[indices], (first_rows + starts)[indices], row_counts, is_dummy)


def _allocate_splits(row_counts: Ints, widths: Ints, split_count: int) -> Ints:
    """Return each batch's number of parts. Each split goes to the batch whose parts have the most tokens."""
    part_counts, token_counts = np.ones_like(row_counts), row_counts * widths
    candidates = np.flatnonzero(row_counts > 1)[::-1][:split_count].tolist()
    heap = [(-float(token_counts[index]), -index) for index in candidates]
    heapq.heapify(heap)
    for _ in range(split_count):
        if not heap:
            break
        index = -heapq.heappop(heap)[1]
        part_counts[index] += 1
        if part_counts[index] < row_counts[index]:
            heapq.heappush(heap, (-float(token_counts[index] / part_counts[index]), -index))
    return part_counts
