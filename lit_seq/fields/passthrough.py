"""A column that reaches the batch as a list of Python values."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lit_seq.core.strings import STRING, get_utf8_buffers
from lit_seq.fields.base import EncodeOptions, Field, FieldEncoder, FittedState
from lit_seq.fields.encoded_chunk import EncodedChunk
from lit_seq.vocab import Vocabulary

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Passthrough(Field):
    """A short value for each example, such as a string id. The batch has a list, in the order of ``index``.

    Strings, numbers, bools, lists and dicts are unchanged. Any other value, such as a date, becomes a string.
    """

    def create_encoder(self, name: str, vocab: Vocabulary | None, state: FittedState) -> FieldEncoder[Any]:
        return PassthroughEncoder(name, self, vocab, state)


class PassthroughEncoder(FieldEncoder[Passthrough]):
    """A fitted `Passthrough`. It stores each value as JSON and a comma, so that one call parses a batch."""

    is_multi_label = True  # the loader's layout for a variable number of integers, which it pads with -1

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8)

    def encode(self, table: pa.Table, options: EncodeOptions) -> EncodedChunk:
        column, quote = self.read_column(table), ""
        if column.type == STRING:
            texts, quote = pc.replace_substring_regex(column, r'["\\]', r"\\\0"), '"'
        elif pa.types.is_integer(column.type):
            texts = column.cast(STRING)
        else:
            texts = pa.array([json.dumps(value, default=str) for value in column.to_pylist()], STRING)
        prefix, suffix, separator = pa.array([quote, f"{quote},", ""], STRING)
        return EncodedChunk(*get_utf8_buffers(pc.binary_join_element_wise(prefix, texts, suffix, separator)))

    def collate(self, values: "Tensor", mask: "Tensor | None") -> Any:
        padded = values.numpy()
        text = padded[padded >= 0][:-1].astype(np.uint8).tobytes().decode()
        return json.loads(f"[{text}]", strict=False)  # control characters are not escaped
