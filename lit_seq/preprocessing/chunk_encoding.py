"""Encode one chunk of records, as far as that is possible before the fields are fitted."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_seq.core.types import Ints
from lit_seq.fields import EncodedChunk, EncodeOptions, FieldEncoder, FieldEncoders, RecordError
from lit_seq.fields.field_encoders import add_field_to_errors
from lit_seq.preprocessing.class_labels import ClassNames, append_class_names
from lit_seq.preprocessing.stored_padding import get_mask_columns, remove_padding
from lit_seq.preprocessing.token_counter import count_ids
from lit_seq.sources import Chunk, HashSplitSource, Source
from lit_seq.store import Column


@dataclass(frozen=True)
class ChunkResult:
    """An encoded chunk. ``file``, ``line`` and ``is_empty`` are [records].

    Attributes:
        columns: The fields whose values are final.
        pending: The fields whose values depend on the fitted encoders, such as ids in a local vocabulary.
        counts: The frequency of each local or final id, for the fields that have ids.
        statistics: The statistics of each field.
        byte_count: The size of the records.
    """

    columns: dict[str, Column]
    pending: dict[str, EncodedChunk]
    counts: dict[str, Ints]
    statistics: dict[str, Counter[str]]
    file: NDArray[np.int32]
    line: Ints
    is_empty: NDArray[np.bool_]
    byte_count: int


@dataclass(frozen=True)
class ChunkEncoder:
    """A thread-safe function that encodes the chunks of a source with ``file_names`` and ``class_names``."""

    encoders: FieldEncoders
    options: EncodeOptions
    file_names: Sequence[str]
    class_names: ClassNames

    def __call__(self, chunk: Chunk) -> ChunkResult:
        with add_location_to_errors(self.file_names, chunk.file, chunk.line):
            unpadded = remove_padding(chunk, self.encoders, self.options)
            table = append_class_names(unpadded, self.encoders, self.class_names)
            fields, is_empty = self.encoders.encode(table, self.options)
        result = ChunkResult({}, {}, {}, {}, chunk.file, chunk.line, is_empty, chunk.table.nbytes)
        with add_location_to_errors(self.file_names, chunk.file[~is_empty], chunk.line[~is_empty]):
            for name, encoded in fields.items():
                self._add_field(result, self.encoders[name], encoded)
        return result

    def _add_field(self, result: ChunkResult, encoder: FieldEncoder[Any], chunk: EncodedChunk) -> None:
        name, values = encoder.name, chunk.values
        result.statistics[name] = chunk.statistics + Counter(tokens=len(values))
        if chunk.local_vocab is not None:
            result.counts[name] = count_ids(values, len(chunk.local_vocab))
            values = values.astype(
                np.min_scalar_type(len(chunk.local_vocab) + len(chunk.global_ids)), copy=False
            )
        elif encoder.vocab is not None and values.dtype.kind in "iu":
            ids = values if encoder.role == "text" else values[values >= 0]
            result.counts[name] = count_ids(ids, len(encoder.vocab))
            values = values.astype(encoder.dtype, copy=False)
        chunk = replace(chunk, values=values)
        if chunk.local_vocab is not None or encoder.requires_fitting:
            result.pending[name] = chunk
        else:
            result.columns[name] = finalize_column(chunk, encoder, self.options)


def select_columns(
    source: Source, encoders: FieldEncoders, options: EncodeOptions
) -> tuple[list[str], list[str]]:
    """Return the arguments of `Source.read_with_extra_columns`."""
    # The columns that are read determine a held-out split, so it reads its answers even for prediction.
    columns = encoders.get_columns(EncodeOptions() if isinstance(source, HashSplitSource) else options)
    return columns, [name for name in get_mask_columns(encoders).values() if name not in columns]


def finalize_column(chunk: EncodedChunk, encoder: FieldEncoder[Any], options: EncodeOptions) -> Column:
    """Return what to store for ``chunk``, which has no local ids. An invalid record raises `RecordError`."""
    with add_field_to_errors(encoder.name):
        chunk = encoder.finalize(chunk, options)
    if chunk.offsets is not None and not (encoder.has_length or encoder.follows or encoder.is_multi_label):
        raise ValueError(
            f"The field {encoder.name!r} must have one value for each example, got sequences. Derive it from "
            "SequenceField or AlignedField."
        )
    return Column(chunk.values, chunk.offsets, chunk.inner, chunk.layers)


@contextmanager
def add_location_to_errors(
    file_names: Sequence[str], file: NDArray[Any], line: NDArray[Any]
) -> Iterator[None]:
    """Convert a `RecordError` to a `ValueError` that names the ``file`` and the ``line`` of its row."""
    try:
        yield
    except RecordError as error:
        location = f"{file_names[file[error.row]]}, line {line[error.row]}"
        raise ValueError(f"{location}: {error.message}") from error.__cause__
