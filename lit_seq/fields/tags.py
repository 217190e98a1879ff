"""One tag for each word of a text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lit_seq.core.types import IGNORE
from lit_seq.fields.aligned import AlignedField
from lit_seq.fields.base import EncodeOptions, FieldEncoder, FittedState
from lit_seq.fields.categorical import CategoricalEncoder, CategoricalField, count_floats
from lit_seq.fields.encoded_chunk import EncodedChunk, RecordError, align_to_words
from lit_seq.fields.tokenization.pretokenization import is_empty, is_list, split_items
from lit_seq.vocab import PAD, UNK, Vocabulary


@dataclass(frozen=True, kw_only=True)
class Tags(AlignedField, CategoricalField):
    """One tag for each word. A word's first subword gets the tag, and the others -100.

    Attributes:
        classes: The tags in id order. The default is those of the training split, sorted.
        separator: The separator of the tags in a string: None for whitespace, "" for one tag per character.
        target: False makes the tags an input, with unknown and pad ids after the classes.
    """

    separator: str | None = None

    def create_encoder(self, name: str, vocab: Vocabulary | None, state: FittedState) -> FieldEncoder[Any]:
        return TagsEncoder(name, self, vocab, state)

    def create_vocab(self, classes: Sequence[str | int], counts: Any = None) -> Vocabulary:
        vocab = super().create_vocab(classes, counts)
        return vocab if self.target else vocab.with_specials([UNK, PAD])


class TagsEncoder(CategoricalEncoder[Tags]):
    """A fitted `Tags`."""

    @property
    def revision(self) -> int:
        # Release 0.1 padded the training split with the pad id of the vocabulary before fitting.
        return int(self.requires_fitting and not self.field.target)

    def align(self, chunk: EncodedChunk, sequence: EncodedChunk) -> EncodedChunk:
        # The pad id of an input follows the classes, so only `finalize` knows it.
        return align_to_words(chunk, sequence, IGNORE, self.alignment_hint)

    def finalize(self, chunk: EncodedChunk, options: EncodeOptions) -> EncodedChunk:
        if self.pad != IGNORE:
            chunk = replace(chunk, values=np.where(chunk.values == IGNORE, np.int32(self.pad), chunk.values))
        return super().finalize(chunk, options)

    def encode(self, table: pa.Table, options: EncodeOptions) -> EncodedChunk:
        column = self.read_column(table)
        tags = split_items(column, self.field.separator)
        if is_list(column) and not options.predict:
            empty = is_empty(tags.local_vocab)[tags.values]
            if empty.any():
                row = tags.find_row(empty.argmax())
                raise RecordError(row, "a tag is empty. Provide one, or remove its word.")
        return count_floats(tags, column)
