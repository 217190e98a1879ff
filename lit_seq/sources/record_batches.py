"""Read complete records, with all columns and missing values, as the input of a user's function."""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import singledispatch
from itertools import batched, groupby, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.types import Ints
from lit_seq.sources.base import Source
from lit_seq.sources.columns import MissingColumnError
from lit_seq.sources.combined import ConcatSource
from lit_seq.sources.formats.by_extension import Files
from lit_seq.sources.formats.columnar import ColumnarSource
from lit_seq.sources.formats.json_lines import JsonLines, _parse_json
from lit_seq.sources.holdout import HashSplitSource
from lit_seq.sources.in_memory import IterableSource
from lit_seq.sources.io.line_reader import read_blocks, read_single_block
from lit_seq.sources.io.local_file import LocalFile

_BATCH_ROWS = 1 << 12
_UNNAMED_COLUMN = "text"

type Data = list[dict[str, Any]] | pa.Table


@dataclass(frozen=True)
class RecordBatch:
    """Consecutive records in the form in which they were read, so that dicts keep their keys and types.

    Attributes:
        data: A dict for each record, or a table.
        file: As in `Chunk`, like ``line``.
    """

    data: Data
    file: NDArray[np.int32]
    line: Ints

    def to_dicts(self) -> list[dict[str, Any]]:
        """Return a dict for each record."""
        return self.data if isinstance(self.data, list) else self.data.to_pylist()

    def to_table(self) -> pa.Table:
        """Return the records as a table, with a null for each missing key."""
        return pa.Table.from_struct_array(pa.array(self.data)) if isinstance(self.data, list) else self.data


@singledispatch
def read_records(source: Source) -> Iterator[RecordBatch]:
    """Yield all columns of the records of ``source``. The column of a format without names is ``text``."""
    file_count = 0
    for part in source.split_by_file():
        for chunk in part.read(_list_columns(part)):
            yield RecordBatch(chunk.table, chunk.file + file_count, chunk.line)
        file_count += len(part.names)


@read_records.register
def _read_concatenation(source: ConcatSource) -> Iterator[RecordBatch]:
    file_count = 0
    for part in source.sources:
        for batch in read_records(part):
            yield replace(batch, file=batch.file + file_count)
        file_count += len(part.names)


@read_records.register
def _read_files(source: Files) -> Iterator[RecordBatch]:
    return read_records(ConcatSource(source.split_by_file()))


@read_records.register
def _reject_held_out(source: HashSplitSource) -> Iterator[RecordBatch]:
    raise ValueError(
        "`map` and `filter` must precede `hold_out`, whose splits depend on the columns that are read, got a "
        f"held-out split of {source.names[0]}. Apply them to the complete source."
    )


@read_records.register
def _read_columnar(source: ColumnarSource) -> Iterator[RecordBatch]:
    for index, file in enumerate(source._files):
        yield from _number_records(source.read_tables(file), index, file.first_line)


@read_records.register
def _read_iterable(source: IterableSource) -> Iterator[RecordBatch]:
    def split_items() -> Iterator[Data]:
        for is_table, items in groupby(source._iterate_items(), lambda item: hasattr(item, "num_rows")):
            if is_table:
                yield from map(pa.table, items)
            else:  # a copy, because a function may modify its argument
                for batch in batched(items, _BATCH_ROWS):
                    yield pickle.loads(pickle.dumps(list(map(_to_dict, batch))))

    return _number_records(split_items(), 0)


@read_records.register
def _read_json(source: JsonLines) -> Iterator[RecordBatch]:
    for index, file in enumerate(source._files):
        for batch in _read_json_file(file, source.encoding, index):
            for record, line in zip(batch.data, batch.line, strict=True):
                if not isinstance(record, dict):
                    location = file.format_location(line)
                    raise ValueError(f"{location}: a record must map names to values, got {record!r:.80}.")
            yield batch


def _read_json_file(file: LocalFile, encoding: str, file_index: int) -> Iterator[RecordBatch]:
    blocks = (block for block in read_blocks(file, encoding) if not block.data.isspace())
    for block_index, block in enumerate(blocks):
        if block_index == 0 and block.data.lstrip().startswith(b"["):
            records = _parse_json(read_single_block(file, encoding).data, file, 1)
            yield from _number_records(iter([records]), file_index)
            return
        texts = pc.ascii_rtrim_whitespace(block.split_lines())
        indices = np.flatnonzero(pc.binary_length(texts))
        lines = block.first_line + indices
        records = list(map(_parse_json, texts.take(indices).to_pylist(), repeat(file), lines.tolist()))
        yield RecordBatch(records, np.full(len(lines), file_index, np.int32), lines)


def _number_records(parts: Iterator[Data], file_index: int, first_record: int = 1) -> Iterator[RecordBatch]:
    for part in parts:
        for start in range(0, len(part), _BATCH_ROWS):
            data = part[start : start + _BATCH_ROWS]
            yield RecordBatch(
                data, np.full(len(data), file_index, np.int32), first_record + np.arange(len(data))
            )
            first_record += len(data)


def _to_dict(item: Any) -> dict[str, Any]:
    return dict(item) if isinstance(item, Mapping) else {_UNNAMED_COLUMN: item}


def _list_columns(source: Source) -> list[str]:
    try:
        next(source.read(["\0"]), None)
    except MissingColumnError as error:
        return list(dict.fromkeys(filter(None, error.available)))
    return [_UNNAMED_COLUMN]
