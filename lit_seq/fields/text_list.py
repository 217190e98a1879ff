"""Several texts for each example, such as hard negatives or the options of a multiple-choice question."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Final, Self

import numpy as np
import pyarrow as pa

from lit_seq.core.validation import check_choice, check_integer
from lit_seq.fields.base import EncodeOptions, FieldEncoder, FittedState, get_field_settings
from lit_seq.fields.encoded_chunk import EncodedChunk, RecordError
from lit_seq.fields.text import Text
from lit_seq.fields.text_encoder import TextEncoder
from lit_seq.fields.tokenization.pretokenization import flatten_lists, is_list, to_strings
from lit_seq.fields.tokenization.templates import truncate_rows
from lit_seq.ops.windows import compute_offsets, concat_ranges
from lit_seq.vocab import Vocabulary

if TYPE_CHECKING:
    from torch import Tensor

_NO_TOKEN: Final = -1  # the pad id cannot mark padding, because it may also be the end token


@dataclass(frozen=True, kw_only=True)
class TextList(Text):
    """A list of texts, which becomes ``input_ids`` and ``attention_mask`` of shape [rows, max_texts, width].

    It takes the vocabulary and tokenizer settings of `Text`. Transforms do not apply to it.

    Attributes:
        max_texts: A longer list keeps its first texts. A shorter one is padded with texts without tokens.
        max_length: The maximum length of each text, including special tokens.
        overflow: How to handle a longer text: ``"truncate"``, or ``"error"``, the default.
    """

    max_texts: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("max_texts", self.max_texts, 1)
        check_choice("overflow", self.overflow, ("truncate", "error", None))
        if self.is_joined or self.template is not None or self.pad_left:
            raise ValueError(
                "A TextList must have one `column`, and no `answer`, `chat`, `template` or `pad_left`, got "
                f"{self.column!r}, {self.answer!r}, {self.chat!r}, {self.template!r} and {self.pad_left}."
            )

    @property
    def supports_alignment(self) -> bool:
        return False

    def create_encoder(self, name: str, vocab: Vocabulary | None, state: FittedState) -> FieldEncoder[Any]:
        return TextListEncoder(name, self, vocab, state)

    def get_build_settings(self) -> dict[str, Any]:
        settings = get_field_settings(self)
        return super().get_build_settings() | {key: settings[key] for key in ("max_length", "overflow")}


class TextListEncoder(TextEncoder):
    """A fitted `TextList`.

    An example is stored as a flattened matrix [longest text, max_texts]. Its length is then the size of its
    padded texts, so ``max_tokens`` bounds the batch entry, and the loader treats it as one sequence.
    """

    role: Any = "input"  # transforms expect [rows, width]

    def __init__(self, name: str, field: TextList, vocab: Vocabulary | None, state: FittedState) -> None:
        super().__init__(name, field, vocab, state)
        self.rows_per_record = self.max_texts = field.max_texts
        self._max_text_tokens = self.max_length and self.max_length - self._template.length
        # The loader must not shorten or split the matrix.
        self.max_length, self.overflow, self.is_joined = None, "error", True
        self.pad, self.prefix, self.suffix = _NO_TOKEN, (), ()

    def encode(self, table: pa.Table, options: EncodeOptions) -> EncodedChunk:
        """Tokenize the first text of every record, then every second text, and so on."""
        column = self.read_column(table)
        texts, offsets = flatten_lists(column) if is_list(column) else (column, np.arange(len(column) + 1))
        if pa.types.is_integer(texts.type):
            raise RecordError(0, f"expected a list of texts, got values of type {texts.type}.")
        indices = offsets[:-1] + np.arange(self.max_texts)[:, None]
        texts = to_strings(texts).take(pa.array(indices.ravel(), mask=(indices >= offsets[1:]).ravel()))
        chunk = self.tokenize(texts.fill_null(""), options)
        chunk = self._limit_lengths(replace(chunk, layers={}))
        return chunk.with_statistic("truncated_lists", (np.diff(offsets) > self.max_texts).sum())

    def add_special_tokens(self, chunk: EncodedChunk, options: EncodeOptions) -> EncodedChunk:
        has_tokens = chunk.lengths > 0
        chunk = replace(self._template.apply(chunk, has_end=has_tokens), layers={})
        lengths = chunk.lengths * has_tokens  # a missing text gets no special tokens
        chunk, (fill,) = chunk.gather_ranges(chunk.bounds[:-1], lengths).register_global_ids([_NO_TOKEN])
        offsets = compute_offsets(lengths.reshape(self.max_texts, -1).max(axis=0).clip(1) * self.max_texts)
        starts = (offsets[:-1] + np.arange(self.max_texts)[:, None]).ravel()
        values = np.full(offsets[-1], fill, np.int32)
        values[starts.repeat(lengths) + concat_ranges(0, lengths) * self.max_texts] = chunk.values
        return replace(chunk, values=values, offsets=offsets)

    def with_prompt_settings(self) -> Self:
        return self

    def collate(self, values: "Tensor", mask: "Tensor | None") -> Any:
        # Columns beyond the last multiple of `max_texts` are padding. A dummy batch has one column.
        width = max(values.shape[1] // self.max_texts, 1)
        from torch.nn import functional as F

        values = F.pad(values, (0, width * self.max_texts - values.shape[1]), value=_NO_TOKEN)
        ids = values.reshape(-1, width, self.max_texts).mT.contiguous()
        is_padding = ids == _NO_TOKEN
        return super().collate(ids.masked_fill(is_padding, self.vocabulary.pad_id), ~is_padding)

    def _limit_lengths(self, chunk: EncodedChunk) -> EncodedChunk:
        if (limit := self._max_text_tokens) is None:
            return chunk
        if self.field.overflow == "truncate":
            return truncate_rows(chunk, limit, text_count=1, keep_end=self.truncate_left)
        longest = chunk.lengths.reshape(self.max_texts, -1).max(axis=0)
        if (longest > limit).any():
            row, special_count = np.argmax(longest > limit), self._template.length
            raise RecordError(
                row,
                f"a text must have at most {limit + special_count} tokens, got "
                f"{longest[row] + special_count}. Increase max_length, or set overflow='truncate'.",
            )
        return chunk
