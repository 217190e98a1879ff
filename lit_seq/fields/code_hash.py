"""Hash the code of a user's field class, so that an edit does not reuse stale cache entries."""

from functools import cached_property
from types import CodeType, FunctionType
from typing import Any, Final

import numpy as np

from lit_seq.core.hashing import hash_json
from lit_seq.fields.serialization import is_built_in

_METHOD_WRAPPERS: Final = {
    classmethod: "__func__",
    staticmethod: "__func__",
    property: "fget",
    cached_property: "func",
}


def hash_custom_code(cls: type) -> str:
    """Hash the code of ``cls``, and of the classes, functions and constants that it names.

    Only names defined in the modules of ``cls`` and its bases are followed, plus subclasses of this package's
    classes, such as an encoder. It reads bytecode, because a source file may be absent, as in a notebook, or
    edited since its import.
    """
    return hash_json(_CodeDescriber(cls).describe(cls))


class _CodeDescriber:
    """Describes objects as JSON that is equal in every process. An opaque object gives None."""

    def __init__(self, field_class: type) -> None:
        self._modules = {base.__module__ for base in _list_custom_bases(field_class)}
        self._visited: set[type | FunctionType] = set()

    def describe(self, value: Any) -> Any:
        if isinstance(value, str | bytes | int | float | np.dtype):
            return repr(value)
        if isinstance(value, tuple | list | dict):
            return list(map(self.describe, value.items() if isinstance(value, dict) else value))
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe(item)) for item in value)
        if isinstance(value, CodeType):
            return [value.co_code.hex(), value.co_names, self.describe(value.co_consts)]
        if isinstance(value, type | FunctionType) and value not in self._visited:
            self._visited.add(value)
            return self._describe_class(value) if isinstance(value, type) else self._describe_function(value)
        for wrapper, attribute in _METHOD_WRAPPERS.items():
            if isinstance(value, wrapper):
                return self.describe(getattr(value, attribute))
        return None

    def _describe_class(self, cls: type) -> Any:
        if any(map(is_built_in, cls.__mro__)):
            self._modules |= {base.__module__ for base in _list_custom_bases(cls)}
        return [
            # Python adds other dunder attributes lazily, or derives them from the location of the class.
            [name, self.describe(member)]
            for base in cls.__mro__
            if base.__module__ in self._modules
            for name, member in vars(base).items()
            if name in ("__init__", "__post_init__", "__call__") or not name.startswith("__")
        ]

    def _describe_function(self, function: FunctionType) -> Any:
        if function.__module__ not in self._modules:
            return None
        referenced = [function.__globals__.get(name) for name in _list_names(function.__code__)]
        referenced += [cell.cell_contents for cell in function.__closure__ or ()]
        return self.describe((function.__code__, function.__defaults__, *referenced))


def _list_custom_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if not is_built_in(base) and any(map(is_built_in, base.__mro__))]


def _list_names(code: CodeType) -> list[str]:
    nested = [name for item in code.co_consts if isinstance(item, CodeType) for name in _list_names(item)]
    return [*code.co_names, *nested]
