"""Sample the segments of any batch of any epoch, as a pure function of its position."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import starmap
from typing import NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from lit_seq.batching.assignment import assign_value_ids
from lit_seq.batching.buckets import Buckets, BucketShapes
from lit_seq.batching.epoch_plan import Batching, EpochPlanner, SampleOrder
from lit_seq.batching.layout import BatchLayout, round_up
from lit_seq.batching.length_index import DatasetLengths
from lit_seq.batching.mixture import Mixture
from lit_seq.batching.segments import CorpusIndex, SegmentIndex, SegmentSpans, merge_spans
from lit_seq.core.types import Ints
from lit_seq.ops.hashing import fold_in, hash_to_key
from lit_seq.ops.windows import compute_offsets, concat_ranges

_MAX_MEASURED_SEGMENTS = 2**18


class MicroBatchRanges(NamedTuple):
    """Micro-batches: row ranges of an epoch's batches, each for one device. Arrays are [micro-batches]."""

    batch_index: Ints
    """The index of the batch in the epoch, ascending."""
    first_row: Ints
    row_count: Ints
    is_dummy: NDArray[np.bool_]


@dataclass(frozen=True)
class SegmentTable:
    """The concatenated segments of N batches. Arrays are [segments] unless noted."""

    batch_offsets: Ints
    """[N + 1]: the offset of each batch's segments."""
    widths: dict[str, Ints]
    """[N], for each field that has a length."""
    row: Ints | None
    """When packed, each segment's row in the first field. Any other field has a row for each segment."""
    source: Ints
    """The index of the corpus."""
    example: Ints
    start: Ints
    """The token offset in the example."""
    lengths: dict[str, Ints]
    loss_range: tuple[Ints, Ints] | None
    """The start and stop of the positions that count towards the loss, or None for all positions."""
    key: Ints
    """Seeds the transforms."""
    is_real: NDArray[np.bool_]
    """False in a dummy batch and in a padding row. In training, a dummy batch is a copy of a real row."""
    is_padding: NDArray[np.bool_]
    """True for a segment that is neither real nor such a copy. It has one token and no targets."""

    @cached_property
    def token_counts(self) -> Ints:
        """The real tokens of each segment, in all fields."""
        counts: Ints = sum(self.lengths.values(), np.zeros_like(self.start)) * self.is_real
        return counts

    def sum_per_batch(self, values: Ints | NDArray[np.bool_]) -> Ints:
        """Return [N]: the sum of ``values`` [segments] over each batch."""
        totals: Ints = np.add.reduceat(values, self.batch_offsets[:-1], dtype=np.int64)
        return totals


