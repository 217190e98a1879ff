"""The encoder of a `Text` field."""

import re
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, Final, Self, cast

import numpy as np
import pyarrow as pa

from lit_seq.core.strings import STRING, get_utf8_buffers
from lit_seq.fields.base import (
    EncodeOptions,
    FieldEncoder,
    FitInputs,
    FittedState,
    TokenFrequencies,
)
from lit_seq.fields.chat import ChatEncoder
from lit_seq.fields.encoded_chunk import WORD_STARTS, EncodedChunk, RecordError
from lit_seq.fields.token_field import BUILT_IN_TOKENIZERS, TokenEncoder
from lit_seq.fields.tokenization import pretrained
from lit_seq.fields.tokenization.pretokenization import (
    Normalizer,
    clear_whitespace_only,
    contains_sentences,
    is_list,
    join_words,
    split_characters,
    split_words,
    to_strings,
)
from lit_seq.fields.tokenization.templates import SpecialTokenTemplate, encode_prompt_answer, truncate_rows
from lit_seq.vocab import Special, Vocabulary
from lit_seq.vocab.builder import assign_token_ids

if TYPE_CHECKING:
    from lit_seq.fields.text import Text

_SPACED_SINGLE_WORD_PATTERN: Final = re.compile(r'"content":" (?:[^"\\]|\\.)*","single_word":true')


