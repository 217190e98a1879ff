"""Copy the values of a batch from flat arrays into a padded array of R rows and width W."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_seq.core.types import Ints
from lit_seq.ops.windows import concat_ranges

type Array = NDArray[Any]
type Mask = NDArray[np.bool_]


class ContiguousGather(NamedTuple):
    """The fast path: each row is one contiguous range of a single corpus."""

    mask: Mask
    """[R, W]: true at real positions."""
    row_starts: Ints
    """[R]: each row's offset, padding included. The complete row must be within the array."""
    has_padding: bool
    sources: None = None

    def take(self, arrays: Sequence[Array], pad: float) -> Array:
        """Return the rows [R, W, ...] from the only array in ``arrays``, padded with ``pad``."""
        padded = widen_integers(copy_ranges(arrays[0], self.row_starts, self.mask.shape[1]))
        if self.has_padding:
            padded[~self.mask] = pad
        return padded


class IndexedGather(NamedTuple):
    """The general path: each token has its own index."""

    mask: Mask
    """True at real positions, which are filled in row-major order."""
    indices: Ints
    """[tokens]: each token's offset in its corpus."""
    sources: Ints | None
    """[tokens]: each token's corpus, if there are several."""

    def take(self, arrays: Sequence[Array], pad: float) -> Array:
        """Return the rows [R, W, ...] from ``arrays``, one for each corpus, padded with ``pad``."""
        return scatter_by_mask(gather_values(arrays, self.sources, self.indices), self.mask, pad)


type Gather = ContiguousGather | IndexedGather


@dataclass(frozen=True)
class RaggedRows:
    """Any number of non-negative ids for each example, which `gather_values` pads with -1."""

    values: Array
    offsets: Ints

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, examples: slice) -> Array:
        """Return the concatenated ids of consecutive ``examples``."""
        start, stop, _ = examples.indices(len(self))
        return self.values[self.offsets[start] : self.offsets[stop]]


def copy_ranges(values: Array, starts: Ints, width: int) -> Array:
    """Return [len(starts), width, ...]: a copy of ``values[start : start + width]`` for each start."""
    # Viewed as one opaque item, a range is copied by a single memcpy.
    stride = values.strides[0]
    ranges: Array = np.ndarray(
        len(values) - width + 1, _get_opaque_dtype(stride * width), values, 0, (stride,)
    )
    return np.ndarray((len(starts), width, *values.shape[1:]), values.dtype, ranges[starts])


@lru_cache(maxsize=4096)  # Parsing a type takes as long as copying a small batch.
def _get_opaque_dtype(byte_count: int) -> np.dtype[np.void]:
    return np.dtype((np.void, byte_count))


def scatter_by_mask(values: Array, mask: Mask, pad: float) -> Array:
    """Return an array with ``values`` where ``mask`` is true, in row-major order, and ``pad`` elsewhere."""
    padded = np.full(mask.shape + values.shape[1:], pad, values.dtype)
    padded[mask] = values
    return padded


def gather_values(arrays: Sequence[Any], sources: Ints | None, indices: Ints) -> Array:
    """Return ``arrays[sources[i]][indices[i]]`` for each ``i``, with integers as int64."""
    if isinstance(arrays[0], RaggedRows):
        return _gather_ragged_rows(arrays, sources, indices)
    if sources is None or len(arrays) == 1:
        return widen_integers(arrays[0].take(indices, axis=0))
    gathered = widen_integers(
        np.empty(indices.shape + arrays[0].shape[1:], np.result_type(*(each.dtype for each in arrays)))
    )
    for source, values in enumerate(arrays):
        selected = sources == source
        gathered[selected] = values[indices[selected]]
    return gathered


def create_nested_gather(outer: Gather, inner_offsets: Sequence[Ints]) -> IndexedGather:
    """Return the gather [R, W, longest] of a field in which each token of ``outer`` is a sequence."""
    starts = outer.take(inner_offsets, 0)
    lengths = outer.take([offsets[1:] for offsets in inner_offsets], 0) - starts
    mask = np.arange(max(lengths.max(), 1)) < lengths[..., None]
    counts = lengths[outer.mask]
    sources = None if outer.sources is None else np.repeat(outer.sources, counts)
    return IndexedGather(mask, concat_ranges(starts[outer.mask], counts), sources)


def _gather_ragged_rows(rows: Sequence[RaggedRows], sources: Ints | None, indices: Ints) -> Array:
    offsets = [each.offsets for each in rows]
    starts = gather_values(offsets, sources, indices)
    lengths = gather_values(offsets, sources, indices + 1) - starts
    mask = np.arange(max(lengths.max(initial=0), 1)) < lengths[:, None]
    gather = IndexedGather(
        mask, concat_ranges(starts, lengths), None if sources is None else sources.repeat(lengths)
    )
    return gather.take([each.values for each in rows], -1)


def widen_integers(values: Array) -> Array:
    """Convert integers to int64, the index type of torch. Other types are unchanged."""
    return values.astype(np.int64, copy=False) if values.dtype.kind in "iu" else values
