"""Reorder each shuffle pool so that the rows of a batch have distinct values."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lit_seq.batching.assignment import assign_batches, find_assignment
from lit_seq.batching.layout import BatchLayout
from lit_seq.batching.sampling import PoolSampler
from lit_seq.core.types import Ints
from lit_seq.ops.hashing import fold_in
from lit_seq.ops.windows import compute_offsets

_logger = logging.getLogger("lit_seq")
_WARNING_RATIO = 1.25  # of the batch counts with and without the constraint


class UniqueSampler:
    """A `PoolSampler` whose batches repeat no value. It plans a complete epoch on first use.

    The plan for epoch 0 fixes each pool's number of batches. It is also the fallback for an epoch whose own
    search fails, so that every epoch has a plan that depends only on its index.

    Args:
        pools: Provides the samples of each epoch.
        layout: A layout with one bucket for each pool.
        get_values: Returns the value ids [samples, columns] for arrays of corpora and segment indices.
        key: The shuffle key.

    Attributes:
        layout: The new layout. A pool has up to two buckets, whose batches differ in size by one row.
    """

    def __init__(
        self, pools: PoolSampler, layout: BatchLayout, get_values: Callable[[Ints, Ints], Ints], key: int
    ) -> None:
        self._pools, self._get_values, self._key = pools, get_values, np.array([key])
        self._pool_sizes = layout.row_counts
        self._reference = [
            find_assignment(self._sample_pool(0, pool)[1], count, self._get_key(0, pool))
            for pool, count in enumerate(layout.batch_counts.tolist())
        ]
        batch_counts = np.array([count for count, _ in self._reference])
        self.layout = _balance_layout(layout, batch_counts)
        self._bucket_offsets = compute_offsets(self.layout.row_counts)
        self._cached_plan: tuple[int, Ints] | None = None
        batch_count, min_batch_count = (
            counts.sum() * layout.batches_per_gather for counts in (batch_counts, layout.batch_counts)
        )
        if batch_count > _WARNING_RATIO * min_batch_count:
            _logger.warning(
                f"`Buckets.unique_by` needs {batch_count:,} batches instead of {min_batch_count:,}, "
                f"with {layout.row_counts.sum() / batch_count:.1f} rows on average, because the rows that "
                "share a value must be in different batches."
            )

    def sample_segments(self, epoch: int, buckets: Ints, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """Return the corpus, segment index and pass index of row ``rows[i]`` of bucket ``buckets[i]``."""
        cached = self._cached_plan
        if cached is None or cached[0] != epoch:
            plans = [self._plan_pool(epoch, pool) for pool in range(len(self._pool_sizes))]
            self._cached_plan = cached = epoch, np.concatenate(plans, axis=1)
        sources, indices, passes = cached[1].take(self._bucket_offsets[buckets] + rows, axis=1)
        return sources, indices, passes

    def _plan_pool(self, epoch: int, pool: int) -> Ints:
        """Return [3, samples]: the results of `sample_segments` for the rows of ``pool``."""
        batch_count, reference_order = self._reference[pool]
        samples, values = self._sample_pool(epoch, pool)
        if epoch == 0:
            return samples[:, reference_order]
        key = self._get_key(epoch, pool)
        if (order := assign_batches(values, batch_count, key)) is None:
            # An oversampled corpus has other samples in each epoch, which may need more batches.
            samples, values = self._sample_pool(0, pool)
            samples[2] -= epoch * (samples[2].max() + 1)  # unused pass indices give the transforms new keys
            order = assign_batches(values, batch_count, key)
        return samples[:, reference_order if order is None else order]

    def _sample_pool(self, epoch: int, pool: int) -> tuple[Ints, Ints]:
        size = self._pool_sizes[pool]
        samples = np.stack(self._pools.sample_segments(epoch, np.full(size, pool), np.arange(size)))
        return samples, self._get_values(samples[0], samples[1])

    def _get_key(self, epoch: int, pool: int) -> Ints:
        return fold_in(fold_in(self._key, int(epoch)), pool)


def _balance_layout(layout: BatchLayout, batch_counts: Ints) -> BatchLayout:
    """Return a layout that divides each bucket of ``layout`` evenly into ``batch_counts`` batches."""
    size, larger_count = np.divmod(layout.row_counts, batch_counts)
    rows_per_batch = np.stack([size + 1, size], axis=1)
    row_counts = rows_per_batch * np.stack([larger_count, batch_counts - larger_count], axis=1)
    is_used = row_counts > 0
    pools, padded_counts = np.nonzero(is_used)[0], layout.padded_row_counts
    return replace(
        layout,
        row_counts=row_counts[is_used],
        rows_per_batch=rows_per_batch[is_used],
        widths=layout.widths[pools],
        padded_row_counts=None if padded_counts is None else padded_counts[pools],
    )
