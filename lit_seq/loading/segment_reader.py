"""Copy the tokens of sampled segments out of shards, for many batches at once."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Final, NamedTuple

import numpy as np

from lit_seq.batching import SegmentTable
from lit_seq.core.types import Ints
from lit_seq.loading.gather import Array, Mask, copy_ranges, scatter_by_mask, widen_integers
from lit_seq.loading.segment_offsets import SegmentOffsets
from lit_seq.ops.windows import compute_offsets, concat_ranges
from lit_seq.store import ShardedArray

_BUFFER_BYTES: Final = 1 << 20  # amortizes the lookup of the shards, and fits the CPU cache


class _MappedRows(NamedTuple):
    memory: Array
    offsets: list[Ints | None]
    """For each batch, the offset of each padded row in ``memory``, or None if a row is not contiguous."""


class SegmentReader:
    """Reads the segments of ``table``. Unless the shards are mapped, it requests no byte outside them."""

    def __init__(self, table: SegmentTable, offsets: SegmentOffsets) -> None:
        self._table, self._offsets = table, offsets
        self._starts, self._lengths = offsets.get_ranges()
        self._token_offsets = compute_offsets(table.sum_per_batch(offsets.lengths))
        self._token_offset_list: list[int] = self._token_offsets.tolist()
        self._buffers: dict[int, tuple[int, int, Array]] = {}
        self._mapped_rows: dict[int, _MappedRows | None] = {}

    def prefetch(self, arrays: Sequence[Any]) -> None:
        """Start loading all segments from ``arrays``, one for each corpus."""
        for source, array in enumerate(arrays):
            if isinstance(array, ShardedArray):
                segments = slice(None) if len(arrays) == 1 else self._table.source == source
                array.prefetch(*self._select_ranges(segments))

    def read_batch(self, arrays: Sequence[Any], batch_index: int, mask: Mask, pad: float) -> Array:
        """Return a batch's rows [R, W, ...] from ``arrays``, a list that must outlive this reader.

        They have ``pad`` where ``mask`` is false.
        """
        if id(arrays) not in self._mapped_rows:
            self._mapped_rows[id(arrays)] = self._map_rows(arrays[0])
        token_count = self._token_offset_list[batch_index + 1] - self._token_offset_list[batch_index]
        mapped, array = self._mapped_rows[id(arrays)], arrays[0]
        if mapped and (offsets := mapped.offsets[batch_index]) is not None:
            data = copy_ranges(mapped.memory, offsets, mask.shape[1] * array.row_bytes)
            rows = widen_integers(np.ndarray(mask.shape + array.shape[1:], array.dtype, data))
            if token_count < mask.size:
                rows[~mask] = pad
            return rows
        values = self._read_tokens(arrays, batch_index)
        if token_count < mask.size:
            return scatter_by_mask(widen_integers(values), mask, pad)
        rows = values.reshape(mask.shape + values.shape[1:])
        return rows.astype(np.int64 if rows.dtype.kind in "iu" else rows.dtype)

    def _map_rows(self, array: Any) -> _MappedRows | None:
        """Find the batches whose padded rows can be copied from memory, which saves the buffer's copy."""
        segments, is_contiguous = self._offsets, self._offsets.flag_contiguous_batches()
        if not isinstance(array, ShardedArray) or not is_contiguous.any():
            return None
        if (mapped := array.map_ranges(segments.starts, segments.starts + segments.lengths)) is None:
            return None
        (memory, offsets), (padding, widths) = mapped, segments.get_padding()
        offsets = offsets - padding * array.row_bytes
        is_outside = (offsets < 0) | (offsets + widths * array.row_bytes > len(memory))
        is_mapped = (is_contiguous & (self._table.sum_per_batch(is_outside) == 0)).tolist()
        bounds = pairwise(self._table.batch_offsets.tolist())
        return _MappedRows(
            memory,
            [
                offsets[start:stop] if flag else None
                for flag, (start, stop) in zip(is_mapped, bounds, strict=True)
            ],
        )

    def _read_tokens(self, arrays: Sequence[Any], batch_index: int) -> Array:
        start, stop = self._token_offset_list[batch_index : batch_index + 2]
        buffer_start, buffer_stop, buffer = self._buffers.get(id(arrays), (0, -1, arrays[0]))
        if start < buffer_start or stop > buffer_stop:
            token_count = _BUFFER_BYTES * len(arrays[0]) // max(arrays[0].nbytes, 1)
            last = int(self._token_offsets.searchsorted(start + token_count, "right")) - 1
            if mapped := self._mapped_rows[id(arrays)]:  # A mapped batch does not use the buffer.
                last = next((i for i in range(batch_index, last) if mapped.offsets[i] is not None), last)
            offsets = self._table.batch_offsets
            buffer = self._read_segments(
                arrays, slice(offsets[batch_index], offsets[max(last, batch_index + 1)])
            )
            buffer_start, self._buffers[id(arrays)] = start, (start, start + len(buffer), buffer)
        return buffer[start - buffer_start : stop - buffer_start]

    def _read_segments(self, arrays: Sequence[Any], segments: slice) -> Array:
        if len(arrays) == 1:
            return _read_ranges(arrays[0], *self._select_ranges(segments))
        sources = self._table.source[segments]
        token_sources = sources.astype(np.min_scalar_type(len(arrays))).repeat(
            self._offsets.lengths[segments]
        )
        dtype = np.result_type(*(array.dtype for array in arrays))
        values = np.empty((len(token_sources), *arrays[0].shape[1:]), dtype)
        for source in np.unique(sources).tolist():
            ranges = self._select_ranges(segments.start + np.flatnonzero(sources == source))
            values[token_sources == source] = _read_ranges(arrays[source], *ranges)
        return values

    def _select_ranges(self, segments: Any) -> tuple[Ints, Ints]:
        starts, lengths = self._starts[segments].ravel(), self._lengths[segments].ravel()
        if self._starts.shape[1] > 1:
            starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        return starts, starts + lengths


class BufferedGather(NamedTuple):
    """The gather of batch ``batch_index`` of a ``reader``. ``mask`` is true at real positions."""

    mask: Mask
    reader: SegmentReader
    batch_index: int

    def take(self, arrays: Sequence[Array], pad: float) -> Array:
        """Return the rows [R, W, ...] from ``arrays``, one for each corpus, padded with ``pad``."""
        return self.reader.read_batch(arrays, self.batch_index, self.mask, pad)


def _read_ranges(array: Array | ShardedArray, starts: Ints, stops: Ints) -> Array:
    if isinstance(array, ShardedArray):
        return array.read_ranges(starts, stops)
    return array.take(concat_ranges(starts, stops - starts), axis=0)
