"""The encoders of all fields of a run: how they encode a chunk together, and their stored state."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Final, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_seq.fields.base import (
    EncodeOptions,
    Field,
    FieldEncoder,
    FitInputs,
    TokenFrequencies,
    get_column,
    get_field_settings,
    get_type_id,
)
from lit_seq.fields.dependencies import resolve_fields
from lit_seq.fields.encoded_chunk import WORD_STARTS, EncodedChunk, RecordError
from lit_seq.fields.serialization import find_subclass, hash_state, is_built_in, to_json
from lit_seq.fields.tokenization.pretokenization import is_empty
from lit_seq.vocab import Vocabulary

_STATE_VERSION: Final = 1
REVISION: Final = 1
"""Identifies the encoding rules within one state version. The state of release 0.1 has none."""


class FieldEncoders(Mapping[str, FieldEncoder[Any]]):
    """The encoders of a run's fields, by name."""

    def __init__(self, encoders: Mapping[str, FieldEncoder[Any]]) -> None:
        self._encoders = dict(encoders)
        self._followed = {encoder.follows for encoder in encoders.values() if encoder.follows}

    def __getitem__(self, name: str) -> FieldEncoder[Any]:
        if name not in self._encoders:
            raise KeyError(f"There is no field {name!r}. The fields are {list(self._encoders)}.")
        return self._encoders[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._encoders)

    def __len__(self) -> int:
        return len(self._encoders)

    def __repr__(self) -> str:
        return f"FieldEncoders({self._encoders})"

    @classmethod
    def initialize(cls, fields: Mapping[str, Field], inputs: Mapping[str, FitInputs]) -> Self:
        """Return the encoders before `fit`, with their tokenizers and vocabulary files loaded.

        Args:
            fields: The result of `resolve_fields`.
            inputs: What each field that owns a vocabulary can read.
        """
        owners = {name: fields[name].initialize_encoder(name, each) for name, each in inputs.items()}
        return cls._from_vocab_owners(owners, fields)

    @classmethod
    def from_state(cls, state: Mapping[str, Any], fields: Mapping[str, Field] | None = None) -> Self:
        """Restore encoders. No file is read, no module is imported, and no code from ``state`` runs.

        Args:
            state: The result of `state`.
            fields: Settings that replace the stored ones, such as another ``max_length``.

        Raises:
            ValueError: A later release wrote ``state``, or a field's class is not imported or has another
                version.
        """
        if state["version"] != _STATE_VERSION:
            raise ValueError(
                f"The fields' state version must be {_STATE_VERSION}, got {state['version']!r}. Upgrade "
                "lit_seq."
            )
        if fields is None:
            fields = {entry["name"]: _restore_field(entry) for entry in state["fields"]}
        else:
            fields = resolve_fields(fields)
        owners = {}
        for entry in state["fields"]:
            if "vocab" in entry:
                name, vocab = entry["name"], entry["vocab"] and Vocabulary.from_state(entry["vocab"])
                owners[name] = fields[name].create_encoder(name, vocab, entry["facts"])
        return cls._from_vocab_owners(owners, fields)

    @property
    def fields(self) -> dict[str, Field]:
        """The settings of each field."""
        return {name: encoder.field for name, encoder in self.items()}

    @property
    def vocab_owners(self) -> dict[str, str]:
        """For each field, the name of the field whose vocabulary it uses."""
        fields = self.fields
        return {name: field.get_vocab_owner(name, fields) for name, field in fields.items()}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that determines the ids. It excludes counts, file names and loader settings."""
        entries = []
        for name, encoder in sorted(self.items()):
            vocab = None if encoder.vocab is None else encoder.vocab.fingerprint
            entries.append([name, encoder.get_id_settings(), vocab, hash_state(encoder.fitted_state)])
        return hash_state({"fields": entries})

    def get_encoding_state(self, options: EncodeOptions) -> list[Any]:
        """Return, as JSON, all that determines the result of `encode` with ``options``."""
        fields = [
            [name, each.get_id_settings(), each.get_encoding_state()] for name, each in sorted(self.items())
        ]
        word_id_fields = sorted(self.get_word_id_fields(options))
        return [fields, sorted(self._followed), options.predict, word_id_fields, options.accelerate]

    def state(self) -> dict[str, Any]:
        """Return the settings, vocabularies and fitted state, for JSON or a ``weights_only`` checkpoint."""
        entries = []
        for name, owner in self.vocab_owners.items():
            encoder = self[name]
            entry = {
                "name": name,
                **get_type_id(encoder.field),
                "settings": get_field_settings(encoder.field),
            }
            if owner == name:
                vocab = None if encoder.vocab is None else encoder.vocab.state()
                entry |= {"vocab": vocab, "facts": dict(encoder.fitted_state)}
            entries.append(entry)
        return {"version": _STATE_VERSION, "revision": REVISION, "fields": entries}

    def fit(self, frequencies: Mapping[str, TokenFrequencies]) -> Self:
        """Return the final encoders, given the training split's ``frequencies`` for each vocabulary owner."""
        owners = {name: self[name].fit(counts) for name, counts in frequencies.items()}
        return self._from_vocab_owners(owners, self.fields)

    def select_fields(self, names: Container[str]) -> Self:
        """Return the encoders in ``names``. A text keeps its ids even if its aligned fields are excluded."""
        selected = type(self)({name: encoder for name, encoder in self.items() if name in names})
        selected._followed = self._followed
        return selected

    def get_columns(self, options: EncodeOptions) -> list[str]:
        """Return the distinct columns to read with ``options``."""
        return list(dict.fromkeys(column for each in self.values() for column in each.get_columns(options)))

    def get_word_id_fields(self, options: EncodeOptions) -> list[str]:
        """Return the fields whose ``word_ids`` are requested. They do not affect the `fingerprint`."""
        return [name for name, encoder in self.items() if encoder.needs_word_ids(options)]

    def encode(
        self, table: pa.Table, options: EncodeOptions
    ) -> tuple[dict[str, EncodedChunk], NDArray[np.bool_]]:
        """Encode the records of ``table`` that are not empty.

        Returns:
            Each field's chunk, and a mask [records] that is true for the omitted, empty records.

        Raises:
            RecordError: A record is invalid.
        """
        chunks, has_no_positions = {}, {}
        sequences = {name: encoder for name, encoder in self.items() if encoder.has_length}
        for name, encoder in sequences.items():
            with add_field_to_errors(name):
                field_options = replace(options, mark_word_starts=name in self._followed)
                chunks[name] = _encode_checked(encoder, table, field_options)
            has_no_positions[name] = ~chunks[name].lengths.reshape(-1, len(table)).any(axis=0)
        empty = np.logical_and.reduce(list(has_no_positions.values())) & (not options.keep_empty)
        if empty.any() and not options.predict:  # a record with a label is an example, even without text
            sequence_columns = self.select_fields(sequences).get_columns(options)
            for column in set(self.get_columns(options)).difference(sequence_columns):
                empty &= is_empty(get_column(table, column))
        rows = np.flatnonzero(~empty)
        for name, encoder in sequences.items():
            is_example = np.append(np.tile(~empty, encoder.rows_per_record), True)
            chunk = encoder.add_special_tokens(chunks[name].merge_rows(np.flatnonzero(is_example)), options)
            if not options.keep_empty and not chunk.lengths.all():
                raise RecordError(
                    rows[chunk.lengths.argmin()],
                    f"the field {name!r} has no tokens, but the record is not empty. Complete or remove the "
                    "record, or set eos=True if the field is a Text.",
                )
            chunks[name] = chunk.with_statistic("empty", has_no_positions[name][rows].sum())
        if len(sequences) < len(self) and empty.any():
            table = table.take(rows)
        for name, encoder in self.items():
            if name not in sequences:
                with add_field_to_errors(name, rows):
                    chunk = _encode_checked(encoder, table, options)
                    chunks[name] = encoder.align(chunk, chunks[encoder.follows]) if encoder.follows else chunk
        for name in self._followed & sequences.keys():
            layers = {key: layer for key, layer in chunks[name].layers.items() if key != WORD_STARTS}
            chunks[name] = replace(chunks[name], layers=layers)
        return {name: chunks[name] for name in self}, empty

    @classmethod
    def _from_vocab_owners(cls, owners: Mapping[str, FieldEncoder[Any]], fields: Mapping[str, Field]) -> Self:
        encoders = {}
        for name, field in fields.items():
            owner = owners[field.get_vocab_owner(name, fields)]
            state = owner.fitted_state
            if not is_built_in(type(field)):  # so that it is the same before and after it is stored
                state = to_json(state, f"The fitted state of the field {name!r}")
            encoders[name] = field.create_encoder(name, owner.vocab, state)
        return cls(encoders)


