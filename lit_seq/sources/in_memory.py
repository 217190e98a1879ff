"""Sources of Python objects: lists, data frames, datasets and generator functions."""

import hashlib
import json
import os
import re
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from lit_seq.sources.arrow_conversion import (
    CONVERSION_ERRORS,
    convert_records,
    convert_tables,
    format_whole_floats,
    normalize_type,
)
from lit_seq.sources.base import Chunk, Source, coalesce_chunks
from lit_seq.sources.file_source import get_single_column
from lit_seq.sources.io.paths import Location, find_local_files
from lit_seq.sources.messages import MessagesColumn
from lit_seq.sources.row_hashes import hash_rows

_BATCH_ROWS = 1 << 12


class IterableSource(Source):
    """A source over an iterable of dicts, strings or Arrow tables."""

    @abstractmethod
    def _iterate_items(self) -> Iterable[Any]: ...

    def _iterate_items_for(self, columns: Sequence[str]) -> Iterable[Any]:
        return self._iterate_items()

    def read(self, columns: Sequence[str]) -> Iterator[Chunk]:
        return self._read_chunks(columns, set())

    def has_changed_records(self, columns: Sequence[str]) -> bool:
        applied_fixes: set[str] = set()
        deque(self._read_chunks(columns, applied_fixes), maxlen=0)
        return bool(applied_fixes)

    def _read_chunks(self, columns: Sequence[str], applied_fixes: set[str]) -> Iterator[Chunk]:
        (name,) = self.names
        first, items = _peek_first(self._iterate_items_for(columns))
        if isinstance(first, pa.Table | pa.RecordBatch):
            batches = convert_tables(items, columns, name, applied_fixes)
        else:
            if isinstance(first, str):
                column = get_single_column(columns, name, "a list of texts")
                items = ({column: text} for text in items)
            batches = convert_records(items, columns, name)
        return coalesce_chunks(
            Chunk.from_rows((format_whole_floats(table, columns, applied_fixes), lines), 0)
            for table, lines in batches
        )

    @cached_property
    def _digest(self) -> str:
        return _hash_items(self._iterate_items())


@dataclass(frozen=True, eq=False)
class Records(IterableSource):
    """In-memory data. Its cache key is a digest of its content.

    Attributes:
        data: A list of dicts or of strings, a dict of columns, a pandas ``DataFrame``, an Arrow table or a
            Hugging Face ``Dataset``.
    """

    data: Any = field(repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.data, str | os.PathLike | Iterator) or not hasattr(self.data, "__len__"):
            raise TypeError(f"`data` must be a list, a dict or a table, got {type(self.data).__name__}.")
        if isinstance(self.data, set | frozenset):
            raise TypeError("`data` must have the same order in all processes, got a set. Pass sorted(data).")
        if isinstance(self.data, Mapping):
            sizes = {key: None if isinstance(item, str) else len(item) for key, item in self.data.items()}
            if len(set(sizes.values())) > 1 or None in sizes.values():
                raise ValueError(f"The columns must be lists of equal length, got the lengths {sizes}.")

    def get_files(self) -> list[Path]:
        return []

    def get_settings(self) -> dict[str, Any]:
        return {"format": "Records", "digest": self._digest}

    @property
    def names(self) -> list[str]:
        return ["the data in memory"]

    def with_cache_dir(self, cache_dir: Path) -> Self:
        return type(self)(self.data)

    @property
    def _is_dict_of_columns(self) -> bool:
        return isinstance(self.data, Mapping) or (
            is_from_package(self.data, "pandas") and self.data.ndim == 2
        )

    def _iterate_items_for(self, columns: Sequence[str]) -> Iterable[Any]:
        if self._is_dict_of_columns and any(isinstance(name, MessagesColumn) for name in columns):
            return _iterate_rows(_get_columns_by_name(self.data))  # a table would unify nested values
        return self._iterate_items()

    def _iterate_items(self) -> Iterable[Any]:
        data = self.data
        if isinstance(data, pa.Table | pa.RecordBatch):
            yield data
        elif is_from_package(data, "datasets") and hasattr(data, "with_format"):
            has_transform = getattr(data, "format", {}).get("type") == "custom"  # with_format would drop it
            yield from data if has_transform else data.with_format("arrow").iter(_BATCH_ROWS)
        elif self._is_dict_of_columns:
            columns = _get_columns_by_name(data)
            try:
                table = pa.table({key: pa.array(values, from_pandas=True) for key, values in columns.items()})
            except CONVERSION_ERRORS:  # a column has mixed types, but it may not be requested
                yield from _iterate_rows(columns)
            else:
                yield table
        else:
            yield from data if isinstance(data, Iterable) else map(data.__getitem__, range(len(data)))


