"""Optimal one-dimensional clustering of lengths, by dynamic programming over the distinct lengths."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lit_seq.core.lazy_imports import is_tensor
from lit_seq.core.types import Ints
from lit_seq.core.validation import check_choice, check_integer

if TYPE_CHECKING:
    from torch import Tensor

type Objective = Literal["padding", "variance"]
type _Floats = NDArray[np.float64]
type _Cost = Callable[[Ints, Ints, Ints], _Floats]

_BRANCHING_FACTOR = 4  # needs fewer rounds than bisection, for slightly more work per round


def kmeans(lengths: "ArrayLike | Tensor", k: int) -> tuple[list[float], list[list[int]]]:
    """Partition examples into clusters that minimize the squared distance of lengths to the cluster means.

    The solution is exact and deterministic, and equal lengths are in the same cluster.

    Args:
        lengths: [examples], finite numbers.
        k: The maximum number of clusters.

    Returns:
        The mean length and the ascending example indices of each cluster, in ascending order of mean.

    >>> kmeans([15, 10, 17, 11, 18, 13, 17, 19, 18, 14], 3)
    ([10.5, 14.0, 17.8], [[1, 3], [0, 5, 9], [2, 4, 6, 7, 8]])
    """
    lengths = np.asarray(lengths.cpu() if is_tensor(lengths) else lengths)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iuf" or not np.isfinite(lengths).all():
        raise ValueError(f"`lengths` must be a flat list of finite numbers, got {lengths!r}.")
    bounds = bucket_bounds(*np.unique(lengths, return_counts=True), k, "variance")
    # NumPy sorts narrow integers by radix.
    cluster_ids = bounds.searchsorted(lengths).astype(np.min_scalar_type(len(bounds)))
    order, sizes = cluster_ids.argsort(kind="stable"), np.bincount(cluster_ids)
    members = [order[start:stop].tolist() for start, stop in pairwise([0, *sizes.cumsum()])]
    return (np.bincount(cluster_ids, lengths) / sizes).tolist(), members


def bucket_bounds(values: ArrayLike, counts: ArrayLike, k: int, objective: Objective) -> NDArray[Any]:
    """Return the maximum value of each bucket of the optimal partition of a histogram, in ascending order.

    It takes O(k n log n) time and O(k n) memory.

    Args:
        values: [n], ascending and distinct.
        counts: [n], the positive number of examples with each value.
        k: The maximum number of buckets.
        objective: ``"padding"`` minimizes the total size when each example is padded to its bucket's maximum.
            ``"variance"`` minimizes the squared distance to the bucket's mean.

    >>> bucket_bounds([1, 2, 9, 10], [5, 5, 5, 5], 2, "padding")
    array([ 2, 10])
    """
    values, counts = np.asarray(values), np.asarray(counts)
    check_integer("k", k, 1)
    check_choice("objective", objective, tuple(_COST_FACTORIES))
    if values.ndim != 1 or not (values[1:] > values[:-1]).all():
        raise ValueError(f"`values` must be flat, ascending and distinct, got {values!r}.")
    if counts.shape != values.shape or not (counts > 0).all():
        raise ValueError(f"`counts` must be {len(values)} positive numbers, one per value, got {counts!r}.")
    if len(values) <= k:
        return values.copy()
    compute_cost = _COST_FACTORIES[objective](values.astype(np.float64), counts.astype(np.float64))
    bounds: NDArray[Any] = values[_find_optimal_stops(compute_cost, len(values), k) - 1]
    return bounds


# A cost function scores the buckets values[start:stop]. stops[i] is paired with start_counts[i] starts.
# Terms whose sum is equal for every partition are omitted.


def _create_padding_cost(values: _Floats, counts: _Floats) -> _Cost:
    prefix_counts: _Floats = np.append(0, counts.cumsum())

    def compute_cost(starts: Ints, stops: Ints, start_counts: Ints) -> _Floats:
        sizes = prefix_counts[stops].repeat(start_counts) - prefix_counts.take(starts)
        return sizes * values[stops - 1].repeat(start_counts)

    return compute_cost


def _create_variance_cost(values: _Floats, counts: _Floats) -> _Cost:
    prefix_counts: _Floats = np.append(0, counts.cumsum())
    centered = values - values[len(values) // 2]  # smaller sums have less rounding error
    prefix_sums: _Floats = np.append(0, (centered * counts).cumsum())

    def compute_cost(starts: Ints, stops: Ints, start_counts: Ints) -> _Floats:
        sums = prefix_sums[stops].repeat(start_counts) - prefix_sums.take(starts)
        return sums * sums / (prefix_counts.take(starts) - prefix_counts[stops].repeat(start_counts))

    return compute_cost


_COST_FACTORIES = {"padding": _create_padding_cost, "variance": _create_variance_cost}


def _find_optimal_stops(compute_cost: _Cost, n: int, k: int) -> Ints:
    """Return the stop index of each of the ``k`` buckets in the minimum-cost partition of ``n`` values.

    Both costs satisfy the quadrangle inequality, so the last bucket's optimal start is non-decreasing in its
    stop and in the number of buckets. Solved stops therefore bound the search for the stops between them.
    """
    rounds = list(_iter_refinement_rounds(n))
    min_costs = np.append(0, np.full(n, np.inf))  # the minimum cost of each prefix with the buckets so far
    best_starts = np.append(np.zeros(n + 1, np.int64), n)  # indexed by stop, plus a sentinel
    backpointers = np.empty((k, n + 1), np.min_scalar_type(n))
    for bucket in range(k):
        previous_costs, min_costs = min_costs, np.full(n + 1, np.inf)
        for stops, left, right in rounds:
            last: Ints = np.minimum(best_starts[right], stops - 1) if bucket else np.zeros_like(stops)
            # Rounding errors may put the lower bound above the upper one.
            lower_bounds: Ints = np.maximum(best_starts[left], best_starts[stops])
            first: Ints = np.minimum(lower_bounds, last)
            start_counts = last - first + 1
            offsets = start_counts.cumsum() - start_counts
            starts = np.arange(offsets[-1] + start_counts[-1]) + (first - offsets).repeat(start_counts)
            totals = compute_cost(starts, stops, start_counts)
            totals += previous_costs.take(starts)
            min_costs[stops] = minima = np.minimum.reduceat(totals, offsets)
            argmins = (totals == minima.repeat(start_counts)).nonzero()[0]
            best_starts[stops] = starts[argmins[argmins.searchsorted(offsets)]]
        backpointers[bucket] = best_starts[:-1]

    bucket_stops = np.full(k, n)
    for bucket in range(k - 1, 0, -1):
        bucket_stops[bucket - 1] = backpointers[bucket, bucket_stops[bucket]]
    return bucket_stops


def _iter_refinement_rounds(n: int) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Yield the stops 1 to ``n`` from coarse to fine, with solved neighbors (0 or ``n + 1`` if none)."""
    gap = _BRANCHING_FACTOR
    while gap <= n:
        gap *= _BRANCHING_FACTOR
    while step := gap // _BRANCHING_FACTOR:
        stops = np.arange(step, n + 1, step)
        stops = stops[stops % gap != 0]
        left = stops // gap * gap
        yield stops, left, np.minimum(left + gap, n + 1)
        gap = step
