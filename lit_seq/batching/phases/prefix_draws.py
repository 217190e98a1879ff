"""Count the draws of each segment in the first rows of an epoch, much faster than by sampling them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_seq.batching.batch_sampler import BatchSampler
from lit_seq.batching.phases.draw_counts import Counts, add_counts, iterate_chunks
from lit_seq.batching.row_patterns import ShuffledRows
from lit_seq.batching.sampling import PoolSampler
from lit_seq.core.types import Ints
from lit_seq.ops.permutation import PermutedRanges
from lit_seq.ops.windows import compute_offsets, concat_ranges, locate_in_groups

_SEGMENTS_PER_CHUNK = 2**16
_BATCHES_PER_CHUNK = 2**14
_MIN_BULK_FRACTION = 0.1  # of the epoch's samples; fewer are permuted one by one


class EpochPrefix(NamedTuple):
    """The first ``batch_count`` batches of ``sampler`` in ``epoch``, and ``row_count`` rows of the next."""

    sampler: BatchSampler
    epoch: int
    batch_count: int
    row_count: int

    def count_draws(self) -> list[Counts]:
        """Return [segments] for each corpus: how often the prefix contains each segment."""
        counts, offsets = self._create_counts()
        if marked := self._mark_samples():
            marked[0].add_values(marked[1], counts)
        else:
            rows = self.sampler.planner.get_plan(self.epoch).rows
            for pools, samples in self._iterate_samples():
                sources, indices, _ = rows.sample_segments(self.epoch, pools, samples)
                np.add.at(counts, offsets[sources] + indices, counts.dtype.type(1))
        return np.split(counts, offsets[1:-1])

    def count_tokens(self) -> int:
        """Return the sum of ``meta["tokens"]`` over the prefix."""
        indexes, total = self.sampler.planner.indexes, 0
        if all(index.has_exact_sizes for index in indexes) and (marked := self._mark_samples()):
            return self._sum_sizes(*marked)
        for source, (index, counts) in enumerate(zip(indexes, self.count_draws(), strict=True)):
            if index.has_exact_sizes:
                total += _sum_by_group(counts, index.counts, index.sizes)
                continue
            for chunk in iterate_chunks(len(counts)):
                drawn = chunk.start + np.flatnonzero(counts[chunk])
                total += int(self.sampler.get_token_counts(source, drawn) @ counts[drawn].astype(np.int64))
        return total

    def _create_counts(self) -> tuple[Counts, Ints]:
        """Return a zero for each segment of all corpora, and [corpora + 1]: the offset of each corpus."""
        sampler = self.sampler
        offsets = compute_offsets(np.array(sampler.dataset_sizes))
        # A pool's rounding may add a few draws to the mean.
        maximum = 2 * max(np.floor_divide(sampler.sample_counts, sampler.dataset_sizes)) + 4
        return np.zeros(offsets[-1], np.min_scalar_type(maximum)), offsets

    def _mark_samples(self) -> tuple[PermutedRanges, NDArray[np.uint8]] | None:
        """Return the epoch's mapping to segments, and 1 for each of its inputs that is in the prefix.

        The result is None where sampling the prefix is faster, or the only way.
        """
        layout, _, rows = self.sampler.planner.get_plan(self.epoch)
        if (
            not isinstance(rows, PoolSampler)
            or self.batch_count < _MIN_BULK_FRACTION * self.sampler.batch_count
        ):
            return None
        if self.batch_count == self.sampler.batch_count:
            is_drawn = np.ones(layout.pool_offsets[-1], np.uint8)
        elif layout.packed_rows is None:  # a batch is a range of its pool's samples
            is_drawn = np.zeros(layout.pool_offsets[-1], np.uint8)
            for buckets, first_rows, row_counts in self._iterate_batches():
                starts = layout.pool_offsets[buckets] + first_rows
                for start, stop in zip(starts.tolist(), (starts + row_counts).tolist(), strict=True):
                    is_drawn[start:stop] = 1
        elif isinstance(layout.packed_rows, ShuffledRows):  # its batches are consecutive rows
            row_count = self.batch_count * int(layout.rows_per_batch[0]) + self.row_count
            key = self.sampler.get_row_key(self.epoch)
            is_drawn = layout.packed_rows.mark_samples(key, row_count, layout.pool_offsets)
        else:
            is_drawn = np.zeros(layout.pool_offsets[-1], np.uint8)
            for pools, samples in self._iterate_samples():
                is_drawn[layout.pool_offsets.take(pools) + samples] = 1
        return rows.get_permuted_ranges(self.epoch), rows.group_by_corpus(is_drawn)

    def _sum_sizes(self, ranges: PermutedRanges, is_drawn: NDArray[np.uint8]) -> int:
        """Return the total size of the marked samples. A pool of one size needs no permutation for that."""
        indexes = self.sampler.planner.indexes
        sizes, group_counts = (
            np.concatenate([getattr(each, name) for each in indexes]) for name in ("sizes", "counts")
        )
        first, last = (
            locate_in_groups(compute_offsets(group_counts), segments)[0]
            for segments in (ranges.output_offsets, ranges.output_offsets + ranges.sizes - 1)
        )
        counts, _ = self._create_counts()
        ranges.select(first != last).add_values(is_drawn, counts)
        uniform_sizes = sizes[first] * (first == last)
        return _sum_by_group(is_drawn, ranges.counts, uniform_sizes) + _sum_by_group(
            counts, group_counts, sizes
        )

    def _iterate_batches(self) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Yield the bucket, first row and row count of each batch of the prefix, in chunks."""
        sampler, total_count = self.sampler, self.batch_count + (self.row_count > 0)
        for start in range(0, total_count, _BATCHES_PER_CHUNK):
            indices = np.arange(start, min(start + _BATCHES_PER_CHUNK, total_count))
            buckets, first_rows, row_counts = sampler.locate_batches(self.epoch, indices)
            yield buckets, first_rows, np.where(indices == self.batch_count, self.row_count, row_counts)

    def _iterate_samples(self) -> Iterator[tuple[Ints, Ints]]:
        """Yield the pool and the sample index of each segment of the prefix, in chunks."""
        sampler = self.sampler
        chunk_size = max(_SEGMENTS_PER_CHUNK * sampler.batch_count // sampler.segment_count, 1)
        for buckets, first_rows, row_counts in self._iterate_batches():
            for first in range(0, len(buckets), chunk_size):
                chunk = slice(first, first + chunk_size)
                rows = concat_ranges(first_rows[chunk], row_counts[chunk])
                yield sampler.get_slots(self.epoch, buckets[chunk].repeat(row_counts[chunk]), rows)[1:]


def count_earlier_draws(sampler: BatchSampler, epoch: int) -> list[Counts]:
    """Return [segments] for each corpus: how often the epochs before ``epoch`` contain each segment."""
    first, later = (sampler.planner.get_plan(each).pools for each in (0, epoch))
    counts = later.count_draws_before(epoch)
    if later is not first:
        counts = add_counts(counts - later.count_draws_before(1), first.count_draws_before(1))
    return np.split(counts, np.cumsum(sampler.dataset_sizes[:-1], dtype=np.int64))


def _sum_by_group(counts: Counts, group_lengths: Ints, weights: Ints) -> int:
    """Return the sum of ``counts``, with each of its consecutive groups multiplied by its weight."""
    groups = np.split(counts, group_lengths.cumsum()[:-1])
    return sum(weight * int(group.sum()) for weight, group in zip(weights.tolist(), groups, strict=True))
