"""Merge the token tables of parts, and give their pending fields the ids of the fitted encoders."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.parallel import map_in_threads
from lit_seq.core.types import IGNORE, Arrays, Ints
from lit_seq.fields import EncodedChunk, EncodeOptions, FieldEncoder, FieldEncoders, RecordError
from lit_seq.fields.base import UNKNOWN_ID, TokenFrequencies
from lit_seq.fields.field_encoders import add_field_to_errors
from lit_seq.preprocessing.chunk_encoding import finalize_column
from lit_seq.preprocessing.part_buffer import (
    ArrayBuffer,
    PartSummary,
    ReadArrays,
    TokenTable,
    narrow_integers,
    read_chunk,
    read_token_tables,
)
from lit_seq.preprocessing.spill_buffer import DeferredArray, SpillBuffer
from lit_seq.preprocessing.token_counter import TokenCounter
from lit_seq.store import Column, StoreWriter

_MAX_LISTED_TOKENS: Final = 20


@dataclass(frozen=True, eq=False)
class PendingPart:
    """The ``summary`` of a `PartBuffer`, and a function that reads its pending arrays."""

    summary: PartSummary
    read_arrays: ReadArrays

    def read_tables(self) -> dict[str, TokenTable]:
        """Return the table of each field with ids."""
        return read_token_tables(self.read_arrays, self.summary)


class TokenTotals:
    """The merged token tables of ``parts``, with an index in them for each part's tokens in ``buffer``.

    Attributes:
        frequencies: The counts for each field that owns a vocabulary.
    """

    def __init__(
        self,
        encoders: FieldEncoders,
        parts: Sequence[PendingPart],
        buffer: SpillBuffer,
        *,
        is_remote: bool = False,
    ) -> None:
        self._owners = encoders.vocab_owners
        self._counters = {owner: TokenCounter(buffer, distinct=True) for owner in self._owners.values()}
        self._table_indices: dict[tuple[PendingPart, str], int] = {}
        self._token_counts: dict[tuple[PendingPart, str], DeferredArray] = {}
        self._unk_counts: Counter[tuple[PendingPart, str]] = Counter()
        id_counts: dict[str, Ints] = {}
        all_tables = map_in_threads(PendingPart.read_tables, parts, sends_requests=is_remote)
        for part, tables in zip(parts, all_tables, strict=True):
            for name, owner in self._owners.items():
                statistics = Counter(part.summary["statistics"][name])
                del statistics["tokens"]
                self._counters[owner].statistics += statistics
            for name, (counts, tokens, ids) in tables.items():
                owner, vocab = self._owners[name], encoders[name].vocab
                if tokens is not None:
                    self._table_indices[part, name] = self._counters[owner].add_tokens(tokens, counts)
                    self._token_counts[part, name] = buffer.add_array(narrow_integers(counts))
                    continue
                assert vocab is not None
                if owner not in id_counts:
                    id_counts[owner] = np.zeros(len(vocab), np.int64)
                np.add.at(id_counts[owner], ids, counts)
                unk_id = vocab.special_id("unk", -1)
                if list(vocab.roles.values()).count(unk_id) == 1:  # GPT-2's unknown token is its end token
                    self._unk_counts[part, name] = int(counts[ids == unk_id].sum())
        for owner, counts in id_counts.items():
            self._counters[owner].add_ids(counts)
        self.frequencies = {owner: counter.get_frequencies() for owner, counter in self._counters.items()}

    def get_token_indices(self, part: PendingPart, name: str) -> NDArray[np.int32] | None:
        """Return the index in `frequencies` of each token of the field ``name`` in ``part``, or None."""
        index = self._table_indices.get((part, name))
        return None if index is None else self._counters[self._owners[name]].get_token_indices(index)

    def get_token_counts(self, part: PendingPart, name: str) -> Ints:
        """Return the frequency in ``part`` of each token that `get_token_indices` lists."""
        return self._token_counts[part, name]().astype(np.int64)

    def get_unk_count(self, part: PendingPart, name: str) -> int:
        """Return the frequency of the unknown token among the final ids of the field ``name`` in ``part``."""
        return self._unk_counts[part, name]


class IdAssignment:
    """The ids that the fitted ``encoders`` give the tokens of ``totals``.

    Attributes:
        unknown_ids: For each field with a token table, the value of a token without an id, or None if such a
            token is an error.
    """

    def __init__(self, totals: TokenTotals, encoders: FieldEncoders, options: EncodeOptions) -> None:
        self._totals, self._owners = totals, encoders.vocab_owners
        self._ids = {
            owner: encoders[owner].lookup_ids(each.tokens) if each.ids is None else each.ids
            for owner, each in totals.frequencies.items()
            if each.tokens is not None
        }
        unknown_ids = {
            owner: _get_unknown_id(encoders[owner], totals.frequencies[owner], ids, options)
            for owner, ids in self._ids.items()
        }
        self.unknown_ids = {
            name: unknown_ids[owner] for name, owner in self._owners.items() if owner in self._ids
        }

    def get_ids(self, part: PendingPart) -> dict[str, NDArray[Any]]:
        """Return the id of each token in the tables of ``part``, or `UNKNOWN_ID`."""
        return {
            name: self._ids[self._owners[name]][indices]
            for name in self.unknown_ids
            if (indices := self._totals.get_token_indices(part, name)) is not None
        }

    def summarize_fields(self, parts: Sequence[PendingPart]) -> dict[str, dict[str, Any]]:
        """Return the statistics of each field for the ``info`` of the store that consists of ``parts``."""
        return {name: self._summarize_field(name, parts) for name in self._owners}

    def _summarize_field(self, name: str, parts: Sequence[PendingPart]) -> dict[str, Any]:
        owner, statistics = self._owners[name], Counter[str]()
        for part in parts:
            statistics.update(part.summary["statistics"][name])
        is_unknown = self._ids[owner] == UNKNOWN_ID if owner in self._ids else np.zeros(0, bool)
        counts = np.zeros(len(is_unknown), np.int64)
        for part in parts if is_unknown.any() else ():
            if (indices := self._totals.get_token_indices(part, name)) is not None:
                counts[indices] += self._totals.get_token_counts(part, name)
        counts *= is_unknown
        info = {
            "tokens": 0,
            "unknown": int(counts.sum()) + sum(self._totals.get_unk_count(part, name) for part in parts),
            "commonest_unknown": _list_most_frequent(self._totals.frequencies[owner].tokens, counts),
        }
        return info | {key: count for key, count in sorted(statistics.items()) if not key.startswith("_")}


@dataclass(frozen=True)
class PartFinalizer:
    """Converts the pending fields of parts with the fitted ``encoders``. See `IdAssignment.unknown_ids`."""

    encoders: FieldEncoders
    options: EncodeOptions
    unknown_ids: Mapping[str, int | None]

    def finalize(
        self,
        part: PendingPart,
        ids: Arrays,
        map_chunks: Callable[..., Iterator[Any]] = map,
    ) -> tuple[ArrayBuffer, dict[str, list[str]]]:
        """Return the final arrays for ``part``, whose tokens have the ``ids``, and the layers of each field.

        Raises:
            RecordError: A record is invalid. The row is its index among the examples of the part.
        """

        def finalize_chunk(index: int) -> dict[str, Column]:
            columns = {}
            for name in part.summary["chunks"][index]:
                chunk, indices = read_chunk(part.read_arrays, part.summary, index, name)
                if indices is not None:
                    with add_field_to_errors(name):
                        chunk = self._assign_ids(chunk, name, ids[name], indices, part)
                columns[name] = finalize_column(chunk, self.encoders[name], self.options)
            return columns

        buffer, row_count = ArrayBuffer(), 0
        writer = StoreWriter(buffer.append)
        try:
            for columns in map_chunks(finalize_chunk, range(len(part.summary["chunks"]))):
                writer.add_columns(columns)
                row_count += next((column.example_count for column in columns.values()), 0)
        except RecordError as error:
            raise RecordError(row_count + error.row, error.message) from error.__cause__
        return buffer, dict(writer.get_metadata(None, {})["columns"])

    def _assign_ids(
        self,
        chunk: EncodedChunk,
        name: str,
        table_ids: NDArray[Any],
        indices: NDArray[Any],
        part: PendingPart,
    ) -> EncodedChunk:
        """Replace the local ids of ``chunk``, whose tokens have ``indices`` in the part's table."""
        ids, encoder = table_ids[indices], self.encoders[name]
        if len(missing := np.flatnonzero(ids == UNKNOWN_ID)):
            if (unk_id := self.unknown_ids[name]) is not None:
                ids[missing] = unk_id
            elif (is_missing := np.isin(chunk.values, missing)).any():
                position = int(is_missing.argmax())
                tokens: Any = part.read_tables()[name].tokens
                token = tokens[indices.item(chunk.values.item(position))].as_py()
                raise RecordError(chunk.find_row(position), _describe_unknown_token(token, encoder))
        return replace(
            chunk, values=np.append(ids, chunk.global_ids).astype(encoder.dtype).take(chunk.values)
        )


