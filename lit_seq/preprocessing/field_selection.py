"""Select the fields to encode for prediction, when a source may lack its targets."""

from collections.abc import Sequence

from lit_seq.fields import EncodeOptions, FieldEncoders
from lit_seq.sources import Source


def select_available_fields(source: Source, encoders: FieldEncoders, options: EncodeOptions) -> FieldEncoders:
    """Return the encoders to run. For prediction, these are the inputs and those that ``source`` provides."""
    if not options.predict or len(encoders) == 1:
        return encoders
    names = sorted(encoders, key=lambda name: not encoders[name].has_length)
    selected: list[str] = []
    for name in names:
        encoder, columns = encoders[name], encoders.select_fields([*selected, name]).get_columns(options)
        if (
            (selected or encoder.has_length)
            and encoder.follows in (None, *selected)
            and (encoder.role == "input" or _has_columns(source, columns))
        ):
            selected.append(name)
    # If no sequence is available, reading the first one raises an error that names its column.
    return encoders.select_fields(selected or names[:1])


def _has_columns(source: Source, columns: Sequence[str]) -> bool:
    if not all(map(source.has_column, columns)):
        return False
    try:  # plain text provides any single column, but not two
        next(source.read(columns), None)
    except ValueError:
        return False
    return True
