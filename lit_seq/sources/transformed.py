"""Sources that apply a user's function to the records of another source."""

import pickle
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, Self

import numpy as np
import pyarrow as pa

from lit_seq.core.parallel import map_in_threads
from lit_seq.core.types import Ints
from lit_seq.sources.arrow_conversion import build_table, convert_tables, format_whole_floats
from lit_seq.sources.base import Chunk, Partition, Source, coalesce_chunks
from lit_seq.sources.delegating import DelegatingSource
from lit_seq.sources.function_identity import hash_function
from lit_seq.sources.record_batches import RecordBatch, read_records
from lit_seq.sources.resolve import as_source


@dataclass(frozen=True, eq=False)
class TransformedSource(DelegatingSource):
    """The base of `Mapped` and `Filtered`. ``source`` is any value that `as_source` accepts."""

    function: Callable[[Any], Any]
    _: KW_ONLY
    version: str | int
    batched: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", as_source(self.source))
        if not callable(self.function):
            raise TypeError(f"`function` must be callable, got {self.function!r:.80}.")
        if not isinstance(self.version, str | int):
            raise TypeError(f"`version` must be a string or an integer, got {self.version!r:.80}.")

    @abstractmethod
    def transform_batch(self, batch: RecordBatch) -> RecordBatch:
        """Return the result of ``function`` for the records of ``batch``."""

    def read_batches(self) -> Iterator[RecordBatch]:
        """Yield the transformed records, with all columns."""
        return map_in_threads(self.transform_batch, read_records(self.source))

    def read(self, columns: Sequence[str]) -> Iterator[Chunk]:
        return coalesce_chunks(
            chunk for batch in self.read_batches() for chunk in self._select_columns(batch, columns)
        )

    def get_settings(self) -> dict[str, Any]:
        settings = {"format": type(self).__name__, "version": self.version, "batched": self.batched}
        return settings | {"function": self._function_hash, "source": self.source.get_settings()}

    def find_empty_rows(self) -> list[Ints]:
        return self.source.find_empty_rows()

    def split_into_partitions(self, *, by_file: bool = False) -> list[Partition]:
        partitions = self.source.split_into_partitions(by_file=by_file)
        return [replace(each, source=self._with_source(each.source)) for each in partitions]

    def _with_source(self, source: Source) -> Self:
        """Return a copy for a part of the source, which keeps what is known about ``function``."""
        part = copy(self)
        vars(part).update(source=source, _function_hash=self._function_hash, _dropped_count=0)
        return part

    def get_filtered_count(self) -> int:
        return self.source.get_filtered_count()

    @cached_property
    def _function_hash(self) -> str:
        return hash_function(self.function)

    def _format_location(self, batch: RecordBatch, row: int) -> str:
        return f"{self.names[batch.file[row]]}, line {batch.line[row]}"

    def _call_function(self, batch: RecordBatch, arguments: Sequence[Any]) -> list[Any]:
        """Return the result for each of ``arguments``, which are the records of ``batch`` or its table."""
        results: list[Any] = []
        try:
            results.extend(self.function(argument) for argument in arguments)
        except Exception as error:
            subject = "the batch that starts at" if self.batched else "the record at"
            error.add_note(f"Raised for {subject} {self._format_location(batch, len(results))}.")
            raise
        return results

    def _create_result_error(self, batch: RecordBatch, row: int, rule: str, result: object) -> ValueError:
        location = self._format_location(batch, row)
        return ValueError(f"{location}: `function` must return {rule}, got {result!r:.80}.")

    def _select_columns(self, batch: RecordBatch, columns: Sequence[str]) -> Iterator[Chunk]:
        locate_row, start = partial(self._format_location, batch), 0
        if isinstance(batch.data, list):
            tables = [build_table(batch.data, columns, locate_row)]
        else:
            try:
                tables = [rows for rows, _ in convert_tables([batch.data], columns, "", set())]
            except ValueError:  # this raises the error again, with the record's line
                tables = [build_table(batch.to_dicts(), columns, locate_row)]
        for table in tables:
            rows = slice(start, start := start + len(table))
            yield Chunk(format_whole_floats(table, columns, set()), batch.file[rows], batch.line[rows])


