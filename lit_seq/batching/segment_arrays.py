"""Compute the arrays of an `ExampleIndex` in chunks, so that only the result takes memory."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_seq.batching.length_index import DatasetLengths
from lit_seq.core.parallel import map_in_threads
from lit_seq.core.types import Ints
from lit_seq.ops.windows import compute_offsets, concat_ranges, count_windows

_EXAMPLES_PER_CHUNK = 2**16
_MAX_BAND_RATIO, _SEGMENTS_PER_BAND = 1.1, 1024


@dataclass(frozen=True)
class OverflowCounts:
    """The number of examples that exceed a row under each policy, and the tokens that an epoch omits."""

    split: int = 0
    truncated: int = 0
    cropped: int = 0
    dropped: int = 0
    omitted_tokens: int = 0

    def __bool__(self) -> bool:
        return any(astuple(self))

    def __str__(self) -> str:
        phrases = [f"{count:,} too long and {name}" for name, count in list(vars(self).items())[:-1] if count]
        return ", ".join([*phrases, f"{self.omitted_tokens:,} tokens omitted"])


class _SegmentChunk(NamedTuple):
    """The segments of consecutive examples, in file order. Every array is [segments]."""

    example: Ints
    start: Ints
    sizes: Ints
    overflows: OverflowCounts


def compute_segment_arrays(
    corpus: DatasetLengths, limits: Mapping[str, int], by_length: bool, is_banded: bool
) -> dict[str, NDArray[Any]]:
    """Return each segment's ``example`` and any ``start``, and the ``sizes``, ``counts`` and ``overflows``.

    Args:
        corpus: The lengths of the examples.
        limits: The maximum length of each field.
        by_length: Whether to sort the segments by descending size.
        is_banded: Whether to round sizes up to narrow bands, and sort a band by its shortest field.

    Raises:
        ValueError: An example is too long under the policy "error", or "drop" removes every example.
    """
    chunk_starts = range(0, corpus.example_count, _EXAMPLES_PER_CHUNK)

    def count_chunk(first: int) -> tuple[Ints, int, OverflowCounts]:
        chunk = _list_segments(corpus, limits, first)
        return np.bincount(chunk.sizes), int(chunk.start.max(initial=0)), chunk.overflows

    histogram, overflows, max_start = np.zeros(0, np.int64), np.zeros(5, np.int64), 0
    for counts, chunk_start, chunk_overflows in map_in_threads(count_chunk, chunk_starts):
        histogram = np.pad(histogram, (0, max(len(counts) - len(histogram), 0)))
        histogram[: len(counts)] += counts
        max_start = max(max_start, chunk_start)
        overflows += astuple(chunk_overflows)
    if not histogram.any():
        raise ValueError(
            f"{corpus.get_location(0)}: overflow='drop' must keep at least one example, got 0 of "
            f"{corpus.example_count:,}. Increase max_length or max_tokens, or use overflow='truncate'."
        )
    sizes = np.flatnonzero(histogram)[::-1]
    if is_banded or not by_length:
        sizes = _compute_band_sizes(histogram) if is_banded else sizes[:1]
    # The group of each size is the last one whose size is at least as large.
    groups = np.searchsorted(-sizes, -np.arange(len(histogram)), side="right") - 1
    groups = groups.astype(np.min_scalar_type(len(sizes)))  # NumPy uses radix sort for narrow integers
    counts = np.bincount(groups, histogram).astype(np.int64)
    columns = {"example": corpus.example_count} | ({"start": max_start} if max_start else {})
    arrays = {name: np.empty(counts.sum(), np.min_scalar_type(limit)) for name, limit in columns.items()}

    def sort_chunk(first: int) -> tuple[Ints, list[NDArray[Any]]]:
        chunk = _list_segments(corpus, limits, first)
        keys = groups.take(chunk.sizes)
        order = keys.argsort(kind="stable")
        values = [getattr(chunk, name).astype(array.dtype).take(order) for name, array in arrays.items()]
        return np.bincount(keys, minlength=len(sizes)), values

    next_indices = compute_offsets(counts)[:-1]
    for chunk_counts, values in map_in_threads(sort_chunk, chunk_starts):  # a stable counting sort
        indices = concat_ranges(next_indices, chunk_counts)
        next_indices += chunk_counts
        for array, column in zip(arrays.values(), values, strict=True):
            array[indices] = column
    if is_banded:
        for band, examples in enumerate(np.split(arrays["example"], counts.cumsum()[:-1])):
            _sort_band(corpus, limits, examples, int(sizes[band]), is_reversed=(len(sizes) - band) % 2 == 1)
    return arrays | {"sizes": sizes.copy(), "counts": counts, "overflows": overflows}


def _list_segments(corpus: DatasetLengths, limits: Mapping[str, int], first: int) -> _SegmentChunk:
    """Return the segments of the chunk that starts with the example ``first``."""
    fields, stop = corpus.fields, min(first + _EXAMPLES_PER_CHUNK, corpus.example_count)
    lengths = {name: np.diff(field.offsets[first : stop + 1]) for name, field in fields.items()}
    example, start, overflows = np.arange(first, stop), np.zeros(stop - first, np.int64), OverflowCounts()
    if any(lengths[name].max() > limits[name] for name in fields):
        segment_counts, overflows = _apply_overflow_policies(corpus, limits, lengths)
        example, start = example.repeat(segment_counts), concat_ranges(0, segment_counts)
        for name, field in fields.items():  # only a single field can be split
            start *= limits[name] - field.special_token_count
            lengths[name] = np.minimum(lengths[name].repeat(segment_counts) - start, limits[name])
    sizes = reduce(np.maximum, lengths.values()) if fields else np.ones_like(example)
    sizes = np.maximum(sizes, corpus.min_size) if corpus.min_size else sizes
    return _SegmentChunk(example, start, sizes, overflows)


def _apply_overflow_policies(
    corpus: DatasetLengths, limits: Mapping[str, int], lengths: Mapping[str, Ints]
) -> tuple[Ints, OverflowCounts]:
    """Return the number of segments of each example in ``lengths``, and the counts of those that overflow."""
    is_too_long = {name: lengths[name] > limits[name] for name in lengths}
    affected = {
        policy: reduce(
            np.logical_or,
            (is_too_long[name] for name, field in corpus.fields.items() if field.overflow == policy),
            np.zeros_like(next(iter(is_too_long.values()))),
        )
        for policy in ("split", "truncate", "crop", "drop")
    }
    is_dropped = affected.pop("drop")
    segment_counts, omitted_tokens = (~is_dropped).astype(np.int64), 0
    for name, field in corpus.fields.items():
        too_long = np.flatnonzero(is_too_long[name] & ~is_dropped)
        omitted_tokens += int(lengths[name][is_dropped].sum())
        if field.overflow == "split":
            body_lengths = lengths[name][too_long] - field.special_token_count
            capacity = limits[name] - field.special_token_count
            segment_counts[too_long] = count_windows(body_lengths, capacity, capacity, partial=True)
        elif field.overflow != "error":
            omitted_tokens += int((lengths[name][too_long] - limits[name]).sum())
        elif len(too_long):
            raise _create_overflow_error(corpus, limits, name)
    split, truncated, cropped = (int((mask & ~is_dropped).sum()) for mask in affected.values())
    return segment_counts, OverflowCounts(split, truncated, cropped, int(is_dropped.sum()), omitted_tokens)


def _create_overflow_error(corpus: DatasetLengths, limits: Mapping[str, int], name: str) -> ValueError:
    lengths = np.diff(corpus.fields[name].offsets)
    is_too_long = lengths > limits[name]
    for other, field in corpus.fields.items():
        if field.overflow == "drop":
            is_too_long &= np.diff(field.offsets) <= limits[other]
    example = int(is_too_long.argmax())
    policies = ("'split', 'crop', " if len(corpus.fields) == 1 else "") + "'truncate' or 'drop'"
    return ValueError(
        f"{corpus.get_location(example)}: the field {name!r} must have at most {limits[name]:,} tokens, got "
        f"{lengths[example]:,} ({is_too_long.sum():,} of {len(lengths):,} examples exceed it). Increase "
        f"max_length or max_tokens, or set overflow to {policies}."
    )


def _compute_band_sizes(histogram: Ints) -> Ints:
    """Return the maximum size of each band, descending.

    Rare sizes share a band, because a batch that spans several sizes would also span all lengths of the
    shorter field.
    """
    maxima, segment_count = [len(histogram) - 1], 0
    for size in np.flatnonzero(histogram)[::-1].tolist():
        if segment_count >= _SEGMENTS_PER_BAND or size * _MAX_BAND_RATIO < maxima[-1]:
            maxima, segment_count = [*maxima, size], 0
        segment_count += int(histogram[size])
    return np.array(maxima)


def _sort_band(
    corpus: DatasetLengths, limits: Mapping[str, int], examples: NDArray[Any], size: int, is_reversed: bool
) -> None:
    """Sort the ``examples`` of a band in place, by how far their shortest field is below its ``size``.

    Alternate bands are reversed, so that a batch across two bands has similar segments too.
    """
    indices = examples.astype(np.int64)
    lengths = [np.minimum(field.get_lengths(indices), limits[name]) for name, field in corpus.fields.items()]
    difference = np.sign(lengths[0] - lengths[-1]) * (size - np.minimum.reduce(lengths))
    sizes = np.maximum(np.maximum.reduce(lengths), corpus.min_size)
    order: Ints = np.lexsort((sizes, -difference if is_reversed else difference))
    examples[:] = examples.take(order)
