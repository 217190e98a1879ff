"""Validate the attributes of a batching mode. Each function raises `ValueError`."""

from collections.abc import Sequence

from lit_seq.core.validation import check_choice, check_integer


def normalize_integers(mode: object, *names: str, minimum: int = 1, optional: bool = False) -> None:
    """Check that the attributes ``names`` of ``mode`` are integers, and convert NumPy integers to `int`."""
    for name in names:
        value = getattr(mode, name)
        check_integer(f"{type(mode).__name__}.{name}", value, minimum, optional=optional)
        object.__setattr__(mode, name, value and int(value))


def normalize_names(mode: object, name: str) -> None:
    """Check that the attribute ``name`` of ``mode`` is one or several strings, and convert it to a tuple."""
    value = getattr(mode, name)
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not all(isinstance(each, str) for each in names):
        raise ValueError(f"`{type(mode).__name__}.{name}` must be a list of field names, got {value!r}.")
    object.__setattr__(mode, name, tuple(names))


def check_option(mode: object, name: str, choices: tuple[object, ...] = (True, False)) -> None:
    """Check that the attribute ``name`` of ``mode`` is one of ``choices``."""
    check_choice(f"{type(mode).__name__}.{name}", getattr(mode, name), choices)


def check_within_max_tokens(mode: object, name: str, max_tokens: int | None) -> None:
    """Check that the attribute ``name`` of ``mode`` does not make a single row exceed ``max_tokens``."""
    value = getattr(mode, name)
    if max_tokens is not None and value > max_tokens:
        raise ValueError(
            f"`{type(mode).__name__}.{name}` must be at most max_tokens={max_tokens}, got {value}. "
            f"Decrease {name}, or increase max_tokens to at least {value}."
        )