def _get_unknown_id(
    encoder: FieldEncoder[Any], totals: TokenFrequencies, ids: NDArray[Any], options: EncodeOptions
) -> int | None:
    is_optional = options.predict and encoder.role == "target"
    is_ignored = is_optional or encoder.can_ignore_unknown(totals.tokens, totals.counts, ids)
    return encoder.vocabulary.special_id("unk", IGNORE if is_ignored else None)


def _describe_unknown_token(token: str, encoder: FieldEncoder[Any]) -> str:
    if not encoder.is_categorical:
        return f"{token!r:.80} is not in the vocabulary, which has no unknown token. Add one to it."
    vocab, origin = encoder.vocabulary, "the training split" if encoder.requires_fitting else "`classes`"
    classes = ", ".join(map(repr, vocab.spellings[:_MAX_LISTED_TOKENS].to_pylist()))
    return (
        f"{token!r:.80} is not among the {len(vocab)} classes of {origin} ({classes}"
        f"{', ...' * (len(vocab) > _MAX_LISTED_TOKENS)}). Correct the record, or list it in `classes`."
    )


def _list_most_frequent(tokens: pa.Array, counts: Ints) -> list[list[Any]]:
    if not counts.any():
        return []
    min_count = np.sort(counts[counts > 0])[-_MAX_LISTED_TOKENS:][0]
    indices = np.flatnonzero(counts >= min_count)
    table = pa.table({"token": tokens.take(indices), "count": counts[indices]})
    sort_keys = [("count", "descending"), ("token", "ascending")]
    rows = table.take(pc.select_k_unstable(table, _MAX_LISTED_TOKENS, sort_keys)).to_pylist()
    return [[row["token"][:200], row["count"]] for row in rows]
