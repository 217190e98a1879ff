"""The settings of a chat, and the encoding of its messages."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any, Final, Literal, get_args

import numpy as np
import pyarrow as pa

from lit_seq.core.config import ConfigBase, to_container
from lit_seq.core.strings import STRING
from lit_seq.core.validation import check_choice
from lit_seq.fields.base import FittedState
from lit_seq.fields.encoded_chunk import EncodedChunk, RecordError
from lit_seq.fields.serialization import NestedSettings, to_json
from lit_seq.fields.tokenization.offsets import tokenize_with_mask
from lit_seq.fields.tokenization.templates import EXCLUDED, Tokenize, flag_outer_tokens
from lit_seq.fields.tokenization.turns import ChatRenderer, Span, Tools
from lit_seq.sources.messages import DEFAULT_TOOLS_COLUMN, Message, to_python, unpack_messages
from lit_seq.vocab import Vocabulary

type LossOn = Literal["assistant", "last", "all"]

_SHAREGPT_ROLES: Final = {"human": "user", "gpt": "assistant", "observation": "tool"}
_RESERVED_VARIABLES: Final = frozenset({"messages", "tools", "add_generation_prompt"})


@dataclass(frozen=True, kw_only=True)
class Chat(ConfigBase, NestedSettings):
    """How a `Text` renders messages, and which of their tokens the loss covers.

    Attributes:
        template: Jinja source, the path of a ``.jinja`` file, or the name of one of the tokenizer's
            templates. The default is the tokenizer's.
        template_kwargs: Further variables of the template, such as ``{"enable_thinking": False}``.
        tools: The column of each chat's tool schemas, one list of schemas for all chats, or None. The
            default column may be absent.
        loss_on: ``"assistant"`` for each turn of the assistant, ``"last"`` for its last one, or ``"all"``
            for every token.
    """

    template: str | os.PathLike[str] | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    tools: str | Sequence[Mapping[str, Any]] | None = field(default=DEFAULT_TOOLS_COLUMN, hash=False)
    loss_on: LossOn = "assistant"

    def __post_init__(self) -> None:
        check_choice("loss_on", self.loss_on, get_args(LossOn.__value__))
        for name in ("template", "template_kwargs", "tools"):
            object.__setattr__(self, name, to_json(to_container(getattr(self, name)), f"`{name}`"))
        template, kwargs, tools = self.template, self.template_kwargs, self.tools
        if not isinstance(template, str | None):
            raise TypeError(f"`template` must be Jinja source, a path or a name, got {template!r:.80}.")
        if template and "{" not in template and (template.endswith(".jinja") or os.sep in template):
            # Caches and checkpoints contain the source, so they do not depend on the file.
            object.__setattr__(self, "template", Path(template).expanduser().read_text("utf-8"))
        if not isinstance(kwargs, dict) or _RESERVED_VARIABLES & kwargs.keys():
            raise ValueError(
                f"`template_kwargs` must be a dict without {sorted(_RESERVED_VARIABLES)}, got {kwargs!r:.80}."
            )
        is_schemas = isinstance(tools, list) and all(isinstance(each, dict) for each in tools)
        if not is_schemas and not isinstance(tools, str | None):
            raise TypeError(f"`tools` must be a column, a list of JSON schemas or None, got {tools!r:.80}.")


class ChatEncoder:
    """Encodes the messages of the field ``name`` with the settings ``chat``.

    Args:
        name: The field's name in errors.
        chat: The settings.
        vocab: The field's vocabulary.
        state: The field's serialized tokenizer.

    Raises:
        ValueError: There is no such template.
    """

    def __init__(self, name: str, chat: Chat, vocab: Vocabulary, state: FittedState) -> None:
        self._chat, self._vocab = chat, vocab
        templates = state.get("chat_template") or {}
        templates = {"default": templates} if isinstance(templates, str) else templates
        template = str(chat.template or "default")
        if template not in templates and "{" not in template:
            raise ValueError(
                f"The field {name!r} is a chat, so its tokenizer needs a chat_template named {template!r}, "
                f"got {sorted(templates)}. Pass Chat(template=...) with Jinja source or a .jinja file."
            )
        self._source = templates.get(template, template)
        self._tool_source = self._source if chat.template else templates.get("tool_use", self._source)
        roles = vocab.roles.keys() & {"bos", "eos", "unk", "pad"}
        self._role_tokens = {f"{role}_token": str(vocab.decode(vocab.roles[role])) for role in roles}
        self._variables = {**state.get("named_tokens", self._role_tokens), **chat.template_kwargs}

    def writes_token(self, role: str) -> bool:
        """Return whether the template starts a chat with the token ``"bos"``, or ends it with ``"eos"``."""
        text = ChatRenderer(self._source, self._variables).sample.text.strip()
        return (text.startswith if role == "bos" else text.endswith)(self._role_tokens[f"{role}_token"])

    def encode(
        self, tokenize: Tokenize, columns: Sequence[pa.Array], *, predict: bool, has_answer: bool
    ) -> EncodedChunk:
        """Render and tokenize each chat. The layer ``scored`` marks the tokens that the loss covers.

        Args:
            tokenize: Tokenizes strings, without special tokens.
            columns: The lists of messages, then those of the answers if they are read.
            predict: Omit the answer, or else a final turn of the assistant, and add the generation prompt.
            has_answer: The first column is a prompt, which takes no loss.

        Raises:
            RecordError: A chat is invalid, or the template rejects it.
        """
        renderers = [ChatRenderer(source, self._variables) for source in (self._source, self._tool_source)]
        texts: list[str] = []
        spans: list[list[Span]] = []
        ends_without_loss = np.zeros((2, len(columns[0])), bool)
        for row, (first, *answers) in enumerate(zip(*map(to_python, columns), strict=True)):
            messages, tools = parse_chat(row, first)
            first_turn = len(messages) if has_answer else 0
            for answer in answers:
                completion, completion_tools = parse_chat(row, answer)
                messages, tools = messages + completion, tools or completion_tools
            if not isinstance(self._chat.tools, str):
                tools = list(self._chat.tools or ()) or None
            if predict and not has_answer and messages and messages[-1]["role"] == "assistant":
                messages.pop()
            turns = None if predict or not messages else self._select_turns(row, messages, first_turn)
            if turns is not None:
                ends_without_loss[:, row] = first_turn not in turns, len(messages) - 1 not in turns
            renderer = renderers[tools is not None]
            try:
                chat = renderer.render(messages, tools, prompt=predict) if messages else None
                texts.append(chat.text if chat else "")
                spans.append(renderer.find_spans(chat, tools, turns) if chat and turns else [])
            except Exception as error:  # a template may raise any exception
                raise RecordError(row, f"the chat template rejects these messages: {error}") from error
            if turns and not spans[-1]:
                raise RecordError(row, "the chat template omits the assistant's turns. Use another template.")
        if predict:
            return tokenize(pa.array(texts, STRING))
        if self._chat.loss_on == "all":
            chunk = tokenize(pa.array(texts, STRING))
            return chunk.with_layer("scored", np.ones(len(chunk.values), bool))
        chunk = tokenize_with_mask(tokenize, self._vocab, texts, spans)
        is_excluded = ends_without_loss.repeat(chunk.lengths, axis=1) & flag_outer_tokens(chunk)
        return chunk.with_layer(EXCLUDED, is_excluded.any(axis=0))

    def _select_turns(self, row: int, messages: list[Message], start: int) -> list[int] | None:
        """Return the indices, from ``start`` on, of the assistant's messages that the loss covers."""
        if self._chat.loss_on == "all":
            return None
        turns = [index for index in range(start, len(messages)) if messages[index]["role"] == "assistant"]
        if not turns:
            roles = sorted({str(message["role"]) for message in messages[start:]})
            raise RecordError(
                row,
                f"the loss covers only the role 'assistant', but the roles are {roles}. Rename the role, or "
                "remove the record.",
            )
        weights = [messages[index].get("weight", 1) for index in turns]
        if any(weight not in (0, 1) for weight in weights):
            raise RecordError(row, f"the `weight` of a message must be 0 or 1, got {weights}.")
        turns = list(compress(turns, weights))
        return turns[-1:] if self._chat.loss_on == "last" else turns


