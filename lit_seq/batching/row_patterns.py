"""The rows of a packing as patterns of identical rows, and their shuffled order."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lit_seq.core.types import Ints
from lit_seq.ops.permutation import mark_images, permute
from lit_seq.ops.windows import compute_offsets, concat_ranges, locate_in_groups


class RowPatterns:
    """Patterns of identical rows. An *entry* of a pattern is a pool, and the number of its segments in a row.

    Args:
        row_counts: The rows of each pattern.
        entries: The entries of each pattern.

    Attributes:
        row_counts: [patterns].
        entry_counts: [patterns].
        pools: [entries]: the pool of each entry.
        entry_sizes: [entries]: the segments of each entry in one row.
    """

    def __init__(self, row_counts: Sequence[int], entries: Sequence[Sequence[tuple[int, int]]]) -> None:
        self.row_counts, self.entry_counts = np.array(row_counts), np.array(list(map(len, entries)))
        self.pools, self.entry_sizes = np.array([entry for pattern in entries for entry in pattern]).T
        self._entry_starts = compute_offsets(self.entry_counts)[:-1]
        self._segment_counts = np.add.reduceat(self.entry_sizes, self._entry_starts)

    def get_entries(self, patterns: Ints) -> Ints:
        """Return the concatenated entry indices of ``patterns``."""
        return concat_ranges(self._entry_starts[patterns], self.entry_counts[patterns])

    def get_slots(self, patterns: Ints, entries: Ints, sample_starts: Ints) -> tuple[Ints, Ints, Ints]:
        """Return `PackedRows.get_slots` for rows of ``patterns``, given the first sample of their entries."""
        sizes = self.entry_sizes[entries]
        pools = self.pools[entries].repeat(sizes)
        return self._segment_counts[patterns], pools, concat_ranges(sample_starts, sizes)


class ShuffledRows:
    """`PackedRows` in a random order.

    Args:
        patterns: The rows.
        stratum_count: The rows are cut into this many consecutive ranges, which are shuffled separately and
            interleaved. If they are sorted by cost, each run of this many rows then has about the same cost.
    """

    def __init__(self, patterns: RowPatterns, stratum_count: int) -> None:
        self._patterns, self._row_offsets = patterns, compute_offsets(patterns.row_counts)
        self._stratum_sizes = count_stratum_rows(int(self._row_offsets[-1]), stratum_count)
        self._stratum_starts = compute_offsets(self._stratum_sizes)
        sample_counts = patterns.entry_sizes * patterns.row_counts.repeat(patterns.entry_counts)
        self._sample_starts = assign_samples(patterns.pools, sample_counts)

    def get_slots(self, key: int, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """Return the segment count of each of ``rows``, then each segment's pool and sample index."""
        indices, strata = np.divmod(rows, len(self._stratum_sizes))
        rows = self._stratum_starts[strata] + permute(strata ^ key, self._stratum_sizes[strata], indices)
        patterns, ordinals = locate_in_groups(self._row_offsets, rows)
        entries = self._patterns.get_entries(patterns)
        offsets = ordinals.repeat(self._patterns.entry_counts[patterns]) * self._patterns.entry_sizes[entries]
        return self._patterns.get_slots(patterns, entries, self._sample_starts[entries] + offsets)

    def mark_samples(self, key: int, row_count: int, pool_offsets: Ints) -> NDArray[np.uint8]:
        """Return [samples of all pools]: 1 for each that `get_slots` gives the first ``row_count`` rows."""
        patterns, counts = self._patterns, count_stratum_rows(row_count, len(self._stratum_sizes))
        strata = enumerate(zip(self._stratum_sizes.tolist(), counts.tolist(), strict=True))
        row_marks = np.concatenate([mark_images(index ^ key, size, count) for index, (size, count) in strata])
        marks = np.empty(pool_offsets[-1], np.uint8)
        starts: Ints = pool_offsets[patterns.pools] + self._sample_starts
        bounds = self._row_offsets.tolist()
        entry_patterns: Ints = np.arange(len(patterns.row_counts)).repeat(patterns.entry_counts)
        for pattern, start, size in np.column_stack([entry_patterns, starts, patterns.entry_sizes]).tolist():
            rows = row_marks[bounds[pattern] : bounds[pattern + 1]]
            marks[start : start + size * len(rows)] = rows.repeat(size)
        return marks


def count_stratum_rows(row_count: int, stratum_count: int) -> Ints:
    """Return the rows of each stratum, if row i is from stratum i mod ``stratum_count``."""
    return -((np.arange(stratum_count) - row_count) // stratum_count)


def assign_samples(pools: Ints, counts: Ints) -> Ints:
    """Return the first sample of each entry, which takes the next ``counts[i]`` samples of ``pools[i]``."""
    order = np.argsort(pools.astype(np.min_scalar_type(pools.max())), kind="stable")  # a radix sort
    offsets, pool_starts = compute_offsets(counts[order]), compute_offsets(np.bincount(pools))
    starts = np.empty_like(order)
    first_entries: Ints = pool_starts.take(pools.take(order))
    starts[order] = offsets[:-1] - offsets.take(first_entries)
    return starts
