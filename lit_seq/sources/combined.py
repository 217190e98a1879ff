"""Combine sources by concatenating their records or by zipping their columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.types import Ints
from lit_seq.sources.base import Chunk, Partition, Source, coalesce_chunks
from lit_seq.sources.columns import TextColumn, get_column_index
from lit_seq.sources.file_pairing import pair_files
from lit_seq.sources.messages import find_tools_columns


@dataclass(frozen=True)
class ConcatSource(Source):
    """The records of each of ``sources``, in order."""

    sources: Sequence[Source]

    def read(self, columns: Sequence[str]) -> Iterator[Chunk]:
        return self.read_with_extra_columns(columns, ())

    def read_with_extra_columns(self, columns: Sequence[str], extra: Sequence[str]) -> Iterator[Chunk]:
        return coalesce_chunks(self._read_chunks(columns, extra))

    def find_extra_columns(self, columns: Sequence[str], extra: Sequence[str]) -> list[str]:
        return [
            name for name in extra if any(each.find_extra_columns(columns, [name]) for each in self.sources)
        ]

    def get_filtered_count(self) -> int:
        return sum(source.get_filtered_count() for source in self.sources)

    def get_files(self) -> list[Path]:
        return [path for source in self.sources for path in source.get_files()]

    def get_settings(self) -> dict[str, Any]:
        return {"format": "Chain", "sources": [_get_child_settings(source) for source in self.sources]}

    @property
    def names(self) -> list[str]:
        return [name for source in self.sources for name in source.names]

    def with_cache_dir(self, cache_dir: Path) -> Self:
        return type(self)([source.with_cache_dir(cache_dir) for source in self.sources])

    def find_empty_rows(self) -> list[Ints]:
        return [lines for source in self.sources for lines in source.find_empty_rows()]

    def split_by_file(self) -> list[Source]:
        return [part for source in self.sources for part in source.split_by_file()]

    def split_into_partitions(self, *, by_file: bool = False) -> list[Partition]:
        return [part for source in self.sources for part in source.split_into_partitions(by_file=by_file)]

    def find_vocab_file(self, column: str) -> Path | None:
        return get_shared_vocab_file([source.find_vocab_file(column) for source in self.sources])

    def has_changed_records(self, columns: Sequence[str]) -> bool:
        return any(source.has_changed_records(columns) for source in self.sources)

    def _read_chunks(self, columns: Sequence[str], extra: Sequence[str]) -> Iterator[Chunk]:
        file_count = 0
        for source in self.sources:
            for chunk in source.read_with_extra_columns(columns, extra):
                yield Chunk(chunk.table, chunk.file + file_count, chunk.line)
            file_count += len(source.names)


@dataclass(frozen=True)
class ZipSource(Source):
    """One source per column, aligned by row. Blank lines are rows, except at the end.

    If all columns have the same number of files, each group of corresponding files must align separately.
    """

    sources: Mapping[str, Source]

    def read(self, columns: Sequence[str]) -> Iterator[Chunk]:
        if tools := find_tools_columns(columns, self.sources):
            raise ValueError(
                f"`Chat.tools` must not name a column of parallel files, got {tools[0]!r}. Save each chat "
                "and its tools in one record."
            )
        keys = {name: self._get_key(name) for name in columns}
        return coalesce_chunks(
            Chunk(pa.table({name: chunk.table[keys[name]] for name in keys}), chunk.file + index, chunk.line)
            for index, group in enumerate(self._groups)
            for chunk in _zip_sources(dict(zip(self._mark_text_keys(columns), group.values(), strict=True)))
        )

    def get_files(self) -> list[Path]:
        return [path for source in self._paired_sources.values() for path in source.get_files()]

    def get_settings(self) -> dict[str, Any]:
        settings = [[key, _get_child_settings(source)] for key, source in self._paired_sources.items()]
        return {"format": "Parallel", "sources": settings}

    @property
    def names(self) -> list[str]:
        groups = [[source.names for source in group.values()] for group in self._groups]
        if all(len(names) == 1 for group in groups for names in group):
            return [" + ".join(names[0] for names in group) for group in groups]
        return groups[0][0]

    def with_cache_dir(self, cache_dir: Path) -> Self:
        return type(self)({key: source.with_cache_dir(cache_dir) for key, source in self.sources.items()})

    def find_empty_rows(self) -> list[Ints]:
        # A record has the line number of its first column.
        return ConcatSource([next(iter(group.values())) for group in self._groups]).find_empty_rows()

    def split_into_partitions(self, *, by_file: bool = False) -> list[Partition]:
        return [Partition(type(self)(group)) for group in self._groups]

    def find_vocab_file(self, column: str) -> Path | None:
        key = self._get_key(column)
        return self.sources[key].find_vocab_file(key)

    def has_changed_records(self, columns: Sequence[str]) -> bool:
        pairs = zip(self._mark_text_keys(columns), self.sources.values(), strict=True)
        return any(source.has_changed_records([key]) for key, source in pairs)

    def _mark_text_keys(self, columns: Sequence[str]) -> list[str]:
        """Return the keys of ``sources``, each with the class, such as `TextColumn`, that requests it."""
        classes = {self._get_key(name): type(name) for name in columns if isinstance(name, TextColumn)}
        return [classes.get(key, str)(key) for key in self.sources]

    def _get_key(self, column: str) -> str:
        return list(self.sources)[get_column_index(column, self.sources, "the set of parallel files")]

    @cached_property
    def _paired_sources(self) -> dict[str, Source]:
        reference = next(iter(self.sources.values()))
        return {key: pair_files(source, reference) for key, source in self.sources.items()}

    @cached_property
    def _groups(self) -> list[Mapping[str, Source]]:
        columns = [source.split_by_file() for source in self._paired_sources.values()]
        if len(set(map(len, columns))) > 1 or any(len(part.names) > 1 for parts in columns for part in parts):
            return [self._paired_sources]
        return [dict(zip(self.sources, group, strict=True)) for group in zip(*columns, strict=True)]


def get_shared_vocab_file(paths: Sequence[Path | None]) -> Path | None:
    """Return the first of ``paths``. Raise `ValueError` unless all have the same content, or all are None."""
    if len({path and path.read_bytes() for path in set(paths)}) > 1:
        names = sorted(map(str, set(paths)))
        raise ValueError(f"Binarized files must share a dictionary, got {names}. Binarize them with one.")
    return paths[0]


def _get_child_settings(source: Source) -> dict[str, Any]:
    """Return the settings of ``source``, and how many of its parent's files belong to it."""
    return source.get_settings() | {"files": len(source.get_files())}


