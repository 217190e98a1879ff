"""The interface of a field type: a `Field` contains the settings, and its `FieldEncoder` the fitted state."""

from lit_seq.fields.base.encoder import (
    UNKNOWN_ID,
    EncodeOptions,
    FieldEncoder,
    FittedState,
    get_column,
    to_lists,
)
from lit_seq.fields.base.field import Field, HashFiles, get_field_settings, get_type_id
from lit_seq.fields.base.fitting import FitInputs, TokenFrequencies

__all__ = [
    "UNKNOWN_ID",
    "EncodeOptions",
    "Field",
    "FieldEncoder",
    "FitInputs",
    "FittedState",
    "HashFiles",
    "TokenFrequencies",
    "get_column",
    "get_field_settings",
    "get_type_id",
    "to_lists",
]
