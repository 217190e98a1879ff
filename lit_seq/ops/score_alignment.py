"""Reorder per-label scores by label id."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

type Scores = Tensor | Sequence[float]


def align_scores[Label: Hashable](
    scores: Scores, labels: Sequence[Label], ids: Mapping[Label, int]
) -> Tensor:
    """Return a tensor [labels, ...] whose entry ``ids[labels[i]]`` is ``scores[i]``.

    Args:
        scores: [labels, ...].
        labels: The label of each score.
        ids: Maps the labels to consecutive ids from 0.

    Raises:
        ValueError: ``labels`` does not contain each key of ``ids`` exactly once, or the sizes differ.

    >>> align_scores([7, 1, 2], ["c", "a", "b"], {"a": 0, "b": 1, "c": 2}).tolist()
    [1, 2, 7]
    """
    _check_ids(ids)
    return torch.as_tensor(scores)[_argsort_labels(len(scores), labels, ids, "labels")]


def align_batch_scores[Label: Hashable](
    scores: Tensor | Sequence[Scores], labels: Sequence[Sequence[Label]], ids: Mapping[Label, int]
) -> Tensor:
    """Apply `align_scores` to each example of ``scores`` [batch, labels, ...], with its own ``labels``.

    >>> align_batch_scores([[1, 2], [3, 4]], [["b", "a"], ["a", "b"]], {"a": 0, "b": 1}).tolist()
    [[2, 1], [3, 4]]
    """
    _check_ids(ids)
    if len(scores) != len(labels):
        raise ValueError(f"`labels` must have the length of `scores` ({len(scores)}), got {len(labels)}.")
    orders = [_argsort_labels(len(scores[i]), names, ids, f"labels[{i}]") for i, names in enumerate(labels)]
    if not orders:
        return scores.clone() if isinstance(scores, Tensor) else torch.empty(0, len(ids))
    batch = scores if isinstance(scores, Tensor) else torch.stack(list(map(torch.as_tensor, scores)))
    order = torch.tensor(orders, dtype=torch.int64, device=batch.device)
    return batch[torch.arange(len(batch), device=batch.device)[:, None], order]


def _check_ids[Label: Hashable](ids: Mapping[Label, int]) -> None:
    if sorted(ids.values()) != list(range(len(ids))):
        raise ValueError(f"`ids` must map to each id from 0 to {len(ids) - 1} once, got {ids}.")


def _argsort_labels[Label: Hashable](
    score_count: int, labels: Sequence[Label], ids: Mapping[Label, int], name: str
) -> list[int]:
    """Return, for each id, the index of its label in ``labels``."""
    if len(labels) != len(ids) or ids.keys() != set(labels):
        occurrences = Counter(labels)
        mismatches = {
            "missing": [label for label in ids if label not in occurrences],
            "extra": [label for label in occurrences if label not in ids],
            "repeated": [label for label, count in occurrences.items() if count > 1],
        }
        details = ", ".join(f"{problem} {names}" for problem, names in mismatches.items() if names)
        raise ValueError(f"`{name}` must contain each key of `ids` once, got {details}.")
    if score_count != len(labels):
        raise ValueError(f"`scores` must have the length of `{name}` ({len(labels)}), got {score_count}.")
    return sorted(range(score_count), key=lambda index: ids[labels[index]])
