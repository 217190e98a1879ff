import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from lit_seq.ops import is_container, pad, pad_lists, pad_time_major, pad_with_mask

T, F = True, False


def generate_nested_lists(depth):
    return (
        st.integers(-(2**63), 2**63 - 1)
        if depth == 0
        else st.lists(generate_nested_lists(depth - 1), max_size=4)
    )


def pad_recursively(item, shape, fill, side):
    if not shape:
        return item
    rows = [pad_recursively(child, shape[1:], fill, side) for child in item]
    padding = np.full((shape[0] - len(rows), *shape[1:]), fill).tolist()
    return padding + rows if side == "left" else rows + padding


def test_is_container_distinguishes_containers_from_leaves():
    assert all(map(is_container, [[1], [], (), tensor([]), np.zeros(0), iter("a")]))
    assert not any(map(is_container, ["ab", b"ab", 1, None, tensor(1), np.array(1), np.int64(1)]))


@pytest.mark.parametrize("row_type", [list, tuple, np.array, tensor])
def test_pad_with_mask_accepts_any_row_type(row_type):
    rows, mask = pad_with_mask([row_type([1, 2]), row_type([4])], fill=9, min_width=4)
    assert rows.tolist() == [[1, 2, 9, 9], [4, 9, 9, 9]]
    assert (mask.tolist(), mask.dtype) == ([[T, T, F, F], [T, F, F, F]], torch.bool)
    assert pad_with_mask([row_type([0, 0])], min_width=1)[1].tolist() == [[T, T]]


def test_empty_batch_has_expected_shape_and_dtype():
    assert [result.shape for result in pad_with_mask([])] == [(0, 0), (0, 0)]
    assert (pad([[], []]).shape, pad([[], []]).dtype) == ((2, 0), torch.int64)
    assert pad([], dtype=torch.int16).dtype == torch.int16
    assert pad([[], []], shape=(None, 2, 3)).shape == (2, 2, 3)
    assert pad_lists([]) == []


def test_shape_and_multiple_set_padded_size():
    assert pad_lists([[[1], [2, 3]], [[4]]]) == [[[1, 0], [2, 3]], [[4, 0], [0, 0]]]
    assert pad_lists([[1], [2]], shape=(3, 2)) == [[1, 0], [2, 0], [0, 0]]
    assert pad([[[1], [2, 3]], [[4] * 9]], multiple=8).shape == (2, 8, 16)
    assert pad([torch.ones(3, 2)], multiple=4, shape=(None, None, 3)).shape == (1, 4, 3)
    assert pad_lists([[b"ab", None], []], fill=()) == [[b"ab", None], [(), ()]]


def test_pad_lists_does_not_alias_rows_or_inputs():
    items = [[1], [2]]
    padded = pad_lists(items, shape=(4, 2))
    padded[0][0] = padded[2][0] = 7
    assert (items, padded[3]) == ([[1], [2]], [0, 0])


def test_pad_infers_dtype_from_items():
    torch.testing.assert_close(pad(iter([iter([1, 1.7]), range(1)])), tensor([[1, 1.7], [0, 0]]))
    torch.testing.assert_close(pad([[T], []]), tensor([[T], [F]]))
    torch.testing.assert_close(pad([[tensor(1), tensor(2)], [3]]), tensor([[1, 2], [3, 0]]))
    assert pad([[0.1]], dtype=torch.float64).item() == 0.1
    assert pad([np.ones(1, np.float16)], fill=-torch.inf, multiple=2).tolist() == [[1, -torch.inf]]
    assert pad([tensor([1]), tensor([0.5])], dtype=torch.float32).tolist() == [[1], [0.5]]
    assert pad([tensor([1]), []], fill=2**62 + 1).tolist() == [[1], [2**62 + 1]]


def test_left_padding_applies_to_every_dimension_and_empty_items():
    rows = [tensor([1, 2, 3]), tensor([4]), tensor([])]
    padded = pad(rows, side="left", shape=(None, 4))
    torch.testing.assert_close(padded, tensor([[0, 1, 2, 3], [0, 0, 0, 4], [0, 0, 0, 0]]))
    padded = pad([tensor([[1, 2]]), tensor([[3], [4]])], side="left")
    assert padded.tolist() == [[[0, 0], [1, 2]], [[0, 3], [0, 4]]]


