"""Format several columns into one text."""

from collections.abc import Sequence
from string import Formatter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lit_seq.core.strings import STRING
from lit_seq.fields.tokenization.pretokenization import is_empty, to_strings


def parse_column_names(template: str) -> tuple[str, ...]:
    """Return the distinct columns that ``template`` names, or raise `ValueError` if it is malformed."""
    try:
        placeholders = [parts[1:] for parts in Formatter().parse(template) if parts[1] is not None]
    except (TypeError, ValueError):
        placeholders = []
    if not placeholders or any(not name or spec or conversion for name, spec, conversion in placeholders):
        raise ValueError(
            "`template` must name columns in braces, without format specifications, as in '{title}: {body}', "
            f"got {template!r:.80}. Double a literal brace."
        )
    return tuple(dict.fromkeys(str(name) for name, _, _ in placeholders))


def format_columns(template: str, columns: Sequence[pa.Array]) -> pa.Array:
    """Format each row of ``columns``, in the order of `parse_column_names`. An empty row stays empty."""
    texts = dict(zip(parse_column_names(template), map(to_strings, columns), strict=True))
    parts = []
    for literal, name, _, _ in Formatter().parse(template):
        parts += [pa.scalar(literal, STRING), *([texts[name]] if name else [])]
    empty = pa.scalar("", STRING)
    is_blank = np.logical_and.reduce(list(map(is_empty, texts.values())))
    return pc.if_else(is_blank, empty, pc.binary_join_element_wise(*parts, empty))
