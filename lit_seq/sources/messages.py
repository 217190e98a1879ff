"""Carry chat messages through Arrow without changing their nested JSON.

Arrow unifies the keys and types of all records. So only the strings of a message become struct fields, and
its other values are serialized together into the field `_JSON_KEY`.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Final, Self

import pyarrow as pa

from lit_seq.sources.columns import TextColumn

DEFAULT_TOOLS_COLUMN: Final = "tools"
_JSON_KEY: Final = "$json"
_TOOLS_KEY: Final = "$tools"

type Message = dict[str, Any]


class MessagesColumn(TextColumn):
    """The name of a column that is requested as lists of messages. `unpack_messages` restores a cell.

    Attributes:
        tools: The column of tool schemas, if any. They are appended to the list instead of being requested
            separately, because each requested column must exist and changes the hash of a held-out split.
    """

    tools: str | None = None

    def with_tools(self, tools: str | None) -> Self:
        """Return a copy that also reads the column ``tools``. Only the default column may be absent."""
        column = type(self)(self)
        column.tools = tools
        return column


def find_tools_columns(columns: Sequence[str], available: Collection[str]) -> list[str]:
    """Return the tools columns that ``columns`` read. The default one is read only if it is ``available``."""
    tools = [name.tools for name in columns if isinstance(name, MessagesColumn) and name.tools]
    return [name for name in tools if name != DEFAULT_TOOLS_COLUMN or name in available]


def pack_messages(messages: Any, tools: Any) -> list[dict[str, str]]:
    """Return the cell of a `MessagesColumn` for ``messages`` and ``tools``, which may be JSON strings.

    Raises:
        ValueError: One of them is not a list of dicts.
    """
    cell = []
    for message in _parse_dicts(messages, "messages"):
        strings = {key: value for key, value in message.items() if isinstance(value, str)}
        if len(strings) < len(message) and (
            others := {key: item for key, item in message.items() if item is not None and key not in strings}
        ):
            strings[_JSON_KEY] = json.dumps(others, default=_to_list)
        cell.append(strings)
    is_missing = tools is None or isinstance(tools, float) or (isinstance(tools, str) and not tools)
    if cell and not is_missing and (schemas := _parse_dicts(tools, "tools")):  # NaN is missing in pandas
        cell.append({_TOOLS_KEY: json.dumps(schemas, default=_to_list)})
    return cell


def unpack_messages(cell: Any) -> tuple[list[Message], list[Any] | None]:
    """Return the messages and tools of a ``cell`` from `to_python`. A source need not have packed it.

    Raises:
        ValueError: ``cell`` is not a list of dicts.
    """
    messages, tools = [], None
    for item in _parse_dicts(cell, "messages"):
        if _TOOLS_KEY in item:
            tools = json.loads(item[_TOOLS_KEY])
        else:
            others = json.loads(item.pop(_JSON_KEY)) if _JSON_KEY in item else {}
            messages.append({key: value for key, value in item.items() if value is not None} | others)
    return messages, tools


def to_python(array: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Return the values of ``array``, with its JSON extension type parsed and without null struct fields."""
    convert = _create_converter(array.type)
    return [value if value is None else convert(value) for value in array.to_pylist()]


def _create_converter(data_type: pa.DataType) -> Any:
    if isinstance(data_type, pa.JsonType):
        return json.loads
    if pa.types.is_struct(data_type):
        fields = {field.name: _create_converter(field.type) for field in data_type}
        return lambda value: {key: fields[key](item) for key, item in value.items() if item is not None}
    if pa.types.is_map(data_type):
        return dict
    if isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        convert = _create_converter(data_type.value_type)
        return lambda items: [item if item is None else convert(item) for item in items]
    return lambda value: value


def _parse_dicts(value: Any, subject: str) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = json.loads(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple) or not all(isinstance(item, dict | Mapping) for item in value):
        raise ValueError(f"expected a list of {subject}, each a dict, got {value!r:.80}")
    return value


def _to_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ValueError(f"expected only JSON values, got {value!r:.80}")
    return value.tolist()
