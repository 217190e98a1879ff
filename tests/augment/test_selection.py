"""Position sampling, `mask_tokens` and `randomize_tokens` on tensors."""

from collections import Counter

import pytest
import torch
from augment.batches import passes_chi_squared

from lit_seq.ops.selection import MAX_PACKED_WIDTH, mask_tokens, randomize_tokens, sample_positions


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def create_zero_ids(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def test_mask_tokens_skips_padding_and_protected_ids():
    ids = torch.tensor([[2, 5, 6, 7, 8, 3, 1, 1], [2, 5, 6, 3, 9, 9, 9, 9]])
    options = {"mask": ids != 9, "protected": [1, 2, 3], "generator": create_generator()}
    assert mask_tokens(ids, 4, 1, **options).tolist() == [[2, 4, 4, 4, 4, 3, 1, 1], [2, 4, 4, 3, 9, 9, 9, 9]]
    assert (mask_tokens(ids, 4, 0.5, **options) == 4).sum(1).tolist() == [2, 1]
    assert mask_tokens(ids, 4, 0, **options).equal(ids)
    assert mask_tokens(torch.tensor([[2, 3]]), 4, 1, protected=[2, 3]).tolist() == [[2, 3]]


def test_integer_counts_are_exact_and_fractions_round_stochastically():
    assert mask_tokens(create_zero_ids(500, 100), 1, 0.29, generator=create_generator()).sum(
        1
    ).unique().tolist() == [29]
    counts = mask_tokens(create_zero_ids(20_000, 6), 1, 0.15, generator=create_generator()).sum(1)
    assert passes_chi_squared(counts.bincount(), [0.1, 0.9])


def test_every_subset_of_positions_is_equally_likely():
    subset_counts = Counter(
        map(tuple, mask_tokens(create_zero_ids(20_000, 6), 1, 0.5, generator=create_generator()).tolist())
    )
    assert len(subset_counts) == 20
    assert passes_chi_squared(list(subset_counts.values()), 1)


def test_tied_bits_give_exact_count():
    selected = sample_positions(create_zero_ids(1, 5), torch.ones(1, 5, dtype=torch.bool), torch.tensor([2]))
    assert selected.tolist() == [[True, True, False, False, False]]


def test_packed_row_at_max_width_is_sampled_and_wider_row_raises():
    def selects_odd_columns(width):
        expected = (torch.arange(width) % 2)[None]
        return sample_positions(
            create_zero_ids(1, width) - 1, expected == 1, expected, torch.arange(width)[None]
        ).equal(expected == 1)

    assert selects_odd_columns(MAX_PACKED_WIDTH)
    with pytest.raises(ValueError, match="A packed row must have at most 524,288 tokens"):
        selects_odd_columns(MAX_PACKED_WIDTH + 1)


def test_replacements_cover_id_range_and_all_columns():
    noisy = randomize_tokens(create_zero_ids(4, 512), 5, 7, 0.5, generator=create_generator())
    assert (noisy > 0).sum(1).tolist() == [256] * 4
    assert noisy.unique().tolist() == [0, 5, 6]
    assert passes_chi_squared((noisy > 0).view(4, 16, 32).sum((0, 2)), 1)


def test_protected_ids_are_never_sampled():
    noisy = randomize_tokens(
        create_zero_ids(64, 80), 1, 10, 1, protected=[1, 4, 5, 7, 9], generator=create_generator()
    )
    ids, counts = noisy.unique(return_counts=True)
    assert ids.tolist() == [2, 3, 6, 8]
    assert passes_chi_squared(counts, 1)


def test_default_ratio_is_uniform_per_row_from_tenth_to_one():
    ratios = randomize_tokens(create_zero_ids(2000, 500), 1, 2, generator=create_generator()).float().mean(1)
    assert ratios.min() >= 0.1
    assert passes_chi_squared(ratios.histc(9, 0.1, 1), 1)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
@pytest.mark.parametrize("shape", [(8,), (64, 8), (2, 3, 8), (0, 8), (3, 0)])
def test_result_preserves_shape_and_integer_dtype(shape, dtype):
    ids = torch.zeros(shape, dtype=dtype)
    for noisy in (mask_tokens(ids, 1, 0.5), randomize_tokens(ids, 1, 2, 0.5)):
        assert (noisy.shape, noisy.dtype) == (shape, dtype)
        assert (noisy.sum(-1) == shape[-1] // 2).all()
    assert not ids.any()
    assert mask_tokens(ids.to("meta"), 1).is_meta


def test_generator_determines_result_and_global_rng_state_is_unchanged():
    before = torch.get_rng_state()
    results = [
        randomize_tokens(create_zero_ids(8, 50).T, 1, 99, generator=create_generator(seed))
        for seed in (0, 0, 1)
    ]
    assert results[0].equal(results[1])
    assert not results[0].equal(results[2])
    assert before.equal(torch.get_rng_state())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mask_tokens(create_zero_ids(3), 1, 15), ValueError, r"`ratio` must be in \[0, 1\], got 15"),
        (lambda: mask_tokens(create_zero_ids(3), 1, float("nan")), ValueError, "got nan"),
        (lambda: mask_tokens(create_zero_ids(3), 1, "0.1"), TypeError, "`ratio` must be a number"),
        (lambda: mask_tokens(create_zero_ids(3), 1, (0.5, 0.1)), ValueError, "low <= high"),
        (lambda: mask_tokens(create_zero_ids(3), 1.5), TypeError, "`mask_id` must be an integer, got 1.5"),
        (lambda: mask_tokens(create_zero_ids(3).byte(), 256), ValueError, "`mask_id` must fit"),
        (lambda: mask_tokens(torch.zeros(3), 1), TypeError, "`ids` must be integers"),
        (
            lambda: mask_tokens(create_zero_ids(3), 1, mask=create_zero_ids(3)),
            ValueError,
            "`mask` must be bool",
        ),
        (lambda: randomize_tokens(create_zero_ids(3), 5, 5), ValueError, r"The id range \[5, 5\)"),
        (
            lambda: randomize_tokens(create_zero_ids(3), 0, 1, protected=[0]),
            ValueError,
            "not special or protected",
        ),
    ],
)
def test_invalid_argument_raises_with_its_name(call, error, message):
    with pytest.raises(error, match=message):
        call()
