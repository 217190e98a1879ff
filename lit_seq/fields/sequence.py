"""The base of fields that have a length."""

from dataclasses import dataclass
from typing import get_args

from lit_seq.core.types import Overflow
from lit_seq.core.validation import check_choice, check_integer
from lit_seq.fields.base import Field


@dataclass(frozen=True, kw_only=True)
class SequenceField(Field):
    """A field whose examples are sequences with their own positions, which count towards ``max_tokens``.

    Attributes:
        max_length: The maximum number of positions in a row.
        overflow: How to handle a longer sequence: ``"split"``, ``"truncate"``, ``"crop"``, ``"drop"`` or
            ``"error"``. The default is ``"split"`` if there is no other field, and otherwise ``"error"``.
        pad_left: Pad before the sequence, as generation requires.
    """

    max_length: int | None = None
    overflow: Overflow | None = None
    pad_left: bool = False

    has_length = True
    loader_settings = ("max_length", "overflow", "pad_left")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("max_length", self.max_length, 1, optional=True)
        check_choice("overflow", self.overflow, (*get_args(Overflow.__value__), None))
