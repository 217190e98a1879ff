"""Read JSON Lines files, and JSON files that contain one array of records."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice, repeat, starmap
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from lit_seq.core.parallel import map_in_threads
from lit_seq.core.types import Ints
from lit_seq.sources import arrow_conversion as conversion
from lit_seq.sources.base import Rows
from lit_seq.sources.columns import TextColumn, get_key_path
from lit_seq.sources.file_source import TextSource
from lit_seq.sources.io.line_reader import LineBlock, read_blocks, read_single_block
from lit_seq.sources.io.local_file import LocalFile, remove_shard_suffix
from lit_seq.sources.messages import MessagesColumn

_SAMPLE_SIZE = 8
_SCHEMA_ERRORS = (*conversion.CONVERSION_ERRORS, IndexError, RecursionError)
_NON_BLANK_LINE = re.compile(rb"\S.*")
_STARTS_WITH_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{")
_parse_verbatim = json.JSONDecoder(parse_float=str, parse_int=str).decode


@dataclass(frozen=True, repr=False)
class JsonLines(TextSource):
    """One JSON object per line, or one array of objects. ``a.b`` names a nested key."""

    def find_empty_rows(self) -> list[Ints]:
        return [_find_blank_lines(read_blocks(file, self.encoding)) for file in self._files]

    def _get_record_boundary(self, file: LocalFile) -> re.Pattern[bytes] | None:
        with file.path.open("rb") as stream:  # the items of an array may start lines too
            return re.compile(rb"\n(?=\{)") if _STARTS_WITH_OBJECT.match(stream.read(1024)) else None

    def read_file(self, file: LocalFile, columns: Sequence[str]) -> Iterator[Rows]:
        blocks = (block for block in read_blocks(file, self.encoding) if not block.data.isspace())
        if (head := next(blocks, None)) is None:
            return
        if re.match(rb"\s*\[", head.data):
            yield from _parse_array(read_single_block(file, self.encoding).data, file, columns)
            return
        schema, all_blocks = _infer_schema(head, columns), chain([head], blocks)
        results = map_in_threads(lambda block: _parse_block(block, file, columns, schema), all_blocks)
        if file.range or not remove_shard_suffix(file.decompressed_name).lower().endswith(".json"):
            yield from results
            return
        first_results = list(islice(results, 2))
        if len(first_results) == 1:
            _check_not_columns(first_results[0][0], file)
        yield from chain(first_results, results)


class JsonSchema:
    """The key paths and types of the requested columns in the first records of a block.

    Arrow needs an explicit schema, because its type inference converts some strings to timestamps.
    """

    def __init__(self, block: LineBlock, columns: Sequence[str]) -> None:
        sample = [json.loads(line[0]) for line in islice(_NON_BLANK_LINE.finditer(block.data), _SAMPLE_SIZE)]
        self._schema = conversion.build_table(sample, columns, str).schema
        if any(
            isinstance(name, TextColumn) and self._schema.field(name).type == pa.float64() for name in columns
        ):
            raise ValueError("Arrow's parser does not keep the spelling of a number.")
        self._paths = {name: get_key_path(name, sample[0], "") for name in columns}
        schemas = [_nest_type(path, self._schema.field(name).type) for name, path in self._paths.items()]
        # Ignoring unknown keys is fastest, but would drop the keys that later records add to a struct column.
        mode = "infer" if any("struct<" in str(data_type) for data_type in self._schema.types) else "ignore"
        self._options = pyarrow.json.ParseOptions(pa.unify_schemas(schemas), unexpected_field_behavior=mode)

    def parse_block(self, block: LineBlock) -> pa.Table | None:
        """Return the requested columns of ``block``, or None if a record does not match the schema."""
        read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block.data) + 1)
        with suppress(*_SCHEMA_ERRORS):
            parsed = pyarrow.json.read_json(pa.BufferReader(block.data), read_options, self._options)
            columns = {}
            for name, path in self._paths.items():
                column = conversion.get_nested_column(parsed, path)
                # The block is valid UTF-8 and Arrow rejects lone surrogates, so strings need no validation.
                columns[name] = column.cast(conversion.normalize_type(column.type, name, str))
            table = pa.table(columns)
            if table.schema == self._schema and not any(map(conversion.has_nulls, table.columns)):
                return table
        return None


def _find_blank_lines(blocks: Iterator[LineBlock]) -> Ints:
    lines, has_record = [np.zeros(0, np.int64)], False
    for block in blocks:
        if not has_record and re.match(rb"\s*\[", block.data):  # the lines of an array are not rows
            return lines[0]
        has_record = has_record or not block.data.isspace()
        lengths = np.asarray(pc.binary_length(pc.ascii_rtrim_whitespace(block.split_lines())))
        lines.append(block.first_line + np.flatnonzero(lengths == 0))
    return np.concatenate(lines)


def _infer_schema(block: LineBlock, columns: Sequence[str]) -> JsonSchema | None:
    if any(isinstance(name, MessagesColumn) for name in columns):
        return None  # Arrow's parser unifies the keys and types of nested values
    with suppress(*_SCHEMA_ERRORS):
        return JsonSchema(block, columns)
    return None


def _parse_block(
    block: LineBlock, file: LocalFile, columns: Sequence[str], schema: JsonSchema | None
) -> Rows:
    table = None if schema is None else schema.parse_block(block)
    if table is None and (block_schema := _infer_schema(block, columns)) is not None:
        table = block_schema.parse_block(block)
    if table is not None and len(table) == len(block):
        return table, block.first_line + np.arange(len(block))
    texts = pc.ascii_rtrim_whitespace(block.split_lines())
    indices = np.flatnonzero(pc.binary_length(texts))
    lines = block.first_line + indices
    if table is None or len(table) != len(lines):
        # Python's parser is slower, but accepts NaN and mixed types, and reports the position of an error.
        line_texts = texts.take(indices).to_pylist()

        def locate_row(row: int) -> str:
            return file.format_location(lines[row])

        records = list(map(_parse_json, line_texts, repeat(file), lines.tolist()))
        table = conversion.build_table(records, columns, locate_row)
        table = _restore_numbers(
            table, columns, records, lambda: list(map(_parse_verbatim, line_texts)), file
        )
    return table, lines


def _parse_array(data: bytes, file: LocalFile, columns: Sequence[str]) -> Iterator[Rows]:
    records = _parse_json(data, file, 1)
    parse_all = cache(lambda: _parse_verbatim(data.decode()))

    def restore_batch(table: pa.Table, numbers: Ints) -> Rows:
        rows = slice(numbers[0] - 1, numbers[-1])
        return _restore_numbers(table, columns, records[rows], lambda: parse_all()[rows], file), numbers

    return starmap(restore_batch, conversion.convert_records(records, columns, file.name))


def _restore_numbers(
    table: pa.Table,
    columns: Sequence[str],
    records: Sequence[Any],
    parse_verbatim: Callable[[], Sequence[Any]],
    file: LocalFile,
) -> pa.Table:
    """Give the numbers in the text columns of ``table`` the spelling that they have in ``file``."""
    for index, name in enumerate(columns):
        is_text = isinstance(name, TextColumn) or table[index].type == pa.large_string()
        if is_text and float in map(type, conversion.get_values(records, name, str)):
            texts = conversion.build_table(parse_verbatim(), [name], str)[0]
            # Otherwise the type stays, because the hash that holds out a record depends on it.
            if not texts.equals(table[index].cast(pa.large_string())):
                file.applied_fixes.add("number as text")
                table = table.set_column(index, name, texts)
    return table


def _check_not_columns(table: pa.Table, file: LocalFile) -> None:
    """Raise `ValueError` if ``table``, the content of a ``.json`` file, is one object of lists."""
    if len(table) == 1 and all(map(pa.types.is_large_list, table.schema.types)):
        raise ValueError(
            f"{file.name} contains one object of lists, which may be columns or one record. For columns, "
            "pass Records(json.load(file)). For one record, enclose it in an array, or rename it to *.jsonl."
        )


def _nest_type(path: Sequence[str | int], data_type: pa.DataType) -> pa.Schema:
    data_type = _replace_large_lists(data_type)
    for key in reversed(path):
        data_type = pa.list_(data_type) if isinstance(key, int) else pa.struct({key: data_type})
    return pa.schema(data_type)


def _replace_large_lists(data_type: pa.DataType) -> pa.DataType:
    """Replace ``large_list``, which Arrow's JSON reader does not support, with ``list``."""
    if pa.types.is_struct(data_type):
        return pa.struct({field.name: _replace_large_lists(field.type) for field in data_type})
    is_list = pa.types.is_large_list(data_type)
    return pa.list_(_replace_large_lists(data_type.value_type)) if is_list else data_type


def _parse_json(text: str | bytes, file: LocalFile, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{file.format_location(line + error.lineno - 1)}, character {error.colno}: invalid JSON "
            f"({error.msg}). The file must contain one complete object per line, or one array of objects."
        ) from None
    except ValueError:
        raise ValueError(f"{file.format_location(line)}: an integer has too many digits. Quote it.") from None
    except RecursionError:
        raise conversion.create_nesting_error(file.format_location(line), "the record") from None
