"""Divide a corpus into indexed segments that fit a row.

The names and keys of the cached arrays are part of the cache format.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lit_seq.batching.length_index import DatasetLengths, FieldLengths
from lit_seq.batching.segment_arrays import OverflowCounts, compute_segment_arrays
from lit_seq.core.types import Ints
from lit_seq.ops.hashing import fold_in, hash_to_key, top_bits
from lit_seq.ops.windows import compute_offsets, count_windows, locate_in_groups

_NO_LIMIT = 2**62
_INDEX_VERSION = 1


class SegmentSpans(NamedTuple):
    """Segments of one corpus. Every array is [segments]."""

    example: Ints
    start: Ints
    """The token offset in the example."""
    lengths: dict[str, Ints]
    loss_range: tuple[Ints, Ints] | None = None
    """The start and stop of the positions that count towards the loss, or None for all positions."""


class SegmentIndex(Protocol):
    """The segments of a corpus, indexed by descending size."""

    sizes: Ints
    """The distinct sizes, descending. A segment's size is the length of its longest field."""
    counts: Ints
    """The number of segments of each size."""
    is_banded: bool
    """Whether segments of one size are sorted by their shortest field, and so are not interchangeable."""
    has_exact_sizes: bool
    """Whether each segment's size is its number of tokens."""
    overflows: OverflowCounts

    def get_spans(self, indices: Ints, keys: Ints) -> SegmentSpans:
        """Return the segments at ``indices``. ``keys`` seeds their random crops."""


class CorpusIndex(SegmentIndex):
    """The base of a `SegmentIndex` that has each segment of ``corpus`` once.

    `field`, ``max_length`` and ``stride`` apply only to a corpus with one field, since no other is split.

    Attributes:
        corpus: The lengths of the examples.
        key: Equal for indexes that divide the same lengths into the same segments, in the same order.
        is_sorted: Whether a segment's size follows its length. Otherwise all have the maximum size.
        max_length: The limit on a segment's length, special tokens included.
        stride: The distance between the starts of an example's segments.
        is_concatenated: Whether a segment may span several examples.
    """

    corpus: DatasetLengths
    key: str
    is_sorted = is_concatenated = False
    max_length: int
    stride: int

    @property
    def field(self) -> FieldLengths:
        """The lengths of the only field."""
        (field,) = self.corpus.fields.values()
        return field

    def get_examples(self) -> NDArray[Any]:
        """Return [segments]: the example of each segment, unless ``is_concatenated``."""
        raise NotImplementedError

    def extends(self, other: "CorpusIndex") -> bool:
        """Return whether each size begins with the segments of ``other``, whose examples are the first."""
        return False

    def get_range_spans(self, starts: Ints, stops: Ints) -> SegmentSpans:
        """Return the segments whose bodies are the stored tokens from ``starts`` to ``stops``."""
        ((name, field),) = self.corpus.fields.items()
        example, start = locate_in_groups(field.offsets, starts - field.prefix_length)
        length, loss_range = stops - starts + field.special_token_count, None
        if field.causal and field.suffix_length:
            is_incomplete = start + length < field.get_lengths(example)
            loss_range = np.zeros_like(start), length - field.suffix_length * is_incomplete
        return SegmentSpans(example, start, {name: length}, loss_range)