@dataclass(frozen=True, eq=False)
class Mapped(TransformedSource):
    """The result of `Source.map`, which documents the attributes."""

    def preserves_column(self, column: str) -> bool:
        """Return whether ``function`` leaves ``column`` unchanged in the first batch.

        If so, a change in a later batch raises `ValueError`, because the caller relies on the result.
        """
        if column not in self._is_preserved:
            batch = next(read_records(self.source), None)
            self._is_preserved[column] = batch is None or (
                _copy_values(batch, column) == _copy_values(self._apply_function(batch), column)
            )
        return self._is_preserved[column]

    def transform_batch(self, batch: RecordBatch) -> RecordBatch:
        originals = {name: _copy_values(batch, name) for name, flag in self._is_preserved.items() if flag}
        result = self._apply_function(batch)
        for name, expected in originals.items():
            if (actual := _copy_values(result, name)) != expected:
                row = next(row for row, value in enumerate(actual) if value != expected[row])
                raise ValueError(
                    f"{self._format_location(batch, row)}: `function` must preserve the ClassLabel {name!r}, "
                    f"as it does in the first batch, got {actual[row]!r:.80}. Write new ids to a new column."
                )
        return result

    @cached_property
    def _is_preserved(self) -> dict[str, bool]:
        return {}

    def _apply_function(self, batch: RecordBatch) -> RecordBatch:
        if not self.batched:
            records = batch.to_dicts()
            for row, result in enumerate(self._call_function(batch, records)):
                if not isinstance(result, Mapping):
                    raise self._create_result_error(batch, row, "a dict of columns", result)
                records[row] = {**records[row], **result}
            return replace(batch, data=records)
        table = batch.to_table()
        (result,) = self._call_function(batch, [table])
        if not isinstance(result, Mapping | pa.Table | pa.RecordBatch):
            raise self._create_result_error(batch, 0, "a table or a dict of columns", result)
        new_table = pa.table(dict(result) if isinstance(result, Mapping) else result)
        if len(new_table) != len(table):
            raise self._create_result_error(batch, 0, f"{len(table)} rows", len(new_table))
        old, new = (dict(zip(each.column_names, each.columns, strict=True)) for each in (table, new_table))
        if not isinstance(batch.data, list):
            return replace(batch, data=pa.table(old | new))
        # Arrow has unified the keys and types of nested values, so unchanged columns keep their originals.
        for name, column in new.items():
            if name not in old or not column.equals(old[name]):
                for record, value in zip(batch.data, column.to_pylist(), strict=True):
                    record[name] = value
        return batch


@dataclass(frozen=True, eq=False)
class Filtered(TransformedSource):
    """The result of `Source.filter`, which documents the attributes."""

    def transform_batch(self, batch: RecordBatch) -> RecordBatch:
        if self.batched:
            (result,) = self._call_function(batch, [batch.to_table()])
            is_kept = np.asarray(result.fill_null(False) if hasattr(result, "fill_null") else result)
            if is_kept.dtype != bool or is_kept.shape != batch.line.shape:
                raise self._create_result_error(batch, 0, f"{len(batch.line)} booleans", is_kept)
        else:
            is_kept = np.fromiter(map(bool, self._call_function(batch, batch.to_dicts())), bool)
        data = (
            list(compress(batch.data, is_kept))
            if isinstance(batch.data, list)
            else batch.data.filter(is_kept)
        )
        return RecordBatch(data, batch.file[is_kept], batch.line[is_kept])

    def read_batches(self) -> Iterator[RecordBatch]:
        dropped_count = 0
        for batch, kept in self._filter_batches():
            dropped_count += len(batch.line) - len(kept.line)
            if len(kept.line):
                yield kept
        vars(self)["_dropped_count"] = dropped_count

    def get_filtered_count(self) -> int:
        return super().get_filtered_count() + int(vars(self).get("_dropped_count", 0))

    def find_empty_rows(self) -> list[Ints]:
        # A dropped record counts as an empty row, so that prediction N stays on line N.
        lines = [[each] for each in super().find_empty_rows()]
        for batch, kept in self._filter_batches():
            for file in np.unique(batch.file):
                lines[file].append(np.setdiff1d(batch.line[batch.file == file], kept.line[kept.file == file]))
        return [np.sort(np.concatenate(each)) for each in lines]

    def _filter_batches(self) -> Iterator[tuple[RecordBatch, RecordBatch]]:
        return map_in_threads(lambda batch: (batch, self.transform_batch(batch)), read_records(self.source))


def _copy_values(batch: RecordBatch, column: str) -> list[Any]:
    """Return the values of ``column``, as copies that a function's in-place changes do not affect."""
    if isinstance(batch.data, list):
        return list(pickle.loads(pickle.dumps([record.get(column) for record in batch.data])))
    has_column = column in batch.data.column_names
    return list(batch.data[column].to_pylist()) if has_column else [None] * len(batch.line)


@read_records.register
def _read_transformed(source: TransformedSource) -> Iterator[RecordBatch]:
    return source.read_batches()
