"""What the build provides to a field that is being fitted to the training split."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_seq.core.types import Ints


@dataclass(frozen=True)
class FitInputs:
    """What a field can read before its encoder exists.

    Attributes:
        read_tables: Streams the training split, with the columns of all fields. It raises `ValueError` if
            there is no training split.
        find_vocab_file: Returns the dictionary that accompanies a column of binarized data, if any.
        shared_fields: The fields that use this field's vocabulary, itself included, by name.
        read_held_out_tables: Streams the records that fractions hold out of the training corpora.
        class_names: The names of the field's column in id order, if it is a ``datasets.ClassLabel``.
        find_mask_column: Returns the column of the training split with the field's attention mask, if any.
    """

    read_tables: Callable[[], Iterator[pa.Table]]
    find_vocab_file: Callable[[str], Path | None]
    shared_fields: Mapping[str, Any]
    read_held_out_tables: Callable[[], Iterator[pa.Table]]
    class_names: Sequence[str]
    find_mask_column: Callable[[], str | None] = lambda: None


@dataclass
class TokenFrequencies:
    """The training split's counts for a field and all that share its vocabulary.

    Attributes:
        tokens: The distinct strings, or None if the chunks contain final ids.
        counts: The frequency of each string or id.
        statistics: The sum of the chunks' statistics.
        ids: The id of each string, or -1. `FieldEncoder.fit` may set it, which saves a lookup.
        list_held_out_tokens: Returns the distinct strings in the records that fractions hold out.
    """

    tokens: pa.Array | None
    counts: Ints
    statistics: Counter[str]
    ids: NDArray[np.int32] | None = None
    list_held_out_tokens: Callable[[], list[str]] = list
