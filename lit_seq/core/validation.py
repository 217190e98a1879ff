"""Validate arguments, with one message pattern: "`name` must be RULE, got VALUE."."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import TypeGuard


def is_integer(value: object) -> TypeGuard[int]:
    """Return whether ``value`` is a Python or NumPy integer, and not a bool."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_integer(name: str, value: object, minimum: int, *, optional: bool = False) -> None:
    """Raise `ValueError` unless ``value`` is an integer of at least ``minimum``, or an ``optional`` None."""
    if not (is_integer(value) and value >= minimum) and not (optional and value is None):
        alternative = " or None" if optional else ""
        raise ValueError(f"`{name}` must be an integer of at least {minimum}{alternative}, got {value!r}.")


def check_choice(name: str, value: object, choices: Sequence[object] = (True, False)) -> None:
    """Raise `ValueError` unless ``value`` is one of ``choices``."""
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, got {value!r}.")


def parse_byte_count(name: str, value: object) -> int:
    """Return the argument ``name``, a non-negative number or a string with a unit, as a number of bytes.

    >>> parse_byte_count("size", "1.5 GB"), parse_byte_count("size", "2KiB"), parse_byte_count("size", 1e3)
    (1500000000, 2048, 1000)
    """
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?) ?(?:([kmgt])(i?))?b?", str(value).lower())
    if not match:
        raise ValueError(f"`{name}` must be a number of bytes or a string such as '50GB', got {value!r}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def check_local_path(
    name: str, value: object, remedy: str = "Write it locally, and copy it to the object store afterwards."
) -> None:
    """Raise `ValueError` if ``value`` is a URL, or the `Path` of one, which has a directory like ``s3:``."""
    if scheme := re.match(r"[a-zA-Z][\w+.-]+:/", str(value)):
        raise ValueError(f"`{name}` must be a local path, got one that starts with {scheme[0]!r}. {remedy}")
