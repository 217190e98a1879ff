"""The base of `Text` and `Ids`: fields whose positions are token ids."""

import os
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, Self, cast

from lit_seq.fields.base import (
    Field,
    FieldEncoder,
    FitInputs,
    FittedState,
    HashFiles,
    TokenFrequencies,
    to_lists,
)
from lit_seq.fields.sequence import SequenceField
from lit_seq.fields.serialization import hash_state
from lit_seq.fields.tokenization import pretrained
from lit_seq.fields.tokenization.python_tokenizers import SlowTokenizerAdapter
from lit_seq.fields.tokenization.subwords import SubwordTokenizer
from lit_seq.vocab import Special, Vocabulary, read_vocabulary

if TYPE_CHECKING:
    from torch import Tensor

type VocabularySpec = Vocabulary | str | os.PathLike[str]

BUILT_IN_TOKENIZERS: Final = (None, "chars", "bytes", "bpe")


@dataclass(frozen=True, kw_only=True)
class _VocabularySettings(Field):
    """A separate base class, because stored state lists these settings before those of `SequenceField`."""

    tokenizer: Any = None
    vocab: VocabularySpec | None = None


@dataclass(frozen=True, kw_only=True)
class TokenField(SequenceField, _VocabularySettings):
    """A field that becomes ``input_ids`` and ``attention_mask``."""

    object_settings = ("tokenizer", "vocab")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.vocab, Vocabulary | str | os.PathLike | None):
            raise TypeError(
                f"`vocab` must be a field's name, a path or a Vocabulary, got {self.vocab!r:.80}."
            )

    def get_vocab_owner(self, name: str, fields: Mapping[str, Field]) -> str:
        return self.vocab if isinstance(self.vocab, str) and self.vocab in fields else name

    def resolve_references(self, name: str, fields: Mapping[str, Field]) -> Self:
        owner_name = self.get_vocab_owner(name, fields)
        if owner_name == name:
            return self
        owner = cast(TokenField, fields[owner_name])
        can_share = self.can_share_vocab and owner.can_share_vocab
        if not can_share or owner.get_vocab_owner(owner_name, fields) != owner_name:
            raise ValueError(
                f"`vocab` of the field {name!r} must name a Text that has its own vocabulary, got "
                f"{owner_name!r}. Only a Text can share one."
            )
        if self.tokenizer is not None and self.tokenizer != owner.tokenizer:
            raise ValueError(
                f"`tokenizer` of the field {name!r} must be None, got {self.tokenizer!r:.80}. The field "
                f"shares the tokenizer of {owner_name!r}."
            )
        return replace(self, tokenizer=owner.tokenizer)

    def get_encoding_config(
        self, name: str, fields: Mapping[str, Field], hash_files: HashFiles
    ) -> dict[str, Any]:
        config = self.get_build_settings()
        if self.get_vocab_owner(name, fields) != name:
            del config["tokenizer"]
        elif isinstance(self.vocab, Vocabulary):
            config["vocab"] = self.vocab.fingerprint
        elif self.vocab is not None:
            if not Path(self.vocab).is_file():
                raise FileNotFoundError(
                    f"`vocab` of the field {name!r} must be a file or one of the fields {list(fields)}, "
                    f"got {self.vocab!r}."
                )
            config["vocab"] = hash_files([Path(self.vocab)])
        elif self.tokenizer not in BUILT_IN_TOKENIZERS:
            if (files := pretrained.find_tokenizer_files(self.tokenizer)) is not None:
                config["tokenizer"] = hash_files(files)
                config |= self._read_saved_limit()
            elif not isinstance(self.tokenizer, str | os.PathLike):
                # The options are separate keys, so that a checkpoint without them still matches.
                state = pretrained.serialize_tokenizer(self.tokenizer, exact=False)
                config |= {key: state.pop(key) for key in sorted(pretrained.OPTION_KEYS & state.keys())}
                config["tokenizer"] = hash_state(state)
        return config

    def _read_saved_limit(self) -> dict[str, int | None]:
        path = Path(self.tokenizer).expanduser() if isinstance(self.tokenizer, str | os.PathLike) else None
        return pretrained.read_saved_limit(path) if path and path.is_file() else {}

    def _create_pretrained_encoder(self, name: str, *, is_chat: bool = False) -> FieldEncoder[Any]:
        tokenizer = pretrained.load_tokenizer(self.tokenizer)
        state = pretrained.serialize_tokenizer(tokenizer)
        state |= self._read_saved_limit() | (pretrained.get_named_tokens(tokenizer) if is_chat else {})
        return self.create_encoder(name, pretrained.extract_vocab(tokenizer, state), state)


