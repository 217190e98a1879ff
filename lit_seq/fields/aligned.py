"""The base of fields with one value for each word of another field."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from lit_seq.fields.base import Field


@dataclass(frozen=True, kw_only=True)
class AlignedField(Field):
    """A field that shares the positions of another, so that both are split, packed and padded alike.

    Attributes:
        follows: The name of a field with a length. The default is the only one.
    """

    follows: str | None = None

    @property
    def aligned_to(self) -> str | None:
        return self.follows

    def resolve_references(self, name: str, fields: Mapping[str, Field]) -> Self:
        sequences = [other for other, field in fields.items() if field.has_length]
        follows = self.follows or (sequences[0] if len(sequences) == 1 else "")
        if follows not in sequences or not fields[follows].supports_alignment:
            raise ValueError(
                f"`follows` of the field {name!r} must name a field with a length and one column, among "
                f"{sequences}, got {self.follows!r}."
            )
        return replace(self, follows=follows)
