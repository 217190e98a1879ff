"""Text as words, characters, bytes or a tokenizer's subwords."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, Self, get_args

import pyarrow as pa

from lit_seq.core.config import to_container
from lit_seq.core.validation import check_choice, check_integer
from lit_seq.fields.base import (
    Field,
    FieldEncoder,
    FitInputs,
    FittedState,
    HashFiles,
    get_column,
    get_field_settings,
)
from lit_seq.fields.chat import Chat
from lit_seq.fields.text_encoder import TextEncoder
from lit_seq.fields.token_field import BUILT_IN_TOKENIZERS, TokenField, load_vocab
from lit_seq.fields.tokenization import pretrained
from lit_seq.fields.tokenization.column_template import format_columns, parse_column_names
from lit_seq.fields.tokenization.pretokenization import (
    Normalizer,
    UnicodeForm,
    join_words,
)
from lit_seq.sources import TextColumn
from lit_seq.sources.messages import MessagesColumn
from lit_seq.vocab import Vocabulary, special_tokens

__all__ = ["Text", "TextEncoder"]

_DEFAULT_BPE_SIZE: Final = 32_000
_BYTE_TOKENS: Final = [chr(byte) if 32 <= byte < 127 else f"<0x{byte:02X}>" for byte in range(256)]


@dataclass(frozen=True, kw_only=True)
class Text(TokenField):
    """A text field, which becomes ``input_ids`` and ``attention_mask``.

    Attributes:
        column: The column to read, or two for a sentence pair. A list is read as pretokenized words.
        tokenizer: None splits as ``str.split`` does. Or ``"chars"``, ``"bytes"``, ``"bpe"`` to train one on
            the corpus, or a Hugging Face name, file or object, which adds its own special tokens.
        vocab: The name of a `Text` whose vocabulary and tokenizer to share, a vocabulary file or a
            `Vocabulary`. The default is built from the training split.
        min_count: Less frequent tokens are unknown.
        max_size: The maximum vocabulary size, excluding special tokens.
        bos: Prepend the start token to each text.
        eos: Append the end token to each text.
        sentinels: The number of sentinel tokens to add to the vocabulary, for span corruption.
        lowercase: Apply ``str.lower``.
        normalize: A Unicode normal form, such as ``"NFKC"``.
        answer: The column that continues ``column`` after ``separator``. The loss covers only its tokens.
        chat: True or a `Chat` if the columns contain messages for a chat template.
        template: A format string of columns, such as ``"{title}: {body}"``, to read instead of ``column``.
        add_special_tokens: False omits those that a pretrained tokenizer adds, for text that contains them.
        text_target: Encode the text in the target language of a translation tokenizer. The default is true
            for the second of exactly two `Text` fields.
        word_ids: Add a subword tokenizer's word index of each token to ``batch["meta"]["word_ids"]``, which
            slows the build. `MaskWords` and aligned fields imply it.
        is_split_into_words: Accept lists in which most items contain spaces, as the words of one text.
        max_length: The maximum row length, including special tokens. The default is the tokenizer's limit.
        overflow: How to handle a longer text: ``"split"``, ``"truncate"``, ``"crop"``, ``"drop"`` or
            ``"error"``. The default is ``"split"`` if there is no other field, and otherwise ``"error"``.
        pad_left: Pad before the text, as generation requires.
    """

    column: str | Sequence[str] | None = None
    min_count: int = 1
    max_size: int | None = None
    bos: bool = False
    eos: bool = False
    sentinels: int = 0
    lowercase: bool = False
    normalize: UnicodeForm | None = None
    answer: str | None = None
    separator: str = "\n"
    chat: bool | Chat = False
    text_target: bool | None = None
    template: str | None = None
    add_special_tokens: bool = True
    word_ids: bool = False
    is_split_into_words: bool = False

    can_share_vocab = True
    is_raw_text = True
    fit_settings = ("vocab", "min_count", "max_size", "sentinels")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("min_count", self.min_count, 1)
        check_integer("max_size", self.max_size, 256 if self.tokenizer == "bpe" else 1, optional=True)
        check_integer("sentinels", self.sentinels, 0)
        check_choice("normalize", self.normalize, (*get_args(UnicodeForm.__value__), None))
        self._check_row_layout()
        if self.is_joined and self.overflow in ("split", "crop"):
            raise ValueError(
                "`overflow` of a pair, a prompt or a chat must be 'truncate', 'drop' or 'error', got "
                f"{self.overflow!r}."
            )
        builds_vocab = self.tokenizer in (None, "chars", "bpe") and self.vocab is None
        if not builds_vocab and (self.min_count != 1 or self.max_size is not None):
            raise ValueError(
                "`min_count` and `max_size` must be unset if `tokenizer` or `vocab` fixes the vocabulary, "
                f"got {self.min_count} and {self.max_size}."
            )
        if self.sentinels and self.tokenizer not in BUILT_IN_TOKENIZERS:
            raise ValueError(
                f"`sentinels` must be 0 with a pretrained tokenizer, got {self.sentinels}. The tokenizer's "
                "own sentinels are used."
            )

    @property
    def is_pair(self) -> bool:
        """Whether ``column`` names two columns."""
        return isinstance(self.column, tuple)

    @property
    def is_joined(self) -> bool:
        """Whether a row consists of several texts."""
        return self.is_pair or self.has_prompts

    @property
    def truncates_when_encoding(self) -> bool:
        """Whether the build truncates rows, because the loader cannot separate their texts."""
        return self.is_joined and self.overflow == "truncate"

    @property
    def supports_alignment(self) -> bool:
        return not self.is_joined and self.template is None

    @property
    def is_text_target(self) -> bool:
        return bool(self.text_target)

    @property
    def has_prompts(self) -> bool:
        return self.answer is not None or bool(self.chat)

    @property
    def chat_settings(self) -> Chat:
        """``chat`` as a `Chat`."""
        return self.chat if isinstance(self.chat, Chat) else Chat()

    def create_encoder(self, name: str, vocab: Vocabulary | None, state: FittedState) -> FieldEncoder[Any]:
        return TextEncoder(name, self, vocab, state)

    def initialize_encoder(self, name: str, inputs: FitInputs) -> FieldEncoder[Any]:
        fields = inputs.shared_fields.values()
        specials = special_tokens(
            bos=any(field.bos for field in fields),
            eos=any(field.eos or field.is_pair for field in fields),
            mask=True,
            sentinels=max(field.sentinels for field in fields),
        )
        if self.vocab is not None:
            if self.tokenizer not in (None, "chars"):
                raise ValueError(
                    f"`vocab` of the field {name!r} must be None, got {self.vocab!r:.80}. Its tokenizer has "
                    "its own vocabulary."
                )
            return self.create_encoder(name, load_vocab(self.vocab, specials), {})
        if self.tokenizer in (None, "chars", "bytes"):
            tokens = _BYTE_TOKENS if self.tokenizer == "bytes" else []
            return self.create_encoder(name, Vocabulary([*specials, *tokens]), {})
        if self.tokenizer != "bpe":
            return self._create_pretrained_encoder(name, is_chat=any(field.chat for field in fields))
        texts = _iterate_texts(inputs.read_tables(), inputs.shared_fields)
        tokenizer = pretrained.train_bpe(texts, specials, self.max_size or _DEFAULT_BPE_SIZE, self.min_count)
        roles = [(special.role, index) for index, special in enumerate(specials)]
        state = pretrained.serialize_tokenizer(tokenizer)
        state["roles"] = roles
        return self.create_encoder(name, pretrained.extract_vocab(tokenizer, state), state)

    def get_columns(self, name: str) -> tuple[str, ...]:
        column = self.column or name
        columns = (column,) if isinstance(column, str) else tuple(column)
        if self.template is not None:
            columns = parse_column_names(self.template)
        columns += () if self.answer is None else (self.answer,)
        if not self.chat:
            return tuple(map(TextColumn, columns))
        tools = self.chat_settings.tools
        messages = MessagesColumn(columns[0]).with_tools(tools if isinstance(tools, str) else None)
        return (messages, *map(MessagesColumn, columns[1:]))

    def read_texts(self, table: pa.Table, columns: Sequence[str]) -> list[pa.Array]:
        """Return the ``columns`` of ``table``, with those that ``template`` names formatted into one."""
        arrays = [get_column(table, name) for name in columns]
        if self.template is None:
            return arrays
        count = len(parse_column_names(self.template))
        return [format_columns(self.template, arrays[:count]), *arrays[count:]]

    def resolve_references(self, name: str, fields: Mapping[str, Field]) -> Self:
        resolved = super().resolve_references(name, fields)
        texts = {other: field for other, field in fields.items() if field.is_raw_text}
        if (
            self.text_target is None
            and list(texts)[1:] == [name]
            and resolved.tokenizer not in BUILT_IN_TOKENIZERS
        ):
            return replace(resolved, text_target=not any(each.is_text_target for each in texts.values()))
        return resolved

    def check_statistics(self, name: str, corpus: str, statistics: Mapping[str, Any], row_count: int) -> None:
        if 2 * statistics.get("sentence_lists", 0) > row_count and not self.is_split_into_words:
            raise ValueError(
                f"{corpus}: a list in the field {name!r} must be the words of one text, but most items "
                "contain spaces. For separate texts, use TextList(max_texts=...). To read each list as one "
                "text, set is_split_into_words=True."
            )

    def get_build_settings(self) -> dict[str, Any]:
        keys = ("max_length", "overflow") if self.truncates_when_encoding else ()
        settings = super().get_build_settings() | {key: get_field_settings(self)[key] for key in keys}
        del settings["text_target"]  # `get_id_settings` adds it for the tokenizers that it affects
        del settings["word_ids"], settings["is_split_into_words"]  # they change no id
        # Omitted at their defaults, so that the keys of release 0.1 stay valid.
        for key in ("template", "add_special_tokens"):
            if settings[key] == getattr(Text, key):
                del settings[key]
        return settings

    def get_encoding_config(
        self, name: str, fields: Mapping[str, Field], hash_files: HashFiles
    ) -> dict[str, Any]:
        config = super().get_encoding_config(name, fields, hash_files)
        return config | pretrained.get_named_tokens(self.tokenizer) if self.chat else config

    def _check_row_layout(self) -> None:
        chat = to_container(self.chat)
        chat = Chat(**chat) if isinstance(chat, Mapping) else chat
        if not isinstance(chat, bool | Chat):
            raise TypeError(f"`chat` must be true or false, or a Chat, got {chat!r:.80}.")
        object.__setattr__(self, "chat", True if chat == Chat() else chat)
        if self.is_pair and (self.answer is not None or chat or not self.add_special_tokens):
            raise ValueError(
                "A pair of columns is mutually exclusive with `answer`, `chat` and add_special_tokens=False."
            )
        if self.template is not None:
            parse_column_names(self.template)
            if self.column is not None or chat:
                raise ValueError(
                    "`template` is mutually exclusive with `column` and `chat`. For a chat template, pass "
                    "chat=Chat(template=...)."
                )

    def _check_column(self) -> None:
        if not isinstance(self.column, str | None):
            names = tuple(self.column or ())
            if len(names) not in (1, 2) or not all(isinstance(name, str) for name in names):
                raise ValueError(f"`column` must be one name, or two for a pair, got {self.column!r}.")
            object.__setattr__(self, "column", names if len(names) == 2 else names[0])


def _iterate_texts(tables: Iterator[pa.Table], fields: Mapping[str, Text]) -> Iterator[list[str]]:
    """Yield the normalized texts of each column of ``fields`` in each of ``tables``."""
    for table in tables:
        for name, field in fields.items():
            normalize = Normalizer(field.normalize, field.lowercase)
            for texts in field.read_texts(table, field.get_columns(name)):
                yield normalize(join_words(texts)).to_pylist()