@dataclass(frozen=True, eq=False)
class Reader(IterableSource):
    """Records from a user-defined function.

    Attributes:
        records: A function without arguments that yields dicts, strings or Arrow tables, deterministically.
        version: If None, the function is exhausted at every start, so that the cache detects any change.
            Otherwise the cache key covers only ``version``, the content of ``paths`` and the first 8 items.
        paths: The local files or globs that the function reads.
    """

    records: Callable[[], Iterable[Any]]
    _: KW_ONLY
    version: str | int | None = None
    paths: Location | Sequence[Location] = ()

    def __post_init__(self) -> None:
        if not callable(self.records):
            raise TypeError(f"`records` must be a function, got {type(self.records).__name__}.")

    def get_files(self) -> list[Path]:
        paths = [self.paths] if isinstance(self.paths, str | os.PathLike) else self.paths
        return [path for pattern in paths for path in find_local_files(os.fspath(pattern))]

    def get_settings(self) -> dict[str, Any]:
        if self.version is None:
            return {"format": "Records", "digest": self._digest}
        return {"format": "Reader", "version": self.version, "start": self._prefix_digest}

    @property
    def names(self) -> list[str]:
        function = getattr(self.records, "func", self.records)  # unwraps functools.partial
        return [f"the reader {getattr(function, '__qualname__', type(function).__qualname__)}"]

    def with_cache_dir(self, cache_dir: Path) -> Self:
        return replace(self)

    def _iterate_items(self) -> Iterable[Any]:
        return self.records()

    @cached_property
    def _prefix_digest(self) -> str:
        """The digest of the first items, which distinguishes splits with the same version and files."""
        return _hash_items(islice(self.records(), 8))


def is_from_package(value: object, package: str) -> bool:
    """Return whether ``value`` is an instance of a class of ``package``, without importing it."""
    return any(cls.__module__.partition(".")[0] == package for cls in type(value).__mro__)


def _get_columns_by_name(data: Any) -> dict[str, Any]:
    """Return the columns. Duplicate names get trailing spaces, so that a request for one is ambiguous."""
    pairs = [(str(key), values) for key, values in data.items()]
    counts = Counter(name for name, _ in pairs)
    return {name + " " * i * (counts[name] > 1): values for i, (name, values) in enumerate(pairs, 1)}


def _iterate_rows(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _peek_first(items: Iterable[Any]) -> tuple[Any, Iterator[Any]]:
    stream = iter(items)
    head = list(islice(stream, 1))
    return head[0] if head else None, chain(head, stream)


def _hash_items(items: Iterable[Any]) -> str:
    first, stream = _peek_first(items)
    if isinstance(first, pa.Table | pa.RecordBatch):
        return _hash_tables(stream)
    digest = hashlib.sha256()
    while batch := list(islice(stream, _BATCH_ROWS)):
        digest.update(json.dumps(batch, default=_to_json_value, skipkeys=True).encode())
    return digest.hexdigest()


def _hash_tables(stream: Iterable[pa.Table | pa.RecordBatch]) -> str:
    """Return a digest of the values of each column that does not depend on the batch boundaries."""
    digests: dict[str, Any] = {}
    for table in stream:
        for name, column in zip(table.column_names, pa.table(table).columns, strict=True):
            data_type = normalize_type(column.type, name, lambda _: "the data in memory")
            digest = digests.setdefault(f"{name}: {data_type}", hashlib.sha256())
            for start in range(0, len(column), _BATCH_ROWS):
                digest.update(_serialize_column(column[start : start + _BATCH_ROWS], data_type))
    hex_digests = {key: digest.hexdigest() for key, digest in digests.items()}
    return hashlib.sha256(json.dumps(hex_digests).encode()).hexdigest()


def _serialize_column(column: pa.ChunkedArray, data_type: pa.DataType) -> bytes:
    try:
        return hash_rows(column.cast(data_type).combine_chunks()).tobytes()
    except pa.ArrowException:  # a type without a vectorized hash, such as a map
        return repr(column.to_pylist()).encode()


def _to_json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Collection):
        return list(value)
    return re.sub(r" at 0x\w+", "", repr(value))  # memory addresses differ between runs
