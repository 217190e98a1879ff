"""The sampler's input: the lengths of a corpus's examples, and the policy for those that are too long."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lit_seq.core.types import Arrays, Ints

_CHUNK_SIZE = 2**16


@dataclass(frozen=True)
class FieldLengths:
    """The lengths of one field's examples. "Token" also stands for a position of a field that is not text.

    Attributes:
        offsets: [examples + 1]: the token offset of each example.
        prefix_length: The number of special tokens that start each example, and each segment of it.
        suffix_length: The number that end them.
        max_length: The field's limit on the length of a row, prefix and suffix included.
        overflow: The policy for a longer example: "split", "truncate", "crop", "drop" or "error".
        causal: Whether the model learns from the suffix where a text ends. If so, the suffix at a split
            point is excluded from the loss.
        truncate_left: Whether the policy is "truncate", and removes the start of an example.
    """

    offsets: Ints
    prefix_length: int
    suffix_length: int
    max_length: int | None
    overflow: str
    causal: bool
    truncate_left: bool = False

    @property
    def special_token_count(self) -> int:
        """The combined length of the prefix and the suffix."""
        return self.prefix_length + self.suffix_length

    def get_lengths(self, examples: Ints) -> Ints:
        """Return the token count of each example index in ``examples``."""
        return self.offsets[examples + 1] - self.offsets[examples]


@dataclass(frozen=True)
class DatasetLengths:
    """The lengths of one binarized corpus.

    Attributes:
        example_count: The number of examples.
        fields: The fields that have a length, by name.
        get_location: Returns an example's file and line, for error messages.
        get_cached_arrays: Returns the arrays cached under a name, and computes them on a cache miss.
        hash_values: Returns [examples, texts]: the hashes of a field's values, given its name.
        min_size: The capacity that a shorter example still takes in a packed row.
        counts_tokens: Whether ``fields`` has the examples' numbers of tokens, and not other sizes.
        complete: The corpus of which these are the first examples, if they are not all.
    """

    example_count: int
    fields: Mapping[str, FieldLengths]
    get_location: Callable[[int], str]
    get_cached_arrays: Callable[[str, Callable[[], dict[str, NDArray[Any]]]], Arrays]
    hash_values: Callable[[str], Ints]
    min_size: int = 0
    counts_tokens: bool = True
    complete: "DatasetLengths | None" = None

    def get_max_length(self, name: str) -> int:
        """Return the length of the longest example in the field ``name``."""
        corpus = self.complete or self
        offsets = corpus.fields[name].offsets

        def compute_arrays() -> dict[str, NDArray[Any]]:
            starts = range(0, corpus.example_count, _CHUNK_SIZE)
            return {"maxima": np.array([np.diff(offsets[i : i + _CHUNK_SIZE + 1]).max() for i in starts])}

        chunk_count = self.example_count // _CHUNK_SIZE
        maxima = corpus.get_cached_arrays(f"max-lengths-{name}", compute_arrays)["maxima"][:chunk_count]
        last_lengths = np.diff(offsets[chunk_count * _CHUNK_SIZE : self.example_count + 1])
        return int(np.append(maxima, last_lengths).max(initial=0))

    def count_tokens(self, example_count: int) -> list[int]:
        """Return each field's tokens in the first examples. Those of preference pairs depend on the mode."""
        return [int(field.offsets[example_count]) for field in self.fields.values()]

    def select_prefix(self, example_count: int) -> Self:
        """Return the lengths of the first ``example_count`` examples."""
        if example_count == self.example_count:
            return self
        return replace(
            self,
            example_count=example_count,
            complete=self,
            fields={
                name: replace(field, offsets=field.offsets[: example_count + 1])
                for name, field in self.fields.items()
            },
            get_cached_arrays=lambda name, compute: self.get_cached_arrays(
                f"first-{example_count}-{name}", compute
            ),
            hash_values=lambda name: self.hash_values(name)[:example_count],
        )
