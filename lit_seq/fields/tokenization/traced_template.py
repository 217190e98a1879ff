"""Render a chat template once, and record which message each part of the output belongs to.

Probes are inserted into the template's syntax tree. They write no text, so the output is that of
``apply_chat_template``, and no text inside a message can imitate the boundary of a turn.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, Final, NamedTuple

from jinja2 import Template, nodes
from jinja2.visitor import NodeTransformer

from lit_seq.fields.tokenization.pretrained import import_hf_module
from lit_seq.sources.messages import Message

_TRACER_VARIABLE: Final = "lit_seq_tracer"
_BUFFERED_NODES: Final = (nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.CallBlock)


class Segment(NamedTuple):
    """The characters from ``start`` to ``stop`` of a rendered chat.

    Attributes:
        message: The message of the enclosing loop iteration, or None outside the loops over messages.
        is_generation: Whether the characters are between generation tags.
        is_nested: Whether the iteration is inside that of another message.
    """

    start: int
    stop: int
    message: Message | None
    is_generation: bool
    is_nested: bool


@dataclass(frozen=True)
class RenderedChat:
    """The ``text`` of ``messages``, and its non-empty ``segments`` in order."""

    messages: list[Message]
    text: str
    segments: list[Segment]


class _Tracer:
    """Records the current message whenever it changes. The probes call these methods as Jinja filters."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._events: list[tuple[int, Message | None, bool, bool]] = [(0, None, False, False)]
        self._enclosing_messages: list[Message | None] = []

    def _enter_loop(self) -> None:
        self._enclosing_messages.append(self._events[-1][1])

    def _start_iteration(self, item: object) -> None:
        is_message = isinstance(item, dict) and "role" in item
        self._record(item if is_message else self._enclosing_messages[-1], self._events[-1][2])

    def _assign_variable(self, value: object, item: object) -> None:
        if isinstance(item, int) and isinstance(value, dict) and "role" in value:  # a loop over indices
            self._start_iteration(value)

    def _exit_loop(self) -> None:
        self._record(self._enclosing_messages.pop(), self._events[-1][2])

    def _set_generation(self, is_generation: bool) -> None:
        self._record(self._events[-1][1], is_generation)

    def _record(self, message: Any, is_generation: bool) -> None:
        if self._events[-1][0] == len(self._parts) and len(self._events) > 1:
            self._events.pop()
        if self._events[-1][1] is not message or self._events[-1][2] != is_generation:
            is_nested = any(each is not None and each is not message for each in self._enclosing_messages)
            self._events.append((len(self._parts), message, is_generation, is_nested))


class _ProbeInserter(NodeTransformer):
    """Inserts the probes, except where output is buffered, since its position is not known there."""

    def __init__(self) -> None:
        self._loop_variables: list[str | None] = [None]

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        if isinstance(node, nodes.CallBlock) and _is_generation_block(node):
            self.generic_visit(node)
            start, stop = (_create_probe("_set_generation", nodes.Const(flag)) for flag in (True, False))
            return [start, nodes.Scope(node.body), stop]
        if isinstance(node, nodes.For) and not node.recursive:
            variable = getattr(node.target, "name", None)
            self._loop_variables.append(variable)
            self.generic_visit(node)
            self._loop_variables.pop()
            if variable:
                node.body.insert(0, _create_probe("_start_iteration", nodes.Name(variable, "load")))
            return [_create_probe("_enter_loop"), node, _create_probe("_exit_loop")]
        variable = self._loop_variables[-1]
        if variable and isinstance(node, nodes.Assign) and isinstance(node.node, nodes.Getitem):
            name = node.target.name if isinstance(node.target, nodes.Name) else variable
            arguments = nodes.Name(name, "load"), nodes.Name(variable, "load")
            return [node, _create_probe("_assign_variable", *arguments)]
        return node if isinstance(node, (*_BUFFERED_NODES, nodes.For)) else self.generic_visit(node)


class TracedTemplate:
    """The chat template ``source``, compiled in the sandbox of ``transformers``.

    Attributes:
        has_generation_tags: Whether it has ``{% generation %}`` blocks, and all can be traced.
    """

    def __init__(self, source: str) -> None:
        module = import_hf_module("transformers.utils.chat_template_utils")
        self._alias_reasoning = getattr(module, "_alias_reasoning_fields", list)  # added in a later version
        environment = module._compile_jinja_template(source).environment.overlay()
        environment.filters = environment.filters | {
            name: method for name, method in vars(_Tracer).items() if not name.startswith("__")
        }
        tree = environment.parse(source)
        had_tags = _contains_generation_block(tree)
        tree = _ProbeInserter().visit(tree).set_environment(environment).set_lineno(1)
        self.has_generation_tags = had_tags and not _contains_generation_block(tree)
        self._template: Template = environment.from_string(tree)

    def render(self, messages: list[Message], variables: Mapping[str, Any]) -> RenderedChat:
        """Render ``messages`` with the further ``variables``. The template may raise any exception."""
        tracer, messages = _Tracer(), self._alias_reasoning(messages)
        parts, events = tracer._parts, tracer._events
        context = {**self._template.globals, **variables, "messages": messages, _TRACER_VARIABLE: tracer}
        # `extend` appends each part before it requests the next, so a probe sees the current position.
        parts.extend(self._template.root_render_func(self._template.new_context(context, shared=True)))
        events.append((len(parts), None, False, False))
        offsets = [0, *accumulate(map(len, parts))]
        segments = [
            Segment(offsets[start], offsets[following[0]], message, is_generation, is_nested)
            for (start, message, is_generation, is_nested), following in pairwise(events)
            if offsets[start] < offsets[following[0]]
        ]
        return RenderedChat(messages, "".join(parts), segments)


@lru_cache(maxsize=16)
def compile_template(source: str) -> TracedTemplate:
    """Return the `TracedTemplate` of ``source``, which threads may share."""
    return TracedTemplate(source)


def _create_probe(method: str, *arguments: nodes.Expr) -> nodes.ExprStmt:
    tracer = nodes.Name(_TRACER_VARIABLE, "load")
    return nodes.ExprStmt(nodes.Filter(tracer, method, list(arguments), [], None, None))


def _is_generation_block(node: nodes.CallBlock) -> bool:
    return isinstance(node.call.node, nodes.ExtensionAttribute)


def _contains_generation_block(tree: nodes.Node) -> bool:
    return any(map(_is_generation_block, tree.find_all(nodes.CallBlock)))
