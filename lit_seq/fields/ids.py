"""Sequences that are already token ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_seq.core.strings import STRING
from lit_seq.core.types import IGNORE
from lit_seq.core.validation import check_integer
from lit_seq.fields.base import EncodeOptions, FieldEncoder, FitInputs, FittedState, get_column
from lit_seq.fields.encoded_chunk import EncodedChunk, RecordError
from lit_seq.fields.numbers import parse_numbers
from lit_seq.fields.token_field import TokenEncoder, TokenField, load_vocab
from lit_seq.vocab import MASK, PAD, Vocabulary

_MASK_SETTINGS: Final = ("attention_mask", "labels", "loss_mask")


@dataclass(frozen=True, kw_only=True)
class Ids(TokenField):
    """Token ids, as lists of integers or as strings with spaces between them. They are never renumbered.

    One of ``size``, ``vocab`` and ``tokenizer`` defines their range. Binarized fairseq data has its own.

    Attributes:
        size: Ids range from 0 to ``size - 1``.
        pad: With ``size``, the pad id. The default is a new id after the range.
        mask: With ``size``, the mask id. The default is a new id after the range.
        special_ids: With ``size``, further ids that transforms leave unchanged.
        vocab: The vocabulary file or `Vocabulary` that the ids index.
        tokenizer: The Hugging Face name, file or object that produced the ids.
        attention_mask: The column that is 0 at stored padding, which is removed. The default is the one of
            that name, if the training split has it. False reads none.
        labels: A column that equals the ids, except for -100 at the positions that take no loss.
        loss_mask: A column that is 0 or false at the positions that take no loss.
        max_length: As for `Text`, like ``overflow`` and ``pad_left``.
    """

    size: int | None = None
    pad: int | None = None
    mask: int | None = None
    special_ids: Sequence[int] = ()
    attention_mask: str | Literal[False] | None = None
    labels: str | None = None
    loss_mask: str | None = None

    fit_settings = ("vocab", "pad", "mask", "special_ids")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "special_ids", tuple(self.special_ids))
        check_integer("size", self.size, 1, optional=True)
        for name in _MASK_SETTINGS:
            value = getattr(self, name)
            if not isinstance(value, str | None) and (name != "attention_mask" or value is not False):
                raise TypeError(f"`{name}` must be the name of a column, got {value!r:.80}.")
        if len(self.range_settings) > 1:
            raise ValueError(
                f"At most one of `size`, `vocab` and `tokenizer` must be set, got {self.range_settings}."
            )
        for role, index in self.roles.items():
            if self.size is None or type(index) is not int or not 0 <= index < self.size:
                name = role if role in ("pad", "mask") else "special_ids"
                raise ValueError(f"`{name}` must be from 0 to size - 1, got {index!r} with size={self.size}.")

    @property
    def range_settings(self) -> list[str]:
        """The names of the provided settings that define the range of the ids."""
        return [name for name in ("size", "vocab", "tokenizer") if getattr(self, name) is not None]

    @property
    def roles(self) -> dict[str, int]:
        """The special ids in the range, by role."""
        named = {role: index for role, index in (("pad", self.pad), ("mask", self.mask)) if index is not None}
        return named | {f"extra_{number}": index for number, index in enumerate(self.special_ids)}

    def create_encoder(self, name: str, vocab: Vocabulary | None, state: FittedState) -> FieldEncoder[Any]:
        return IdsEncoder(name, self, vocab, state)

    def get_columns(self, name: str) -> tuple[str, ...]:
        return (*super().get_columns(name), *filter(None, (getattr(self, key) for key in _MASK_SETTINGS)))

    def get_build_settings(self) -> dict[str, Any]:
        settings = super().get_build_settings()
        if all(settings[key] is None for key in _MASK_SETTINGS):  # the keys of release 0.1
            return {key: value for key, value in settings.items() if key not in _MASK_SETTINGS}
        # A checkpoint is compared only in the settings that it has, unless the kind differs.
        return settings | {"kind": f"{settings['kind']} with masks"}

    def initialize_encoder(self, name: str, inputs: FitInputs) -> FieldEncoder[Any]:
        encoder = self._create_range_encoder(name, inputs)
        if column := self.detect_mask_column(inputs):
            return self.create_encoder(name, encoder.vocab, {**encoder.fitted_state, "mask_column": column})
        return encoder

    def detect_mask_column(self, inputs: FitInputs) -> str | None:
        """Return the default of ``attention_mask`` for the training split, or None if it is set."""
        return inputs.find_mask_column() if self.attention_mask is None else None

    def _create_range_encoder(self, name: str, inputs: FitInputs) -> FieldEncoder[Any]:
        if self.size is not None:
            vocab = Vocabulary(pa.array(np.arange(self.size)).cast(STRING), roles=self.roles)
            return self.create_encoder(name, vocab.with_specials([PAD, MASK]), {})
        if self.tokenizer is not None:
            return self._create_pretrained_encoder(name)
        spec = inputs.find_vocab_file(self.get_columns(name)[0]) if self.vocab is None else self.vocab
        if spec is None:
            raise ValueError(
                f"The field {name!r} needs the range of its ids. Set `size`, `vocab` or `tokenizer`."
            )
        return self.create_encoder(name, load_vocab(spec, [PAD, MASK]), {})


class IdsEncoder(TokenEncoder[Ids]):
    """A fitted `Ids`. With ``size``, it decodes to the integers themselves."""

    is_tokenized = True

    @property
    def mask_column(self) -> str | None:
        """The column of the stored attention mask. The build removes its padding before `encode`."""
        return self.field.attention_mask or self.fitted_state.get("mask_column")

    def is_outdated(self, inputs: FitInputs) -> bool:
        return self.field.detect_mask_column(inputs) is not None or super().is_outdated(inputs)

    def get_columns(self, options: EncodeOptions) -> tuple[str, ...]:
        columns = super().get_columns(options)
        return columns[:1] if options.predict else columns

    def check_vocab_file(self, find_vocab_file: Callable[[str], Path | None]) -> None:
        file = None if self.field.range_settings else find_vocab_file(self.field.get_columns(self.name)[0])
        if file is not None and load_vocab(file, [PAD, MASK]) != self.vocabulary:
            raise ValueError(
                f"{file} differs from the dictionary of the field {self.name!r}, so its ids denote other "
                "tokens. Binarize all splits with one dictionary."
            )

    def encode(self, table: pa.Table, options: EncodeOptions) -> EncodedChunk:
        chunk = parse_numbers(self.read_column(table), as_sequences=True)
        ids, size = chunk.values, self.field.size or len(self.vocabulary)
        is_fractional = ids.dtype.kind == "f" and (ids % 1 != 0)
        if ids.min(initial=0) < 0 or ids.max(initial=0) >= size or np.any(is_fractional):
            position = np.argmax((ids < 0) | (ids >= size) | is_fractional)
            message = f"ids must be from 0 to {size - 1}, got {ids[position]}."
            raise RecordError(chunk.find_row(position), message)
        chunk = EncodedChunk(ids.astype(self.dtype, copy=False), chunk.offsets)
        if options.predict or not (self.field.labels or self.field.loss_mask):
            return chunk
        return chunk.with_layer("scored", self._read_loss_mask(table, chunk))

    def _read_loss_mask(self, table: pa.Table, ids: EncodedChunk) -> NDArray[np.bool_]:
        loss_mask = np.ones(len(ids.values), bool)
        if self.field.labels:
            labels = _read_per_token(table, self.field.labels, ids)
            loss_mask = labels != IGNORE
            if (differs := loss_mask & (labels != ids.values)).any():
                position = differs.argmax()
                raise RecordError(
                    ids.find_row(position),
                    f"a label must be {IGNORE} or the id at its position, {ids.values[position]}, got "
                    f"{labels[position]}. Store labels unshifted, or give other targets their own field.",
                )
        if self.field.loss_mask:
            values = _read_per_token(table, self.field.loss_mask, ids)
            if (is_invalid := (values != 0) & (values != 1)).any():
                message = f"{self.field.loss_mask!r} must contain only 0 and 1, got {values[is_invalid][0]}."
                raise RecordError(ids.find_row(is_invalid.argmax()), message)
            loss_mask &= values != 0
        return loss_mask

    def _detokenize(self, ids: list[int]) -> Any:
        return super()._detokenize(ids) if self.field.size is None else ids


def _read_per_token(table: pa.Table, column: str, ids: EncodedChunk) -> NDArray[Any]:
    chunk = parse_numbers(get_column(table, column), as_sequences=True)
    if (differs := chunk.lengths != ids.lengths).any():
        row = differs.argmax()
        message = (
            f"{column!r} must have one value for each of {ids.lengths[row]} ids, got {chunk.lengths[row]}."
        )
        raise RecordError(row, message)
    return chunk.values
