from collections import Counter

import numpy as np
import pytest
import torch

from lit_seq.ops.hashing import fold_in, hash_to_key
from lit_seq.ops.permutation import permute


def sample_permutations(size, key_count, item_count=None):
    """Return [key_count, item_count]: the permuted indices of the first items under each key."""
    item_count = item_count or size
    keys = np.repeat(fold_in(np.array([1]), np.arange(key_count)), item_count)
    return permute(
        keys, np.full(key_count * item_count, size), np.tile(np.arange(item_count), key_count)
    ).reshape(key_count, item_count)


def is_uniform(counts):
    """Apply a chi-squared test at five standard deviations."""
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    return abs(statistic - (len(counts) - 1)) < 5 * (2 * (len(counts) - 1)) ** 0.5


def test_fold_in_equals_splitmix64_in_numpy_and_torch():
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert fold_in(np.array([1234567]), np.arange(1, 4)).view(np.uint64).tolist() == expected
    assert fold_in(torch.tensor([1234567]), torch.arange(1, 4)).numpy().view(np.uint64).tolist() == expected
    assert fold_in(torch.tensor([1234567]), 3).numpy().view(np.uint64).tolist() == expected[2:]
    assert hash_to_key(7, "train") == -5441546541653440166


@pytest.mark.parametrize("size", [1, 2, 63, 64, 65, 82, 1000, 65_537])
def test_permutation_is_bijective(size):
    assert (np.sort(sample_permutations(size, 3)) == np.arange(size)).all()


def test_permutations_of_four_items_are_uniform():
    counts = Counter(map(tuple, sample_permutations(4, 12_000).tolist()))
    assert len(counts) == 24
    assert is_uniform(np.array(list(counts.values())))


@pytest.mark.parametrize("size", [65, 100])
def test_adjacent_items_map_to_independent_indices(size):
    first, second = sample_permutations(size, 400_000, item_count=2).T
    pairs = np.bincount(first * size + second, minlength=size * size)
    assert is_uniform(pairs[~np.eye(size, dtype=bool).ravel()])


def test_trillion_item_permutation_is_distinct_and_uniform():
    indices = sample_permutations(10**12, 1, item_count=10_000)[0]
    assert len(set(indices.tolist())) == 10_000
    assert is_uniform(np.bincount(indices // 10**11))
