"""Order the batches of a mixture so that any consecutive ones have the token fractions of the epoch.

Examples are batched by length, so a batch is often from one corpus. In a random order, the fractions of 100
such batches would be off by about 5 points. All arithmetic is on integers, so that the order is portable.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from lit_seq.batching.batch_order import MAX_BLOCK_SIZE, BatchOrder, BlockPartition
from lit_seq.batching.row_patterns import RowPatterns, assign_samples, count_stratum_rows
from lit_seq.batching.sampling import SampleCounts
from lit_seq.core.types import Ints
from lit_seq.ops.hashing import fold_in, top_bits
from lit_seq.ops.windows import compute_offsets, concat_ranges

_FRACTION_BITS = 20
_EXHAUSTED = 2**62


class BalancedBatchOrder(BatchOrder):
    """A `BatchOrder` that balances the corpora. The order within a bucket is only approximately preserved.

    Args:
        batch_counts: [buckets]: the batches of each bucket.
        key: The shuffle key.
        count_tokens: Returns [batches, corpora]: the tokens of batches, given their buckets and ordinals.
    """

    def __init__(self, batch_counts: Ints, key: int, count_tokens: Callable[[Ints, Ints], Ints]) -> None:
        super().__init__(batch_counts, key, pass_count=1)
        self._count_tokens = count_tokens

    def _shuffle_block(self, block: int) -> Ints:
        starts, counts = self._blocks.get_ranges(block)
        batches = np.stack([np.repeat(np.arange(len(counts)), counts), concat_ranges(starts, counts)])
        batches = batches[:, np.argsort(_space_evenly(counts, fold_in(self._key, block)), kind="stable")]
        return batches[:, _balance_corpora(self._count_tokens(*batches))]


class BalancedRows:
    """`PackedRows` that balance the corpora, and take the samples of each pool in order.

    Each run of ``rows_per_batch`` rows has one row from each of as many consecutive ranges of the patterns.
    If the patterns are sorted by cost, the batches therefore have about the same cost.

    Args:
        patterns: The rows.
        samples: The samples, of which each group is a pool.
        rows_per_batch: The rows of a full batch.
    """

    def __init__(self, patterns: RowPatterns, samples: SampleCounts, rows_per_batch: int) -> None:
        self._patterns, self._rows_per_batch = patterns, rows_per_batch
        self._pool_count = len(samples.group_sizes)
        self._entry_patterns = np.repeat(np.arange(len(patterns.row_counts)), patterns.entry_counts)
        self._token_counts = np.zeros((len(patterns.row_counts), samples.corpus_count), np.int64)
        np.add.at(
            self._token_counts,
            (self._entry_patterns, samples.group_sources[patterns.pools]),
            patterns.entry_sizes * samples.group_sizes[patterns.pools],
        )
        self._get_partition = lru_cache(maxsize=2)(self._create_partition)
        self._get_block = lru_cache(maxsize=2)(self._shuffle_block)

    def get_slots(self, key: int, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """Return the segment count of each of ``rows``, then each segment's pool and sample index."""
        pattern_parts, start_parts = [], []
        for block, offsets in self._get_partition(key).split_by_block(rows):
            patterns, entry_offsets, sample_starts = self._get_block(key, block)
            pattern_parts.append(patterns[offsets])
            entry_counts = self._patterns.entry_counts[patterns[offsets]]
            start_parts.append(sample_starts[concat_ranges(entry_offsets[offsets], entry_counts)])
        patterns = np.concatenate(pattern_parts)
        return self._patterns.get_slots(
            patterns, self._patterns.get_entries(patterns), np.concatenate(start_parts)
        )

    def _create_partition(self, key: int) -> BlockPartition:
        row_counts = self._patterns.row_counts
        block_count = -(-int(row_counts.sum()) // (MAX_BLOCK_SIZE * self._rows_per_batch))
        return BlockPartition(row_counts, np.array([key]), block_count)

    def _shuffle_block(self, key: int, block: int) -> tuple[Ints, Ints, Ints]:
        """Return the pattern of each row, the offset of each row's entries, and each entry's first sample."""
        pools, entry_sizes = self._patterns.pools, self._patterns.entry_sizes
        previous_rows, row_counts = self._get_partition(key).get_ranges(block)
        previous_samples = np.zeros(self._pool_count, np.int64)
        np.add.at(previous_samples, pools, entry_sizes * previous_rows[self._entry_patterns])
        patterns = self._order_rows(row_counts, fold_in(np.array([key]), block))
        entries = self._patterns.get_entries(patterns)
        sample_starts = previous_samples[pools[entries]] + assign_samples(
            pools[entries], entry_sizes[entries]
        )
        return patterns, compute_offsets(self._patterns.entry_counts[patterns]), sample_starts

    def _order_rows(self, counts: Ints, key: Ints) -> Ints:
        """Return the pattern of each row of a block that has ``counts`` rows of each pattern."""
        width, row_count = self._rows_per_batch, int(counts.sum())
        stratum_sizes = count_stratum_rows(row_count, width)
        strata = np.repeat(np.arange(width), stratum_sizes)
        run_counts = np.diff(np.union1d(compute_offsets(counts), compute_offsets(stratum_sizes)))
        order = np.argsort((strata << _FRACTION_BITS) + _space_evenly(run_counts, key), kind="stable")
        patterns = np.empty(row_count, np.int64)
        patterns[concat_ranges(0, stratum_sizes) * width + strata] = np.repeat(
            np.arange(len(counts)), counts
        )[order]
        batches = patterns[: row_count - row_count % width].reshape(-1, width)
        batches[:] = batches[_balance_corpora(self._token_counts[batches].sum(axis=1))]
        return patterns


def _space_evenly(counts: Ints, key: Ints) -> Ints:
    """Return a fixed-point sort key for each item of each group: item i of n is in [i / n, (i + 1) / n)."""
    ordinals = concat_ranges(0, counts)
    jitter = top_bits(fold_in(key, np.arange(len(ordinals))), _FRACTION_BITS)
    return ((ordinals << _FRACTION_BITS) + jitter) // counts.repeat(counts)


def _balance_corpora(token_counts: Ints) -> Ints:
    """Return an order of the batches in which every prefix has nearly the token fractions of all of them.

    Each batch joins the queue of the corpus of which it has the largest surplus. The next batch is taken from
    the queue of the corpus with the largest deficit so far.

    Args:
        token_counts: [batches, corpora].
    """
    totals = token_counts.sum(axis=0)
    surpluses = token_counts * totals.sum() - token_counts.sum(axis=1, keepdims=True) * totals
    corpora = surpluses.argmax(axis=1)
    queues = [np.flatnonzero(corpora == corpus)[::-1].tolist() for corpus in range(len(totals))]
    balances, order = np.array([0 if queue else _EXHAUSTED for queue in queues]), []
    for _ in range(len(surpluses)):
        corpus = balances.argmin()
        order.append(batch := queues[corpus].pop())
        balances += surpluses[batch]
        if not queues[corpus]:
            balances[corpus] = _EXHAUSTED
    return np.array(order, np.int64)
