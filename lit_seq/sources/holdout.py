"""Split a source by the hash of each record."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_seq.sources.arrow_conversion import normalize_type
from lit_seq.sources.base import Chunk, Partition, Source, coalesce_chunks
from lit_seq.sources.delegating import DelegatingSource
from lit_seq.sources.row_hashes import hash_rows, mix_bits


@dataclass(frozen=True)
class HashSplitSource(DelegatingSource):
    """The records of ``source`` whose hash, scaled to [0, 1), is in [``start``, ``stop``).

    The hash covers ``seed`` and the values of the requested columns, but not their names or order. So
    duplicates are in the same split, and adding, removing or reordering records moves no other record.

    Attributes:
        other_ranges: The ranges of the other splits, which a build encodes while it reads this one.
        is_partition: Whether this is a part of a split, and so may select no record.
    """

    start: float
    stop: float
    seed: int = 0
    _: KW_ONLY
    other_ranges: Sequence[tuple[float, float]] = field(default=(), repr=False, compare=False)
    is_partition: bool = field(default=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not 0 <= self.start < self.stop <= 1:
            raise ValueError(
                f"The range must satisfy 0 <= `start` < `stop` <= 1, got {self.start, self.stop}."
            )

    def read(self, columns: Sequence[str]) -> Iterator[Chunk]:
        return self.read_with_extra_columns(columns, ())

    def read_with_extra_columns(self, columns: Sequence[str], extra: Sequence[str]) -> Iterator[Chunk]:
        return coalesce_chunks(self._read_selected(columns, extra))

    def read_all_splits(self, columns: Sequence[str], extra: Sequence[str]) -> Iterator[tuple[int, Chunk]]:
        """Read the source once, and yield the chunks of each of `get_splits` with the index of the split."""
        splits = self.get_splits()
        for chunk in self.source.read_with_extra_columns(columns, extra):
            fractions = self._compute_fractions(chunk, len(columns))
            for index, split in enumerate(splits):
                if len(selected := split._select_records(chunk, fractions)):
                    yield index, selected

    def get_splits(self) -> list[Self]:
        """Return this split, then those of ``other_ranges``."""
        return [self, *(self.with_range(*each) for each in self.other_ranges)]

    def with_range(self, start: float, stop: float) -> Self:
        """Return another split of the same source."""
        return replace(self, start=start, stop=stop, other_ranges=())

    def split_into_partitions(self, *, by_file: bool = False) -> list[Partition]:
        return [
            replace(each, source=replace(self, source=each.source, is_partition=True))
            for each in self.source.split_into_partitions(by_file=by_file)
        ]

    def find_extra_columns(self, columns: Sequence[str], extra: Sequence[str]) -> list[str]:
        return self.source.find_extra_columns(columns, extra)

    def get_filtered_count(self) -> int:
        return self.source.get_filtered_count()

    def get_settings(self) -> dict[str, Any]:
        return {"held_out": [self.start, self.stop], "seed": self.seed, "source": self.source.get_settings()}

    def has_changed_records(self, columns: Sequence[str]) -> bool:
        return self.source.has_changed_records(columns)

    def _compute_fractions(self, chunk: Chunk, column_count: int) -> NDArray[np.float64]:
        hashes = mix_bits(np.full(len(chunk), self.seed % 2**64, np.uint64))
        for column in chunk.table.columns[:column_count]:
            hashes += hash_rows(_unwrap_tensors(column.chunk(0)))
        return np.divide(mix_bits(hashes) >> 11, 2**53)

    def _select_records(self, chunk: Chunk, fractions: NDArray[np.float64]) -> Chunk:
        return chunk.filter((self.start <= fractions) & (fractions < self.stop))

    def _read_selected(self, columns: Sequence[str], extra: Sequence[str]) -> Iterator[Chunk]:
        total_count = selected_count = 0
        for chunk in self.source.read_with_extra_columns(columns, extra):
            selected = self._select_records(chunk, self._compute_fractions(chunk, len(columns)))
            total_count, selected_count = total_count + len(chunk), selected_count + len(selected)
            yield selected
        if total_count and not selected_count and not self.is_partition:
            raise ValueError(
                f"None of the {total_count:,} records of {', '.join(self.names[:3])} is in a split of "
                f"fraction {self.stop - self.start:g}. Change the fractions, or pass a file for the split."
            )


def hold_out(source: Source, fractions: Mapping[str, float], seed: int = 0) -> dict[str, Source]:
    """Partition a source into disjoint splits by the hash of each record.

    Args:
        source: The source to partition.
        fractions: The approximate fraction of each held-out split, such as ``{"val": 0.1}``.
        seed: The seed of the hash.

    Returns:
        A source for each key of ``fractions``, and the remaining records under ``"train"``.

    Raises:
        ValueError: A fraction is not positive, or the fractions sum to 1 or more.
    """
    splits: dict[str, HashSplitSource] = {}
    start = 0.0
    for name, fraction in fractions.items():
        if not 0 < fraction < 1 - start:
            raise ValueError(
                f"`{name}` must be a fraction above 0, with a sum below 1, got {dict(fractions)}."
            )
        splits[name] = HashSplitSource(source, start, start + fraction, seed)
        start += fraction
    # The records for prediction are encoded differently.
    other_ranges = [(split.start, split.stop) for name, split in splits.items() if name != "predict"]
    train = HashSplitSource(source, start, 1.0, seed, other_ranges=other_ranges) if splits else source
    return {"train": train, **splits}


def _unwrap_tensors(array: pa.Array) -> pa.Array:
    """Return an ``array`` of tensors as the lists that store them, and any other unchanged."""
    if isinstance(array, pa.ExtensionArray) and pa.types.is_nested(array.storage.type):
        return array.storage.cast(normalize_type(array.storage.type, "tensor", str))
    return array
