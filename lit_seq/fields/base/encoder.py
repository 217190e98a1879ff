"""A fitted field, which encodes, collates and decodes values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, Literal, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_seq.core.types import IGNORE, Ints, Overflow
from lit_seq.fields.base.fitting import FitInputs, TokenFrequencies
from lit_seq.fields.encoded_chunk import EncodedChunk, align_to_words
from lit_seq.fields.serialization import hash_state
from lit_seq.vocab import Vocabulary

if TYPE_CHECKING:
    from torch import Tensor

if TYPE_CHECKING:
    from lit_seq.fields.base.field import Field

type FittedState = Mapping[str, Any]

UNKNOWN_ID: Final = -1
"""The result of `FieldEncoder.lookup_ids` for a token that is not in the vocabulary."""


@dataclass(frozen=True)
class EncodeOptions:
    """How to encode a chunk.

    Attributes:
        predict: Prompts have no answers, and targets may be unknown.
        keep_empty: An empty record becomes an example too.
        mark_word_starts: Another field is aligned to this one, so a text needs the layer `WORD_STARTS`.
        word_ids: A transform reads the layer ``word_ids``, so each text with a subword tokenizer needs it.
        accelerate: A subword tokenizer may be replaced by an engine or by the word cache.
    """

    predict: bool = False
    keep_empty: bool = False
    mark_word_starts: bool = False
    word_ids: bool = False
    accelerate: bool = True


class FieldEncoder[F: "Field"](ABC):
    """A fitted field, which encodes columns and decodes values without the corpus.

    A subclass implements `encode`. Threads and processes share an encoder, so it must not mutate itself.

    Attributes:
        name: The field's key in the batch.
        field: Its settings.
        vocab: Its tokens or classes, or None for plain numbers.
        fitted_state: Anything else that it has learned or loaded, such as a tokenizer, as JSON.
        has_length: Whether examples are sequences with their own positions.
        follows: The name of the field whose positions this one shares.
    """

    role: Literal["text", "target", "input"] = "input"
    """Transforms apply to a text, which consists of token ids. A target counts towards ``loss_weight``."""
    is_categorical: bool = False
    """Whether the vocabulary lists classes: true for labels, and for tags, which also set ``follows``."""
    is_multi_label: bool = False
    """Whether the settings give each example a float for every class instead of one class id."""
    is_tokenized: bool = False
    """Whether the column contains final token ids, so that equal ids imply equal records."""
    causal: bool | None = None
    """Whether the model of a pretrained tokenizer is causal, inferred from the absence of a mask token."""
    supports_packing: bool = False
    """Whether a field that is not text collates to a dict with an ``attention_mask``."""
    target_size: int | None = None
    """If each element of a vector is a separate target for ``loss_weight``, the size of the vector."""
    rows_per_record: int = 1
    """The rows that `encode` returns for each record. `add_special_tokens` joins them."""
    alignment_hint: str = ""
    """The remedy in the error that `align` raises."""
    is_joined: bool = False
    """Whether a row consists of several texts, and so must not be split."""
    truncate_left: bool = False
    """Whether truncation removes the start of a sequence instead of its end."""

    # `lit_seq.batch.FieldSpec` documents what the loader does with these.
    pad: int = IGNORE
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    special_ids: tuple[int, ...] = ()
    max_length: int | None = None
    overflow: Overflow | None = None
    pad_left: bool = False
    first_position: int = 0

    def __init__(self, name: str, field: F, vocab: Vocabulary | None, state: FittedState) -> None:
        self.name, self.field, self.vocab, self.fitted_state = name, field, vocab, state
        self.has_length, self.follows = field.has_length, field.aligned_to
        for setting in field.loader_settings:
            setattr(self, setting, getattr(field, setting))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}: {self.vocab}>"

    @property
    def vocabulary(self) -> Vocabulary:
        """``vocab``. It raises `ValueError` if there is none."""
        if self.vocab is None:
            raise ValueError(f"The field {self.name!r} contains plain numbers, so it has no vocabulary.")
        return self.vocab

    @property
    def dtype(self) -> np.dtype[Any]:
        """The stored type: the narrowest that represents every id, or float32 without a vocabulary."""
        if self.vocab is None:
            return np.dtype(np.float32)
        size = len(self.vocab)
        return np.min_scalar_type(size - 1 if self.role == "text" else min(-size, IGNORE))

    @property
    def requires_fitting(self) -> bool:
        """Whether the values depend on the argument of `fit`, so that a training split is required."""
        return False

    @property
    def revision(self) -> int:
        """Nonzero if these settings are encoded differently than in release 0.1, whose stores are invalid."""
        return 0

    def is_outdated(self, inputs: FitInputs) -> bool:
        """Return whether this encoder, which release 0.1 fitted to ``inputs``, would now be different."""
        return False

    def get_id_settings(self) -> dict[str, Any]:
        """Return the settings that determine the values, together with the vocabulary and fitted state."""
        settings = self.field.get_build_settings() | ({"_revision": self.revision} if self.revision else {})
        return {key: value for key, value in settings.items() if key not in self.field.fit_settings}

    def get_encoding_state(self) -> Any:
        """Return, as JSON, the part of the vocabulary and the fitted state on which `encode` depends.

        A file is encoded again when this changes, so it should exclude what `fit` learns.
        """
        return [None if self.vocab is None else self.vocab.fingerprint, hash_state(self.fitted_state)]

    def fit(self, frequencies: TokenFrequencies) -> "FieldEncoder[Any]":
        """Return the final encoder, given the ``frequencies`` in the training split."""
        return self

    def lookup_ids(self, tokens: pa.Array) -> NDArray[Any]:
        """Return the id of each of the strings ``tokens``, or `UNKNOWN_ID`."""
        return self.vocabulary.lookup(tokens, UNKNOWN_ID)

    def can_ignore_unknown(self, tokens: pa.Array, counts: Ints, ids: NDArray[Any]) -> bool:
        """Return whether unknown ``tokens`` may become -100, given a split's ``counts`` and their ``ids``."""
        return False

    def with_prompt_settings(self) -> Self:
        """Return a copy that encodes texts for a causal model to continue. Other fields are unchanged."""
        return self

    def check_vocab_file(self, find_vocab_file: Callable[[str], Path | None]) -> None:  # noqa: B027
        """Raise `ValueError` if a source's dictionary contradicts ``vocab``."""

    def get_columns(self, options: EncodeOptions) -> tuple[str, ...]:
        """Return the columns to read with ``options``."""
        return self.field.get_columns(self.name)

    def needs_word_ids(self, options: EncodeOptions) -> bool:
        """Return whether the settings or ``options`` request the layer ``word_ids`` of this field."""
        return False

    def read_column(self, table: pa.Table) -> pa.Array:
        """Return the field's first column of ``table`` as one contiguous array."""
        return get_column(table, self.field.get_columns(self.name)[0])

    @abstractmethod
    def encode(self, table: pa.Table, options: EncodeOptions) -> EncodedChunk:
        """Return one row for each row of ``table``, which may have none.

        A field with a length returns one value for each position, and an aligned field one for each word.

        Raises:
            RecordError: A record is invalid.
        """

    def add_special_tokens(self, chunk: EncodedChunk, options: EncodeOptions) -> EncodedChunk:
        """Return the rows to store for a field with a length, given ``chunk`` without the empty records."""
        return chunk

    def align(self, chunk: EncodedChunk, sequence: EncodedChunk) -> EncodedChunk:
        """Move each value of ``chunk`` to its word's first position in ``sequence``, and pad the others."""
        return align_to_words(chunk, sequence, self.pad, self.alignment_hint)

    def finalize(self, chunk: EncodedChunk, options: EncodeOptions) -> EncodedChunk:
        """Return what to store for ``chunk``, whose local ids have been replaced with final ones."""
        return replace(chunk, values=chunk.values.astype(self.dtype, copy=False))

    def collate(self, values: "Tensor", mask: "Tensor | None") -> Any:
        """Return the field's entry in a batch.

        Args:
            values: The padded values, [batch, ...].
            mask: [batch, length], true at real positions. None unless the field has a length.
        """
        return values

    def decode(self, ids: Any) -> Any:
        """Convert the values of one example, or of several, to text, labels or lists of numbers."""
        return to_lists(ids)


def get_column(table: pa.Table, name: str) -> pa.Array:
    """Return the column ``name`` of ``table`` as one contiguous array."""
    column = table[name]
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def to_lists(values: Any) -> Any:
    """Convert a tensor, an array or nested sequences of them to nested lists."""
    if hasattr(values, "tolist"):
        return values.tolist()
    return list(map(to_lists, values)) if isinstance(values, list | tuple) else values
