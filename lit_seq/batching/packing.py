"""Pack several examples into each row."""

from bisect import bisect_left, insort
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from lit_seq.batching.balanced_order import BalancedRows
from lit_seq.batching.layout import BatchLayout, PackedRows
from lit_seq.batching.length_index import DatasetLengths
from lit_seq.batching.mode_validation import check_option, check_within_max_tokens, normalize_integers
from lit_seq.batching.row_patterns import RowPatterns, ShuffledRows
from lit_seq.batching.sampling import SampleCounts
from lit_seq.batching.segments import ExampleIndex
from lit_seq.core.types import Ints

type _Pattern = tuple[int, int, tuple[tuple[int, int], ...]]
"""Identical rows: their remaining capacity, their number, and their entries as (pool, segment count)."""


@dataclass(frozen=True)
class Packing:
    """Fill fixed-length rows with complete examples by best fit. No example attends to or predicts another.

    Args:
        length: The width of every row. A field's ``overflow`` applies to a longer example.
        max_tokens: The maximum of rows × ``length``, on one device.
        attention: How examples are isolated. "auto" chooses for the ``transformers`` model, and is "mask"
            without one. "mask" makes ``attention_mask`` an additive block-diagonal mask, [rows, 1, length,
            length], and "flex" a ``BlockMask``. "positions" omits it. "varlen" gives one row without padding,
            with the boundaries in ``cu_seq_lens_q``, and equalizes the attention cost of the batches.
        causal: Whether the mask also hides later tokens. None follows the model, or else the objective.
        first_position: The position id of each example's first token. None follows the model, or else the
            tokenizer.

    Raises:
        ValueError: A setting is out of range, or ``length`` exceeds ``max_tokens``.
    """

    length: int = 512
    max_tokens: int = 4096
    _: KW_ONLY
    attention: Literal["auto", "mask", "flex", "positions", "varlen"] = "auto"
    causal: bool | None = None
    first_position: int | None = None

    def __post_init__(self) -> None:
        normalize_integers(self, "length", "max_tokens")
        check_within_max_tokens(self, "length", self.max_tokens)
        check_option(self, "attention", ("auto", "mask", "flex", "positions", "varlen"))
        check_option(self, "causal", (True, False, None))
        normalize_integers(self, "first_position", minimum=0, optional=True)

    def create_index(self, corpus: DatasetLengths, training: bool) -> ExampleIndex:
        """Return the segments of ``corpus``."""
        return ExampleIndex(corpus, self.length)

    def create_layout(self, samples: SampleCounts, training: bool) -> BatchLayout:
        """Return a layout of ``samples`` with a single bucket, and one shuffle pool for each size."""
        stratum_count = self._rows_per_batch if self.attention == "varlen" else 1
        patterns = self._pack_pools(samples.sizes, samples.offsets)
        return self._create_layout(samples.offsets, patterns, ShuffledRows(patterns, stratum_count))

    def create_balanced_layout(self, samples: SampleCounts) -> BatchLayout:
        """Return a layout with one pool for each size in each corpus, whose rows balance the corpora."""
        patterns = self._pack_pools(samples.group_sizes, samples.group_offsets)
        rows = BalancedRows(patterns, samples, self._rows_per_batch)
        return self._create_layout(samples.group_offsets, patterns, rows)

    @property
    def _rows_per_batch(self) -> int:
        return self.max_tokens // self.length

    def _pack_pools(self, sizes: Ints, offsets: Ints) -> RowPatterns:
        rows = _pack_best_fit(sizes, np.diff(offsets), self.length)
        if self.attention == "varlen":
            costs = np.square(sizes).tolist()
            rows.sort(key=lambda pattern: sum(costs[pool] * count for pool, count in pattern[2]))
        _, row_counts, entries = zip(*rows, strict=True)
        return RowPatterns(row_counts, entries)

    def _create_layout(self, pool_offsets: Ints, patterns: RowPatterns, rows: PackedRows) -> BatchLayout:
        return BatchLayout(
            pool_offsets,
            row_counts=patterns.row_counts.sum(keepdims=True),
            rows_per_batch=np.array([self._rows_per_batch]),
            widths=np.array([self.length]),
            has_fixed_widths=True,
            packed_rows=rows,
        )


def _pack_best_fit(sizes: Ints, counts: Ints, length: int) -> list[_Pattern]:
    """Run best-fit decreasing on a histogram. Identical rows are filled together, in constant time."""
    patterns: list[_Pattern] = []
    for pool, (size, remaining) in enumerate(
        zip(np.maximum(sizes, 1).tolist(), counts.tolist(), strict=True)
    ):
        while remaining:
            best_index = bisect_left(patterns, (size,))
            has_fit = best_index < len(patterns)
            capacity, row_count, entries = patterns.pop(best_index) if has_fit else (length, remaining, ())
            per_row = min(capacity // size, remaining)
            filled_count = min(row_count, remaining // per_row)
            if has_fit and filled_count < row_count:
                insort(patterns, (capacity, row_count - filled_count, entries))
            insort(patterns, (capacity - per_row * size, filled_count, (*entries, (pool, per_row))))
            remaining -= filled_count * per_row
    return patterns