class ColumnBuffer:
    """A reader of one column that returns any number of the buffered rows."""

    def __init__(self, key: str, source: Source) -> None:
        self.key, self.source, self.row_count = key, source, 0
        self._chunks = source.read([key])
        self._buffer: Chunk | None = None

    def fill_buffer(self) -> int:
        """Read a chunk if the buffer is empty, and return the number of buffered rows."""
        self._buffer = self._buffer or next(self._chunks, None)
        return len(self._buffer or ())

    def pop_rows(self, count: int) -> Chunk:
        """Remove and return the first ``count`` buffered rows."""
        chunk = cast(Chunk, self._buffer)
        self._buffer = chunk.slice(count, len(chunk))
        self.row_count += count
        return chunk.slice(0, count)


def _zip_sources(sources: Mapping[str, Source]) -> Iterator[Chunk]:
    buffers = [ColumnBuffer(key, source) for key, source in sources.items()]
    while count := min(buffer.fill_buffer() for buffer in buffers):
        chunks = [buffer.pop_rows(count) for buffer in buffers]
        table = pa.table([chunk.table[0] for chunk in chunks], names=list(sources))
        yield Chunk(table, chunks[0].file, chunks[0].line)
    has_extra_rows = False
    for buffer in buffers:
        while count := buffer.fill_buffer():
            has_extra_rows |= not _is_blank(buffer.pop_rows(count)).all()
    if has_extra_rows:
        counts = " and ".join(f"{', '.join(item.source.names)} has {item.row_count:,}" for item in buffers)
        hint = _get_alignment_hint(max(buffers, key=lambda buffer: buffer.row_count))
        raise ValueError(f"Parallel files must have the same number of lines, but {counts}. {hint}.")


def _get_alignment_hint(longest: ColumnBuffer) -> str:
    for chunk in longest.source.read([longest.key]):
        if len(blank_rows := chunk.filter(_is_blank(chunk))):
            name = longest.source.names[blank_rows.file[0]]
            return f"Check for extra blank lines. The first is {name}, line {blank_rows.line[0]}"
    return "Align them, so that line N of each file belongs to the same record"


def _is_blank(chunk: Chunk) -> NDArray[np.bool_]:
    if (column := chunk.table[0]).type != pa.large_string():
        return np.zeros(len(chunk), np.bool_)
    return np.asarray(pc.equal(pc.utf8_trim_whitespace(column), ""), np.bool_)
