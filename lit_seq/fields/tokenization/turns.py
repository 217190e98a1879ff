"""Find the characters of the assistant's turns in a rendered chat."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import Any, Final

from lit_seq.fields.tokenization.traced_template import RenderedChat, Segment, compile_template
from lit_seq.sources.messages import Message

type Span = tuple[int, int]
type Tools = list[Any] | None

_TAG_PATTERN: Final = re.compile(r"<[^<>\s]+>")
_UNIT_PATTERN: Final = re.compile(rf"{_TAG_PATTERN.pattern}|\w+|.", re.DOTALL)
_PLACEHOLDER: Final = "Placeholder"


class ChatRenderer:
    """Renders chats, and locates their turns. It caches headers, so create one for each chunk.

    Args:
        source: The Jinja template.
        variables: Its special tokens and further keyword arguments.
    """

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self._template, self._variables = compile_template(source), {"documents": None, **variables}
        self._headers: dict[tuple[object, ...], str] = {}

    def render(self, messages: list[Message], tools: Tools = None, *, prompt: bool = False) -> RenderedChat:
        """Render ``messages`` and ``tools``, followed by the generation prompt if ``prompt`` is true."""
        variables = {**self._variables, "tools": tools, "add_generation_prompt": prompt}
        return self._template.render(messages, variables)

    @cached_property
    def sample(self) -> RenderedChat:
        """A question and an answer. The text is empty if the template rejects them."""
        # The template of a multimodal model may accept only a list of parts.
        for content in (_PLACEHOLDER, [{"type": "text", "text": _PLACEHOLDER}]):
            messages: list[Message] = [{"role": role, "content": content} for role in ("user", "assistant")]
            with suppress(Exception):  # a template may raise any exception
                if _PLACEHOLDER in (chat := self.render(messages)).text:
                    return chat
        return RenderedChat([each | {"content": _PLACEHOLDER} for each in messages], "", [])

    def find_spans(self, chat: RenderedChat, tools: Tools, turns: Collection[int]) -> list[Span]:
        """Return the spans of the assistant's messages with the indices ``turns``, with their end tokens.

        Raises:
            ValueError: The turns cannot be identified.
        """
        has_tags = self._template.has_generation_tags
        indices = _index_assistant_messages(chat)
        if not indices:
            if has_tags and len(turns) == sum(each["role"] == "assistant" for each in chat.messages):
                return [(each.start, each.stop) for each in chat.segments if each.is_generation]
            return list(self._compare_prefixes(chat, tools, turns))
        spans, seen, index = [], set(), -1
        for segment, following in zip(chat.segments, [*chat.segments[1:], None], strict=True):
            start, stop, message, is_generation, _ = segment
            is_trailer = message is None and (is_generation if has_tags else following is None)
            if not is_trailer:  # a trailer, such as a final end token, belongs to the preceding turn
                index = indices.get(id(message), -1)
            if index not in turns or (has_tags and not is_generation):
                continue
            if not has_tags:
                if is_trailer:  # some templates always append the generation prompt
                    stop = start + len(chat.text[start:].removesuffix(self._user_header))
                elif index not in seen:
                    seen.add(index)
                    start = min(stop, start + self._measure_header(chat, tools, index, start))
                if following and self._is_ended_by(following):
                    tag = _TAG_PATTERN.match(chat.text, stop)
                    stop = tag.end() if tag else stop
            spans.append((start, stop))
        return spans

    @cached_property
    def _user_header(self) -> str:
        """The generation prompt after one message of the user."""
        with suppress(Exception):
            return self._render_generation_prompt(self.sample.messages[:1], None)
        return ""

    def _measure_header(self, chat: RenderedChat, tools: Tools, index: int, start: int) -> int:
        """Return the length of the header of the turn ``index``, whose text begins at ``start``."""
        header = self._get_header(chat.messages[:index], tools)
        # After a tool's result, a turn may have a header that the generation prompt lacks.
        return _match_prefix(header, chat.text, start) or _match_prefix(self._user_header, chat.text, start)

    def _is_ended_by(self, following: Segment) -> bool:
        """Return whether the first tag of ``following`` is the end token of the preceding turn.

        GLM ends a turn with the next role's tag. Gemma 4 nests the result of a tool in the assistant's turn.
        """
        if following.message is None or following.message["role"] == "assistant":
            return False
        return following.is_nested or self.sample.text.rstrip().endswith(_PLACEHOLDER)

    def _get_header(self, history: list[Message], tools: Tools) -> str:
        """Return the text that precedes generation in the assistant's turn after ``history``."""
        if not history or history[-1]["role"] not in ("user", "tool", "assistant"):
            return self._render_first_header(history, tools)
        # A system message may switch reasoning off, which changes the generation prompt.
        system = history[0].get("content") if history[0]["role"] == "system" else None
        key = str(system), history[-1]["role"], tools is None
        if key not in self._headers:
            # Without the users' texts, the result does not depend on which chat fills the cache.
            question = self.sample.messages[0]
            history = [question if _is_plain_question(each) else each for each in history]
            self._headers[key] = self._render_generation_prompt(history, tools)
        return self._headers[key]

    def _render_generation_prompt(self, history: list[Message], tools: Tools) -> str:
        chat = self.render(history, tools, prompt=True)
        if len(chat.segments) > 1 and chat.segments[-1].message is None:
            return chat.text[chat.segments[-1].start :]
        return chat.text[_match_prefix(self.render(history, tools).text, chat.text) :]

    def _render_first_header(self, history: list[Message], tools: Tools) -> str:
        """Return the header of an opening turn, which may include the start token and a system prompt."""
        question, answer = self.sample.messages
        prompt = self._render_generation_prompt([*history, question], tools)
        chat = self.render([*history, answer, question], tools)
        starts = [each.start for each in chat.segments if each.message is chat.messages[-2]]
        text = chat.text[starts[0] if starts else 0 :].rsplit(_PLACEHOLDER, 2)[0]
        for prefix in reversed(list(accumulate(_UNIT_PATTERN.findall(prompt)))):
            if prefix.strip() and prefix in text:
                return text[: text.rindex(prefix)] + prompt
        return text

    def _compare_prefixes(self, chat: RenderedChat, tools: Tools, turns: Collection[int]) -> Iterator[Span]:
        """Locate ``turns`` by rendering the chat up to each, for a template whose loop cannot be traced."""
        for turn in turns:
            if history := chat.messages[:turn]:
                before = self.render(history, tools, prompt=True).text
            else:
                before = self._render_first_header(history, tools)
            after = self.render(chat.messages[: turn + 1], tools).text
            if not chat.text.startswith(after) or (history and not after.startswith(before)):
                raise ValueError(
                    "it rewrites earlier turns outside a top-level loop over the messages, so the "
                    "assistant's tokens cannot be identified. Add {% generation %} tags to it."
                )
            yield _match_prefix(before, after), len(after)


def _index_assistant_messages(chat: RenderedChat) -> dict[int, int]:
    """Map the `id` of each rendered message of the assistant to its index. It is empty if that is unknown."""
    indices = {id(each): index for index, each in enumerate(chat.messages) if each["role"] == "assistant"}
    rendered = {
        id(message): None for _, _, message, *_ in chat.segments if message and message["role"] == "assistant"
    }
    if rendered and rendered.keys() <= indices.keys():
        return indices
    # The template has copied the messages.
    return dict(zip(rendered, indices.values(), strict=True)) if len(rendered) == len(indices) else {}


def _is_plain_question(message: Message) -> bool:
    return message["role"] == "user" and isinstance(message.get("content"), str)


def _match_prefix(expected: str, text: str, start: int = 0) -> int:
    """Return the length of the common prefix of ``expected`` and ``text[start:]``, in whole tags or words."""
    if text.startswith(expected, start):
        return len(expected)
    units = _UNIT_PATTERN.finditer(expected)
    return next(unit.start() for unit in units if not text.startswith(unit[0], start + unit.start()))