@given(
    st.integers(1, 3).flatmap(lambda d: st.lists(generate_nested_lists(d), min_size=1)),
    st.sampled_from(["left", "right"]),
)
def test_padded_lists_match_recursive_reference(items, side):
    shape, level = [], items
    while level and isinstance(level[0], list):
        shape.append(max(map(len, level)))
        level = list(itertools.chain(*level))
    expected = [pad_recursively(item, shape, -1, side) for item in items]
    assert pad(items, -1, side=side).tolist() == expected
    assert side == "left" or pad_lists(items, -1) == expected


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1), st.sampled_from(["left", "right"]))
def test_padded_tensors_match_numpy_pad(shapes, side):
    items = [torch.arange(np.prod(shape)).view(shape) for shape in shapes]
    expected = []
    for item in items:
        pad_widths = np.max(shapes, 0) - item.shape
        expected.append(
            np.pad(item, [(g, 0) if side == "left" else (0, g) for g in pad_widths], constant_values=-1)
        )
    np.testing.assert_array_equal(pad(items, -1, side=side), np.stack(expected))


@pytest.mark.parametrize("widths", [(2, 2), (1, 3)])
def test_pad_passes_gradcheck(widths):
    items = [torch.ones(n, w, dtype=torch.float64, requires_grad=True) for n, w in enumerate(widths, 1)]
    assert torch.autograd.gradcheck(lambda a, b: pad([[a, b], [b]], side="left"), items)


@pytest.mark.parametrize("side", ["left", "right"])
def test_long_items_match_pad_sequence(side):
    items = [torch.arange(2.0 * length).view(-1, 2) for length in (700, 0, 900)]
    expected = torch.nn.utils.rnn.pad_sequence(items, True, -1, side)
    torch.testing.assert_close(pad(items, -1, side=side), expected)


def test_pad_uses_input_or_requested_device():
    assert pad([torch.ones(2, device="meta"), torch.ones(1, device="meta")]).device.type == "meta"
    assert pad([[1]], device="meta").device.type == "meta"


def test_pad_time_major_keeps_float_values():
    padded, lengths = pad_time_major([tensor([1.5, 2, 3]), tensor([4.0])], fill=0.5)
    assert (padded.tolist(), lengths.tolist()) == ([[1.5, 4], [2, 0.5], [3, 0.5]], [3, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pad([]), ValueError, "`items` is empty"),
        (lambda: pad([[1]], side="LEFT"), ValueError, "got 'LEFT'"),
        (lambda: pad([[1, 2], 3]), ValueError, "uniform depth, got 3"),
        (lambda: pad([3, [1, 2]]), ValueError, r"uniform depth, got \[1, 2\]"),
        (lambda: pad([[3], [tensor([1])]]), ValueError, "uniform depth"),
        (lambda: pad_lists([["a"], [["b"]]]), ValueError, "uniform depth"),
        (lambda: pad_lists([[1, 2]], shape=(1, 1)), ValueError, r"`shape` must be at least \(1, 2\), got"),
        (
            lambda: pad([tensor([1, 2])], shape=(None, 1)),
            ValueError,
            r"`shape` must be at least \(1, 2\), got",
        ),
        (lambda: pad([[1]], shape=(1, 1, 1)), ValueError, "at most 2 sizes"),
        (lambda: pad([[1]], multiple=0), ValueError, "`multiple` .* got 0"),
        (lambda: pad([tensor([1]), tensor([0.5])]), TypeError, "one dtype"),
        (lambda: pad([tensor([1]), tensor([[1]])]), ValueError, r"dimensions, got \[1, 2\]"),
        (lambda: pad([[1.7]], dtype=torch.int64), ValueError, "`items` must fit torch.int64, got 1.7"),
        (lambda: pad([[300]], dtype=torch.uint8), ValueError, "got 300"),
        (lambda: pad([[1]], fill=0.5), ValueError, "`fill` must fit torch.int64, got 0.5"),
        (lambda: pad([[1]], fill=-100, dtype=torch.uint8), ValueError, "got -100"),
        (lambda: pad([["a"]]), TypeError, "must contain numbers"),
    ],
)
def test_invalid_argument_raises_with_name_and_value(call, error, message):
    with pytest.raises(error, match=message):
        call()