class TextEncoder(TokenEncoder["Text"]):
    """A fitted `Text`."""

    def __init__(self, name: str, field: "Text", vocab: Vocabulary | None, state: FittedState) -> None:
        super().__init__(name, field, vocab, state)
        if field.chat:
            self._chat = ChatEncoder(name, field.chat_settings, self.vocabulary, state)
        self.rows_per_record = 2 if field.is_pair else 1
        self.is_joined = field.is_joined
        self.is_text_target = bool(field.text_target) and "target" in state
        self._normalize = Normalizer(field.normalize, field.lowercase)
        self._template = self._create_template()
        self.prefix, self.suffix = tuple(self._template.ids[0]), tuple(self._template.ids[-1])
        if field.is_joined:
            self.overflow = field.overflow or "error"
        if self.max_length and self.max_length <= self._template.length:
            raise ValueError(
                f"`max_length` of the field {name!r} must exceed its {self._template.length} special tokens, "
                f"got {self.max_length}."
            )

    @property
    def requires_fitting(self) -> bool:
        return self.field.tokenizer in (None, "chars") and self.field.vocab is None

    @property
    def revision(self) -> int:
        field = self.field
        if field.chat:
            return 3
        masks_suffix = field.truncates_when_encoding and (self._masks_pair if field.is_pair else self.suffix)
        merges_tokens = field.tokenizer is None or (field.tokenizer == "chars" and field.normalize)
        spans_boundary = field.answer and merges_tokens and not field.separator[-1:].isspace()
        content = self.fitted_state.get("json", "")  # its added tokens precede its large model
        bypasses_word_cache = _SPACED_SINGLE_WORD_PATTERN.search(content, 0, content.find('"model":'))
        return int(bool(masks_suffix or spans_boundary or bypasses_word_cache))

    def is_outdated(self, inputs: FitInputs) -> bool:
        if not any(field.chat for field in inputs.shared_fields.values()):
            return super().is_outdated(inputs)
        try:  # release 0.1 stored no named tokens
            tokenizer = pretrained.load_tokenizer(self.field.tokenizer, offline=True)
        except (ValueError, ImportError):  # the cache entry is the only copy
            return False
        return bool(pretrained.get_named_tokens(tokenizer))

    def fit(self, frequencies: TokenFrequencies) -> FieldEncoder[Any]:
        field, tokens, counts = self.field, frequencies.tokens, frequencies.counts
        if self.requires_fitting:
            specials = cast(list[Special], list(self.vocabulary))
            vocab, frequencies.ids = assign_token_ids(
                tokens, counts, specials, field.min_count, field.max_size, distinct=True
            )
            return field.create_encoder(self.name, vocab, self.fitted_state)
        if tokens is not None:
            size = len(self.vocabulary)
            ids = self.vocabulary.lookup(tokens, default=size)
            counts = np.bincount(ids, counts, size + 1)[:-1].astype(np.int64)
        return super().fit(replace(frequencies, counts=counts))

    def get_columns(self, options: EncodeOptions) -> tuple[str, ...]:
        columns = super().get_columns(options)
        return columns[:-1] if options.predict and self.field.answer else columns

    def needs_word_ids(self, options: EncodeOptions) -> bool:
        return self.has_tokenizer and (self.field.word_ids or options.word_ids)

    def encode(self, table: pa.Table, options: EncodeOptions) -> EncodedChunk:
        """Tokenize each text without special tokens. A pair gives all first texts, then all second texts."""
        first, *others = self.field.read_texts(table, self.get_columns(options))
        tokenize = partial(self.tokenize, options=options)
        if self.field.chat:
            return self._chat.encode(
                tokenize, [first, *others], predict=options.predict, has_answer=bool(self.field.answer)
            )
        if self.field.answer:
            return encode_prompt_answer(tokenize, first, self.field.separator, others[0] if others else None)
        if others and others[0].type != first.type:
            first, others = to_strings(first), [to_strings(others[0])]
        chunk = tokenize(pa.concat_arrays([first, *others]) if others else first)
        is_suspect = not options.mark_word_starts and contains_sentences(first)  # tags imply words
        return chunk.with_statistic("sentence_lists", is_suspect * len(first))

    def tokenize(self, column: pa.Array, options: EncodeOptions) -> EncodedChunk:
        """Return the tokens of each string or list of words in ``column``, without special tokens."""
        item_type = column.type.value_type if is_list(column) else None
        if item_type is not None and item_type not in (pa.null(), STRING, pa.string()):
            remedy = "chat=True for messages" if pa.types.is_struct(item_type) else "Ids for token ids"
            raise RecordError(
                0, f"expected text or a list of words, got a list of {item_type}. Use {remedy}."
            )
        if self.has_tokenizer and (options.mark_word_starts or item_type is not None):
            words = split_words(column, self._normalize)
            if not options.mark_word_starts:
                return self.tokenizer.encode_words(words, None, word_ids=self.needs_word_ids(options))
            chunk = self.tokenizer.encode_words(
                words, self.vocabulary.special_id("unk", self.pad), word_ids=True
            )
            is_start = np.append(np.diff(chunk.layers["word_ids"], prepend=-1) != 0, True)
            is_start[chunk.bounds] = True
            return chunk.with_layer(WORD_STARTS, is_start[:-1])
        if self.field.tokenizer is None:
            chunk = split_words(column, self._normalize)
        else:
            strings = clear_whitespace_only(self._normalize(join_words(column)))
            if self.has_tokenizer:
                return self.tokenizer.encode_texts(
                    strings, word_ids=self.needs_word_ids(options), accelerate=options.accelerate
                )
            if self.field.tokenizer == "chars":
                chunk = split_characters(strings)
            else:
                data, offsets = get_utf8_buffers(strings)
                chunk = EncodedChunk(np.add(data, len(self.special_ids), dtype=self.dtype), offsets)
        if options.mark_word_starts:
            return chunk.with_layer(WORD_STARTS, np.ones(len(chunk.values), bool))
        return chunk

    def add_special_tokens(self, chunk: EncodedChunk, options: EncodeOptions) -> EncodedChunk:
        is_prompt = options.predict and self.field.is_joined and not self.field.is_pair
        template = SpecialTokenTemplate([list(self.prefix), []]) if is_prompt else self._template
        full_lengths, keep_end = chunk.lengths, is_prompt or self.truncate_left
        if self.field.truncates_when_encoding and self.max_length:
            max_tokens = self.max_length - template.length
            chunk = truncate_rows(chunk, max_tokens, text_count=self.rows_per_record, keep_end=keep_end)
            if self._masks_pair:
                chunk = chunk.with_layer("scored", np.ones(len(chunk.values), bool))
        return template.apply(chunk, has_end=(chunk.lengths == full_lengths) | keep_end)

    def check_target_language(self) -> None:
        """Raise `ValueError` if the text would be encoded in the source language of a translation."""
        if "target" in self.fitted_state and not self.is_text_target:
            raise ValueError(
                f"`text_target` of the field {self.name!r} must be True, because a decoder produces it and "
                f"its tokenizer has a target language, got {self.field.text_target}."
            )

    def with_prompt_settings(self) -> Self:
        encoder = super().with_prompt_settings()
        if not self.is_joined:  # after the end token, a model would start another text
            encoder._template, encoder.suffix = SpecialTokenTemplate([list(self.prefix), []]), ()
        return encoder

    @property
    def _masks_pair(self) -> bool:
        """Whether a pair needs a loss mask, because its end tokens may be labels of a causal model."""
        is_built_in = self.field.tokenizer in BUILT_IN_TOKENIZERS  # the end token separates the texts
        return self.field.is_pair and (is_built_in or bool(self.field.eos and self.causal))

    def _create_template(self) -> SpecialTokenTemplate:
        field, vocab, state = self.field, self.vocabulary, self.fitted_state
        for role in ("bos", "eos"):
            if getattr(field, role) and role not in vocab.roles:
                raise ValueError(
                    f"`{role}` of the field {self.name!r} must be False, got True. Its tokenizer has no "
                    f"{role} token."
                )
        if self.has_tokenizer and field.tokenizer != "bpe" and not field.chat and field.add_special_tokens:
            single = state["target" if self.is_text_target else "single"]
            arguments = (state["pair"], state["types"]) if field.is_pair else (single,)
        else:
            arguments = ([[], [vocab.eos_id], []], [[], [0], [0], [1], []]) if field.is_pair else ([[], []],)
        bos = field.bos and not (field.chat and self._chat.writes_token("bos"))
        eos = field.eos and not (field.chat and self._chat.writes_token("eos"))
        return SpecialTokenTemplate(*arguments).with_bos_eos(
            vocab.bos_id if bos else None, vocab.eos_id if eos else None
        )

    def _detokenize(self, ids: list[int]) -> Any:
        if self.field.tokenizer is None:
            return super()._detokenize(ids)
        if self.field.tokenizer == "chars":
            return "".join(self.vocabulary.decode(ids))
        special_count = len(self.special_ids)
        return "".join(
            "".join(self.vocabulary.decode(list(group)))
            if is_special
            else bytes(index - special_count for index in group).decode(errors="replace")
            for is_special, group in groupby(ids, lambda index: index < special_count)
        )