@contextmanager
def add_field_to_errors(name: str, rows: NDArray[Any] | None = None) -> Iterator[None]:
    """Add the field ``name`` to a `RecordError`, and replace its row with ``rows[row]``."""
    try:
        yield
    except RecordError as error:
        row = error.row if rows is None or not len(rows) else rows[error.row]
        raise RecordError(row, f"in the field {name!r}, {error.message}") from error.__cause__


def _encode_checked(encoder: FieldEncoder[Any], table: pa.Table, options: EncodeOptions) -> EncodedChunk:
    """Call ``encoder.encode``, and reject a result that would pair values with the wrong examples."""
    chunk = encoder.encode(table, options)
    method = f"`{type(encoder).__name__}.encode`"
    if chunk.offsets is not None:
        offsets = np.asarray(chunk.offsets, np.int64)  # Arrow's may have 32 bits
        position_count = len(chunk.values) if chunk.inner is None else len(chunk.inner) - 1
        if offsets[0] != 0 or offsets[-1] != position_count or (offsets[1:] < offsets[:-1]).any():
            raise ValueError(
                f"{method} must return offsets that ascend from 0 to {position_count}, got {offsets}."
            )
        chunk = replace(chunk, offsets=offsets)
    elif encoder.has_length or encoder.follows:
        raise ValueError(f"{method} must return offsets for the sequences of {encoder.name!r}, got None.")
    expected_count, row_count = len(table) * encoder.rows_per_record, len(chunk.bounds) - 1
    if row_count != expected_count:
        raise ValueError(f"{method} must return {expected_count} rows for {encoder.name!r}, got {row_count}.")
    return chunk


def _restore_field(entry: Mapping[str, Any]) -> Field:
    name, type_name = entry["name"], entry["kind"]
    field_class = find_subclass(Field, type_name)  # type: ignore[type-abstract]
    if field_class is None:
        raise ValueError(
            f"The class {type_name} of the field {name!r} is not imported. Import it first: lit_seq never "
            f"imports code that a file names. If it has moved, set `type_name = {type_name!r}` on it."
        )
    if (version := entry.get("version", 0)) != field_class.version:
        raise ValueError(
            f"`{type_name}.version` must be {version}, as when the field {name!r} was saved, got "
            f"{field_class.version}. Use that version of the class."
        )
    return field_class(**entry["settings"])
