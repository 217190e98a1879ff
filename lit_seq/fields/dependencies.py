"""Validate a set of fields, and resolve the references between them."""

import dataclasses
from collections.abc import Mapping
from typing import Final

from lit_seq.fields.base import Field, get_field_settings

_RESERVED_NAMES: Final = ("index", "loss_weight", "meta")


def resolve_fields(fields: Mapping[str, Field]) -> dict[str, Field]:
    """Return ``fields`` with the defaults that depend on other fields filled in.

    Raises:
        TypeError: A value is not a `Field`, or has settings that cannot be stored.
        ValueError: A name is reserved, a reference is invalid, or no field has a length.
    """
    for name, field in fields.items():
        if not isinstance(field, Field):
            raise TypeError(f"`fields[{name!r}]` must be a Field, such as Text() or Label(), got {field!r}.")
        if not isinstance(name, str) or name in _RESERVED_NAMES:
            raise ValueError(
                f"A field's name must be a string other than the reserved batch keys "
                f"{', '.join(_RESERVED_NAMES)}, got {name!r}. Rename the field, and set its `column`."
            )
        _check_storable(field)
    if not any(field.has_length for field in fields.values()):
        raise ValueError(
            f"`fields` must contain a field with a length, such as Text, Ids or Frames, got {list(fields)}."
        )
    return {name: field.resolve_references(name, fields) for name, field in fields.items()}


def _check_storable(field: Field) -> None:
    """Raise `TypeError` if a setting of ``field`` would be missing from cache keys and checkpoints."""
    get_field_settings(field)
    declared = {each.name for each in dataclasses.fields(field)}
    if reserved := sorted(declared & {"kind", "version"}):
        raise TypeError(
            f"The settings of {type(field).__name__} must not be named `kind` or `version`, which identify "
            f"the class, got {reserved}. Rename the setting, or set `version` without an annotation."
        )
    if undeclared := [key for key in vars(field) if key not in declared and not hasattr(type(field), key)]:
        raise TypeError(
            f"The settings of {type(field).__name__} must be dataclass fields, got the attributes "
            f"{undeclared}. Declare them under `@dataclass(frozen=True, kw_only=True)`."
        )
