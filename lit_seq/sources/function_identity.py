"""Describe a function for a cache key, so that two functions with the same version do not share a store."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import CodeType
from typing import Any

from lit_seq.core.hashing import hash_json

_SCALAR_TYPES = (str, bytes, int, float, PurePath, type(None))


def hash_function(function: Callable[..., Any]) -> str:
    """Return a hash of the name and the bound constants of ``function``, and of the bytecode of a lambda."""
    return hash_json(_describe_value(function))


def _describe_value(value: Any) -> Any:
    if isinstance(value, _SCALAR_TYPES):
        return repr(value)
    if isinstance(value, list | tuple):
        return list(map(_describe_value, value))
    if isinstance(value, set | frozenset | Mapping):
        items = value.items() if isinstance(value, Mapping) else value
        return sorted(map(_describe_value, items), key=repr)
    if isinstance(value, partial):
        return _describe_value([value.func, value.args, value.keywords])
    if isinstance(value, CodeType):
        return _describe_value([value.co_code, value.co_consts, value.co_names])
    name = getattr(value, "__qualname__", type(value).__qualname__)
    # A mutable value may be a cache, which differs between runs.
    constants = [
        each for each in _get_bound_values(value) if isinstance(each, (*_SCALAR_TYPES, tuple, frozenset))
    ]
    return _describe_value([name, value.__code__ if name.endswith("<lambda>") else None, constants])


def _get_bound_values(function: Any) -> Iterator[Any]:
    """Yield the defaults and closure variables of ``function``, and the attributes of its instance."""
    yield from getattr(function, "__defaults__", None) or ()
    yield from (getattr(function, "__kwdefaults__", None) or {}).values()
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # the variable is unassigned
            yield cell.cell_contents
    attributes = getattr(getattr(function, "__self__", function), "__dict__", {})
    yield from (value for name, value in attributes.items() if not name.startswith("_"))
