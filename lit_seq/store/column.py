"""One field of an encoded split."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Column:
    """The flat, C-contiguous arrays of one field, for all examples of a split.

    In a store of several shards, ``values`` and ``layers`` are `ShardedArray` objects.

    Attributes:
        values: [tokens, ...], or [examples, ...] if ``offsets`` is None. Texts include their special tokens.
        offsets: [examples + 1]. Example ``i`` consists of the tokens ``offsets[i]:offsets[i + 1]``.
        inner: [tokens + 1], if each token is a sequence. Token ``j`` is ``values[inner[j]:inner[j + 1]]``.
        layers: Auxiliary arrays, each [tokens]: ``token_type_ids``, ``scored`` (the boolean loss mask) and
            ``word_ids`` (-1 for a token outside any word).
    """

    values: NDArray[Any]
    offsets: NDArray[np.int64] | None = None
    inner: NDArray[np.int64] | None = None
    layers: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def example_count(self) -> int:
        """The number of examples."""
        return len(self.values) if self.offsets is None else len(self.offsets) - 1
