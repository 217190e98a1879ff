"""How often a run has drawn each part of a corpus, and the conversion of that to another segmentation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lit_seq.batching.phases.fragments import (
    create_fragments,
    cut_fragments,
    find_example_runs,
    group_fragments,
    merge_fragments,
    split_at_examples,
)
from lit_seq.batching.segments import CorpusIndex
from lit_seq.core.parallel import map_in_threads
from lit_seq.core.types import Ints
from lit_seq.ops.windows import compute_offsets, concat_ranges

type Counts = NDArray[np.unsignedinteger[Any]]

_CHUNK_SIZE = 2**18  # NumPy converts a whole index array to int64, so large ones are applied in chunks


@dataclass(frozen=True)
class DrawCounts:
    """The draws of one corpus in the run, in excess of its complete passes.

    Pass ``n`` still has to draw each segment whose count is at most ``n``, and the fragments of pass ``n``. A
    *fragment* is a token range that was drawn less often than the rest of its example, under an earlier
    segmentation. The segments of that example have the count of its most frequent part.

    Attributes:
        index: The segments.
        counts: [segments].
        pass_count: The complete passes.
        epoch_start: The passes at the start of the current epoch. A fraction of one is a mean over segments.
        fragments: [fragments, 3]: the pass, and the start and stop among the corpus's stored tokens.
        dropped: [examples, 2]: the index and count of each drawn example that ``index`` omits.
    """

    index: CorpusIndex
    counts: Counts
    pass_count: int = 0
    epoch_start: float = 0.0
    fragments: Ints = field(default_factory=lambda: np.zeros((0, 3), np.int64))
    dropped: Ints = field(default_factory=lambda: np.zeros((0, 2), np.int64))

    def normalize(self) -> Self:
        """Return the same draws, with the passes that are complete moved to ``pass_count``."""
        minimum = int(self.fragments[:, 0].min(initial=self.counts.min()))
        if not minimum:
            return self
        return replace(
            self,
            counts=self.counts - minimum,
            pass_count=self.pass_count + minimum,
            fragments=self.fragments - [minimum, 0, 0],
            dropped=self.dropped[self.dropped[:, 1] > minimum] - [0, minimum],
        )

    def convert(self, index: CorpusIndex, max_passes: float | None) -> "DrawCounts":
        """Return the same draws for the segments of ``index``, whose corpus may have appended examples.

        Args:
            index: The new segments.
            max_passes: The limit. If it or the epoch has no room for the current pass, appended examples
                join the preceding one.
        """
        old, new = self.index.corpus, index.corpus
        old_count, new_count = old.example_count, new.example_count
        if (self.index.key, old_count, old.count_tokens(old_count)) == (
            index.key,
            new_count,
            new.count_tokens(new_count),
        ):
            return self
        draws = self
        is_finished = self.pass_count > self.epoch_start or self.pass_count + 1 > (max_passes or np.inf)
        if new_count > old_count and is_finished:
            draws = self._reopen_pass()
        return (draws._extend(index) if index.extends(self.index) else draws._divide_again(index)).normalize()

    def _reopen_pass(self) -> "DrawCounts":
        """Return the same draws, counted from the start of the last complete pass."""
        counts = add_counts(self.counts, np.ones(1, np.uint8))
        fragments, dropped = self.fragments + np.array([1, 0, 0]), self.dropped + np.array([0, 1])
        return DrawCounts(self.index, counts, self.pass_count - 1, self.pass_count - 1, fragments, dropped)

    def _extend(self, index: CorpusIndex) -> "DrawCounts":
        """Return the same draws for an ``index`` that extends this one."""
        counts = np.zeros(index.counts.sum(), self.counts.dtype)
        starts = compute_offsets(index.counts)[np.searchsorted(-index.sizes, -self.index.sizes)]
        groups = np.split(self.counts, self.index.counts.cumsum()[:-1])
        for start, group in zip(starts.tolist(), groups, strict=True):
            counts[start : start + len(group)] = group
        return replace(self, index=index, counts=counts)

    def _divide_again(self, index: CorpusIndex) -> "DrawCounts":
        """Return the same draws for any ``index``."""
        example_counts, chunk_fragments = self._count_examples(index.corpus.example_count)
        passes, fragments = (self.pass_count, self.epoch_start), self.fragments[:0]
        if index.is_concatenated:
            fragments = np.concatenate(
                [fragments, *chunk_fragments, *find_example_runs(index.field, example_counts)]
            )
            counts = np.full(index.counts.sum(), example_counts.max())
            return DrawCounts(index, counts, *passes, cut_fragments(merge_fragments(fragments), index))

        def convert_fragments(chunk: slice) -> Ints:
            field = replace(index.field, offsets=index.field.offsets[chunk.start : chunk.stop + 1])
            merged = merge_fragments(chunk_fragments[chunk.start // _CHUNK_SIZE])
            return cut_fragments(split_at_examples(merged, field, example_counts[chunk]), index)

        if any(map(len, chunk_fragments)):
            fragments = np.concatenate(_map_chunks(convert_fragments, self.index.corpus.example_count))
        examples = index.get_examples()
        counts = np.empty(len(examples), example_counts.dtype)
        _map_chunks(lambda chunk: np.copyto(counts[chunk], example_counts.take(examples[chunk])), len(counts))
        dropped = np.zeros((0, 2), np.int64)
        if index.overflows.dropped:
            example_counts[examples] = 0
            dropped = np.column_stack([found := np.flatnonzero(example_counts), example_counts[found]])
        return DrawCounts(index, counts, *passes, fragments, dropped)

    def _count_examples(self, example_count: int) -> tuple[Counts, list[Ints]]:
        """Return the maximum count in each of ``example_count`` examples, and the resulting fragments.

        The fragments are grouped by the chunks of the examples that this index has.
        """
        index, counts, old_count = self.index, self.counts, self.index.corpus.example_count
        maximum = max(int(counts.max()), int(self.dropped[:, 1].max(initial=0)))
        example_counts = np.zeros(example_count, np.min_scalar_type(maximum))
        example_counts[self.dropped[:, 0]] = self.dropped[:, 1]
        bounds = np.append(np.arange(0, old_count, _CHUNK_SIZE), old_count)
        if index.is_concatenated:
            example_counts[:old_count] = target = counts.max(keepdims=True)
            segments = np.flatnonzero(counts < target)
            fragments = np.concatenate(
                [self.fragments, create_fragments(index, segments, counts[segments], target)]
            )
            return example_counts, group_fragments(fragments, index.field.offsets[bounds])
        examples = index.get_examples()
        earlier = group_fragments(self.fragments, index.field.offsets[bounds]) if len(self.fragments) else []
        if len(examples) + index.overflows.dropped == old_count:  # none is split
            _map_chunks(lambda chunk: example_counts.put(examples[chunk], counts[chunk]), len(counts))
            return example_counts, earlier
        # The segments of one size are in file order, so a chunk of examples has one range of each size.
        offsets = compute_offsets(index.counts)
        groups, bounds = np.split(examples, offsets[1:-1]), bounds.astype(examples.dtype)
        ranges = np.column_stack([group.searchsorted(bounds) for group in groups]) + offsets[:-1]

        def count_chunk(chunk: slice) -> Ints:
            number = chunk.start // _CHUNK_SIZE
            segments = concat_ranges(ranges[number], ranges[number + 1] - ranges[number])
            owners, draws = examples.take(segments).astype(np.intp), counts.take(segments)
            np.maximum.at(example_counts, owners, draws)
            maxima = example_counts.take(owners)
            lagging = np.flatnonzero(draws < maxima)
            fragments = create_fragments(index, segments[lagging], draws[lagging], maxima[lagging])
            return np.concatenate([fragments, *earlier[number : number + 1]])

        return example_counts, _map_chunks(count_chunk, old_count)


def add_counts(first: Counts, second: Counts) -> Counts:
    """Return the sum, in the smallest type that has room for it."""
    dtype = np.min_scalar_type(int(first.max()) + int(second.max()))
    total: Counts = np.add(first, second, dtype=dtype, casting="unsafe")
    return total


def iterate_chunks(count: int) -> Iterator[slice]:
    """Yield consecutive slices that cover ``range(count)``, of a size that limits temporary arrays."""
    return (slice(start, min(start + _CHUNK_SIZE, count)) for start in range(0, count, _CHUNK_SIZE))


def _map_chunks[T](function: Callable[[slice], T], count: int) -> list[T]:
    return list(map_in_threads(function, iterate_chunks(count)))
