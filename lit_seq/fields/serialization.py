"""Identify field classes, and convert their settings and state to JSON, for caches and checkpoints."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


class NestedSettings:
    """The base of a dataclass that is one setting of a field. It is stored as a dict of its attributes."""


def to_json(value: object, name: str) -> Any:
    """Convert ``value`` to what `json.loads` returns, which also loads with ``weights_only=True``.

    Raises:
        TypeError: ``value`` has no JSON form. The message calls it ``name``.
    """
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, NestedSettings):
        value = vars(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [to_json(item, name) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {str(key): to_json(item, name) for key, item in value.items()}
    if isinstance(value, str | int | float | None):
        return json.loads(json.dumps(value))  # a subclass, such as an enum, would need unpickling
    # The repr of a tokenizer is slow, and `get_field_settings` discards the error.
    description = repr(value) if type(value).__module__ == "builtins" else f"a {type(value).__name__}"
    raise TypeError(
        f"{name} must consist of None, bools, numbers, strings, lists and dicts with string keys, got "
        f"{description:.80}."
    )


def hash_state(state: Mapping[str, Any]) -> str:
    """Return the SHA-256 hex digest of a fitted ``state``."""
    # A serialized tokenizer takes megabytes, which are slow to escape a second time.
    serialized = json.dumps({key: value for key, value in state.items() if key != "json"}, sort_keys=True)
    return hashlib.sha256(f"{serialized}{state.get('json', '')}".encode()).hexdigest()


def is_built_in(cls: type) -> bool:
    """Return whether this package defines ``cls``."""
    return cls.__module__.startswith(f"{__package__}.")


def get_type_name(cls: type) -> str:
    """Return the name under which a field class is stored. That of a user's class includes its module."""
    if is_built_in(cls):
        return cls.__name__
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__  # in a spawned process
    return vars(cls).get("type_name") or f"{module}.{cls.__qualname__}"


def find_subclass[T](base: type[T], type_name: str) -> type[T] | None:
    """Return the imported subclass of ``base`` that is stored as ``type_name``. Nothing is imported."""
    # A notebook may define a class several times, and the last definition counts.
    classes = {get_type_name(cls): cls for cls in _iterate_subclasses(base)}
    if type_name not in classes and type_name.startswith("__main__."):
        # The script that wrote the state has another module name when a program imports it.
        qualname = type_name.removeprefix("__main__.")
        matches = [cls for cls in classes.values() if cls.__qualname__ == qualname and not is_built_in(cls)]
        return matches[0] if len(matches) == 1 else None
    return classes.get(type_name)


def _iterate_subclasses[T](base: type[T]) -> Iterator[type[T]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)
