"""Read the class names of Hugging Face ``ClassLabel`` columns, whose cells contain only ids."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lit_seq.core.strings import STRING
from lit_seq.fields import FieldEncoders, RecordError
from lit_seq.fields.base import Field, get_column
from lit_seq.fields.categorical import CategoricalEncoder, CategoricalField
from lit_seq.fields.field_encoders import add_field_to_errors
from lit_seq.fields.tokenization.pretokenization import flatten_lists, is_list
from lit_seq.sources import Chunk, Filtered, HashSplitSource, Mapped, Reader, Records, Source
from lit_seq.sources.columns import get_key_path
from lit_seq.sources.combined import ConcatSource, ZipSource
from lit_seq.sources.file_order import LineRangeSource

type ClassNames = dict[str, list[list[str]]]
"""For each field that reads a ``ClassLabel``, the names in each file of a source. A file may have none."""


def read_class_names(source: Source, fields: Mapping[str, Field]) -> ClassNames:
    """Return the class names that the schemas of ``source`` declare for ``fields``."""
    columns = {
        name: field.get_columns(name)[0]
        for name, field in fields.items()
        if isinstance(field, CategoricalField)
    }
    schemas = _read_features(source, list(columns.values())) if columns else []
    names = {
        name: [_find_names(features, column) for features in schemas] for name, column in columns.items()
    }
    return {name: names_by_file for name, names_by_file in names.items() if any(names_by_file)}


def resolve_class_names(class_names: ClassNames, encoders: FieldEncoders) -> ClassNames:
    """Return the class that `append_class_names` gives each id in each file."""
    return {
        name: [names and encoder.name_ids(names) for names in class_names[name]]
        for name, encoder in encoders.items()
        if name in class_names and isinstance(encoder, CategoricalEncoder)
    }


def append_class_names(chunk: Chunk, encoders: FieldEncoders, class_names: ClassNames) -> pa.Table:
    """Return the table of ``chunk`` with a `CategoricalEncoder.names_column` for each of ``class_names``.

    Raises:
        RecordError: An id has no name.
    """
    table = chunk.table
    for name, names_by_file in resolve_class_names(class_names, encoders).items():
        encoder = encoders[name]
        assert isinstance(encoder, CategoricalEncoder)
        column, parts = get_column(table, encoder.field.get_columns(name)[0]), []
        for rows in np.split(np.arange(len(chunk)), np.flatnonzero(np.diff(chunk.file)) + 1):
            names = names_by_file[chunk.file[rows[0]]]
            with add_field_to_errors(name, rows):
                parts.append(_decode_ids(column[rows[0] : rows[-1] + 1], names))
        table = table.append_column(encoder.names_column, pa.concat_arrays(parts))
    return table


def _decode_ids(column: pa.Array, names: Sequence[str]) -> pa.Array:
    """Replace each id in ``column`` with ``names[id]``, where the last two names are those of -100 and -1."""
    if not names:
        return column.cast(pa.large_list(STRING) if is_list(column) else STRING)
    items, offsets = flatten_lists(column) if is_list(column) else (column, np.arange(len(column) + 1))
    ids, class_count = items.cast(pa.int64()).to_numpy(), len(names) - 2
    if (is_invalid := (ids >= class_count) | ((ids < -1) & (ids != -100))).any():
        row = np.searchsorted(offsets, is_invalid.argmax(), "right") - 1
        raise RecordError(
            row, f"a ClassLabel id must be from -1 to {class_count - 1}, got {ids[is_invalid][0]}."
        )
    strings = pa.array(names, STRING).take(np.maximum(ids, -2) % len(names))
    return pa.LargeListArray.from_arrays(offsets, strings) if is_list(column) else strings


def _read_features(source: Source, columns: Sequence[str]) -> list[Mapping[str, Any]]:
    """Return the ``datasets`` features of each file in ``source.names``, as JSON."""
    if isinstance(source, HashSplitSource | Filtered | LineRangeSource):
        return _read_features(source.source, columns)
    if isinstance(source, Mapped):  # its function may change the ids
        return [
            {
                key: feature
                for key, feature in features.items()
                if any(_find_names({key: feature}, each) for each in columns) and source.preserves_column(key)
            }
            for features in _read_features(source.source, columns)
        ]
    if isinstance(source, ConcatSource):
        return [features for part in source.sources for features in _read_features(part, columns)]
    if isinstance(source, ZipSource):
        files_by_key = {key: _read_features(part, columns) for key, part in source.sources.items()}
        file_count = len(source.names)
        aligned = {key: files for key, files in files_by_key.items() if len(files) == file_count}
        return [{key: files[index].get(key) for key, files in aligned.items()} for index in range(file_count)]
    if isinstance(source, Records | Reader):
        data = source.data if isinstance(source, Records) else getattr(source.records, "__self__", None)
        schema = getattr(getattr(data, "features", None), "arrow_schema", getattr(data, "schema", None))
        return [_parse_features(schema) if isinstance(schema, pa.Schema) else {}]
    paths = source.get_files()
    if len(paths) != len(source.names):
        return [{}] * len(source.names)
    return [_parse_features(_read_schema(path)) for path in paths]


def _read_schema(path: Path) -> pa.Schema:
    with suppress(OSError, pa.ArrowException), pa.OSFile(str(path)) as file:  # the reader reports corruption
        magic = file.read(4)
        file.seek(0)
        if magic == b"PAR1":
            return pq.read_schema(file)
        if magic in (b"ARRO", b"\xff" * 4):
            return (pa.ipc.open_file if magic == b"ARRO" else pa.ipc.open_stream)(file).schema
    return pa.schema([])


def _parse_features(schema: pa.Schema) -> Mapping[str, Any]:
    with suppress(KeyError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        # Arrow keeps the metadata when a column is replaced, as with the names of its ids.
        return {each.name: features.get(each.name) for each in schema if "int" in str(each.type)}
    return {}


def _find_names(features: Mapping[str, Any], column: str) -> list[str]:
    with suppress(AttributeError, KeyError, ValueError):
        feature: Any = features
        for key in get_key_path(column, features, ""):
            feature = feature[key]
        feature = feature[0] if isinstance(feature, list) else feature
        feature = feature.get("feature", feature)  # a list of labels
        if feature["_type"] == "ClassLabel":
            return [str(name).strip() for name in feature["names"]]
    return []
