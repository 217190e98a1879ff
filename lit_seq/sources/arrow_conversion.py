"""Convert Arrow tables and Python records to the requested columns, in the types of a `Chunk`."""

import bisect
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import islice
from operator import getitem
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lit_seq.sources import base
from lit_seq.sources.base import Rows
from lit_seq.sources.columns import ListOf, TextColumn, get_key_path
from lit_seq.sources.messages import (
    DEFAULT_TOOLS_COLUMN,
    MessagesColumn,
    find_tools_columns,
    pack_messages,
    to_python,
)
from lit_seq.sources.missing_numbers import fill_missing_numbers

MAX_NESTING_DEPTH = 32
CONVERSION_ERRORS = (pa.ArrowException, OverflowError, ValueError)
"""The exceptions that Arrow raises for values that it cannot represent."""
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_JSON_TYPE_NAME = "extension<arrow.json>"
_STRING_TYPES = (pa.string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())

type RowLocator = Callable[[int], str]
"""Returns the location of a row index, for an error message."""


def convert_tables(
    tables: Iterable[pa.Table | pa.RecordBatch],
    columns: Sequence[str],
    name: str,
    applied_fixes: set[str],
    first_record: int = 1,
) -> Iterator[Rows]:
    """Yield ``columns`` of consecutive ``tables`` in slices of about one chunk. Errors cite ``name``."""
    for table in tables:
        paths = get_column_paths(table.schema, columns, name)
        selected = pa.table({column: get_nested_column(table, path) for column, path in paths.items()})
        step = 1 + len(selected) // max(1, round(selected.nbytes / base.CHUNK_BYTES))
        for start in range(0, len(selected), step):
            locate_row = _create_locator(name, first_record)
            rows = _pack_message_columns(selected[start : start + step], columns, locate_row)
            rows = _decode_json_columns(rows, locate_row, applied_fixes)
            rows = _normalize_table(fill_missing_numbers(rows, columns), locate_row)
            yield rows, first_record + np.arange(len(rows))
            first_record += len(rows)


