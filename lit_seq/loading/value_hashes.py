"""Hash the values of the fields in ``Buckets.unique_by``."""

from collections.abc import Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from lit_seq.batch import FieldSpec
from lit_seq.batching.assignment import NO_VALUE
from lit_seq.core.types import IGNORE, Ints
from lit_seq.ops.hashing import fold_in, hash_to_key
from lit_seq.ops.windows import compute_offsets, concat_ranges
from lit_seq.store import Column

_EXAMPLES_PER_CHUNK: Final = 2**12


def hash_values(columns: Mapping[str, Column], fields: Mapping[str, FieldSpec], name: str) -> Ints:
    """Return [examples, texts]: 64-bit hashes of the field ``name``. Only a `TextList` has several texts.

    Sequences with the same vocabulary have comparable hashes, also in different fields.

    Raises:
        ValueError: ``name`` is not one of ``fields``, or has a sequence for each position.
    """
    if name not in columns or columns[name].inner is not None:
        names = [other for other, column in columns.items() if column.inner is None]
        raise ValueError(f"`Buckets.unique_by` must list fields among {names}, got {name!r}.")
    column, spec = columns[name], fields[name]
    vocab = getattr(spec, "vocab", None) if spec.has_length else None
    key = np.array([hash_to_key(name if vocab is None else vocab.fingerprint)])
    offsets = np.arange(len(column.values) + 1) if column.offsets is None else column.offsets
    text_count = getattr(spec, "max_texts", 1)
    hashes = []
    for start in range(0, len(offsets) - 1, _EXAMPLES_PER_CHUNK):
        bounds = offsets[start : start + _EXAMPLES_PER_CHUNK + 1]
        values = column.values[int(bounds[0]) : int(bounds[-1])]
        lengths = np.diff(bounds) * int(np.prod(values.shape[1:])) // text_count
        values = values.reshape(-1, text_count)
        is_present = values != (spec.pad if hasattr(spec, "max_texts") else IGNORE)
        hashes.append(_hash_rows(values, is_present, lengths, key))
    return np.concatenate(hashes)


def _hash_rows(values: NDArray[Any], is_present: NDArray[np.bool_], lengths: Ints, key: Ints) -> Ints:
    """Hash the present entries in each column of ``values``, for consecutive ranges of ``lengths``."""
    integers = values.astype(np.float64 if values.dtype.kind == "f" else np.int64).view(np.int64)
    terms = fold_in(fold_in(key, concat_ranges(0, lengths))[:, None], integers) * is_present
    sums = np.pad(terms.cumsum(axis=0), ((1, 0), (0, 0)))  # overflow wraps, so differences stay exact
    hashes = np.diff(sums[compute_offsets(lengths)], axis=0)
    return np.where(hashes == 0, NO_VALUE, hashes)
