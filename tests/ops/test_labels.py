import pytest
import torch

from lit_seq.ops import align_batch_scores, align_scores

IDS = {"b": 1, "c": 2, "a": 0}


def test_scores_are_reordered_by_label_id():
    assert align_scores([0.7, 0.1, 0.2], ["c", "a", "b"], IDS).tolist() == pytest.approx([0.1, 0.2, 0.7])
    assert align_batch_scores([[1, 2], [3, 4]], ["ba", "ab"], {"a": 0, "b": 1}).tolist() == [[2, 1], [3, 4]]
    assert align_batch_scores([], [], IDS).shape == (0, 3)


def test_tensor_scores_keep_dtype_and_gradient():
    scores = torch.tensor([[7, 1, 2], [2, 7, 1]], dtype=torch.float64, requires_grad=True)
    aligned = align_batch_scores(scores, ["cab", "bca"], IDS)
    torch.testing.assert_close(aligned, torch.tensor([[1, 2, 7], [1, 2, 7]], dtype=torch.float64))
    aligned[:, 0].sum().backward()
    assert scores.grad.tolist() == [[0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: align_scores([1, 2, 3], "aaz", IDS),
            r"missing \['b', 'c'\], extra \['z'\], repeated \['a'\]",
        ),
        (lambda: align_scores([1, 2, 3, 4], "abca", IDS), r"got repeated \['a'\]"),
        (lambda: align_scores([1, 2], "abc", IDS), r"length of `labels` \(3\), got 2"),
        (lambda: align_scores([1, 2], "ab", {"a": 2, "b": 3}), "from 0 to 1"),
        (lambda: align_batch_scores([[1, 2, 3]], ["abc", "abc"], IDS), r"`scores` \(1\), got 2"),
        (
            lambda: align_batch_scores([[1, 2, 3], [1, 2]], ["abc", "ab"], IDS),
            r"labels\[1\].*missing \['c'\]",
        ),
    ],
)
def test_invalid_argument_raises_with_name_and_value(call, message):
    with pytest.raises(ValueError, match=message):
        call()
