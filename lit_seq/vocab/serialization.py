"""Serialize large arrays as a few strings, which load quickly from JSON and ``weights_only`` checkpoints."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_seq.core.strings import get_utf8_buffers, view_strings


def serialize_integers(integers: NDArray[np.int64]) -> dict[str, str]:
    """Encode non-negative ``integers`` as base64, in the narrowest little-endian dtype that fits them."""
    dtype = np.min_scalar_type(int(integers.max(initial=0))).newbyteorder("<")
    return {"dtype": dtype.str, "base64": base64.b64encode(integers.astype(dtype).tobytes()).decode()}


def deserialize_integers(state: Mapping[str, str]) -> NDArray[np.int64]:
    """Return the int64 array for which `serialize_integers` returned ``state``."""
    return np.frombuffer(base64.b64decode(state["base64"]), state["dtype"]).astype(np.int64)


def serialize_strings(strings: pa.Array) -> dict[str, Any]:
    """Encode ``strings`` as one text and their byte sizes, because a token may contain any separator."""
    data, offsets = get_utf8_buffers(strings)
    return {"text": str(data.data, "utf-8"), "sizes": serialize_integers(np.diff(offsets))}


def deserialize_strings(state: Mapping[str, Any]) -> pa.Array:
    """Return the array for which `serialize_strings` returned ``state``, or raise `ValueError` if corrupt."""
    text, offsets = state["text"].encode(), np.append(0, deserialize_integers(state["sizes"]).cumsum())
    if offsets[-1] != len(text):
        raise ValueError(f"The token sizes must sum to the text's {len(text)} bytes, got {offsets[-1]}.")
    strings = view_strings(text, offsets)
    strings.validate(full=True)
    return strings
