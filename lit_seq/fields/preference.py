"""A prompt with a chosen and a rejected completion, for DPO and related losses."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from lit_seq.batch import SEQUENCE_STARTS
from lit_seq.fields.base import EncodeOptions, FieldEncoder, FittedState, get_column
from lit_seq.fields.encoded_chunk import EncodedChunk, RecordError
from lit_seq.fields.text import Text
from lit_seq.fields.text_encoder import TextEncoder
from lit_seq.fields.tokenization.implicit_prompts import split_chats, split_texts
from lit_seq.fields.tokenization.templates import EXCLUDED, flag_outer_tokens
from lit_seq.ops.windows import compute_offsets, concat_ranges
from lit_seq.vocab import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Preference(Text):
    """Two consecutive sequences of one batch: the prompt with its chosen, then with its rejected completion.

    Each is encoded as by a `Text` with an ``answer``, whose other settings apply. ``max_length`` limits each
    sequence. In prediction only the prompt is read.

    Attributes:
        column: The column of the prompt: text, or messages with ``chat``.
        chosen: The column of the preferred completion, in the same form.
        rejected: The column of the other completion.
        implicit_prompt: Both columns start with the prompt, which is their common prefix. Only prediction
            then reads ``column``, and there is no ``separator``.
    """

    column: str | None = "prompt"
    answer: str | None = dataclasses.field(default=None, init=False, repr=False)
    chosen: str = "chosen"
    rejected: str = "rejected"
    implicit_prompt: bool = False

    def __post_init__(self) -> None:
        if self.template is not None:
            if self.implicit_prompt:
                raise ValueError(
                    f"`template` must be None with an implicit prompt, got {self.template!r:.80}."
                )
            if self.column == Preference.column:
                object.__setattr__(self, "column", None)
        names = (self.column or "", self.chosen, self.rejected)
        if not all(isinstance(name, str) for name in names) or len(set(names)) < 3 or not all(names[1:]):
            raise ValueError(f"`column`, `chosen` and `rejected` must name three columns, got {names}.")
        object.__setattr__(self, "answer", self.chosen)
        super().__post_init__()

    def create_encoder(self, name: str, vocab: Vocabulary | None, state: FittedState) -> FieldEncoder[Any]:
        return PreferenceEncoder(name, self, vocab, state)

    def get_columns(self, name: str) -> tuple[str, ...]:
        if self.implicit_prompt:
            return self.to_text(column=self.chosen, answer=self.rejected).get_columns(name)
        columns = super().get_columns(name)
        # The class of a column's name tells a source how to read the column.
        column_class = type(columns[columns.index(self.chosen)])
        return (*columns, column_class(self.rejected))

    def get_build_settings(self) -> dict[str, Any]:
        settings = super().get_build_settings()
        if not self.implicit_prompt:  # so that earlier cache keys stay valid
            del settings["implicit_prompt"]
        return settings

    def to_text(self, **changes: Any) -> Text:
        """Return the field that encodes the prompt with the chosen completion, with ``changes`` applied."""
        settings = {each.name: getattr(self, each.name) for each in dataclasses.fields(Text) if each.init}
        if self.implicit_prompt:
            settings["separator"] = ""
        return Text(**settings | changes)


class PreferenceEncoder(TextEncoder):
    """A fitted `Preference`. It stores a pair as one row, in which `SEQUENCE_STARTS` marks both sequences."""

    field: Preference

    def __init__(self, name: str, field: Preference, vocab: Vocabulary | None, state: FittedState) -> None:
        super().__init__(name, field, vocab, state)
        self._text_encoder = TextEncoder(name, field.to_text(), vocab, state)
        self.rows_per_record = 2

    def with_prompt_settings(self) -> Self:
        encoder = super().with_prompt_settings()
        encoder._text_encoder = self._text_encoder.with_prompt_settings()
        return encoder

    def get_columns(self, options: EncodeOptions) -> tuple[str, ...]:
        if options.predict:
            return self._text_encoder.get_columns(options)
        return self.field.get_columns(self.name)

    def encode(self, table: pa.Table, options: EncodeOptions) -> EncodedChunk:
        """Return all chosen sequences, then all rejected ones. In prediction, both are the prompt."""
        if options.predict:
            return self._text_encoder.encode(table, options).take_rows(np.tile(np.arange(len(table)), 2))
        columns = list(self._text_encoder.get_columns(options))
        if self.field.implicit_prompt:
            split = split_chats if self.field.chat else split_texts
            parts = split(*(get_column(table, name) for name in self.get_columns(options)))
            table = pa.table(parts, names=[*columns, self.field.rejected])
        chosen = table.select(columns)
        answer_index = chosen.column_names.index(self.field.chosen)
        rejected = chosen.set_column(answer_index, self.field.chosen, table[self.field.rejected])
        try:
            sequences = pa.concat_tables([chosen, rejected], promote_options="permissive")
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            types = " and ".join(str(each.column(answer_index).type) for each in (chosen, rejected))
            raise RecordError(0, f"both completions must have the same type, got {types}.") from error
        try:
            chunk = self._text_encoder.encode(sequences, options)
        except RecordError as error:
            raise RecordError(error.row % max(len(table), 1), error.message) from error.__cause__
        return _extend_loss_masks(chunk)

    def add_special_tokens(self, chunk: EncodedChunk, options: EncodeOptions) -> EncodedChunk:
        pair_count = len(chunk.lengths) // 2
        if options.predict:
            return self._text_encoder.add_special_tokens(chunk.slice_rows(0, pair_count), options)
        chunk = self._text_encoder.add_special_tokens(chunk, options)
        starts, pair_lengths = (each.reshape(2, -1).T for each in (chunk.bounds[:-1], chunk.lengths))
        # An empty sequence has no start to mark, so its pair becomes an empty row, which the build rejects.
        lengths = (pair_lengths * pair_lengths.all(axis=1, keepdims=True)).ravel()
        chunk = chunk.gather_ranges(starts.ravel(), lengths)
        chunk = chunk.with_layer(SEQUENCE_STARTS, concat_ranges(0, lengths) == 0)
        return chunk.merge_rows(np.arange(pair_count + 1) * 2)


def _extend_loss_masks(chunk: EncodedChunk) -> EncodedChunk:
    """Extend the loss masks of each pair from the earlier of their starts to the end of each sequence.

    The last token of a prompt may merge with only one completion, but both log-probabilities must be
    conditional on the same tokens. Messages without loss, such as the results of tool calls, stay unlabeled.
    """
    loss_mask, lengths = chunk.layers["scored"], chunk.lengths
    is_leading, is_trailing = flag_outer_tokens(chunk)
    leading_counts = np.diff(compute_offsets(is_leading)[chunk.bounds])
    prompt_lengths = np.tile(leading_counts.reshape(2, -1).min(axis=0), 2)
    is_completion = concat_ranges(0, lengths) >= prompt_lengths.repeat(lengths)
    is_completion &= ~chunk.layers.get(EXCLUDED, np.False_)
    return chunk.with_layer("scored", loss_mask | (is_completion & (is_leading | is_trailing)))
