"""Batch examples of similar length."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Final, Literal, NamedTuple

import numpy as np

from lit_seq.batching.layout import BatchLayout, concat_layouts, round_up
from lit_seq.batching.length_index import DatasetLengths
from lit_seq.batching.mode_validation import (
    check_option,
    check_within_max_tokens,
    normalize_integers,
    normalize_names,
)
from lit_seq.batching.sampling import SampleCounts
from lit_seq.batching.segments import ExampleIndex, SegmentIndex
from lit_seq.core.types import Ints
from lit_seq.ops.clustering import bucket_bounds

# A training pool spans several batches, so that each epoch groups the examples differently. It grows from the
# minimum to the maximum while its shortest example is at least _MIN_LENGTH_RATIO of its width. In a mixture
# the maximum is at least one batch per repeat of an example, so that the repeats are in different batches.
_MIN_POOL_BATCHES, _MAX_POOL_BATCHES, _MIN_LENGTH_RATIO = 2, 4, 0.8
_MAX_POOLS_PER_BAND = 32  # enough to separate the lengths of the shorter field


class BucketShapes(NamedTuple):
    """The shapes that `Buckets` derives from the corpora. All layouts of a phase share them."""

    max_rows: int | None
    widths: list[Ints]
    """For each corpus, the ascending widths of `Buckets.num_buckets`, which are empty without it."""


@dataclass(frozen=True)
class Buckets:
    """Group examples by length, so that batches are full and contain little padding.

    Args:
        max_tokens: The maximum of rows × padded width in any field, on one device. With None, only
            ``max_rows`` applies, which gives a fixed batch size.
        max_rows: The maximum number of rows in a batch.
        num_buckets: Pad to at most this many widths, which suits ``torch.compile`` and CUDA graphs.
        boundaries: Whether those widths minimize the padding or the k-means objective. Both are exact.
        static_shapes: Add padding rows to partial batches, so that each width has one shape.
        pad_to_multiple_of: Round widths up to a multiple of this, but not above a field's ``max_length``.
        by_length: If false, lengths are ignored: training batches are random, and others are in file order.
        by_source: Each batch contains examples of only one corpus of a `Mixture`.
        equal_rows: Give every batch one row count, as ``all_gather`` requires. It is the most that the limits
            allow for the longest example, and padding rows complete a partial batch.
        unique_by: The names of fields whose values must not repeat between the rows of a batch. Examples are
            then grouped by length only if ``num_buckets`` is set.
        batches_per_gather: The world size of a loss that gathers rows. ``unique_by`` and ``by_source`` then
            hold across this many consecutive batches. It limits grouping by length as ``unique_by`` does.

    Raises:
        ValueError: A setting is out of range, both limits are None, or ``boundaries`` or ``static_shapes`` is
            set without ``num_buckets``.
    """

    max_tokens: int | None = 4096
    max_rows: int | None = None
    num_buckets: int | None = None
    _: KW_ONLY
    boundaries: Literal["padding", "kmeans"] = "padding"
    static_shapes: bool = False
    pad_to_multiple_of: int = 1
    by_length: bool = True
    by_source: bool = False
    equal_rows: bool = False
    unique_by: Sequence[str] = ()
    batches_per_gather: int | None = None

    def __post_init__(self) -> None:
        normalize_integers(self, "max_tokens", "max_rows", "num_buckets", "batches_per_gather", optional=True)
        normalize_integers(self, "pad_to_multiple_of")
        check_option(self, "boundaries", ("padding", "kmeans"))
        for name in ("static_shapes", "by_length", "by_source", "equal_rows"):
            check_option(self, name)
        normalize_names(self, "unique_by")
        check_within_max_tokens(self, "pad_to_multiple_of", self.max_tokens)
        if self.max_tokens is None and self.max_rows is None:
            raise ValueError("`Buckets.max_tokens` or `Buckets.max_rows` must be set, got None for both.")
        for name in ("static_shapes", "boundaries"):
            if self.num_buckets is None and (value := getattr(self, name)) != getattr(Buckets, name):
                raise ValueError(f"`Buckets.num_buckets` must be set when {name}={value!r}, got None.")

    @property
    def _sorts_by_length(self) -> bool:
        # The default pools have only a few batches, which is too few to separate equal values.
        is_contrastive = self.unique_by or self.batches_per_gather
        return self.by_length and (self.num_buckets is not None or not is_contrastive)

    def create_index(self, corpus: DatasetLengths, training: bool) -> ExampleIndex:
        """Return the segments of ``corpus``."""
        max_length = self.max_tokens and self.max_tokens - self.max_tokens % self.pad_to_multiple_of
        return ExampleIndex(corpus, max_length, self._sorts_by_length, use_bands=self.num_buckets is None)

    def group_samples(
        self, indexes: Sequence[SegmentIndex], totals: Sequence[int], is_fair: bool
    ) -> list[SampleCounts]:
        """Return the samples that may share a batch: those of all corpora, or of each with ``by_source``."""
        corpora = [slice(i, i + 1) for i in range(len(indexes))] if self.by_source else [slice(None)]
        return [SampleCounts(indexes[each], totals[each], round_up=is_fair) for each in corpora]

    def compute_shapes(self, groups: Sequence[SampleCounts]) -> BucketShapes:
        """Return the shapes for the result of `group_samples`."""
        max_rows = self.max_rows
        if self.equal_rows:
            widths = round_up(np.array([samples.sizes[0] for samples in groups]), self.pad_to_multiple_of)
            max_rows = int(self._get_rows_per_batch(widths).min())
        return BucketShapes(
            max_rows,
            [widths for each in groups for widths in [self._choose_widths(each)] * each.corpus_count],
        )

    def create_layout(
        self, groups: Sequence[SampleCounts], shapes: BucketShapes, training: bool
    ) -> BatchLayout:
        """Return a layout with one bucket for each shuffle pool. No pool spans two of ``groups``."""
        mode, pairs = replace(self, max_rows=shapes.max_rows), zip(groups, shapes.widths, strict=False)
        return concat_layouts([mode._create_group_layout(*pair, training) for pair in pairs])

    def _choose_widths(self, samples: SampleCounts) -> Ints:
        widths, offsets = _merge_equal_widths(round_up(samples.sizes, self.pad_to_multiple_of), samples)
        if self.num_buckets is None:
            return widths[:0]
        objective: Final = "padding" if self.boundaries == "padding" else "variance"
        count = self.num_buckets if self.by_length else 1
        return bucket_bounds(widths[::-1], np.diff(offsets)[::-1], count, objective)

    def _create_group_layout(self, samples: SampleCounts, fixed_widths: Ints, training: bool) -> BatchLayout:
        widths = round_up(samples.sizes, self.pad_to_multiple_of)
        if len(fixed_widths):
            widths = np.maximum(widths, fixed_widths.take(fixed_widths.searchsorted(widths), mode="clip"))
        widths, offsets = _merge_equal_widths(widths, samples)
        if not self._sorts_by_length:
            pool_offsets = offsets[[0, -1]]
        elif self.num_buckets is None:
            pool_offsets = self._compute_pool_offsets(samples, widths, offsets, training)
        else:
            pool_offsets = offsets
        widths = widths[np.searchsorted(offsets, pool_offsets[:-1], side="right") - 1]
        rows_per_batch, batches_per_gather = self._get_rows_per_batch(widths), self.batches_per_gather or 1
        return BatchLayout(
            pool_offsets,
            np.diff(pool_offsets),
            rows_per_batch * batches_per_gather,
            widths,
            has_fixed_widths=self.num_buckets is not None,
            padded_row_counts=rows_per_batch if self.static_shapes or self.equal_rows else None,
            width_multiple=self.pad_to_multiple_of,
            batches_per_gather=batches_per_gather,
        )

    def _get_rows_per_batch(self, widths: Ints) -> Ints:
        if self.max_tokens is None:
            return np.full(len(widths), self.max_rows)
        # Causal objectives pad one-token rows to two tokens.
        row_counts: Ints = np.clip(self.max_tokens // np.maximum(widths, 2), 1, self.max_rows)
        return row_counts

    def _compute_pool_offsets(
        self, samples: SampleCounts, widths: Ints, offsets: Ints, training: bool
    ) -> Ints:
        """Divide ``samples`` into pools of full batches. Evaluation batches follow the exact sorted order."""
        rows_per_batch, starts = self._get_rows_per_batch(widths).tolist(), offsets.tolist()
        limits = offsets[np.searchsorted(-widths, -_MIN_LENGTH_RATIO * widths, side="right")].tolist()
        pool_offsets = [0]
        while (start := pool_offsets[-1]) < starts[-1]:
            index = bisect_right(starts, start) - 1
            row_count, limit = rows_per_batch[index], limits[index]
            max_batches = max(_MAX_POOL_BATCHES, samples.get_max_repeats(start, limit))
            batch_count = (
                min(max((limit - start) // row_count, _MIN_POOL_BATCHES), max_batches) if training else 1
            )
            same_width_count = starts[index + 1] - start
            if samples.is_banded:
                same_width_count = min(
                    same_width_count, (starts[index + 1] - starts[index]) // _MAX_POOLS_PER_BAND
                )
            batch_count = max(batch_count, same_width_count // row_count)
            pool_offsets.append(samples.find_boundary(start, start + batch_count * row_count))
        return np.array(pool_offsets)


def _merge_equal_widths(widths: Ints, samples: SampleCounts) -> tuple[Ints, Ints]:
    """Return the distinct ``widths`` [sizes of ``samples``], and the offset of each one's samples."""
    last_indices = np.flatnonzero(np.diff(widths, append=0))
    return widths[last_indices], np.append(0, samples.offsets[last_indices + 1])
