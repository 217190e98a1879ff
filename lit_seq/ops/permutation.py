"""Keyed permutations that are evaluated at any index without being materialized."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lit_seq.core.parallel import map_in_threads
from lit_seq.core.types import Ints
from lit_seq.ops.hashing import fold_in
from lit_seq.ops.windows import compute_offsets, concat_ranges

# A Feistel network is biased on a small domain, so up to this size the indices are sorted by hash instead.
_MAX_SORTED_SIZE = 64
_ROUND_COUNT = 6
_MIN_GRID_SIZE = 2**12  # from this size, moving a whole array is faster than permuting its indices
_INDICES_PER_CHUNK = 2**14
_MULTIPLIERS = (fold_in(np.array([0]), np.arange(1, _ROUND_COUNT + 2)) | 1).view(np.uint64)


def permute(keys: Ints, sizes: Ints, indices: Ints) -> Ints:
    """Map each index through the permutation of ``range(size)`` that its key selects.

    One call evaluates many permutations. Time and memory are independent of ``sizes``.

    >>> permute(np.full(5, 7), np.full(5, 5), np.arange(5))
    array([3, 4, 2, 1, 0])

    Args:
        keys: int64 [n], the key of each permutation.
        sizes: int64 [n], the size of each permutation.
        indices: int64 [n], each in [0, size).

    Returns:
        int64 [n], the permuted indices.
    """
    is_small = sizes <= _MAX_SORTED_SIZE
    if not is_small.any():
        return _permute_by_feistel(keys, sizes, indices)
    result = np.empty_like(indices)
    for mask, method in ((is_small, _permute_by_hash_order), (~is_small, _permute_by_feistel)):
        result[mask] = method(keys[mask], sizes[mask], indices[mask])
    return result


class PermutedRanges(NamedTuple):
    """Maps ranges of inputs to blocks of outputs through `permute`. Every array is [ranges].

    Input ``i`` of a range has the pass and index ``divmod(start + i, size)``. It maps to that index of the
    permutation whose key is ``fold_in(key, pass)``.
    """

    input_offsets: Ints
    counts: Ints
    starts: Ints
    keys: Ints
    sizes: Ints
    output_offsets: Ints

    def select(self, selected: NDArray[np.bool_] | slice) -> Self:
        """Return the ranges ``selected``."""
        return type(self)(*(array[selected] for array in self))

    def add_values(self, inputs: NDArray[Any], outputs: NDArray[Any]) -> None:
        """Add each of ``inputs`` to the element of ``outputs`` that it maps to. The blocks are disjoint."""

        def add_large_range(arguments: list[int]) -> None:
            offset, count, start, key, size, output_offset = arguments
            for pass_index in range(start // size, -(-(start + count) // size)):
                low, high = max(start, pass_index * size), min(start + count, (pass_index + 1) * size)
                if (values := inputs[offset + low - start : offset + high - start]).any():
                    pass_key = fold_in(np.array([key]), pass_index)
                    outputs[output_offset : output_offset + size] += _permute_array(
                        pass_key, size, low % size, values
                    )

        is_large = self.sizes >= _MIN_GRID_SIZE
        list(map_in_threads(add_large_range, np.column_stack(self.select(is_large)).tolist()))
        small = self.select(~is_large)
        chunk_indices = compute_offsets(small.counts)[:-1] // _INDICES_PER_CHUNK
        bounds = np.flatnonzero(np.diff(chunk_indices, prepend=-1, append=-1)).tolist()
        for chunk in map(slice, bounds, bounds[1:]):
            small.select(chunk)._add_by_index(inputs, outputs)

    def _add_by_index(self, inputs: NDArray[Any], outputs: NDArray[Any]) -> None:
        values = inputs[concat_ranges(self.input_offsets, self.counts)]
        nonzero = np.flatnonzero(values)
        ranges = np.arange(len(self.counts)).repeat(self.counts)[nonzero]
        passes, indices = np.divmod(concat_ranges(self.starts, self.counts)[nonzero], self.sizes[ranges])
        indices = permute(fold_in(self.keys[ranges], passes), self.sizes[ranges], indices)
        np.add.at(outputs, self.output_offsets[ranges] + indices, values[nonzero].astype(outputs.dtype))


def count_images(keys: Ints, sizes: Ints, totals: Ints) -> NDArray[Any]:
    """Return [sum of sizes]: how often the first ``totals`` inputs of `PermutedRanges` map to each output.

    The time does not depend on the number of passes.
    """
    passes, counts = np.divmod(totals, np.maximum(sizes, 1))
    outputs = passes.astype(np.min_scalar_type(passes.max() + 1)).repeat(sizes)
    offsets = compute_offsets(sizes)[:-1]
    ranges = PermutedRanges(np.zeros_like(counts), counts, totals - counts, keys, sizes, offsets)
    ranges.select(counts > 0).add_values(np.ones(counts.max(), np.uint8), outputs)
    return outputs


def mark_images(key: int, size: int, count: int) -> NDArray[np.uint8]:
    """Return [size]: 1 at the result of `permute` for each index below ``count``, and otherwise 0."""
    if size >= _MIN_GRID_SIZE:
        return _permute_array(np.array([key]), size, 0, np.ones(count, np.uint8))
    marks = np.zeros(size, np.uint8)
    marks[permute(np.full(count, key), np.full(count, size), np.arange(count))] = 1
    return marks


def _permute_array(key: Ints, size: int, start: int, values: NDArray[Any]) -> NDArray[Any]:
    """Return [size]: zeros, with ``values[i]`` at the image of ``start + i`` under `_permute_by_feistel`.

    A round of the network shifts each column of the grid cyclically, which takes no arithmetic per element.
    """
    column_count = int(np.sqrt(size))
    grid = np.zeros((-(-size // column_count), column_count), values.dtype)
    grid.ravel()[start : start + len(values)] = values
    for round_index in range(_ROUND_COUNT):
        left_size, right_size = grid.shape
        shifts = _compute_shifts(
            key, np.arange(right_size, dtype=np.uint64), np.uint64(left_size), round_index
        )
        doubled = np.empty((right_size, 2 * left_size), grid.dtype)
        for first in range(0, left_size, 256):  # a transposition is faster in strips that fit the cache
            doubled[:, :left_size][:, first : first + 256] = grid[first : first + 256].T
        del grid
        doubled[:, left_size:] = doubled[:, :left_size]
        grid = sliding_window_view(doubled, left_size, axis=1)[np.arange(right_size), left_size - shifts]
        del doubled
    result = grid.ravel()
    if len(outside := size + np.flatnonzero(result[size:])):
        result[_permute_by_feistel(key.repeat(len(outside)), np.full_like(outside, size), outside)] = result[
            outside
        ]
    return result[:size]


def _permute_by_hash_order(keys: Ints, sizes: Ints, indices: Ints) -> Ints:
    domain = np.arange(sizes.max())
    has_lower_hash = fold_in(keys[:, None], domain) < fold_in(keys, indices)[:, None]
    result: Ints = np.count_nonzero(has_lower_hash & (domain < sizes[:, None]), axis=1)
    return result


def _permute_by_feistel(keys: Ints, sizes: Ints, indices: Ints) -> Ints:
    """Permute the smallest near-square grid of at least ``sizes`` cells, by alternating cyclic shifts."""
    column_counts = np.sqrt(sizes).astype(np.int64)
    left_size, right_size = (-(-sizes // column_counts)).view(np.uint64), column_counts.view(np.uint64)
    left, right = np.divmod(indices.view(np.uint64), right_size)
    for round_index in range(_ROUND_COUNT):
        left += _compute_shifts(keys, right, left_size, round_index)
        np.minimum(left, left - left_size, out=left)  # Modulo `left_size`: a negative difference wraps.
        left, right, left_size, right_size = right, left, right_size, left_size
    result: Ints = (left * right_size + right).view(np.int64)
    # Cycle walking: a result outside the domain is permuted again until it is inside.
    outside = np.flatnonzero(result >= sizes)
    if len(outside):
        result[outside] = _permute_by_feistel(keys[outside], sizes[outside], result[outside])
    return result


def _compute_shifts(
    keys: Ints, right: NDArray[np.uint64], left_size: Any, round_index: int
) -> NDArray[np.uint64]:
    """Return the Feistel network's round function, which is below ``left_size``."""
    # Two multiplications mix a coordinate sufficiently, in half as many passes as `fold_in`.
    shift: NDArray[np.uint64] = np.bitwise_xor(right, keys.view(np.uint64))
    shift *= _MULTIPLIERS[round_index]
    shift ^= shift >> 32
    shift *= _MULTIPLIERS[round_index + 1]
    shift >>= 32
    shift *= left_size
    shift >>= 32
    return shift