def parse_chat(row: int, cell: object) -> tuple[list[Message], Tools]:
    """Return the messages and tools of ``cell``, with ShareGPT converted. Errors cite ``row``."""
    try:
        messages, tools = unpack_messages(cell)
    except ValueError as error:
        raise RecordError(row, f"{error}.") from None
    for message in messages:
        if "role" not in message:
            if not isinstance(message.get("from"), str) or "value" not in message:
                raise RecordError(
                    row, f"a message needs a role and a content, or `from` and `value`, got {message!r:.80}."
                )
            speaker = message.pop("from")
            message.update(role=_SHAREGPT_ROLES.get(speaker, speaker), content=message.pop("value"))
            if speaker == "function_call":
                message.update(role="assistant", content="", tool_calls=_parse_calls(row, message["content"]))
    return messages, tools


def _parse_calls(row: int, value: Any) -> list[dict[str, Any]]:
    """Return the ``tool_calls`` for the ``value`` of a ShareGPT ``function_call``: one call or a list."""
    with suppress(TypeError, ValueError):
        value = json.loads(value)
    calls = value if isinstance(value, list) else [value]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise RecordError(row, f"a function_call must be JSON with a name and arguments, got {value!r:.80}.")
    return [{"type": "function", "function": call} for call in calls]
