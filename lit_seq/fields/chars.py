"""The characters of each word of a text."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from lit_seq.core.validation import check_integer
from lit_seq.fields.aligned import AlignedField
from lit_seq.fields.base import (
    EncodeOptions,
    Field,
    FieldEncoder,
    FitInputs,
    FittedState,
    TokenFrequencies,
    to_lists,
)
from lit_seq.fields.encoded_chunk import EncodedChunk, align_to_words
from lit_seq.fields.tokenization.pretokenization import Normalizer, split_characters, split_words
from lit_seq.ops.windows import compute_offsets
from lit_seq.vocab import PAD, UNK, Vocabulary, build_vocabulary


@dataclass(frozen=True, kw_only=True)
class Chars(AlignedField):
    """The characters of each word, as [batch, word, character]. Id 0 is unknown, and 1 is padding.

    Attributes:
        column: The default is the column of the text that it follows.
        min_count: Less frequent characters are unknown.
        lowercase: Apply ``str.lower``.
        max_chars: Truncate each word to this many characters.
    """

    min_count: int = 1
    lowercase: bool = False
    max_chars: int | None = None

    fit_settings = ("min_count",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("min_count", self.min_count, 1)
        check_integer("max_chars", self.max_chars, 1, optional=True)

    def create_encoder(self, name: str, vocab: Vocabulary | None, state: FittedState) -> FieldEncoder[Any]:
        return CharsEncoder(name, self, vocab, state)

    def initialize_encoder(self, name: str, inputs: FitInputs) -> FieldEncoder[Any]:
        return self.create_encoder(name, Vocabulary([UNK, PAD]), {})

    def get_columns(self, name: str) -> tuple[str, ...]:
        return (self.column,) if self.column else ()

    def resolve_references(self, name: str, fields: Mapping[str, Field]) -> Self:
        field = super().resolve_references(name, fields)
        assert field.follows is not None
        return replace(field, column=self.column or fields[field.follows].get_columns(field.follows)[0])


class CharsEncoder(FieldEncoder[Chars]):
    """A fitted `Chars`."""

    requires_fitting = True

    def __init__(self, name: str, field: Chars, vocab: Vocabulary | None, state: FittedState) -> None:
        super().__init__(name, field, vocab, state)
        self.pad, self.special_ids = self.vocabulary.pad_id, self.vocabulary.special_ids

    def get_encoding_state(self) -> Any:
        return self.pad

    def fit(self, frequencies: TokenFrequencies) -> FieldEncoder[Any]:
        vocab = build_vocabulary(frequencies.tokens, frequencies.counts, min_count=self.field.min_count)
        return self.field.create_encoder(self.name, vocab, self.fitted_state)

    def encode(self, table: pa.Table, options: EncodeOptions) -> EncodedChunk:
        words = split_words(self.read_column(table), Normalizer(lowercase=self.field.lowercase))
        distinct = split_characters(words.local_vocab)
        full_lengths = distinct.lengths[words.values]
        lengths = np.minimum(full_lengths, self.field.max_chars or full_lengths)
        chunk = distinct.gather_ranges(distinct.bounds[words.values], lengths)
        chunk = replace(chunk, offsets=words.offsets, inner=chunk.offsets)
        return chunk.with_statistic("truncated_words", (lengths < full_lengths).sum())

    def align(self, chunk: EncodedChunk, sequence: EncodedChunk) -> EncodedChunk:
        assert chunk.inner is not None
        lengths = align_to_words(EncodedChunk(np.diff(chunk.inner), chunk.offsets), sequence, fill=0)
        return replace(chunk, offsets=lengths.offsets, inner=compute_offsets(lengths.values))

    def decode(self, ids: Any) -> Any:
        """Return the words of [word, character] ``ids``, or of a batch of them."""
        ids = to_lists(ids)
        if ids and isinstance(ids[0], list):
            return [word for word in map(self.decode, ids) if word != ""]
        return "".join(self.vocabulary.decode([index for index in ids if index != self.pad]))