class BatchSampler:
    """The batches of one split, with random access at a cost that does not depend on the corpus size.

    The exception is `Buckets.unique_by`, for which the first access to an epoch plans all of its batches.

    Args:
        corpora: The lengths of each corpus.
        batching: The batching mode.
        split: The split's name. Only "train" is shuffled.
        seed: Determines the training order and the keys of the segments.
        mixture: The sampling rates. With None, an epoch samples each segment once.
        plan: If false, the sampler only serves `create_index`, `resolve_mixture` and `derive_sampler`.

    Attributes:
        planner: Plans each epoch.
        layout: The layout of epoch 0. See `get_layout`.
        batch_count: The batches of an epoch, before sharding.
        row_count: The rows of epoch 0.
        segment_count: The sampled segments of an epoch.
        sample_counts: The sampled segments of an epoch from each corpus.
        dataset_sizes: The distinct segments of each corpus, at most its sample count.
        overflows: The counts of each corpus's examples that exceed a row.
    """

    def __init__(
        self,
        corpora: Sequence[DatasetLengths],
        batching: Batching,
        split: str,
        seed: int,
        mixture: Mixture | None = None,
        *,
        plan: bool = True,
    ) -> None:
        self.training = split == "train"
        if isinstance(batching, Buckets) and split == "predict":  # no loss gathers these rows
            batching = replace(batching, batches_per_gather=None)
        self._corpora, self._batching, self._split, self._seed = corpora, batching, split, seed
        self._fields, self._has_repeated_segments = corpora[0].fields, False
        if plan:
            selection = [(source, corpus.example_count) for source, corpus in enumerate(corpora)]
            indexes = {source: self.create_index(source, count) for source, count in selection}
            self._plan_epochs(selection, list(indexes.values()), *self.resolve_mixture(indexes, mixture))

    def create_index(self, source: int, example_count: int, min_size: int | None = None) -> CorpusIndex:
        """Return the segments of the first ``example_count`` examples of the corpus ``source``.

        ``min_size`` replaces `DatasetLengths.min_size`, which depends on all corpora.
        """
        corpus = self._corpora[source].select_prefix(example_count)
        return self._batching.create_index(
            corpus if min_size is None else replace(corpus, min_size=min_size), self.training
        )

    def resolve_mixture(
        self, indexes: Mapping[int, SegmentIndex], mixture: Mixture | None
    ) -> tuple[list[int], SampleOrder]:
        """Return the sample counts and the order that ``mixture`` gives the ``indexes`` of its corpora."""
        sizes = [int(index.counts.sum()) for index in indexes.values()]
        if mixture is None or mixture.unit != "tokens":
            return mixture.compute_sample_counts(sizes) if mixture else sizes, "fair"
        return mixture.compute_sample_counts(
            sizes, list(starmap(self._measure_tokens, indexes.items()))
        ), "balanced"

    def derive_sampler(
        self,
        selection: Sequence[tuple[int | None, int]],
        indexes: Sequence[SegmentIndex],
        sample_counts: list[int],
        order: SampleOrder,
        seed: int | None = None,
        shapes: BucketShapes | None = None,
    ) -> Self:
        """Return a sampler with the same batching mode for other segments of these corpora.

        Args:
            selection: For each of ``indexes``, its corpus and how many of that corpus's examples it covers. A
                corpus of None takes part in the order, but its segments cannot be returned.
            indexes: The segments to sample.
            sample_counts: The samples of each of ``indexes`` in an epoch.
            order: How the samples are distributed and ordered.
            seed: Replaces the seed. An index may then have a segment several times, each with its own key.
            shapes: `EpochPlanner.shapes`.
        """
        sampler = copy(self)
        if seed is not None:
            sampler._seed, sampler._has_repeated_segments = seed, True
        sampler._plan_epochs(selection, indexes, sample_counts, order, shapes)
        return sampler

    def _plan_epochs(
        self,
        selection: Sequence[tuple[int | None, int]],
        indexes: Sequence[SegmentIndex],
        sample_counts: list[int],
        order: SampleOrder,
        shapes: BucketShapes | None = None,
    ) -> None:
        self._indexes, self.sample_counts, self.segment_count = indexes, sample_counts, sum(sample_counts)
        self._sources = np.array([-1 if source is None else source for source, _ in selection])
        self.overflows = [index.overflows for index in indexes]
        self.dataset_sizes = [int(index.counts.sum()) for index in indexes]
        batching, get_values = self._batching, None
        if isinstance(batching, Buckets) and batching.unique_by and self._split != "predict":
            corpora = [self._corpora[cast(int, source)].select_prefix(count) for source, count in selection]
            get_values = self._create_value_lookup(corpora, batching.unique_by)
        seed = self._seed if self.training else None
        self.planner = EpochPlanner(indexes, sample_counts, batching, seed, order, get_values, shapes)
        plan = self.planner.get_plan(0)
        self.layout, self.batch_count = plan.layout, plan.batch_count
        self.row_count = int(plan.layout.row_counts.sum())
        self._corpus_keys = fold_in(np.array([hash_to_key(self._seed, self._split)]), np.arange(len(indexes)))
        self._cached_order = (0, self.planner.create_order(0))

    @property
    def order(self) -> SampleOrder:
        """How the samples of a mixture are distributed and ordered."""
        return self.planner.order

    def with_fair_repeats(self, enabled: bool) -> Self:
        """Return this sampler with the order "fair", or else "fixed_counts". "balanced" stays unchanged."""
        order: SampleOrder = "fair" if enabled else "fixed_counts"
        if self.order in ("balanced", order) or self.planner.get_plan(0).pools.is_fair.all():
            return self
        sampler = copy(self)
        sampler.planner = replace(self.planner, order=order)
        sampler._cached_order = (0, sampler.planner.create_order(0))
        return sampler

    def get_layout(self, epoch: int) -> BatchLayout:
        """Return the layout of ``epoch``. Those of a mixture may differ, except in their batch count."""
        return self.planner.get_plan(epoch).layout

    def get_shapes(self, epoch: int, batch_indices: Ints) -> tuple[Ints, Ints]:
        """Return the row count and the maximum width of each of the ascending ``batch_indices``."""
        buckets, _, row_counts = self.locate_batches(epoch, batch_indices)
        return row_counts, self.get_layout(epoch).widths[buckets]

    def get_segments(self, epoch: int, ranges: MicroBatchRanges) -> SegmentTable:
        """Return the segments of the micro-batches ``ranges`` of ``epoch``."""
        layout, _, row_sampler = self.planner.get_plan(epoch)
        buckets, first_rows, _ = self.locate_batches(epoch, ranges.batch_index)
        padded_counts = layout.padded_row_counts
        row_counts = ranges.row_count if padded_counts is None else padded_counts[buckets]
        row, bounds = concat_ranges(0, row_counts), compute_offsets(row_counts)
        is_padding = row >= ranges.row_count.repeat(row_counts)
        is_real = ~(is_padding | ranges.is_dummy.repeat(row_counts))
        # A padding row copies the first token of its batch's first row.
        samples = np.repeat(first_rows + ranges.first_row, row_counts) + row * ~is_padding
        counts, pools, samples = self.get_slots(epoch, buckets.repeat(row_counts), samples)
        if counts is not None:
            bounds = compute_offsets(counts)[bounds]
            row, is_real, is_padding = row.repeat(counts), is_real.repeat(counts), is_padding.repeat(counts)
        if not self.training:
            is_padding = ~is_real

        source, indices, passes = row_sampler.sample_segments(epoch, pools, samples)
        keys = fold_in(self._corpus_keys[source], indices if self._has_repeated_segments else passes)
        example, start, lengths, loss_range = self._get_spans(source, indices, keys)
        if is_padding.any():
            lengths = {name: np.where(is_padding, np.minimum(n, 1), n) for name, n in lengths.items()}
            low, high = loss_range or (np.zeros_like(start), np.full_like(start, layout.widths.max()))
            loss_range = low * ~is_padding, high * ~is_padding
        return SegmentTable(
            batch_offsets=bounds,
            widths={
                name: self._compute_widths(layout, name, n, bounds, buckets) for name, n in lengths.items()
            },
            row=row if layout.packed_rows else None,
            source=self._sources[source],
            example=example,
            start=start,
            lengths=lengths,
            loss_range=loss_range,
            key=fold_in(fold_in(keys, example), start),
            is_real=is_real,
            is_padding=is_padding,
        )

    def get_slots(self, epoch: int, buckets: Ints, rows: Ints) -> tuple[Ints | None, Ints, Ints]:
        """Return the segment count of each packed row or else None, then each segment's pool and sample."""
        if (packed_rows := self.get_layout(epoch).packed_rows) is None:
            return None, buckets, rows
        return packed_rows.get_slots(self.get_row_key(epoch), rows)

    def get_row_key(self, epoch: int) -> int:
        """Return the key that shuffles the packed rows of ``epoch``."""
        return hash_to_key(self.planner.seed or 0, "rows", epoch)

    def get_token_counts(self, corpus: int, indices: Ints) -> Ints:
        """Return the tokens of the segments ``indices`` of ``planner.indexes[corpus]``."""
        spans = self._indexes[corpus].get_spans(indices, np.zeros_like(indices))
        return self._count_tokens(int(self._sources[corpus]), spans)

    def _measure_tokens(self, source: int, index: SegmentIndex) -> float:
        """Return the tokens in the segments of a corpus. Those of a large one are sampled by length."""
        size = int(index.counts.sum())
        count = min(size, _MAX_MEASURED_SEGMENTS)
        indices = (2 * np.arange(count) + 1) * size // (2 * count)
        token_counts = self._count_tokens(source, index.get_spans(indices, np.zeros_like(indices)))
        return max(int(token_counts.sum()), 1) * size / count

    def _count_tokens(self, source: int, spans: SegmentSpans) -> Ints:
        return sum(spans.lengths.values(), np.zeros_like(spans.example))

    def _create_value_lookup(
        self, corpora: Sequence[DatasetLengths], names: Sequence[str]
    ) -> Callable[[Ints, Ints], Ints]:
        """Return a function from corpora and segment indices to the value ids of the fields ``names``."""
        ids = assign_value_ids([np.hstack(list(map(corpus.hash_values, names))) for corpus in corpora])
        offsets = compute_offsets(np.array([corpus.example_count for corpus in corpora]))

        def get_values(sources: Ints, indices: Ints) -> Ints:
            return ids[offsets[sources] + self._get_spans(sources, indices, np.zeros_like(indices)).example]

        return get_values

    def locate_batches(self, epoch: int, batch_indices: Ints) -> tuple[Ints, Ints, Ints]:
        """Return each batch's bucket, its first row in that bucket, and its row count."""
        cached_epoch, order = self._cached_order
        if cached_epoch != epoch:
            self._cached_order = _, order = epoch, self.planner.create_order(epoch)
        layout = self.get_layout(epoch)
        size = layout.batches_per_gather
        buckets, ordinals = order.locate_batches(batch_indices // size)
        return buckets, *layout.get_row_ranges(buckets, ordinals * size + batch_indices % size)

    def _get_spans(self, sources: Ints, indices: Ints, keys: Ints) -> SegmentSpans:
        if len(self._indexes) == 1:
            return self._indexes[0].get_spans(indices, keys)
        groups = [np.flatnonzero(sources == source) for source in range(len(self._indexes))]
        spans = [index.get_spans(indices[g], keys[g]) for index, g in zip(self._indexes, groups, strict=True)]
        return merge_spans(spans, groups)

    def _compute_widths(
        self, layout: BatchLayout, name: str, lengths: Ints, bounds: Ints, buckets: Ints
    ) -> Ints:
        is_packed = layout.packed_rows is not None and name == next(iter(self._fields))
        is_fixed = is_packed if layout.packed_rows else layout.has_fixed_widths
        widths = layout.widths[buckets] if is_fixed else np.maximum.reduceat(lengths, bounds[:-1])
        # A model has no position embeddings beyond max_length, not even for padding.
        max_width = None if is_packed else self._fields[name].max_length
        return np.clip(round_up(widths, layout.width_multiple), 1, max_width)
