import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_seq.ops.clustering import bucket_bounds, kmeans

OBJECTIVES = ["padding", "variance"]


def compute_bucket_cost(values, counts, objective):
    if objective == "padding":
        return float((counts * (values[-1] - values)).sum())
    return float((counts * (values - np.average(values, weights=counts)) ** 2).sum())


def compute_partition_cost(values, counts, stops, objective):
    ranges = itertools.pairwise([0, *stops])
    return sum(compute_bucket_cost(values[a:b], counts[a:b], objective) for a, b in ranges)


def compute_solver_cost(values, counts, k, objective):
    bounds = bucket_bounds(values, counts, k, objective)
    assert len(bounds) == min(k, len(values))
    assert bounds[-1] == values[-1]
    assert (np.diff(bounds) > 0).all()
    return compute_partition_cost(values, counts, values.searchsorted(bounds) + 1, objective)


def test_kmeans_returns_global_optimum():
    means, groups = kmeans([15, 10, 17, 11, 18, 13, 17, 19, 18, 14], 3)
    assert means == [10.5, 14, 17.8]
    assert groups == [[1, 3], [0, 5, 9], [2, 4, 6, 7, 8]]


def test_kmeans_handles_equal_empty_and_tensor_lengths():
    assert kmeans([5, 5, 5], 3) == ([5], [[0, 1, 2]])
    assert kmeans([], 3) == ([], [])
    assert kmeans(torch.tensor([9, 1, 2]), 2) == ([1.5, 9], [[1, 2], [0]])


def test_kmeans_with_over_256_clusters_assigns_each_index_once():
    lengths = np.random.default_rng(0).integers(0, 400, 3000)
    means, groups = kmeans(lengths, 300)
    assert sorted(itertools.chain(*groups)) == list(range(3000))
    assert means == pytest.approx([lengths[group].mean() for group in groups])
    assert all(lengths[a].max() < lengths[b].min() for a, b in itertools.pairwise(groups))


@pytest.mark.parametrize("objective", OBJECTIVES)
@given(st.dictionaries(st.integers(0, 60), st.integers(1, 50), min_size=1, max_size=9), st.integers(1, 5))
def test_bucket_bounds_cost_equals_brute_force_minimum(objective, histogram, k):
    values, counts = np.array(sorted(histogram.items())).T
    n = len(values)
    partitions = itertools.combinations(range(1, n), min(k, n) - 1)
    min_cost = min(
        compute_partition_cost(values, counts, [*split_points, n], objective) for split_points in partitions
    )
    assert compute_solver_cost(values, counts, k, objective) == pytest.approx(min_cost)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("shape", ["ties", "skewed", "outlier", "far from zero"])
@pytest.mark.parametrize("n", [16, 63, 64, 65])
def test_bucket_bounds_cost_equals_quadratic_dynamic_program(objective, shape, n):
    rng = np.random.default_rng(n)
    values, counts = rng.integers(1, 9, n).cumsum(), rng.lognormal(2, 2, n).astype(int) + 1
    if shape == "ties":
        values, counts = np.arange(n), np.ones(n, int)
    values[-1] += 10**5 * (shape == "outlier")
    values += 10**9 * (shape == "far from zero")
    costs = np.full((n + 1, n + 1), np.inf)
    for a, b in itertools.combinations(range(n + 1), 2):
        costs[a, b] = compute_bucket_cost(values[a:b], counts[a:b], objective)
    best = costs[0]
    for k in range(1, n):
        if k < 8 or k % 7 == 0 or k == n - 1:
            assert compute_solver_cost(values, counts, k, objective) == pytest.approx(best[n])
        best = (best[:, None] + costs).min(0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kmeans([], 0), "`k` must be an integer of at least 1, got 0"),
        (lambda: kmeans([[1, 2]], 1), "`lengths` must be a flat list"),
        (lambda: kmeans([1, float("nan")], 1), "finite"),
        (lambda: bucket_bounds([2, 1], [1, 1], 1, "padding"), "`values` must be flat, ascending"),
        (lambda: bucket_bounds([1, 2], [1, 0], 1, "padding"), "`counts` must be 2 positive"),
        (lambda: bucket_bounds([1], [1], 1, "waste"), "got 'waste'"),
    ],
)
def test_invalid_argument_raises_with_name_and_value(call, message):
    with pytest.raises(ValueError, match=message):
        call()
