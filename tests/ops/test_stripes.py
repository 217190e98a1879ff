import itertools

import pytest
import torch

from lit_seq.ops import diagonal_stripe, expanded_stripe, stripe

MATRIX = torch.arange(25).view(5, 5)
CUBE = torch.arange(125).view(5, 5, 5)

# Each makes a [4, 4, 4, 2] chart from a [2, 4, 4, 4, 2] tensor.
LAYOUTS = {
    "first": lambda x: x[0],
    "second": lambda x: x[1],
    "permuted": lambda x: x[..., 1].permute(3, 1, 2, 0),
    "broadcast": lambda x: x[1, 2:3].expand(4, -1, -1, -1),
}
STRIPES = {
    "horizontal": (lambda x: stripe(x, 2, 2, (2, 1)), lambda i, j: (2 + i, 1 + i + j)),
    "vertical": (lambda x: stripe(x, 2, 3, (0, 2), vertical=True), lambda i, j: (i + j, 2 + i)),
    "above": (lambda x: diagonal_stripe(x, 2), lambda i, j: (i, i + 2, i + j)),
    "below": (lambda x: diagonal_stripe(x, -2), lambda i, j: (i + 2, i, i + j)),
    "expanded": (lambda x: expanded_stripe(x, 2, 2, 1), lambda i, j: 1 + i + j),
}


def test_stripes_return_expected_values():
    assert stripe(MATRIX, 3, 2, (0, 1)).tolist() == [[1, 2], [7, 8], [13, 14]]
    assert stripe(MATRIX, 3, 2, (0, 1), vertical=True).tolist() == [[1, 6], [7, 12], [13, 18]]
    assert stripe(torch.arange(50).view(2, 5, 5)[1], 2, 3).tolist() == [[25, 26, 27], [31, 32, 33]]
    assert diagonal_stripe(CUBE, 2).tolist() == [[10, 11], [41, 42], [72, 73]]
    assert diagonal_stripe(CUBE, -2).tolist() == [[50, 51], [81, 82], [112, 113]]
    assert [diagonal_stripe(CUBE, d).shape for d in (0, 5, -5)] == [(5, 0), (0, 5), (0, 5)]
    assert diagonal_stripe(CUBE).shape == (4, 1)
    assert expanded_stripe(torch.arange(8).view(4, 2), 2, 2, 1).tolist() == [
        [[2, 3], [4, 5]],
        [[4, 5], [6, 7]],
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", STRIPES)
def test_values_and_gradients_match_indexing_in_any_layout(name, layout):
    create_view, get_index = STRIPES[name]
    base = torch.arange(256.0).view(2, 4, 4, 4, 2).requires_grad_()
    chart = LAYOUTS[layout](base)
    actual = create_view(chart)
    n, w = actual.shape[:2]
    expected = torch.stack([torch.stack([chart[get_index(i, j)] for j in range(w)]) for i in range(n)])
    assert torch.equal(actual, expected)
    weights = torch.rand(actual.shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(*(torch.autograd.grad(output, base, weights) for output in (actual, expected)))


def test_write_to_stripe_updates_transposed_chart():
    chart = torch.zeros(3, 3)
    stripe(chart.t(), 2, 1, (0, 1)).fill_(1)
    assert chart.nonzero().tolist() == [[1, 0], [2, 1]]


@pytest.mark.parametrize("vertical", [False, True])
def test_stripe_raises_if_and_only_if_out_of_bounds(vertical):
    for n, w, r, c in itertools.product(range(1, 5), range(1, 5), range(-1, 4), range(-1, 4)):
        cells = [(r + i + j * vertical, c + i + j * (not vertical)) for i in range(n) for j in range(w)]
        if all(0 <= row < 3 and 0 <= column < 4 for row, column in cells):
            actual = stripe(MATRIX[:3, :4], n, w, (r, c), vertical=vertical)
            assert actual.flatten().tolist() == [5 * row + column for row, column in cells]
        else:
            with pytest.raises(ValueError, match=f"inside `x`.*n={n}, w={w}"):
                stripe(MATRIX[:3, :4], n, w, (r, c), vertical=vertical)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: diagonal_stripe(CUBE, -6), "`offset` must be from -5 to 5, got -6"),
        (lambda: diagonal_stripe(CUBE[:, :4]), r"got \(5, 4, 5\)"),
        (lambda: expanded_stripe(MATRIX[:4], 2, 3, 1), "n=2, w=3, start=1"),
    ],
)
def test_invalid_argument_raises_with_name_and_value(call, message):
    with pytest.raises(ValueError, match=message):
        call()
