"""Defer the import of torch, which takes seconds and which building a corpus does not need."""

import sys
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeGuard

if TYPE_CHECKING:
    from torch import Tensor


def import_export(package: str, module_names: Iterable[str], name: str) -> Any:
    """Implement a package's ``__getattr__``: return ``name`` from the first of its modules that has it.

    Raises:
        AttributeError: ``name`` is not in the package's ``__all__``.
    """
    if name in sys.modules[package].__all__:
        for module_name in module_names:
            if name in vars(module := import_module(f"{package}.{module_name}")):
                setattr(sys.modules[package], name, vars(module)[name])
                return vars(module)[name]
    raise AttributeError(f"module {package!r} has no attribute {name!r}")


def is_tensor(value: object) -> "TypeGuard[Tensor]":
    """Return whether ``value`` is a tensor. None can exist before torch is imported."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