def convert_records(records: Iterable[Any], columns: Sequence[str], name: str) -> Iterator[Rows]:
    """Yield ``columns`` of ``records``, in batches that grow to one chunk. Errors cite ``name``."""
    iterator, first_record, batch_size = iter(records), 1, 16
    while batch := list(islice(iterator, batch_size)):
        table = build_table(batch, columns, _create_locator(name, first_record))
        yield table, first_record + np.arange(len(batch))
        first_record += len(batch)
        batch_size = min(4 * batch_size, 1 << 14, 1 + batch_size * base.CHUNK_BYTES // max(table.nbytes, 1))


def format_whole_floats(table: pa.Table, columns: Sequence[str], applied_fixes: set[str]) -> pa.Table:
    """Convert each float `TextColumn` to strings if a cast would write a whole number with an exponent."""
    for index, name in enumerate(columns):
        if isinstance(name, TextColumn) and pa.types.is_floating(table[index].type):
            values = np.asarray(table[index], np.float64)
            is_whole = (np.abs(values) < 2.0**63) & (values == np.floor(values))
            integers = pa.array(np.where(is_whole, values, 0).astype(np.int64)).cast(pa.large_string())
            floats = table[index].combine_chunks().cast(pa.large_string())
            if not (texts := pc.if_else(is_whole, integers, floats)).equals(floats):
                applied_fixes.add("number as text")
                table = table.set_column(index, name, texts)
    return table


def get_column_paths(schema: pa.Schema, columns: Sequence[str], location: str) -> dict[str, tuple[str, ...]]:
    """Return the path in ``schema`` of each of ``columns`` and of their tools. Errors cite ``location``."""
    tree = _build_field_tree(schema)
    names = [*columns, *find_tools_columns(columns, tree)]
    return {name: get_key_path(name, tree, location) for name in names}


def get_nested_column(table: pa.Table | pa.RecordBatch, path: Sequence[Any]) -> pa.ChunkedArray | pa.Array:
    """Return the column, struct field or list item of ``table`` at ``path``. A missing item is null."""
    column = table[path[0]]
    for key in path[1:]:
        if isinstance(key, int):
            is_long_enough = pc.greater(pc.list_value_length(column), key)
            column = pc.list_element(pc.if_else(is_long_enough, column, None), key)
        else:
            column = pc.struct_field(column, [key])
    return column


def build_table(records: Sequence[Any], columns: Sequence[str], locate_row: RowLocator) -> pa.Table:
    """Return ``columns`` of ``records``. Numbers become strings in a column that has both."""
    arrays = {}
    for name in columns:
        values = get_values(records, name, locate_row)
        if isinstance(name, MessagesColumn):
            if name.tools in (None, DEFAULT_TOOLS_COLUMN):
                tools = [record.get(name.tools) for record in records]
            else:
                tools = get_values(records, name.tools, locate_row)
            values = _pack_chats(values, tools, name, locate_row)
        arrays[name] = _build_array(values, name, locate_row)
    return _normalize_table(fill_missing_numbers(pa.table(arrays), columns), locate_row)


def get_values(records: Sequence[Any], name: str, locate_row: RowLocator) -> list[Any]:
    """Return the value of the column ``name`` in each of ``records``."""

    def get_path(row: int) -> tuple[Any, ...]:
        if not isinstance(record := records[row], Mapping):
            raise ValueError(f"{locate_row(row)}: a record must map names to values, got {record!r:.80}.")
        return get_key_path(name, record, locate_row(row))

    keys, values = get_path(0), list(records)
    try:
        for key in keys:
            if isinstance(key, int) and str in map(type, values):
                raise TypeError  # indexing a string would return a character
            values = [value[key] for value in values]
    except (LookupError, TypeError):  # a record lacks the key, or has it in another letter case
        values = [reduce(getitem, get_path(row), record) for row, record in enumerate(records)]
    return values


def normalize_type(data_type: pa.DataType, name: str, locate_row: RowLocator, depth: int = 0) -> pa.DataType:
    """Return ``data_type`` with 64-bit offsets and no dictionary encoding. Errors cite ``name``."""
    if depth > MAX_NESTING_DEPTH:
        raise create_nesting_error(locate_row(0), repr(name))
    if pa.types.is_dictionary(data_type):
        return normalize_type(data_type.value_type, name, locate_row, depth)
    if pa.types.is_struct(data_type):
        return pa.struct({f.name: normalize_type(f.type, name, locate_row, depth + 1) for f in data_type})
    if isinstance(data_type, _LIST_TYPES) and not pa.types.is_map(data_type):
        return pa.large_list(normalize_type(data_type.value_type, name, locate_row, depth + 1))
    return pa.large_string() if data_type in _STRING_TYPES else data_type


def create_nesting_error(location: str, subject: str) -> ValueError:
    """Return the error for a ``subject`` at ``location`` that exceeds `MAX_NESTING_DEPTH`."""
    return ValueError(
        f"{location}: {subject} is nested more than {MAX_NESTING_DEPTH} levels deep. Flatten it."
    )


def has_nulls(array: pa.Array | pa.ChunkedArray) -> bool:
    """Return whether a value or a list item of ``array`` is null. Struct fields may be null."""
    return array.null_count > 0 or (isinstance(array.type, _LIST_TYPES) and has_nulls(pc.list_flatten(array)))


def _create_locator(name: str, first_record: int) -> RowLocator:
    return lambda row: f"{name}, record {first_record + row}"


def _pack_message_columns(table: pa.Table, columns: Sequence[str], locate_row: RowLocator) -> pa.Table:
    """Return only ``columns`` of ``table``, with each `MessagesColumn` packed."""
    arrays = {name: table[name] for name in columns}
    for name in columns:
        if isinstance(name, MessagesColumn):
            tools = to_python(table[name.tools]) if name.tools in table.column_names else [None] * len(table)
            arrays[name] = pa.array(_pack_chats(to_python(table[name]), tools, name, locate_row))
    return pa.table(arrays)


def _pack_chats(chats: list[Any], tools: list[Any], name: str, locate_row: RowLocator) -> list[Any]:
    cells: list[Any] = []
    try:
        cells.extend(map(pack_messages, chats, tools))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{locate_row(len(cells))}: in the chat {name!r}, {error}.") from None
    return cells


def _decode_json_columns(table: pa.Table, locate_row: RowLocator, applied_fixes: set[str]) -> pa.Table:
    """Decode the strings in Arrow's JSON extension type, in which ``datasets`` stores a ``Json`` feature."""
    for index, field in enumerate(table.schema):
        if _JSON_TYPE_NAME in str(field.type):
            applied_fixes.add("JSON feature")
            column = table[index].combine_chunks()
            try:
                table = table.set_column(index, field.name, _decode_json(column))
            except CONVERSION_ERRORS:
                location = locate_row(_find_first_invalid_row(column, _decode_json))
                raise ValueError(f"{location}: {field.name!r} is not valid JSON. Correct it.") from None
    return table


def _decode_json(array: pa.Array) -> pa.Array:
    """Replace each JSON string in ``array`` with its text. Other JSON values keep their serialization."""
    if _JSON_TYPE_NAME not in str(array.type):
        return array
    if pa.types.is_struct(array.type):
        children = list(map(_decode_json, array.flatten()))
        return pa.StructArray.from_arrays(children, array.type.names, mask=array.is_null())
    if isinstance(array.type, _LIST_TYPES):
        offsets = np.append(0, np.cumsum(pc.list_value_length(array).fill_null(0)))
        return pa.LargeListArray.from_arrays(offsets, _decode_json(array.flatten()), mask=array.is_null())
    texts = pc.ascii_trim_whitespace(array.storage.cast(pa.large_string()))
    is_encoded = pc.or_(pc.starts_with(texts, '"'), pc.equal(texts, "null")).fill_null(False)
    decoded = json.loads(f"[{','.join(texts.filter(is_encoded).to_pylist())}]")
    return pc.replace_with_mask(texts, is_encoded, pa.array(decoded, pa.large_string()))


def _normalize_table(table: pa.Table, locate_row: RowLocator) -> pa.Table:
    arrays = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        data_type = normalize_type(column.type, name, locate_row)
        try:
            arrays[name] = _cast_and_validate(column, data_type)
        except ValueError:
            row = _find_first_invalid_row(column, _cast_and_validate, data_type)
            cause = "has a missing value" if has_nulls(column[row : row + 1]) else "is not valid UTF-8"
            raise ValueError(f"{locate_row(row)}: {name!r} {cause}. Correct or remove the record.") from None
    return pa.table(arrays)


def _cast_and_validate(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.Array:
    column = column.cast(data_type)
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()  # combining always copies
    array.validate(full=True)
    if has_nulls(array):
        raise ValueError
    return array


def _build_field_tree(fields: pa.Schema | pa.StructType) -> dict[str, Any]:
    return {field.name: _build_type_tree(field.type) for field in fields}


def _build_type_tree(data_type: pa.DataType) -> Any:
    if isinstance(data_type, _LIST_TYPES) and not pa.types.is_map(data_type):
        return ListOf(_build_type_tree(data_type.value_type))
    return _build_field_tree(data_type) if pa.types.is_struct(data_type) else None


def _build_array(values: list[Any], name: str, locate_row: RowLocator) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except CONVERSION_ERRORS:
        values = [
            _stringify_number(value.tolist() if hasattr(value, "tolist") else value) for value in values
        ]
    try:
        return pa.array(values)
    except CONVERSION_ERRORS as error:
        row = _find_first_invalid_row(values, pa.array)
        raise ValueError(
            f"{locate_row(row)}: {name!r} must have the same type as in the previous records, and contain "
            f"only valid text, numbers, lists and dicts, got {values[row]!r:.80} ({error!s:.120})."
        ) from None


def _stringify_number(value: Any) -> Any:
    if isinstance(value, float) and math.isnan(value):
        return None
    return json.dumps(value) if isinstance(value, int | float) else value


def _find_first_invalid_row(values: Any, convert: Callable[..., object], *args: object) -> int:
    """Bisect for the first row of ``values`` on which ``convert`` raises. Arrow's errors name no row."""

    def is_invalid_prefix(last_row: int) -> bool:
        try:
            convert(values[: last_row + 1], *args)
        except CONVERSION_ERRORS:
            return True
        return False

    return bisect.bisect_left(range(len(values) - 1), True, key=is_invalid_prefix)
