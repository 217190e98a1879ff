"""Convert the accepted forms of tokens to strings, lists and Arrow arrays."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import pyarrow as pa

from lit_seq.ops.nesting import is_container
from lit_seq.vocab.special import Special


def to_token(value: Any) -> str:
    """Convert a string, UTF-8 bytes or an integer (in decimal) to a string, or raise `TypeError`."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, str):
        return value
    if isinstance(value, bytes | bytearray):
        return value.decode()
    if isinstance(value, Integral):
        return str(value)
    raise TypeError(f"A token must be a string, bytes or an integer, got {value!r}.")


def to_list(values: Any) -> list[Any]:
    """Return the items of ``values`` as Python objects, because tensor elements hash by identity."""
    if isinstance(values, list):
        return values
    return list(values.tolist() if hasattr(values, "tolist") else values)


def is_token_list(items: list[Any]) -> bool:
    """Return whether every item is a `str` or a `Special`, without a Python call per item."""
    return set(map(type, items)) <= {str, Special}


def iter_token_lists(tokens: Any) -> Iterator[list[str]]:
    """Yield the innermost lists of the arbitrarily nested ``tokens``, with their items as strings."""
    if not is_container(tokens):
        yield [to_token(tokens)]
    elif not isinstance(tokens, list | tuple) and not hasattr(tokens, "tolist"):
        for item in tokens:  # an iterator is consumed lazily
            yield from iter_token_lists(item)
    elif is_token_list(items := to_list(tokens)):
        yield items
    elif any(map(is_container, items)):
        for item in items:
            yield from iter_token_lists(item)
    else:
        yield list(map(to_token, items))


def to_string_array(strings: Any) -> pa.Array:
    """Convert a list of strings, or an Arrow array or chunked array, to one ``large_string`` array."""
    if not isinstance(strings, pa.Array | pa.ChunkedArray):
        return pa.array(strings, pa.large_string())
    strings = strings.cast(pa.large_string())
    return strings.combine_chunks() if isinstance(strings, pa.ChunkedArray) else strings
