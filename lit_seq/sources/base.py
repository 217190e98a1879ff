"""The interface of a source: a stream of Arrow columns, with the file and line of each row."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_seq.core.config import ConfigBase
from lit_seq.core.types import Ints
from lit_seq.sources.columns import MissingColumnError
from lit_seq.sources.io.local_file import LocalFile

CHUNK_BYTES = 2 << 20

Rows = tuple[pa.Table, NDArray[np.int64]]
"""Consecutive records of one file, and the line number of each."""


@dataclass(frozen=True)
class Chunk:
    """A few megabytes of consecutive records. A source never yields an empty chunk.

    Attributes:
        table: The requested columns, with the requested names and order. Each is contiguous and has no nulls.
            Strings are valid UTF-8 in ``large_string``, and lists are ``large_list``.
        file: The index of each row's file in `Source.names`. Shape ``[rows]``.
        line: The one-based line number at which each row starts, or its record number in a format without
            lines. Shape ``[rows]``.
    """

    table: pa.Table
    file: NDArray[np.int32]
    line: NDArray[np.int64]

    @classmethod
    def from_rows(cls, rows: Rows, file_index: int) -> "Chunk":
        """Create a chunk of ``rows``, which all belong to the file at ``file_index``."""
        table, lines = rows
        return cls(table, np.full(len(lines), file_index, np.int32), lines)

    def __len__(self) -> int:
        return len(self.line)

    def slice(self, start: int, stop: int) -> "Chunk":
        """Return the rows from ``start`` to ``stop``, without a copy."""
        return Chunk(self.table[start:stop], self.file[start:stop], self.line[start:stop])

    def filter(self, mask: NDArray[np.bool_]) -> "Chunk":
        """Return the rows where ``mask``, of shape ``[rows]``, is true."""
        return Chunk(self.table.filter(mask), self.file[mask], self.line[mask])


@dataclass(frozen=True)
class Partition:
    """Consecutive records of a source that one task reads, and that are cached together.

    Attributes:
        source: Reads the records. Its files are consecutive ones of the complete source.
        file: The file of which it reads only `LocalFile.range`, if any.
    """

    source: "Source"
    file: LocalFile | None = None


class Source(ConfigBase, ABC):
    """A sequence of records with named columns. The constructor reads no data."""

    @abstractmethod
    def read(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Yield the records in order. They do not depend on the chunk boundaries.

        Args:
            columns: The names of the columns to read.

        Raises:
            MissingColumnError: The data lacks one of ``columns``.
            ValueError: The data is malformed. The message names the file and the line.
        """

    @abstractmethod
    def get_files(self) -> list[Path]:
        """Return the local files whose content determines the records. Download URLs first."""

    @abstractmethod
    def get_settings(self) -> dict[str, Any]:
        """Return, as JSON, all that determines the records except file content. It contains no path."""

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The name of each file in error messages, without credentials."""

    @abstractmethod
    def with_cache_dir(self, cache_dir: Path) -> Self:
        """Return a copy that resolves its data again, and downloads into ``cache_dir`` by default."""

    def map(self, function: Callable[[Any], Any], *, version: str | int, batched: bool = False) -> "Source":
        """Return a source with the columns that ``function`` adds or replaces. Records keep their lines.

        Args:
            function: Takes a record as a dict, and returns a dict of columns. It must be deterministic and
                thread-safe.
            version: Part of the cache key. Change it when the results of ``function`` change.
            batched: ``function`` takes an Arrow table, and returns a table or a dict with as many rows.
        """
        from lit_seq.sources.transformed import Mapped

        return Mapped(self, function, version=version, batched=batched)

    def filter(
        self, function: Callable[[Any], Any], *, version: str | int, batched: bool = False
    ) -> "Source":
        """Return a source of the records for which ``function`` is true. The build counts the others.

        The arguments are those of `map`. With ``batched``, ``function`` returns a boolean for each row.
        """
        from lit_seq.sources.transformed import Filtered

        return Filtered(self, function, version=version, batched=batched)

    def get_filtered_count(self) -> int:
        """Return the number of records that `filter` dropped in the last complete read."""
        return 0

    def read_with_extra_columns(self, columns: Sequence[str], extra: Sequence[str]) -> Iterator[Chunk]:
        """Yield ``columns`` and the available ones of ``extra``, which do not affect a held-out split."""
        return self.read([*columns, *self.find_extra_columns(columns, extra)])

    def find_extra_columns(self, columns: Sequence[str], extra: Sequence[str]) -> list[str]:
        """Return those of ``extra`` that the first or the last file has in addition to ``columns``."""
        parts = self.split_by_file() if extra else []
        return [
            name
            for name in extra
            if any(part._has_columns([*columns, name]) for part in parts[:1] + parts[1:][-1:])
        ]

    def find_empty_rows(self) -> list[Ints]:
        """Return, for each file in `names`, the line numbers of the empty rows that `read` skips."""
        return [np.zeros(0, np.int64)] * len(self.names)

    def split_by_file(self) -> list["Source"]:
        """Return sources, of one file each if possible, whose concatenation equals this source."""
        return [self]

    def split_into_partitions(self, *, by_file: bool = False) -> list[Partition]:
        """Return partitions whose concatenation equals this source: files, ranges or groups of files.

        With ``by_file``, files are neither divided nor grouped.
        """
        return [Partition(self)]

    def find_vocab_file(self, column: str) -> Path | None:
        """Return the dictionary file of a ``column`` of binarized ids, or None."""
        return None

    def has_changed_records(self, columns: Sequence[str]) -> bool:
        """Return whether release 0.1 misread ``columns``, so that its cache entries are invalid.

        This reads all records, and raises as `read` does.
        """
        return False

    def has_column(self, column: str) -> bool:
        """Return whether the first records have ``column``."""
        return self.split_by_file()[0]._has_columns([column])

    def _has_columns(self, columns: Sequence[str]) -> bool:
        try:
            next(self.read(columns), None)
        except MissingColumnError:
            return False
        return True


def coalesce_chunks(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Concatenate small adjacent ``chunks`` of one schema, to amortize the per-chunk cost of small files."""
    pending: list[Chunk] = []
    pending_bytes = 0
    for chunk in filter(len, chunks):
        if pending and chunk.table.schema != pending[0].table.schema:
            yield _concatenate_chunks(pending)
            pending, pending_bytes = [], 0
        pending.append(chunk)
        pending_bytes += chunk.table.nbytes
        if pending_bytes >= CHUNK_BYTES // 2:
            yield _concatenate_chunks(pending)
            pending, pending_bytes = [], 0
    if pending:
        yield _concatenate_chunks(pending)


def _concatenate_chunks(chunks: Sequence[Chunk]) -> Chunk:
    return Chunk(
        pa.concat_tables([chunk.table for chunk in chunks]).combine_chunks(),
        np.concatenate([chunk.file for chunk in chunks]),
        np.concatenate([chunk.line for chunk in chunks]),
    )
