from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_seq.ops import derangement, window_batches


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("n", [0, 2, 3, 64])
def test_derangement_is_permutation_without_fixed_points(n):
    for seed in range(20):
        order = derangement(n, create_generator(seed)).tolist()
        assert sorted(order) == list(range(n))
        assert all(value != index for index, value in enumerate(order))


def test_derangements_of_four_items_are_uniformly_distributed():
    generator = create_generator()
    counts = Counter(tuple(derangement(4, generator).tolist()) for _ in range(4500))
    assert len(counts) == 9
    assert sum((count - 500) ** 2 / 500 for count in counts.values()) < 26.1  # chi-squared, p = 0.001


@given(st.lists(st.integers(0, 8)), st.integers(1, 4), st.integers(1, 5), st.integers(1, 3))
def test_window_batches_yields_every_full_window_once(lengths, width, batch_size, stride):
    rows = [[100 * row + i for i in range(length)] for row, length in enumerate(lengths)]
    batches = list(window_batches(iter(rows), width, batch_size, stride=stride, generator=create_generator()))
    expected = [row[i : i + width] for row in rows for i in range(0, len(row) - width + 1, stride)]
    assert sorted(window for batch in batches for window in batch.tolist()) == expected
    assert all(len(batch) == batch_size for batch in batches[:-1])


def test_window_batches_keeps_dtype_and_trailing_dimensions():
    x = torch.arange(6).view(3, 2).half()
    (batch,) = window_batches([x], 3, 4)
    torch.testing.assert_close(batch, x[None])


@pytest.mark.parametrize(
    "sample", [lambda g: derangement(50, g), lambda g: next(window_batches([range(50)], 2, 50, generator=g))]
)
def test_generator_determines_order_and_global_state_is_unchanged(sample):
    global_state = torch.get_rng_state()
    assert torch.equal(sample(create_generator(1)), sample(create_generator(1)))
    assert not torch.equal(sample(create_generator(1)), sample(create_generator(2)))
    assert torch.equal(torch.get_rng_state(), global_state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: derangement(1), "`n` must be 0 or at least 2.* got 1"),
        (lambda: window_batches([], 0, 1), "`width` must be an integer of at least 1"),
        (lambda: window_batches([], 1, 0), "`batch_size` must be an integer of at least 1, got 0"),
    ],
)
def test_invalid_argument_raises_with_name_and_value(call, message):
    with pytest.raises(ValueError, match=message):
        call()