class TokenEncoder[T: TokenField](FieldEncoder[T]):
    """An encoder with the role ``text``. Its fitted state is its Hugging Face tokenizer, if it has one."""

    role = "text"
    is_text_target = False
    """Whether the text is encoded in the tokenizer's target language."""

    def __init__(self, name: str, field: T, vocab: Vocabulary | None, state: FittedState) -> None:
        super().__init__(name, field, vocab, state)
        self.pad, self.special_ids = self.vocabulary.pad_id, self.vocabulary.special_ids
        self.has_tokenizer = "roles" in state
        if not self.has_tokenizer:
            return
        limit = state["limit"]
        if limit and field.max_length and field.max_length > limit:
            raise ValueError(
                f"`max_length` of the field {name!r} must be at most its tokenizer's limit of {limit}, got "
                f"{field.max_length}. If the model accepts more, increase the tokenizer's model_max_length."
            )
        self.max_length = field.max_length or limit
        self.truncate_left = state.get("truncation_side") == "left"
        if field.tokenizer != "bpe":
            self.causal = "mask" not in self.vocabulary.roles
        # Models that derive from fairseq, such as RoBERTa, number positions from the pad id plus 1.
        if state["single"][0] == [0] and self.pad == 1:
            self.first_position = 2

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tokenizer"}

    @cached_property
    def tokenizer(self) -> SubwordTokenizer:
        """The tokenizer in the fitted state. It requires ``has_tokenizer``."""
        adapter = SlowTokenizerAdapter if "files" in self.fitted_state else SubwordTokenizer
        tokenizer = adapter(self.fitted_state, is_target=self.is_text_target)
        return cast(SubwordTokenizer, vars(self).setdefault("tokenizer", tokenizer))  # threads may race here

    def is_outdated(self, inputs: FitInputs) -> bool:
        spec = self.field.tokenizer
        if spec in BUILT_IN_TOKENIZERS or not isinstance(spec, str | os.PathLike):
            return False  # the options of an object are in the cache key
        try:
            return bool(pretrained.get_options(pretrained.load_tokenizer(spec, offline=True)))
        except (ValueError, ImportError):  # the cache entry is the only copy
            return False

    def get_id_settings(self) -> dict[str, Any]:
        settings = super().get_id_settings() | ({"text_target": True} if self.is_text_target else {})
        # The fitted state identifies a pretrained tokenizer, whatever its name or path.
        is_pretrained = settings["tokenizer"] not in BUILT_IN_TOKENIZERS
        return settings | {"tokenizer": "pretrained"} if is_pretrained else settings

    def get_encoding_state(self) -> Any:
        return dict(self.vocabulary.roles) if self.requires_fitting else super().get_encoding_state()

    def fit(self, frequencies: TokenFrequencies) -> FieldEncoder[Any]:
        """Keep the ids, and add the counts, which transforms use to sample tokens by frequency."""
        counts = frequencies.counts.copy()
        counts[list(self.special_ids)] = 0
        vocab = Vocabulary(self.vocabulary.spellings, counts, roles=self.vocabulary.roles, distinct=True)
        return self.field.create_encoder(self.name, vocab, dict(self.fitted_state))  # not a `LoadedState`

    def with_prompt_settings(self) -> Self:
        encoder = copy(self)
        encoder.pad_left = encoder.truncate_left = True
        return encoder

    def collate(self, values: "Tensor", mask: "Tensor | None") -> Any:
        return {"input_ids": values, "attention_mask": mask}

    def decode(self, ids: Any) -> Any:
        """Return the text of one row of ``ids``, or of each row, without padding, prefix and suffix."""
        ids = to_lists(ids)
        if ids and isinstance(ids[0], list):
            return list(map(self.decode, ids))
        roles = self.vocabulary.roles
        skipped = {*self.prefix, *self.suffix, *(roles.get(role) for role in ("pad", "bos", "eos"))}
        ids = [index for index in ids if index >= 0 and index not in skipped]
        return self.tokenizer.decode(ids) if self.has_tokenizer else self._detokenize(ids)

    def _detokenize(self, ids: list[int]) -> Any:
        return " ".join(self.vocabulary.decode(ids))


def load_vocab(spec: VocabularySpec, specials: Iterable[Special]) -> Vocabulary:
    """Return the vocabulary or file ``spec`` with its ids unchanged, and missing ``specials`` appended."""
    if not isinstance(spec, Vocabulary):
        return read_vocabulary(spec, specials=specials)
    # The creator of an object chose whether it has these two tokens.
    return spec.with_specials(special for special in specials if special.role not in ("unk", "mask"))
