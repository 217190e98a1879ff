"""Base classes of the sources that read files."""

import codecs
import os
import re
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

from lit_seq.core.parallel import map_in_threads, prefetch_first_items
from lit_seq.core.urls import redact, redact_url
from lit_seq.sources.base import Chunk, Partition, Rows, Source, coalesce_chunks
from lit_seq.sources.columns import MissingColumnError
from lit_seq.sources.io.line_reader import SMALL_FILE_BYTES
from lit_seq.sources.io.local_file import FileRange, LocalFile
from lit_seq.sources.io.paths import Location, resolve_location
from lit_seq.sources.partitioning import group_files, split_text_file


@dataclass(frozen=True, repr=False)
class FileSource(Source):
    """Files that are read in order. The class name and the fields of a subclass are part of the cache key.

    Attributes:
        path: A path, a glob or a URL, or a list of them. ``archive.zip::glob`` selects archive members.
        cache_dir: The directory for downloads and extracted archives. Defaults to that of the DataModule.
    """

    path: Location | Sequence[Location]
    _: KW_ONLY
    cache_dir: Location | None = None

    def __post_init__(self) -> None:
        if not self.locations or not all(isinstance(item, str | os.PathLike) for item in self.locations):
            value = redact(repr(self.path))
            raise TypeError(f"`path` must be a path, a glob, a URL or a non-empty list of them, got {value}.")

    def __repr__(self) -> str:
        paths = [os.fspath(location) for location in self.locations]
        paths = [redact_url(path) if "://" in path else path for path in paths]
        options = "".join(f", {name}={value!r}" for name, value in self.get_options().items())
        return f"{type(self).__name__}({paths[0] if len(paths) == 1 else paths!r}{options})"

    @abstractmethod
    def read_file(self, file: LocalFile, columns: Sequence[str]) -> Iterator[Rows]:
        """Yield ``columns`` of the records of ``file``. Raise `ValueError` if the file is malformed."""

    def read(self, columns: Sequence[str]) -> Iterator[Chunk]:
        # Reading a small file is mostly Python code, so threads would only contend for the GIL.
        files = self._files
        readers: Iterator[Iterator[Rows]]
        if len(files) == 1 or sum(file.path.stat().st_size for file in files) < SMALL_FILE_BYTES * len(files):
            readers = (self.read_file(file, columns) for file in files)
        else:
            readers = map_in_threads(lambda file: prefetch_first_items(self.read_file(file, columns)), files)
        chunks = (Chunk.from_rows(rows, index) for index, reader in enumerate(readers) for rows in reader)
        return coalesce_chunks(chunks)

    def get_files(self) -> list[Path]:
        return [file.path for file in self._files]

    def get_settings(self) -> dict[str, Any]:
        return {"format": type(self).__name__} | self.get_options()

    @property
    def names(self) -> list[str]:
        return [file.name for file in self._files]

    def with_cache_dir(self, cache_dir: Path) -> Self:
        return replace(self, cache_dir=self.cache_dir or cache_dir)

    def split_by_file(self) -> list[Source]:
        return [replace(self, path=[file]) for file in self._files]

    def split_into_partitions(self, *, by_file: bool = False) -> list[Partition]:
        if by_file:
            return [Partition(replace(self, path=[file])) for file in self._files]
        # A user's subclass may not read its files through the functions that apply a range.
        supports_ranges, partitions = type(self).__module__.startswith(f"{__package__}."), []
        for group in group_files(self._files):
            files = self._files[group]
            ranges = self.find_ranges(files[0]) if supports_ranges and len(files) == 1 else []
            if len(ranges) > 1:
                parts = [replace(files[0], range=each) for each in ranges]
                partitions += [Partition(replace(self, path=[part]), part) for part in parts]
            else:
                partitions.append(Partition(replace(self, path=files)))
        return partitions

    def find_ranges(self, file: LocalFile) -> list[FileRange]:
        """Return the parts of a large ``file`` that `read_file` can read separately, if any."""
        return []

    def has_changed_records(self, columns: Sequence[str]) -> bool:
        deque(self.read(columns), maxlen=0)
        return any(file.applied_fixes for file in self._files)

    @cached_property
    def files_by_location(self) -> list[list[LocalFile]]:
        """The files that each item of ``path`` matches."""
        return [resolve_location(location, self.cache_dir) for location in self.locations]

    def get_options(self) -> dict[str, Any]:
        """Return the arguments of the format."""
        return {field.name: getattr(self, field.name) for field in fields(self)[len(fields(FileSource)) :]}

    @property
    def locations(self) -> list[Location]:
        """The items of ``path``."""
        is_list = isinstance(self.path, Sequence) and not isinstance(self.path, str)
        return list(self.path) if is_list else [self.path]  # type: ignore[arg-type, list-item]

    @cached_property
    def _files(self) -> list[LocalFile]:
        return list(chain.from_iterable(self.files_by_location))


@dataclass(frozen=True, repr=False)
class TextSource(FileSource):
    """Files of a text format.

    Attributes:
        encoding: Any text encoding that Python supports. A byte-order mark is removed.
    """

    _: KW_ONLY
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(f"`encoding` must be a text encoding, got {self.encoding!r}.") from None
        object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name.removesuffix("-sig"))

    def find_ranges(self, file: LocalFile) -> list[FileRange]:
        boundary = self._get_record_boundary(file) if self.encoding == "utf-8" else None
        return split_text_file(file, boundary) if boundary else []

    def _get_record_boundary(self, file: LocalFile) -> re.Pattern[bytes] | None:
        """Return a pattern whose every match in ``file`` ends between two records, if there is one."""
        return None


def validate_column_names(columns: Sequence[str] | None) -> list[str] | None:
    """Return the option ``columns`` as a list, or None. Raise `TypeError` unless it is a list of strings."""
    if columns is None:
        return None
    if isinstance(columns, str) or not columns or not all(isinstance(name, str) for name in columns):
        raise TypeError(f"`columns` must be a list of names, such as ['text', 'label'], got {columns!r}.")
    return list(columns)


def get_single_column(columns: Sequence[str], location: str, format_name: str) -> str:
    """Return the only item of ``columns``, for a format with one unnamed column, or raise `ValueError`."""
    if len(columns) != 1:
        raise MissingColumnError(
            f"{location} is read as {format_name}, which has one column, but the fields request "
            f"{list(columns)}. Give them the same `column`, pass one file each as {{column: path}}, or "
            f"specify the format, as in Tsv(path, columns={list(columns)}) or Conll(path)."
        )
    return columns[0]
