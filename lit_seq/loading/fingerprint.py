"""Recognize the first examples of a corpus after others were appended, in constant time."""

from collections.abc import Mapping

import numpy as np

from lit_seq.core.hashing import hash_json
from lit_seq.store import Column

_OFFSET_COUNT, _EXAMPLE_COUNT, _TOKEN_COUNT = 1024, 32, 16


def hash_prefix(columns: Mapping[str, Column], example_count: int) -> str:
    """Return a hash of evenly spaced offsets and values of the first ``example_count`` examples.

    Offsets are cumulative, so an inserted or removed example changes the hash wherever it is. An edit that
    keeps every length may go unnoticed, but it does not change the order of the examples either.
    """
    bounds, examples = (
        np.unique(np.arange(count + 1) * last // count)
        for count, last in ((_OFFSET_COUNT, example_count), (_EXAMPLE_COUNT, example_count - 1))
    )
    parts = []
    for _, column in sorted(columns.items()):
        starts, stops = examples, examples + 1
        if column.offsets is not None:
            parts.append(column.offsets[bounds].tolist())
            starts, stops = column.offsets[starts], column.offsets[stops]
        if column.inner is None:
            ranges = zip(starts.tolist(), np.minimum(stops, starts + _TOKEN_COUNT).tolist(), strict=True)
            values = np.concatenate([column.values[start:stop] for start, stop in ranges])
            parts.append(
                repr(values.reshape(len(values), -1)[:, :_TOKEN_COUNT].tolist()) if values.size else ""
            )
    return hash_json(parts)[:16]
