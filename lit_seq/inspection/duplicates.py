"""Find the evaluation examples that are also training examples.

Equal texts have equal ids, so the stores give the candidates. Texts that differ in unknown tokens, letter
case or whitespace can have equal ids too, so the candidates are read again from their sources and compared.
"""

from dataclasses import dataclass
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lit_seq.core.types import Ints, Split
from lit_seq.datamodule import SequenceDataModule
from lit_seq.fields import FieldEncoders
from lit_seq.fields.base import EncodeOptions
from lit_seq.inspection.decoded_rows import SourceLocation, locate_example
from lit_seq.inspection.hash_join import BinaryColumns, match_rows
from lit_seq.sources import Source
from lit_seq.store import Column, Store

_MAX_LISTED_DUPLICATES = 5
_MAX_TOKENS = 24  # in the preview of a duplicate


@dataclass(frozen=True)
class Duplicate:
    """An evaluation example that is also a training example.

    Attributes:
        origin: The location of the evaluation example.
        train: The location of the first equal training example.
        tokens: The number of tokens in the example.
        text: The start of its first text field. Empty if it has none.
    """

    origin: SourceLocation
    train: SourceLocation
    tokens: int
    text: str


@dataclass(frozen=True)
class DuplicateStats:
    """The overlap of an evaluation set with the training split. Only fields with a length are compared.

    Attributes:
        examples: The number of examples whose text columns all equal those of one training example.
        tokens: The number of tokens in those examples.
        same_ids: The number of examples with the ids of a training example, whatever their text.
        longest: The longest few duplicates.
    """

    examples: int
    tokens: int
    same_ids: int
    longest: list[Duplicate]


def find_duplicates(data: SequenceDataModule, split: Split, name: str) -> DuplicateStats:
    """Compare the evaluation set ``name`` of ``split`` with every training corpus of ``data``."""
    encoders, sources = data.pipeline.encoders, data.pipeline.sources
    dataset, train_dataset = data.loader(split, name).dataset, data.loader("train").dataset
    fields = [field for field, encoder in encoders.items() if encoder.has_length]
    texts = [field for field in fields if encoders[field].role == "text"]
    (store,) = dataset.stores
    has_same_ids = np.zeros(len(store), bool)
    train_corpus, train_example = np.full((2, len(store)), -1)
    for index, source in enumerate(sources["train"].values()):
        train_store = train_dataset.stores[index]
        tables = ([_view_bytes(each.columns[field]) for field in fields] for each in (store, train_store))
        matches, is_matched = match_rows(*tables)
        candidates, train_candidates = np.flatnonzero(matches >= 0), np.flatnonzero(is_matched)
        has_same_ids[candidates] = True
        if len(candidates) and not all(encoders[field].is_tokenized for field in texts):
            with TemporaryDirectory() as directory:
                confirmed, _ = match_rows(
                    _read_texts(sources[split][name], store, candidates, encoders, Path(directory, split)),
                    _read_texts(source, train_store, train_candidates, encoders, Path(directory, "train")),
                )
            matches[candidates] = np.where(confirmed >= 0, train_candidates[confirmed], -1)
        is_new = (matches >= 0) & (train_example < 0)
        train_corpus[is_new], train_example[is_new] = index, matches[is_new]

    duplicates, lengths = np.flatnonzero(train_example >= 0), dataset.dataset_lengths[0].fields
    token_counts = np.sum([lengths[field].get_lengths(duplicates) for field in fields], axis=0)
    longest = []
    for index in np.argsort(-token_counts, kind="stable")[:_MAX_LISTED_DUPLICATES].tolist():
        example, preview = int(duplicates[index]), ""
        if texts:
            ids = store.columns[texts[0]].values[slice(*lengths[texts[0]].offsets[example : example + 2])]
            preview = str(encoders[texts[0]].decode(ids[:_MAX_TOKENS])) + " …" * (len(ids) > _MAX_TOKENS)
        train = locate_example(train_dataset, int(train_corpus[example]), int(train_example[example]))
        origin = locate_example(dataset, 0, example)
        longest.append(Duplicate(origin, train, int(token_counts[index]), preview))
    return DuplicateStats(len(duplicates), int(token_counts.sum()), int(has_same_ids.sum()), longest)


def _view_bytes(column: Column) -> pa.Array:
    """Return the values of each example as one byte string, without copying them."""
    assert column.offsets is not None
    byte_offsets = column.offsets * (column.values.itemsize * prod(column.values.shape[1:]))
    buffers = [None, pa.py_buffer(byte_offsets), pa.py_buffer(np.asarray(column.values))]
    return pa.Array.from_buffers(pa.large_binary(), len(column.offsets) - 1, buffers)


def _read_texts(
    source: Source, store: Store, examples: Ints, encoders: FieldEncoders, path: Path
) -> BinaryColumns:
    """Return the compared columns of the ascending ``examples``, which may be most of a corpus.

    They are written to ``path`` and memory-mapped.
    """
    # The source also has the empty records, which the store skips.
    records = examples + np.searchsorted(store.blanks - np.arange(len(store.blanks)), examples, side="right")
    options, offset = EncodeOptions(), 0
    columns = [name for each in encoders.values() if each.has_length for name in each.get_columns(options)]
    schema = pa.schema([(name, pa.large_binary()) for name in columns])
    with pa.ipc.new_file(str(path), schema) as file:
        # A hash split depends on the columns that are read, so read the same ones as the build.
        for chunk in source.read(encoders.get_columns(options)):
            start, stop = np.searchsorted(records, [offset, offset + len(chunk)])
            table = chunk.table.take(records[start:stop] - offset)
            file.write_table(pa.table([_serialize_column(table[name]) for name in columns], schema=schema))
            offset += len(chunk)
            if stop == len(records):
                break
    return list(pa.ipc.open_file(pa.memory_map(str(path))).read_all().columns)


def _serialize_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if column.type == pa.large_list(pa.large_string()):
        words = column.cast(pa.large_list(pa.large_binary()))
        return pc.binary_join(words, pa.scalar(b"\xff", pa.large_binary()))  # never occurs in UTF-8
    if pa.types.is_nested(column.type):
        return pa.chunked_array([list(map(_serialize_value, column.to_pylist()))], pa.large_binary())
    is_binary = column.type in (pa.binary(), pa.large_binary())
    return (column if is_binary else column.cast(pa.large_string())).cast(pa.large_binary())


def _serialize_value(value: object) -> str:
    """Return a canonical string. The order of a message's keys, and its null keys, depend on the chunk."""
    if isinstance(value, dict):
        return repr(sorted((key, _serialize_value(item)) for key, item in value.items() if item is not None))
    return repr(list(map(_serialize_value, value)) if isinstance(value, list) else value)