class ExampleIndex(CorpusIndex):
    """The `SegmentIndex` of complete examples, after each field's ``overflow`` policy is applied.

    Args:
        corpus: The lengths of the examples.
        max_length: The batching mode's limit on the length of a row.
        by_length: If false, the segments stay in file order and all have the maximum size.
        use_bands: With several fields, round sizes up to narrow bands, and sort a band by its shortest field.

    Raises:
        ValueError: An example is too long under the policy "error", "drop" removes every example, or a row
            fits only the special tokens.
    """

    def __init__(
        self, corpus: DatasetLengths, max_length: int | None, by_length: bool = True, use_bands: bool = False
    ) -> None:
        self.is_banded = use_bands and by_length and len(corpus.fields) > 1
        self.corpus = corpus
        self._limits = {
            name: _get_length_limit(name, field, max_length) for name, field in corpus.fields.items()
        }
        # All limits that no example exceeds share one index.
        policies = [
            f"{name} {self._limits[name]} {field.overflow}"
            if self._limits[name] < corpus.get_max_length(name)
            else name
            for name, field in corpus.fields.items()
        ]
        policies += [f"min_size {corpus.min_size}"] if corpus.min_size else []
        key = hash_to_key(_INDEX_VERSION, by_length, self.is_banded, *policies)
        self.key = f"segments-{key % 2**64:016x}"
        self._shifts: Ints | None = None
        if corpus.complete and by_length and not self.is_banded and self._keeps_examples(corpus.complete):
            self._view_index(ExampleIndex(replace(corpus.complete, min_size=corpus.min_size), max_length))
        else:
            self._arrays = corpus.get_cached_arrays(
                self.key, partial(compute_segment_arrays, corpus, self._limits, by_length, self.is_banded)
            )
            self.sizes, self.counts = self._arrays["sizes"], self._arrays["counts"]
            self.overflows = OverflowCounts(*self._arrays["overflows"].tolist())
        self.is_sorted = by_length
        self.has_exact_sizes = by_length and len(corpus.fields) == 1 and corpus.counts_tokens
        if len(corpus.fields) == 1:
            (self.max_length,) = self._limits.values()
            self.stride = self.max_length - self.field.special_token_count

    def extends(self, other: CorpusIndex) -> bool:
        count = other.corpus.example_count
        return (
            isinstance(other, ExampleIndex)
            and all(each.is_sorted and not each.is_banded for each in (self, other))
            and (self._limits, self.corpus.min_size) == (other._limits, other.corpus.min_size)
            and self.corpus.count_tokens(count) == other.corpus.count_tokens(count)
        )

    def _keeps_examples(self, corpus: DatasetLengths) -> bool:
        return all(
            field.overflow not in ("error", "drop") or corpus.get_max_length(name) <= self._limits[name]
            for name, field in corpus.fields.items()
        )

    def _view_index(self, index: "ExampleIndex") -> None:
        """Share the arrays of the complete corpus's ``index``, in which each size starts with this one's."""
        self._arrays, self.overflows = index._arrays, OverflowCounts()
        offsets, examples = compute_offsets(index.counts), index.get_examples()
        limit = examples.dtype.type(self.corpus.example_count)  # another type would convert the array
        counts = np.array([each.searchsorted(limit) for each in np.split(examples, offsets[1:-1])])
        self.sizes, self.counts = index.sizes[counts > 0], counts[counts > 0]
        self._shifts = offsets[:-1][counts > 0] - compute_offsets(self.counts)[:-1]

    def get_spans(self, indices: Ints, keys: Ints) -> SegmentSpans:
        """Return the segments at ``indices``. ``keys`` seeds their random crops."""
        if self._shifts is not None:
            indices = indices + self._shifts[locate_in_groups(compute_offsets(self.counts), indices)[0]]
        example = self._arrays["example"][indices].astype(np.int64)
        all_starts = self._arrays.get("start")
        start = np.zeros_like(example) if all_starts is None else all_starts[indices].astype(np.int64)
        lengths, loss_range = {}, None
        for name, field in self.corpus.fields.items():
            full_length, limit = field.get_lengths(example), self._limits[name]
            if field.overflow == "crop":
                start = top_bits(fold_in(keys, example), 63) % (np.maximum(full_length - limit, 0) + 1)
            elif field.truncate_left and len(self.corpus.fields) == 1:  # the loader offsets several fields
                start = np.maximum(full_length - limit, 0)
            lengths[name] = np.minimum(full_length - start, limit)
            if field.causal and field.suffix_length:
                is_incomplete = full_length - start > limit
                loss_range = np.zeros_like(start), lengths[name] - field.suffix_length * is_incomplete
        return SegmentSpans(example, start, lengths, loss_range)

    def get_examples(self) -> NDArray[Any]:
        examples = self._arrays["example"]
        if self._shifts is None:
            return examples
        starts = (compute_offsets(self.counts)[:-1] + self._shifts).tolist()
        return np.concatenate(
            [examples[i : i + n] for i, n in zip(starts, self.counts.tolist(), strict=True)]
        )


