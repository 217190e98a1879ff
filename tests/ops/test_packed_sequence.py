import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

from lit_seq.ops import step_sizes, time_steps, transpose_packed


@pytest.fixture
def packed():
    return pack_sequence(list(map(torch.tensor, [[7], [1, 2, 3, 4], [5, 6]])), enforce_sorted=False)


def test_time_steps_orders_rows_by_descending_length(packed):
    assert [step.tolist() for step in time_steps(packed)] == [[1, 5, 7], [2, 6], [3], [4]]


@pytest.mark.parametrize(
    ("lengths", "sizes"), [([4, 2, 1], [3, 2, 1, 1]), ([3, 2, 1, 1], [4, 2, 1]), ([2, 0], [1, 1]), ([], [])]
)
def test_step_sizes_converts_between_lengths_and_batch_sizes(lengths, sizes):
    assert step_sizes(lengths).tolist() == sizes


def test_step_sizes_raises_for_unsorted_lengths():
    with pytest.raises(ValueError, match=r"descending order, got tensor\(\[1, 3, 2\]\)"):
        step_sizes([1, 3, 2])


def test_transpose_packed_returns_sequence_major_data_and_lengths(packed):
    transposed = transpose_packed(packed)
    assert transposed.data.tolist() == [1, 2, 3, 4, 5, 6, 7]
    torch.testing.assert_close(transposed.batch_sizes, torch.tensor([4, 2, 1]))


@given(st.lists(st.integers(1, 9), min_size=1))
def test_transpose_packed_concatenates_rows_and_is_its_own_inverse(lengths):
    data = torch.arange(2 * sum(lengths)).view(-1, 2)
    packed = pack_sequence(data.split(sorted(lengths, reverse=True)))
    assert torch.equal(transpose_packed(packed).data, data)
    torch.testing.assert_close(transpose_packed(transpose_packed(packed))[:2], packed[:2])
