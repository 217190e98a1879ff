"""One number or vector for each word of a text, or for each example."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lit_seq.core.types import IGNORE
from lit_seq.core.validation import check_choice, check_integer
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
from lit_seq.fields.encoded_chunk import EncodedChunk, RecordError
from lit_seq.fields.tokenization.pretokenization import (
    dictionary_encode,
    flatten_lists,
    is_list,
    split_words,
    to_strings,
)
from lit_seq.fields.vectors import parse_vector_sequences, parse_vectors
from lit_seq.sources.missing_numbers import TargetColumn
from lit_seq.vocab import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Numbers(AlignedField):
    """One number for each word, aligned as `Tags` are, or for each example.

    A target that is NaN or null is missing. It becomes -100, and ``loss_weight`` does not count it.

    Attributes:
        per_token: False for one number per example, such as a rating.
        dtype: ``"int"`` or ``"float"``. The default is ``"int"`` if the training split has only integers.
        target: False makes the numbers an input.
        size: If set, each value is a vector of this many numbers, each of which is a target.
    """

    per_token: bool = True
    dtype: Literal["int", "float"] | None = None
    target: bool = True
    size: int | None = None

    fit_settings = ("dtype",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("dtype", self.dtype, ("int", "float", None))
        check_integer("size", self.size, 1, optional=True)
        if self.follows and not self.per_token:
            raise ValueError(f"`follows` must be None with per_token=False, got {self.follows!r}.")

    @property
    def is_target(self) -> bool:
        return self.target

    def create_encoder(self, name: str, vocab: Vocabulary | None, state: FittedState) -> FieldEncoder[Any]:
        return NumbersEncoder(name, self, vocab, state)

    def initialize_encoder(self, name: str, inputs: FitInputs) -> FieldEncoder[Any]:
        return self.create_encoder(name, None, {"dtype": self.dtype})

    def get_columns(self, name: str) -> tuple[str, ...]:
        columns = super().get_columns(name)
        return tuple(map(TargetColumn, columns)) if self.target else columns

    def get_build_settings(self) -> dict[str, Any]:
        settings = super().get_build_settings()
        if self.size is None:  # The cache keys of release 0.1 do not have it.
            del settings["size"]
        return settings

    def resolve_references(self, name: str, fields: Mapping[str, Field]) -> Self:
        return super().resolve_references(name, fields) if self.per_token else self


class NumbersEncoder(FieldEncoder[Numbers]):
    """A fitted `Numbers`."""

    alignment_hint = "For one number per example, set per_token=False."

    def __init__(self, name: str, field: Numbers, vocab: Vocabulary | None, state: FittedState) -> None:
        super().__init__(name, field, vocab, state)
        self.role = "target" if field.target else "input"
        self.target_size = field.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int32 if self.fitted_state["dtype"] == "int" else np.float32)

    @property
    def requires_fitting(self) -> bool:
        return self.field.dtype is None

    def get_encoding_state(self) -> Any:
        return self.field.dtype

    def fit(self, frequencies: TokenFrequencies) -> FieldEncoder[Any]:
        dtype = self.field.dtype or ("float" if frequencies.statistics["_float_chunks"] else "int")
        return self.field.create_encoder(self.name, None, {**self.fitted_state, "dtype": dtype})

    def encode(self, table: pa.Table, options: EncodeOptions) -> EncodedChunk:
        column = self.read_column(table)
        per_token, size = self.field.per_token, self.field.size
        if size is not None:
            chunk = (
                parse_vector_sequences(column, size)
                if per_token
                else EncodedChunk(parse_vectors(column, size))
            )
        elif is_list(column) and not per_token:
            raise RecordError(
                0,
                "expected one number, got a list. For one per word, set per_token=True. For a vector, "
                "set `size`.",
            )
        else:
            chunk = parse_numbers(column, as_sequences=per_token, allow_missing=options.predict)
        is_float = chunk.values.dtype.kind == "f"
        if is_float and self.field.target:
            chunk = replace(chunk, values=np.where(np.isnan(chunk.values), IGNORE, chunk.values))
        return chunk.with_statistic("_float_chunks", is_float)

    def finalize(self, chunk: EncodedChunk, options: EncodeOptions) -> EncodedChunk:
        with np.errstate(invalid="ignore", over="ignore"):
            converted = super().finalize(chunk, options)
        is_integer = self.dtype.kind == "i"
        invalid = converted.values != chunk.values if is_integer else ~np.isfinite(converted.values)
        if invalid.any():
            rule, remedy = ("32-bit integers", " Set dtype='float'.") if is_integer else ("finite", "")
            row, value = chunk.find_row(np.nonzero(invalid)[0][0]), chunk.values[invalid][0]
            raise RecordError(row, f"numbers must be {rule}, got {value}.{remedy}")
        return converted

    def decode(self, ids: Any) -> Any:
        """Return the numbers as nested lists, without padding."""
        ids = to_lists(ids)
        if not isinstance(ids, list) or not self.field.per_token:
            return ids
        if (size := self.field.size) is None:
            return [self.decode(item) for item in ids if item != IGNORE]
        return [
            self.decode(item) if isinstance(item, list) else item for item in ids if item != [IGNORE] * size
        ]


def parse_numbers(column: pa.Array, *, as_sequences: bool, allow_missing: bool = False) -> EncodedChunk:
    """Parse each cell of ``column`` as a number.

    Args:
        column: Numbers or strings, or lists of them.
        as_sequences: Parse each cell as a sequence of numbers instead.
        allow_missing: Read an empty string or ``_`` as -100.

    Raises:
        RecordError: A string is not a number.
    """
    items, offsets = flatten_lists(column) if is_list(column) else (column, None)
    if pa.types.is_boolean(items.type) or pa.types.is_null(items.type):
        items = items.cast(pa.int8())
    if pa.types.is_integer(items.type) or pa.types.is_floating(items.type):
        chunk = EncodedChunk(items.to_numpy(zero_copy_only=False), offsets)
        return replace(chunk, offsets=chunk.bounds) if as_sequences else chunk
    chunk = (
        split_words(column) if as_sequences else dictionary_encode(pc.utf8_trim_whitespace(to_strings(items)))
    )
    strings = chunk.local_vocab
    if allow_missing:
        strings = pc.replace_substring_regex(strings, "^_?$", str(IGNORE))
    for dtype in (pa.int64(), pa.float64()):
        if (numbers := _try_cast(strings, dtype)) is not None:
            return EncodedChunk(numbers.to_numpy()[chunk.values], chunk.offsets)
    invalid_id = next(i for i in range(len(strings)) if _try_cast(strings[i : i + 1], pa.float64()) is None)
    row = chunk.find_row(np.argmax(chunk.values == invalid_id))
    raise RecordError(row, f"expected a number, got {strings[invalid_id].as_py()!r:.80}.")


def _try_cast(strings: pa.Array, dtype: pa.DataType) -> pa.Array | None:
    try:
        return strings.cast(dtype)
    except pa.ArrowInvalid:
        return None
