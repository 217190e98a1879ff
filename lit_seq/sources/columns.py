"""Match a requested column name against the columns of the data."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_MAX_LISTED_COLUMNS = 30


class MissingColumnError(ValueError):
    """The data has no column with the requested name. ``available`` lists the names that it has."""

    available: Sequence[str] = ()


class TextColumn(str):
    """The name of a column that is requested as text, so that its numbers must keep their spelling."""

    __slots__ = ()


@dataclass(frozen=True)
class ListOf:
    """A list in the tree of a schema, which has ``item`` at every index."""

    item: Any


def match_columns(name: str, available: Iterable[Any]) -> list[int]:
    """Return the indices of ``name`` in ``available``. Without an exact match, ignore case and separators.

    >>> match_columns("raw_text", ["id", " Raw Text"])
    [1]
    """
    names = list(enumerate(map(str, available)))
    exact_matches = [index for index, other in names if other == name]
    return exact_matches or [
        index for index, other in names if _normalize_name(other) == _normalize_name(name)
    ]


def get_column_index(name: str, available: Iterable[Any], location: str, hint: str = "") -> int:
    """Return the index of the single column in ``available`` that matches ``name``.

    Raises:
        MissingColumnError: No column matches. The message starts with ``location`` and ends with ``hint``.
        ValueError: Several columns match.
    """
    names = list(available)
    if not (indices := match_columns(name, names)):
        listing = ", ".join(repr(str(other)[:60]) for other in names[:_MAX_LISTED_COLUMNS])
        listing += ", ..." if len(names) > _MAX_LISTED_COLUMNS else ""
        error = MissingColumnError(
            f"{location} has no column {name!r}, only [{listing}]. Set the field's `column` to one.{hint}"
        )
        error.available = list(map(str, names))
        raise error
    if len(indices) > 1:
        matches = [names[index] for index in indices]
        raise ValueError(
            f"{location} has several columns that match {name!r}, {matches}. Rename all but one."
        )
    return indices[0]


def get_key_path(name: str, record: Mapping[Any, Any], location: str) -> tuple[Any, ...]:
    """Return the keys of the dotted ``name`` in a nested ``record``. Raises as `get_column_index` does.

    >>> get_key_path("pair.de", {"pair": {"de": "Hund"}}, "record 1")
    ('pair', 'de')
    >>> get_key_path("instances.0.output", {"instances": [{"output": "yes"}]}, "record 1")
    ('instances', 0, 'output')
    """
    indices = {int(part) for part in name.split(".") if re.fullmatch(r"[0-9]{1,9}", part)}
    paths: list[tuple[Any, ...]] = []
    level: list[tuple[tuple[Any, ...], Mapping[Any, Any]]] = [((), record)]
    for _ in range(name.count(".") + 2):  # one level deeper than can match, for the error message
        entries = [((*path, key), value) for path, node in level for key, value in node.items()]
        paths += [path for path, _ in entries]
        level = [(path, children) for path, value in entries if (children := _get_children(value, indices))]
    return paths[get_column_index(name, (".".join(map(str, path)) for path in paths), location)]


def _get_children(value: Any, indices: set[int]) -> Mapping[Any, Any]:
    """Return the entries of a dict, or the items of a list at ``indices``."""
    if isinstance(value, ListOf):
        return dict.fromkeys(indices, value.item)
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return {index: value[index] for index in indices if index < len(value)}
    return value if isinstance(value, Mapping) else {}


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
