import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from lit_seq.ops import lengths_from_padding, lengths_to_mask, mask_renormalize, pad

T, F = True, False


def test_lengths_to_mask_is_true_below_each_length():
    torch.testing.assert_close(lengths_to_mask([3, 1, 0]), tensor([[T, T, T], [T, F, F], [F, F, F]]))
    torch.testing.assert_close(lengths_to_mask(tensor([1]), 2, dtype=torch.half), tensor([[1, 0]]).half())
    assert lengths_to_mask([]).shape == (0, 0)


def test_lengths_from_padding_supports_time_major_and_empty_input():
    assert lengths_from_padding(tensor([[1, 4], [2, 0], [3, 0]]), 0, dim=0).tolist() == [3, 1]
    assert lengths_from_padding(torch.zeros(2, 0), 0).tolist() == [0, 0]


@given(st.lists(st.text("012"), min_size=1), st.sampled_from(["left", "right"]))
def test_lengths_from_padding_counts_interior_pad_ids(rows, side):
    ids = pad([list(map(int, row)) for row in rows], fill=1, side=side)
    strip = str.lstrip if side == "left" else str.rstrip
    assert lengths_from_padding(ids, 1, side=side).tolist() == [len(strip(row, "1")) for row in rows]


@pytest.mark.parametrize(
    ("probs", "mask", "expected"),
    [
        ([0.2, 0.3, 0.5], [T, F, T], [2 / 7, 0, 5 / 7]),
        ([1e-9, 1e-9], [T, T], [0.5, 0.5]),
        ([0.2, torch.nan], [T, F], [1.0, 0]),
        ([[0, 1.0], [1, 1]], [T, F], [[0, 0], [1.0, 0]]),
        ([0.5, 0.5], [F, F], [0.0, 0]),
    ],
)
def test_mask_renormalize_rescales_rows_with_finite_gradient(probs, mask, expected):
    probs = tensor(probs, requires_grad=True)
    result = mask_renormalize(probs, tensor(mask))
    torch.testing.assert_close(result, tensor(expected))
    result.square().sum().backward()
    assert probs.grad.isfinite().all()


def test_mask_renormalize_keeps_float16_without_overflow():
    result = mask_renormalize(tensor([6e4, 6e4]).half(), tensor([T, T]))
    torch.testing.assert_close(result, tensor([0.5, 0.5]).half())


def test_mask_renormalize_passes_gradcheck():
    probs = torch.rand(3, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    mask = tensor([[T, F, T], [T, T, T], [F, F, F]])
    assert torch.autograd.gradcheck(lambda p: mask_renormalize(p, mask), probs)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lengths_to_mask([2, -1]), ValueError, "`lengths` must be non-negative, got -1"),
        (lambda: lengths_to_mask([1.5]), TypeError, "`lengths` must contain integers"),
        (lambda: lengths_to_mask([3], 2), ValueError, r"maximum length \(3\), got 2"),
        (
            lambda: mask_renormalize(torch.ones(2), tensor([0, -torch.inf])),
            TypeError,
            "`mask` must be boolean",
        ),
    ],
)
def test_invalid_argument_raises_with_name_and_value(call, error, message):
    with pytest.raises(error, match=message):
        call()
