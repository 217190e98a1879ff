"""Plan an epoch from the length histograms of the corpora: its layout, its pools and its batch order."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from lit_seq.batching.balanced_order import BalancedBatchOrder
from lit_seq.batching.batch_order import BatchOrder
from lit_seq.batching.buckets import Buckets, BucketShapes
from lit_seq.batching.layout import BatchLayout
from lit_seq.batching.packing import Packing
from lit_seq.batching.sampling import FairPoolSampler, PoolSampler, SampleCounts
from lit_seq.batching.segments import SegmentIndex
from lit_seq.batching.unique_sampler import UniqueSampler
from lit_seq.batching.windows import Windows
from lit_seq.core.types import Ints
from lit_seq.ops.hashing import hash_to_key
from lit_seq.ops.windows import compute_offsets, locate_in_groups

_logger = logging.getLogger("lit_seq")

type Batching = Buckets | Packing | Windows

type SampleOrder = Literal[
    "fixed_counts",  # Every epoch has the same samples of each pool, as in release 0.1.
    "fair",  # Epoch 0 is the same, and later ones sample all segments of a corpus at the same rate.
    "balanced",  # All epochs do so, and consecutive batches have the token fractions of the epoch.
]


class EpochPlan(NamedTuple):
    """The slots of an epoch, and the samplers that fill them."""

    layout: BatchLayout
    pools: PoolSampler
    """The samples of each pool of the layout."""
    rows: PoolSampler | UniqueSampler
    """The samples of each bucket: ``pools``, unless they are regrouped for `Buckets.unique_by`."""

    @property
    def batch_count(self) -> int:
        """The device batches of the epoch."""
        return int(self.layout.batch_counts.sum()) * self.layout.batches_per_gather


@dataclass(frozen=True, eq=False)
class EpochPlanner:
    """Plans epochs that all have the same number of batches. It reads only the histogram of each index.

    The strings passed to `hash_to_key` seed the order, so a change would alter resumed runs.

    Attributes:
        indexes: The segments of each corpus.
        sample_counts: The samples of each corpus in epoch 0.
        batching: The batching mode.
        seed: Determines the order. With None, the segments are not shuffled, as for evaluation.
        order: How the samples are distributed and ordered.
        get_values: Returns the value ids that the rows of a batch must not share, if there are any.
        shapes: Those of `Buckets`, if they are not to follow from ``indexes`` and ``sample_counts``.
    """

    indexes: Sequence[SegmentIndex]
    sample_counts: Sequence[int]
    batching: Batching
    seed: int | None
    order: SampleOrder
    get_values: Callable[[Ints, Ints], Ints] | None = None
    shapes: BucketShapes | None = None

    @property
    def replans_later_epochs(self) -> bool:
        """Whether the epochs from 1 differ from those of the order "fixed_counts" to make repeats fair."""
        return self.order == "fair" and not self._first_plan.pools.is_fair.all()

    def get_plan(self, epoch: int) -> EpochPlan:
        """Return the plan of ``epoch``.

        Raises:
            ValueError: A device batch would have no row.
        """
        return self._later_plan if epoch else self._first_plan

    def create_order(self, epoch: int) -> BatchOrder:
        """Return the order of the batches of ``epoch``."""
        plan, key = self.get_plan(epoch), hash_to_key(self.seed or 0, "order", epoch)
        if self.order == "balanced" and not plan.layout.packed_rows:
            count_tokens = partial(_count_batch_tokens, plan, self._compute_mean_sizes(plan.pools))
            return BalancedBatchOrder(plan.layout.batch_counts, key, count_tokens)
        pass_count = int((self.sample_counts // self._segment_counts).max())
        return BatchOrder(plan.layout.batch_counts, key, pass_count)

    @cached_property
    def _segment_counts(self) -> Ints:
        return np.array([index.counts.sum() for index in self.indexes])

    @cached_property
    def _bucket_shapes(self) -> BucketShapes:
        mode = cast(Buckets, self.batching)
        return self.shapes or compute_bucket_shapes(mode, self.indexes, self.sample_counts, self.order)

    @cached_property
    def _first_plan(self) -> EpochPlan:
        return self._create_plan(self.sample_counts, is_fair=self.order == "balanced")

    @cached_property
    def _later_plan(self) -> EpochPlan:
        """The plan of the epochs from 1.

        Epoch 0 rounds each length's samples down, so its layout has no slot for an additional repeat of the
        longest segment. A layout that has one may need another number of batches, so the sample counts of the
        affected corpora are adjusted by as little as makes the numbers equal.
        """
        first = self._first_plan
        if not self.replans_later_epochs:
            return first
        for sample_counts in self._iterate_nearby_counts(~first.pools.is_fair):
            with suppress(ValueError):
                plan = self._create_plan(sample_counts, is_fair=True, first_epoch=first.pools)
                if isinstance(self.batching, Buckets) and not self.get_values:
                    missing_count = first.layout.batch_counts.sum() - plan.layout.batch_counts.sum()
                    plan = plan._replace(layout=plan.layout.add_batches(int(missing_count)))
                    plan.layout.check_gather_rows()
                if plan.batch_count == first.batch_count:
                    return plan
        _logger.warning(
            "The mixture has no layout with equal repeats and the same number of batches, so examples of a "
            'rare length repeat more or less often than others. Use `Mixture(unit="tokens")`.'
        )
        return first

    def _iterate_nearby_counts(self, is_adjustable: NDArray[np.bool_]) -> Iterator[list[int]]:
        """Yield sample counts by ascending distance, first within the same whole numbers of passes."""
        counts, sizes = np.array(self.sample_counts), self._segment_counts
        same_passes, seen = (counts // sizes * sizes, -(-counts // sizes) * sizes), []
        # The corpora change in turn, so that the number of batches changes in small steps.
        turns, turn_count = is_adjustable.cumsum() - 1, int(is_adjustable.sum())
        # The first, coarse search nearly always succeeds.
        for growth_divisor, (lowest, highest) in ((2, same_passes), (16, (sizes, 2 * counts))):
            distance = 0
            while distance <= turn_count * (highest - lowest)[is_adjustable].max():
                for change in (-distance, distance):
                    changed: Ints = counts + (change + turns) // turn_count * is_adjustable
                    candidate: list[int] = changed.clip(lowest, highest).tolist()
                    if candidate not in seen:
                        seen.append(candidate)
                        yield candidate
                distance += 1 + distance // growth_divisor

    def _create_plan(
        self, sample_counts: Sequence[int], is_fair: bool, first_epoch: PoolSampler | None = None
    ) -> EpochPlan:
        batching, training = self.batching, self.seed is not None
        by_source = isinstance(batching, Buckets) and batching.by_source
        samples = SampleCounts(self.indexes, sample_counts, by_source, round_up=is_fair)
        if isinstance(batching, Buckets):
            groups = batching.group_samples(self.indexes, sample_counts, is_fair)
            layout = batching.create_layout(groups, self._bucket_shapes, training)
        elif isinstance(batching, Packing) and self.order == "balanced":
            layout = batching.create_balanced_layout(samples)
        else:
            layout = batching.create_layout(samples, training)
        key = None if self.seed is None else hash_to_key(self.seed, "pools")
        pools = (
            FairPoolSampler(samples, layout.pool_offsets, key, first_epoch)
            if is_fair
            else PoolSampler(samples, layout.pool_offsets, key)
        )
        plan = EpochPlan(layout, pools, pools)
        if self.get_values:
            rows = UniqueSampler(pools, layout, self.get_values, hash_to_key(self.seed or 0, "unique"))
            plan = EpochPlan(rows.layout, pools, rows)
        plan.layout.check_gather_rows()
        return plan

    def _compute_mean_sizes(self, pools: PoolSampler) -> Ints:
        """Return [corpora, pools]: the mean size of a corpus's segments in a pool."""
        totals = []
        for index, offsets in zip(self.indexes, pools.segment_offsets, strict=True):
            groups, counts = locate_in_groups(compute_offsets(index.counts)[:-1], offsets)
            totals.append(compute_offsets(index.sizes * index.counts)[groups] + index.sizes[groups] * counts)
        counts = np.maximum(np.diff(pools.segment_offsets), 1)
        mean_sizes: Ints = (np.diff(totals) + counts // 2) // counts
        return mean_sizes


def compute_bucket_shapes(
    batching: Buckets, indexes: Sequence[SegmentIndex], sample_counts: Sequence[int], order: SampleOrder
) -> BucketShapes:
    """Return the shapes of epoch 0 of an `EpochPlanner` with these attributes."""
    return batching.compute_shapes(batching.group_samples(indexes, sample_counts, order == "balanced"))


def _count_batch_tokens(plan: EpochPlan, mean_sizes: Ints, buckets: Ints, ordinals: Ints) -> Ints:
    """Return [batches, corpora]: the expected tokens of batch ``ordinals[i]`` of bucket ``buckets[i]``."""
    layout = plan.layout
    full_counts: Ints = layout.rows_per_batch.take(buckets)
    first_rows: Ints = ordinals * full_counts
    remaining_counts: Ints = layout.row_counts.take(buckets) - first_rows
    row_counts = np.minimum(full_counts, remaining_counts)
    pools, starts = locate_in_groups(
        layout.pool_offsets, compute_offsets(layout.row_counts)[buckets] + first_rows
    )
    counts = plan.pools.count_by_corpus(pools, starts + row_counts) - plan.pools.count_by_corpus(
        pools, starts
    )
    return (counts * mean_sizes[:, pools]).T
