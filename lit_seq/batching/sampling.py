"""Count an epoch's samples by length, and sample segments from shuffle pools."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from lit_seq.batching.segments import SegmentIndex
from lit_seq.core.types import Ints
from lit_seq.ops.hashing import fold_in
from lit_seq.ops.permutation import PermutedRanges, count_images, permute
from lit_seq.ops.windows import compute_offsets, locate_in_groups


class SampleCounts:
    """The samples of an epoch from all corpora, sorted by descending size. Offsets refer to this order.

    Args:
        indexes: The segments of each corpus.
        totals: The samples of each corpus, at least one per segment. They are distributed evenly.
        by_source: Sort by corpus first. Such an order supports only `count_before`.
        round_up: Round up the number of a corpus's samples before each of its segments, as `FairPoolSampler`
            requires. Otherwise it is rounded down.

    Attributes:
        sizes: The distinct segment sizes, descending.
        offsets: [sizes + 1]: the offset of each size.
        is_banded: Whether the samples of one size are sorted by their shortest field.
        group_sizes: [groups]: the size of each group, which is the segments of one size in one corpus.
        group_sources: [groups]: the corpus of each group.
        group_offsets: [groups + 1]: the offset of each group.
    """

    def __init__(
        self,
        indexes: Sequence[SegmentIndex],
        totals: Sequence[int],
        by_source: bool = False,
        round_up: bool = False,
    ) -> None:
        self.corpus_count = len(indexes)
        self.is_banded = len(indexes) == 1 and indexes[0].is_banded
        sizes = np.concatenate([index.sizes for index in indexes])
        order = np.arange(len(sizes)) if by_source else np.argsort(-sizes, kind="stable")
        groups = [
            _distribute_samples(index.counts, total, round_up)
            for index, total in zip(indexes, totals, strict=True)
        ]
        # The private arrays are [groups].
        self._segment_counts = np.concatenate([index.counts for index in indexes])[order]
        self._sample_counts, *self._rates = np.concatenate(groups, axis=1)[:, order]
        self._repeat_counts = -(-self._sample_counts // self._segment_counts)
        self.group_sizes: Ints = sizes[order]
        self.group_sources = np.repeat(np.arange(len(indexes)), [len(each.sizes) for each in indexes])[order]
        self.group_offsets = compute_offsets(self._sample_counts)
        negated_sizes, first_groups = np.unique(-self.group_sizes, return_index=True)
        self.sizes: Ints = -negated_sizes
        self.offsets: Ints = np.append(self.group_offsets[first_groups], self.group_offsets[-1])

    def find_boundary(self, start: int, limit: int) -> int:
        """Return the last offset up to ``limit`` that starts a new segment, or the first after ``start``."""
        if limit >= self.group_offsets[-1]:
            return int(self.group_offsets[-1])
        group = bisect_right(self.group_offsets, limit) - 1
        group_start = int(self.group_offsets[group])
        numerator, denominator, addend = (int(each[group]) for each in self._rates)
        segment = ((limit - group_start + 1) * denominator - addend - 1) // numerator
        boundary = group_start + (segment * numerator + addend) // denominator
        if boundary > start:
            return boundary
        return group_start + ((segment + 1) * numerator + addend) // denominator

    def get_max_repeats(self, start: int, stop: int) -> int:
        """Return the maximum number of samples of one segment between the offsets ``start`` and ``stop``."""
        groups = slice(bisect_right(self.group_offsets, start) - 1, bisect_left(self.group_offsets, stop))
        return int(self._repeat_counts[groups].max())

    def count_before(self, offsets: Ints, source: int) -> tuple[Ints, Ints]:
        """Return the segment count and sample count of the corpus ``source`` before each of ``offsets``."""
        group, sample_counts = locate_in_groups(self.group_offsets[:-1], offsets)
        numerators, denominators, addends = (each[group] for each in self._rates)
        segment_counts = -_multiply_divide(-sample_counts, denominators, numerators, addends)
        in_corpus = self.group_sources == source
        return (
            compute_offsets(self._segment_counts * in_corpus)[group] + segment_counts * in_corpus[group],
            compute_offsets(self._sample_counts * in_corpus)[group] + sample_counts * in_corpus[group],
        )


def _distribute_samples(segment_counts: Ints, total: int, round_up: bool) -> Ints:
    """Distribute ``total`` samples over groups of ``segment_counts`` segments.

    Returns:
        [4, groups]: the sample count, a numerator, a denominator and an addend. Segment i of a group starts
        at its sample (i × numerator + addend) // denominator.
    """
    segment_offsets = compute_offsets(segment_counts)
    numerator, denominator = np.array(total), segment_offsets[-1:]
    addend = (denominator - 1) * round_up
    offsets = _multiply_divide(segment_offsets, numerator, denominator, addend)
    sample_counts = np.diff(offsets)
    if not round_up:
        return np.stack([sample_counts, sample_counts, segment_counts, np.zeros_like(sample_counts)])
    remainders = (segment_offsets * numerator + addend - offsets * denominator)[:-1]
    return np.stack(np.broadcast_arrays(sample_counts, numerator, denominator, remainders))


class PoolSampler:
    """Sample without replacement from shuffle pools, within which segments are interchangeable.

    Each corpus iterates over its segments of a pool in passes. Each pass has a new order, and passes continue
    across epochs, so a segment repeats only after all the others were sampled.

    Args:
        samples: The sorted samples of an epoch.
        pool_offsets: [pools + 1]: the offset of each pool in ``samples``.
        key: The shuffle key, or None to keep the sorted order.
    """

    def __init__(self, samples: SampleCounts, pool_offsets: Ints, key: int | None) -> None:
        counts = [samples.count_before(pool_offsets, source) for source in range(samples.corpus_count)]
        # The offsets are [corpora, pools + 1], and the other arrays [corpora, pools].
        self.segment_offsets, self._sample_offsets = np.stack(counts, axis=1)
        self._segment_starts = self.segment_offsets[:, :-1].copy()
        self._segment_counts, self._sample_counts = (
            np.diff(self.segment_offsets),
            np.diff(self._sample_offsets),
        )
        self._suffix_sums = self._sample_counts[::-1].cumsum(axis=0)[::-1]
        self._addends = np.zeros_like(self._suffix_sums)
        self._slot_offsets = compute_offsets(self._sample_counts.ravel())
        self._keys = None if key is None else fold_in(np.array([key]), np.arange(self._sample_counts.size))

    @property
    def is_fair(self) -> NDArray[np.bool_]:
        """[corpora]: whether all segments of a corpus are sampled at exactly the same rate."""
        segments, samples = self.segment_offsets, self._sample_offsets
        is_fair: NDArray[np.bool_] = (samples * segments[:, -1:] == segments * samples[:, -1:]).all(axis=1)
        return is_fair

    def sample_segments(self, epoch: int, pools: Ints, samples: Ints) -> tuple[Ints, Ints, Ints]:
        """Return the corpus, segment index and pass index of sample ``samples[i]`` of pool ``pools[i]``."""
        sources, samples = self._interleave_corpora(pools, samples)
        flat_indices, samples = self._locate_in_run(
            epoch, sources * self._sample_counts.shape[1] + pools, samples
        )
        segment_counts = self._segment_counts.take(flat_indices)
        passes, indices = np.divmod(samples, segment_counts)
        if self._keys is not None:
            indices = permute(fold_in(self._keys[flat_indices], passes), segment_counts, indices)
        return sources, self._segment_starts.take(flat_indices) + indices, passes

    def count_samples_before(self, epoch: int) -> Ints:
        """Return [corpora, pools]: the samples of each pool's segments in the epochs before ``epoch``."""
        return cast(Ints, epoch * self._sample_counts)

    def count_draws_before(self, epoch: int) -> NDArray[Any]:
        """Return [segments of all corpora]: how many of `count_samples_before` each segment has."""
        totals = self.count_samples_before(epoch).ravel()
        return count_images(cast(Ints, self._keys), self._segment_counts.ravel(), totals)

    def group_by_corpus(self, values: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Reorder ``values``, which has each pool's samples in turn, by corpus and then by pool.

        This inverts `_interleave_corpora` for a whole pool at once.
        """
        if len(self._sample_counts) == 1:
            return values
        result, offsets = np.empty_like(values), self._slot_offsets[:-1].reshape(self._sample_counts.shape)
        rates = np.stack([offsets, self._sample_counts, self._addends], axis=2).swapaxes(0, 1).tolist()
        for remaining, corpora in zip(
            np.split(values, self._suffix_sums[0].cumsum()[:-1]), rates, strict=True
        ):
            for offset, count, addend in corpora:
                if count == len(remaining):
                    result[offset : offset + count] = remaining
                    break
                if count:
                    total = len(remaining)
                    indices = np.arange(total - addend - 1, (count + 1) * total - addend - 1, total)
                    indices //= count
                    result[offset : offset + count] = remaining.take(indices)
                    remaining = np.delete(remaining, indices)
        return result

    def get_permuted_ranges(self, epoch: int) -> PermutedRanges:
        """Return `sample_segments` as a mapping from the order of `group_by_corpus` to all segments."""
        starts, sizes = self.count_samples_before(epoch).ravel(), self._segment_counts.ravel()
        counts = self.count_samples_before(epoch + 1).ravel() - starts
        ranges = PermutedRanges(
            compute_offsets(counts)[:-1],
            counts,
            starts,
            cast(Ints, self._keys),
            sizes,
            compute_offsets(sizes)[:-1],
        )
        return ranges.select(counts > 0)

    def count_by_corpus(self, pools: Ints, stops: Ints) -> Ints:
        """Return [corpora, n]: each corpus's part of the first ``stops[i]`` samples of pool ``pools[i]``."""
        counts = np.empty((len(self._sample_counts), len(pools)), np.int64)
        for source, totals in enumerate(np.maximum(self._suffix_sums[:, pools], 1)):
            numerators, addends = self._sample_counts[source, pools], self._addends[source, pools]
            counts[source] = _multiply_divide(stops, numerators, totals, addends)
            stops = stops - counts[source]
        return counts

    def _locate_in_run(self, epoch: int, flat_indices: Ints, samples: Ints) -> tuple[Ints, Ints]:
        """Return the flat [corpora, pools] index of each sample, and its index there counted from epoch 0."""
        return flat_indices, epoch * self._sample_counts.take(flat_indices) + samples

    def _interleave_corpora(self, pools: Ints, samples: Ints) -> tuple[Ints, Ints]:
        """Return each sample's corpus and its index there. A corpus's samples are evenly spaced."""
        sources, samples = np.zeros_like(samples), samples.copy()
        for source in range(len(self._sample_counts) - 1):
            pending = np.flatnonzero(sources == source)
            rate = [
                each[source, pools[pending]]
                for each in (self._sample_counts, self._suffix_sums, self._addends)
            ]
            assigned_before = _multiply_divide(samples[pending], *rate)
            is_skipped = _multiply_divide(samples[pending] + 1, *rate) == assigned_before
            samples[pending] = np.where(is_skipped, samples[pending] - assigned_before, assigned_before)
            sources[pending] += is_skipped
        return sources, samples


class FairPoolSampler(PoolSampler):
    """A `PoolSampler` that samples all segments of a corpus at the same rate, even if it is fractional.

    After t samples of a corpus with n segments, its first i segments have had exactly t × i // n of them. The
    number of samples before a pool therefore varies by one between epochs. The layout has room for the larger
    number, and otherwise its spare slot takes a sample of the next pool, whose segments are no longer.

    Args:
        samples: The sorted samples of an epoch, with ``round_up``.
        pool_offsets: [pools + 1]: the offset of each pool in ``samples``.
        key: The shuffle key.
        first_epoch: The sampler of epoch 0, if that is not this one.
    """

    def __init__(
        self,
        samples: SampleCounts,
        pool_offsets: Ints,
        key: int | None,
        first_epoch: PoolSampler | None = None,
    ) -> None:
        super().__init__(samples, pool_offsets, key)
        # With addends of 0, every pool would begin with its last corpus, and so would the epoch.
        hashes = fold_in(np.array([0]), np.arange(self._addends.size).reshape(self._addends.shape))
        self._addends = hashes % np.maximum(self._suffix_sums, 1)
        self._first_totals = self._sample_offsets[:, -1:]
        if first_epoch is None:
            return
        # A corpus continues the pass that epoch 0 began if it has the same pools, and else begins a new one.
        totals, sizes = first_epoch._sample_offsets[:, -1:], self.segment_offsets[:, -1:]
        has_same_pools = np.array_equal(first_epoch.segment_offsets, self.segment_offsets) and np.array_equal(
            first_epoch._sample_offsets, _multiply_divide(self.segment_offsets, totals, sizes)
        )
        self._first_totals = totals if has_same_pools else -(-totals // sizes) * sizes

    def count_samples_before(self, epoch: int) -> Ints:
        totals = self._first_totals + (epoch - 1) * self._sample_offsets[:, -1:]
        return np.diff(_multiply_divide(self.segment_offsets, totals, self.segment_offsets[:, -1:]))

    def _locate_in_run(self, epoch: int, flat_indices: Ints, samples: Ints) -> tuple[Ints, Ints]:
        before = self.count_samples_before(epoch).ravel()
        offsets = compute_offsets(self.count_samples_before(epoch + 1).ravel() - before)
        slots = self._slot_offsets[flat_indices] + samples
        flat_indices, samples = locate_in_groups(offsets, slots)
        return flat_indices, before[flat_indices] + samples


def _multiply_divide(values: Ints, numerator: Ints, denominator: Ints, addend: Ints | int = 0) -> Ints:
    """Return ``(values * numerator + addend) // denominator``, exactly even if the product overflows."""
    estimate: Ints = (values * (numerator / denominator)).astype(np.int64)
    # Both products may wrap around, but their difference is small and therefore correct.
    estimate += (values * numerator + addend - estimate * denominator) // denominator
    return estimate