class WindowIndex(CorpusIndex):
    """The `SegmentIndex` of sliding windows. Its memory does not depend on the number of windows.

    Args:
        corpus: The lengths of the examples, in exactly one field.
        length: The length of a window, special tokens included.
        stride: The distance between window starts. None makes the windows adjacent.
        concatenate: Slide over the concatenation of all examples instead of within each.
        mask_overlap: Exclude from the loss the tokens that the preceding window contains.

    Raises:
        ValueError: ``length`` exceeds the field's ``max_length``, or fits only the special tokens.
    """

    is_banded = has_exact_sizes = False

    def __init__(
        self, corpus: DatasetLengths, length: int, stride: int | None, concatenate: bool, mask_overlap: bool
    ) -> None:
        ((self._name, field),) = corpus.fields.items()
        self.corpus, self.is_concatenated = corpus, concatenate
        self._field = replace(field, offsets=field.offsets[[0, -1]]) if concatenate else field
        if _get_length_limit(self._name, field, length) < length:
            raise ValueError(
                f"`Windows.length` must be at most max_length={field.max_length} of the field "
                f"{self._name!r}, got {length}."
            )
        self.max_length, capacity = length, length - field.special_token_count
        self.stride = step = stride or capacity
        self._overlap = max(capacity - step, 0) if mask_overlap else 0

        def compute_arrays() -> dict[str, NDArray[Any]]:
            body_lengths = np.diff(self._field.offsets) - field.special_token_count
            counts = np.maximum(count_windows(body_lengths, capacity, step, partial=True), 1)
            last_lengths = np.minimum(body_lengths - (counts - 1) * step, capacity)
            omitted_tokens = (body_lengths - (counts - 1) * min(capacity, step) - last_lengths).sum()
            return {"first": compute_offsets(counts), "omitted": np.array([omitted_tokens])}

        self.key = f"windows-{_INDEX_VERSION}-{length}-{step}-{concatenate:d}"
        arrays = corpus.get_cached_arrays(self.key, compute_arrays)
        self._window_offsets = arrays["first"]
        self.sizes, self.counts = np.array([length]), self._window_offsets[-1:]
        self.overflows = OverflowCounts(omitted_tokens=int(arrays["omitted"][0]))

    def get_spans(self, indices: Ints, keys: Ints) -> SegmentSpans:
        """Return the windows at ``indices``. ``keys`` is unused."""
        field = self._field
        example, ordinal = locate_in_groups(self._window_offsets, indices)
        start = ordinal * self.stride
        remaining = field.get_lengths(example) - start
        length, loss_range = np.minimum(remaining, self.max_length), None
        if self._overlap or (field.causal and field.suffix_length):
            loss_start = (field.prefix_length + self._overlap) * (ordinal > 0)
            loss_range = loss_start, length - field.suffix_length * (remaining > length)
        if self.is_concatenated:
            example, start = locate_in_groups(self.field.offsets, start)
        return SegmentSpans(example, start, {self._name: length}, loss_range)

    def get_examples(self) -> NDArray[Any]:
        count = self.corpus.example_count
        return np.arange(count, dtype=np.min_scalar_type(count)).repeat(np.diff(self._window_offsets))


def merge_spans(spans: Sequence[SegmentSpans], groups: Sequence[Ints]) -> SegmentSpans:
    """Return the segments of all ``spans``, where ``groups`` has the result index of each of them."""
    inverse_order = np.argsort(np.concatenate(groups), kind="stable")

    def merge_arrays(arrays: Sequence[Ints]) -> Ints:
        return np.concatenate(arrays)[inverse_order]

    examples, starts, lengths, loss_ranges = zip(*spans, strict=True)
    loss_bounds = [merge_arrays(bound) for bound in zip(*filter(None, loss_ranges), strict=True)]
    return SegmentSpans(
        merge_arrays(examples),
        merge_arrays(starts),
        {name: merge_arrays([each[name] for each in lengths]) for name in lengths[0]},
        (loss_bounds[0], loss_bounds[1]) if loss_bounds else None,
    )


def _get_length_limit(name: str, field: FieldLengths, max_row_length: int | None) -> int:
    limit = min(field.max_length or _NO_LIMIT, max_row_length or _NO_LIMIT)
    if limit <= field.special_token_count:
        raise ValueError(
            f"A row of the field {name!r} must be longer than its {field.special_token_count} special "
            f"tokens, got a limit of {limit}. Increase max_length, or the batching's length or max_tokens."
        )
    return limit
