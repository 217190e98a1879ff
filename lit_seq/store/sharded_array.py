"""An array whose rows are distributed over shards."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike, NDArray

from lit_seq.core.types import Ints
from lit_seq.store.shard_readers import MappedShardReader, ShardReader


class ShardedArray(NDArrayOperatorsMixin):
    """A read-only array. Indexing reads only the selected rows, and NumPy's functions read all of them.

    Args:
        reader: Reads the shards.
        extents: [extents, 3]: the shard, the byte position and the row count of each part, in order.
        dtype: The type of the elements.
        row_shape: The dimensions after the first.
    """

    def __init__(
        self, reader: ShardReader, extents: Ints, dtype: DTypeLike, row_shape: Sequence[int]
    ) -> None:
        self.reader, self.dtype, self._extents = reader, np.dtype(dtype), extents
        self._row_starts = np.append(0, np.cumsum(extents[:, 2]))
        self.shape = (int(self._row_starts[-1]), *row_shape)
        self.ndim, self.size, self.itemsize = len(self.shape), math.prod(self.shape), self.dtype.itemsize
        self.row_bytes = math.prod(row_shape) * self.itemsize
        self.nbytes = len(self) * self.row_bytes
        self._shards = extents[:, 0].copy()
        self._byte_shifts = extents[:, 1] - self._row_starts[:-1] * self.row_bytes

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<ShardedArray {self.dtype} {list(self.shape)} in {len(self._extents):,} shards>"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(each, ShardedArray) for each in options.get("out", ())):
            return NotImplemented
        arrays = [each[:] if isinstance(each, ShardedArray) else each for each in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __iter__(self) -> Iterator[Any]:
        return (row for start in range(0, len(self), 1 << 16) for row in self[start : start + (1 << 16)])

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple):
            rows = self[key[0]]
            return rows[key[1:]] if isinstance(key[0], int | np.integer) else rows[:, *key[1:]]
        if not isinstance(key, slice):
            return self.take(np.flatnonzero(key) if np.asarray(key).dtype == bool else key)
        start, stop, step = key.indices(len(self))
        if step != 1:
            return self.take(np.arange(start, stop, step))
        return self.read_ranges(np.array([start]), np.array([max(start, stop)]))

    def take(self, indices: ArrayLike, axis: int = 0) -> NDArray[Any]:
        """Return the rows with the ``indices``, or raise `IndexError`. ``axis`` must be 0."""
        if axis:
            raise ValueError(f"`axis` must be 0, got {axis}. Call np.asarray first.")
        rows = np.asarray(indices, np.int64).reshape(-1)
        if len(rows) and not -len(self) <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"`indices` must be below {len(self)}, got {indices!r}.")
        rows = np.where(rows < 0, rows + len(self), rows)
        run_starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        starts = rows[run_starts]
        values = self.read_ranges(starts, starts + np.diff(run_starts, append=len(rows)))
        return values.reshape(np.shape(indices) + self.shape[1:])[()]  # type: ignore[no-any-return]

    def tolist(self) -> Any:
        """Return all rows as nested lists."""
        return self[:].tolist()

    def ravel(self) -> "ShardedArray":
        """Return the elements as one dimension, without reading them."""
        return ShardedArray(self.reader, self._extents * [1, 1, math.prod(self.shape[1:])], self.dtype, ())

    def read_ranges(self, starts: Ints, stops: Ints) -> NDArray[Any]:
        """Return the concatenation of the rows ``starts[i]:stops[i]``, which must be within the array."""
        data = self.reader.read(*self.locate_ranges(starts, stops))
        return np.ndarray((int((stops - starts).sum()), *self.shape[1:]), self.dtype, data)

    def prefetch(self, starts: Ints, stops: Ints) -> None:
        """Start loading the rows ``starts[i]:stops[i]``."""
        if not isinstance(self.reader, MappedShardReader) or self.reader.read_ahead.is_needed():
            self.reader.prefetch(*self.locate_ranges(starts, stops))

    def map_ranges(self, starts: Ints, stops: Ints) -> tuple[NDArray[np.uint8], Ints] | None:
        """Return the memory of all shards and the offset of each range in it, or None unless they are mapped.

        The offset is -1 for a range that spans several shards.
        """
        if not isinstance(self.reader, MappedShardReader):
            return None
        extents = self._row_starts[1:-1].searchsorted(starts, "right")
        shifts = self.reader.addresses.take(self._shards) + self._byte_shifts
        offsets = starts * self.row_bytes + shifts.take(extents)
        return self.reader.memory, np.where(stops <= self._row_starts[1:].take(extents), offsets, -1)

    def locate_ranges(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints]:
        """Return the arguments of `ShardReader.read` for the rows ``starts[i]:stops[i]``."""
        boundaries = self._row_starts[1:-1]
        extents = boundaries.searchsorted(starts, "right")
        if (stops > self._row_starts.take(extents + 1)).any():  # divide each range at the boundaries
            counts = np.maximum(boundaries.searchsorted(stops) - extents, 0) + 1
            extents = np.arange(counts.sum()) + (extents - counts.cumsum() + counts).repeat(counts)
            starts = np.maximum(starts.repeat(counts), self._row_starts[extents])
            stops = np.minimum(stops.repeat(counts), self._row_starts[extents + 1])
        shifts = self._byte_shifts.take(extents)
        return self._shards.take(extents), starts * self.row_bytes + shifts, stops * self.row_bytes + shifts
