"""The values of one field for a chunk of records, possibly with ids that are local to the chunk."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_seq.core.types import Ints
from lit_seq.ops.windows import compute_offsets, concat_ranges

WORD_STARTS: Final = "word_starts"
"""The layer that is true at the first token of each word. It is used for alignment, and is not stored."""


class RecordError(ValueError):
    """An invalid record in row ``row`` of a chunk. The build adds the field's name, the file and the line."""

    def __init__(self, row: int | np.integer[Any], message: str) -> None:
        super().__init__(int(row), message)
        self.row, self.message = int(row), message


@dataclass(frozen=True)
class EncodedChunk:
    """Rows of values, in the layout of a store's column.

    Attributes:
        values: [positions, ...], or [rows, ...] without ``offsets``. Local ids if there is a ``local_vocab``.
        offsets: [rows + 1], from 0: row ``i`` is ``values[offsets[i]:offsets[i + 1]]``.
        local_vocab: The string of each local id. Strings may repeat or be unused. None if values are final.
        global_ids: The final id of each local id from ``len(local_vocab)`` on, such as a special token.
        layers: Auxiliary arrays, [positions] each.
        inner: [positions + 1] offsets into ``values``, if each position is a sequence itself.
        statistics: Counts for the store's ``info``. A name that starts with ``_`` only reaches `fit`.
    """

    values: NDArray[Any]
    offsets: Ints | None = None
    local_vocab: pa.Array = None
    global_ids: tuple[int, ...] = ()
    layers: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    inner: Ints | None = None
    statistics: Counter[str] = field(default_factory=Counter)

    @property
    def bounds(self) -> Ints:
        """[rows + 1]: ``offsets``, or consecutive integers if each row is one value."""
        return np.arange(len(self.values) + 1) if self.offsets is None else self.offsets

    @property
    def lengths(self) -> Ints:
        """[rows]: the number of positions in each row."""
        return np.diff(self.bounds)

    def find_row(self, position: int | np.integer[Any]) -> int:
        """Return the index of the row that contains ``position``."""
        return int(np.searchsorted(self.bounds, position, "right")) - 1

    def with_layer(self, name: str, values: NDArray[Any]) -> Self:
        """Return a copy with the layer ``name`` set to ``values``."""
        return replace(self, layers={**self.layers, name: values})

    def with_statistic(self, name: str, count: int | np.integer[Any]) -> Self:
        """Return a copy with ``count`` added to the statistic ``name``."""
        return replace(self, statistics=self.statistics + Counter({name: int(count)}))

    def register_global_ids(self, ids: Sequence[int]) -> tuple[Self, list[int]]:
        """Return a chunk whose values can represent the final ``ids``, and the value for each of them."""
        if self.local_vocab is None:
            return self, list(ids)
        start = len(self.local_vocab) + len(self.global_ids)
        return replace(self, global_ids=(*self.global_ids, *ids)), list(range(start, start + len(ids)))

    def gather_ranges(self, starts: Ints, lengths: Ints) -> Self:
        """Return a chunk whose row ``i`` is the ``lengths[i]`` positions from ``starts[i]``."""
        index = concat_ranges(starts, lengths)
        layers = {name: layer[index] for name, layer in self.layers.items()}
        return replace(self, values=self.values[index], offsets=compute_offsets(lengths), layers=layers)

    def take_rows(self, rows: NDArray[Any]) -> Self:
        """Return the rows with the indices ``rows``, in that order."""
        return self.gather_ranges(self.bounds.take(rows), self.lengths.take(rows))

    def slice_rows(self, start: int, stop: int) -> Self:
        """Return a view of the rows from ``start`` to ``stop``."""
        offsets = self.bounds[start : stop + 1]
        span = slice(offsets[0], offsets[-1])
        layers = {name: layer[span] for name, layer in self.layers.items()}
        return replace(self, values=self.values[span], offsets=offsets - offsets[0], layers=layers)

    def merge_rows(self, row_offsets: Ints) -> Self:
        """Return a chunk whose row ``i`` joins the rows from ``row_offsets[i]`` to ``row_offsets[i + 1]``."""
        return replace(self, offsets=self.bounds[row_offsets])


def concat_chunks(chunks: Sequence[EncodedChunk]) -> EncodedChunk:
    """Return the rows of all ``chunks`` in order. They must have no local vocabulary and no layers."""
    lengths = np.concatenate([chunk.lengths for chunk in chunks])
    return EncodedChunk(np.concatenate([chunk.values for chunk in chunks]), compute_offsets(lengths))


def encode_by_mask(
    mask: NDArray[np.bool_], if_true: Callable[[Ints], EncodedChunk], if_false: Callable[[Ints], EncodedChunk]
) -> EncodedChunk:
    """Return a row for each element of ``mask``, from the function that its value selects.

    Each function is called once, with the indices of its rows. See `concat_chunks` for what it may return.
    """
    chunks = if_true(np.flatnonzero(mask)), if_false(np.flatnonzero(~mask))
    lengths = np.empty(len(mask), np.int64)
    lengths[mask], lengths[~mask] = (chunk.lengths for chunk in chunks)
    values, value_mask = np.empty(lengths.sum(), chunks[0].values.dtype), mask.repeat(lengths)
    values[value_mask], values[~value_mask] = (chunk.values for chunk in chunks)
    return EncodedChunk(values, compute_offsets(lengths))


def concat_rowwise(parts: Sequence[EncodedChunk], like: EncodedChunk) -> EncodedChunk:
    """Join row ``i`` of all ``parts`` into row ``i``. They share the vocabulary and layers of ``like``."""
    lengths = np.stack([part.lengths for part in parts], axis=1)
    bounds = compute_offsets(lengths.ravel())
    values = np.empty(bounds[-1], np.result_type(*(part.values for part in parts)))
    layers = {name: np.empty(len(values), layer.dtype) for name, layer in like.layers.items()}
    # A mask costs time for all positions, so only the largest part uses one: what the others leave.
    is_free = np.ones(len(values), bool)
    order = sorted(range(len(parts)), key=lambda index: len(parts[index].values))
    for index in order:
        positions: NDArray[Any] = is_free
        if index != order[-1]:
            positions = concat_ranges(bounds[index : -1 : len(parts)], lengths[:, index])
            is_free[positions] = False
        values[positions] = parts[index].values
        for name, layer in layers.items():
            layer[positions] = parts[index].layers[name]
    return replace(like, values=values, offsets=bounds[:: len(parts)].copy(), layers=layers)


def align_to_words(chunk: EncodedChunk, sequence: EncodedChunk, fill: int, hint: str = "") -> EncodedChunk:
    """Move each word's value in ``chunk`` to the word's first position, and put ``fill`` at the others.

    Without the layer `WORD_STARTS`, each position of ``sequence`` is a word.

    Raises:
        RecordError: A row has more or fewer values than words. ``hint`` ends the message.
    """
    is_start = sequence.layers.get(WORD_STARTS)
    if is_start is None:
        is_start = np.ones(sequence.bounds[-1], bool)
    word_counts = np.diff(compute_offsets(is_start)[sequence.bounds])
    if (differs := word_counts != chunk.lengths).any():
        row = int(differs.argmax())
        message = f"expected one value for each of {word_counts[row]} words, got {chunk.lengths[row]}. {hint}"
        raise RecordError(row, message.rstrip())
    chunk, (fill,) = chunk.register_global_ids([fill])
    values = np.full((len(is_start), *chunk.values.shape[1:]), fill, np.result_type(chunk.values, np.int32))
    values[is_start] = chunk.values
    return replace(chunk, values=values, offsets=sequence.offsets)
