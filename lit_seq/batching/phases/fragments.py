"""Operations on the fragments of `DrawCounts`: [fragments, 3] arrays of a pass, a start and a stop."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_seq.batching.length_index import FieldLengths
from lit_seq.batching.segments import CorpusIndex
from lit_seq.core.types import Ints
from lit_seq.ops.windows import concat_ranges


def create_fragments(
    index: CorpusIndex, segments: Ints, counts: NDArray[Any], target_counts: NDArray[Any]
) -> Ints:
    """Return a fragment of each of ``segments`` for each pass from its count up to its target count."""
    field, spans = index.field, index.get_spans(segments, np.zeros_like(segments))
    starts = field.offsets[spans.example] + spans.start
    example_stops = field.offsets[-1] if index.is_concatenated else field.offsets[spans.example + 1]
    # A fragment ends where the next segment starts, because windows may overlap.
    next_starts = starts + field.prefix_length + index.stride
    is_last = (starts + index.max_length >= example_stops) | (
        next_starts >= example_stops - field.suffix_length
    )
    starts += field.prefix_length * (spans.start > 0)
    stops: Ints = np.where(is_last, example_stops, next_starts)
    repeats: Ints = (target_counts - counts).astype(np.int64)
    passes = concat_ranges(counts.astype(np.int64), repeats)
    return np.column_stack([passes, starts.repeat(repeats), stops.repeat(repeats)])


def find_example_runs(field: FieldLengths, example_counts: NDArray[Any]) -> Iterator[Ints]:
    """Yield, for each incomplete pass, the fragments that consist of the examples it has not drawn."""
    for pass_index in range(example_counts.max()):
        bounds = np.flatnonzero(np.diff(example_counts <= pass_index, prepend=False, append=False))
        yield np.insert(field.offsets[bounds].reshape(-1, 2), 0, pass_index, axis=1)


def merge_fragments(fragments: Ints) -> Ints:
    """Return ``fragments`` sorted, with the adjacent ones of a pass joined."""
    keys: Ints = fragments[:, 0] * (fragments[:, 2].max(initial=0) + 1) + fragments[:, 1]
    passes, starts, stops = fragments.take(keys.argsort(kind="stable"), axis=0).T  # merges sorted runs
    is_first = np.ones(len(passes), bool)
    is_first[1:] = (passes[1:] != passes[:-1]) | (starts[1:] != stops[:-1])
    first, last = np.flatnonzero(is_first), np.flatnonzero(np.roll(is_first, -1))
    return np.column_stack([passes[first], starts[first], stops[last]])


def group_fragments(fragments: Ints, offsets: Ints) -> list[Ints]:
    """Return the parts of ``fragments`` between each two consecutive token ``offsets``."""
    groups, passes, starts, stops = _split_fragments(fragments, offsets)
    parts = np.column_stack([passes, starts, stops]).take(groups.argsort(kind="stable"), axis=0)
    return np.split(parts, np.bincount(groups, minlength=len(offsets) - 1).cumsum()[:-1])


def split_at_examples(fragments: Ints, field: FieldLengths, example_counts: NDArray[Any]) -> Ints:
    """Return the parts of ``fragments`` in the bodies of examples.

    A complete body is subtracted from ``example_counts`` instead, unless a later pass has only a part of it.
    """
    examples, passes, starts, stops = _split_fragments(fragments, field.offsets)
    body_starts = field.offsets[examples] + field.prefix_length
    body_stops = field.offsets[examples + 1] - field.suffix_length
    starts, stops = np.maximum(starts, body_starts), np.minimum(stops, body_stops)
    is_complete = (starts == body_starts) & (stops == body_stops)
    # The passes of an example's fragments must stay below its count, or one pass would draw a token twice.
    last_passes = np.zeros(len(example_counts), example_counts.dtype)
    np.maximum.at(
        last_passes, examples, (passes * ((starts < stops) & ~is_complete)).astype(last_passes.dtype)
    )
    is_complete &= passes >= last_passes[examples]
    np.subtract.at(example_counts, examples[is_complete], example_counts.dtype.type(1))
    return np.column_stack([passes, starts, stops]).compress((starts < stops) & ~is_complete, axis=0)


def cut_fragments(fragments: Ints, index: CorpusIndex) -> Ints:
    """Return ``fragments`` divided into parts that fit a row of ``index``."""
    capacity = index.max_length - index.field.special_token_count
    lengths: Ints = fragments[:, 2] - fragments[:, 1]
    if ((lengths > 0) & (lengths <= capacity)).all():
        return fragments
    part_counts = -(-lengths // capacity)
    passes, starts, stops = fragments.repeat(part_counts, axis=0).T
    starts = starts + concat_ranges(0, part_counts) * capacity
    return np.column_stack([passes, starts, np.minimum(starts + capacity, stops)])


def _split_fragments(fragments: Ints, offsets: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Cut ``fragments`` at the token ``offsets``, and return each part's interval, pass, start and stop."""
    first = offsets[:-1].searchsorted(fragments[:, 1], side="right") - 1
    counts, crossing = np.ones_like(first), np.flatnonzero(fragments[:, 2] > offsets[first + 1])
    counts[crossing] = offsets.searchsorted(fragments[crossing, 2]) - first[crossing]
    intervals = concat_ranges(first, counts)
    passes, starts, stops = fragments.repeat(counts, axis=0).T
    return (
        intervals,
        passes,
        np.maximum(starts, offsets[intervals]),
        np.minimum(stops, offsets[intervals + 1]),
    )
