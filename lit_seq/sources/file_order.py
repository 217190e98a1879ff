"""Keep the records of a resumed run in the order that the run had, with the new records last.

An *input* is a file, a set of parallel files, or other data: one of `Builder.describe_inputs`.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Self

from lit_seq.core.hashing import hash_json
from lit_seq.sources.base import Chunk, Source
from lit_seq.sources.combined import ConcatSource
from lit_seq.sources.delegating import DelegatingSource
from lit_seq.sources.holdout import HashSplitSource


class InputRange(NamedTuple):
    """The records of an input that start after the line ``start``, up to the line ``stop`` or the end."""

    input_index: int
    start: int = 0
    stop: int | None = None


class SavedRange(NamedTuple):
    """An `InputRange` in a checkpoint. ``name`` and ``last_line`` are None if they are unknown."""

    input_index: int
    start: int = 0
    stop: int | None = None
    name: str | None = None
    """A hash of the file's name without its directory. A checkpoint must not reveal the name."""
    last_line: int | None = None
    """The line of the last example."""


@dataclass(frozen=True)
class LineRangeSource(DelegatingSource):
    """The records of the one input ``source`` between two lines, as in `InputRange`."""

    start: int
    stop: int | None

    def read(self, columns: Sequence[str]) -> Iterator[Chunk]:
        return self.read_with_extra_columns(columns, ())

    def read_with_extra_columns(self, columns: Sequence[str], extra: Sequence[str]) -> Iterator[Chunk]:
        for chunk in self.source.read_with_extra_columns(columns, extra):
            stop = chunk.line[-1] if self.stop is None else self.stop
            low, high = chunk.line.searchsorted([self.start, stop], side="right").tolist()
            if low < high:
                yield chunk.slice(low, high)

    def find_extra_columns(self, columns: Sequence[str], extra: Sequence[str]) -> list[str]:
        return self.source.find_extra_columns(columns, extra)

    def get_settings(self) -> dict[str, Any]:
        return {"lines": [self.start, self.stop], "source": self.source.get_settings()}


@dataclass(frozen=True)
class ReorderedSource(ConcatSource):
    """The result of `reorder_inputs`, which remembers its arguments."""

    original: Source = field(compare=False, repr=False)
    ranges: Sequence[InputRange] = field(compare=False, repr=False)

    def with_cache_dir(self, cache_dir: Path) -> Self:
        return replace(self, sources=[source.with_cache_dir(cache_dir) for source in self.sources])


def get_original_source(source: Source) -> Source:
    """Undo `reorder_inputs`."""
    return source.original if isinstance(source, ReorderedSource) else source


def get_input_names(source: Source, input_count: int) -> Sequence[str | None]:
    """Return the `SavedRange.name` of each input of ``source``."""
    names = source.names
    if len(names) != input_count:
        return [None] * input_count
    return [hash_json(PurePath(name).name)[:16] for name in names]


def find_input_ranges(
    hashes: Sequence[str],
    names: Sequence[str | None],
    saved_hashes: Sequence[str],
    saved_ranges: Sequence[SavedRange],
) -> list[InputRange]:
    """Return ranges that cover the inputs, and begin with the records that a checkpoint's corpus had.

    An input is recognized by its content, or else by its name, in which case it is assumed to have grown.

    >>> saved = [SavedRange(0, name="a", last_line=7), SavedRange(1, name="c", last_line=9)]
    >>> list(map(tuple, find_input_ranges(["A+", "B", "C"], ["a", "b", "c"], ["A", "C"], saved)))
    [(0, 0, 7), (2, 0, None), (0, 7, None), (1, 0, None)]

    Args:
        hashes: The content hash of each input.
        names: The name of each input.
        saved_hashes: The content hash of the input of each of ``saved_ranges``.
        saved_ranges: The checkpoint's ranges.
    """
    saved_inputs = [each.input_index for each in saved_ranges]
    unchanged = _match_keys(dict(zip(saved_inputs, saved_hashes, strict=True)), dict(enumerate(hashes)))
    unused = sorted(set(range(len(hashes))) - set(unchanged.values()))
    grown = _match_keys(
        {each.input_index: each.name for each in saved_ranges if each.input_index not in unchanged},
        {index: names[index] for index in unused if names[index]},
    )
    indices, ranges, tails = unchanged | grown, [], []
    for saved in saved_ranges:
        if (index := indices.get(saved.input_index)) is None:
            continue
        stop = saved.stop
        if saved.input_index in grown and stop is None and saved is not saved_ranges[-1]:
            stop = max(saved.start, saved.last_line or 0)
            tails.append(InputRange(index, stop))
        ranges.append(InputRange(index, saved.start, stop))
    return [*ranges, *tails, *map(InputRange, sorted(set(unused) - set(grown.values())))]


def reorder_inputs(source: Source, ranges: Sequence[InputRange]) -> ReorderedSource:
    """Return a source that reads ``ranges`` of the inputs of ``source``."""
    inputs = source.split_into_partitions(by_file=True)
    parts = [_select_lines(inputs[index].source, start, stop) for index, start, stop in ranges]
    return ReorderedSource(parts, source, ranges)


def _select_lines(source: Source, start: int, stop: int | None) -> Source:
    if (start, stop) == (0, None):
        return source
    if isinstance(source, HashSplitSource):  # the build recognizes it only as the outermost source
        return replace(source, source=_select_lines(source.source, start, stop))
    return LineRangeSource(source, start, stop)


def _match_keys(saved: Mapping[int, Hashable], current: Mapping[int, Hashable]) -> dict[int, int]:
    """Map the keys of ``saved`` to distinct keys of ``current`` that have the same value, in order."""
    candidates: defaultdict[Hashable, deque[int]] = defaultdict(deque)
    for key, value in current.items():
        candidates[value].append(key)
    return {key: candidates[value].popleft() for key, value in saved.items() if candidates[value]}
