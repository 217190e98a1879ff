"""Select the labeled positions of a batch, sum their log-probabilities, or shift the labels."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lit_seq.batch import Batch, is_packed
from lit_seq.core.types import IGNORE


class LabeledPositions(NamedTuple):
    """The N labeled positions of a text field, in row-major order."""

    indices: Tensor
    """int64 [N]: indices into the flattened [rows × width] positions."""
    labels: Tensor
    """int64 [N]: their labels. An entry that only pads the result is -100, which a loss ignores."""


def select_labels(batch: Batch, field: str = "text", *, shift: bool = False) -> LabeledPositions:
    """Return the labeled positions of a transformed batch, without waiting for the device.

    A model that computes logits only there needs less time and memory.

    N is ``batch["meta"]["targets"]``, which the loader has computed on the host, or 1 if that is 0.

    Args:
        batch: A batch whose ``field`` has ``labels``.
        field: The text field.
        shift: Whether to return the position before each label, whose output predicts it in a causal model.

    Examples:
        >>> batch = {"text": {"labels": torch.tensor([[-100, 7], [-100, 9]])}, "meta": {"targets": 2}}
        >>> select_labels(batch, shift=True)
        LabeledPositions(indices=tensor([0, 2]), labels=tensor([7, 9]))
    """
    labels = batch[field]["labels"].flatten()
    indices = torch.nonzero_static(labels != IGNORE, size=max(batch["meta"]["targets"], 1))[:, 0]
    selected = labels[indices].masked_fill_(indices < 0, IGNORE)
    offset = int(shift and not batch["meta"].get("has_shifted_labels"))
    return LabeledPositions((indices - offset).clamp_(min=0), selected)


def sum_log_probs(batch: Batch, logits: Tensor, field: str = "text") -> Tensor:
    """Return the log-probability of each sequence's labeled tokens, without waiting for the device.

    Args:
        batch: A padded or packed batch, in any format, whose ``field`` has the labels of ``CausalLM``.
        logits: The model's output, [rows, width, vocabulary]. Or [N, vocabulary], if it was computed only at
            the indices of ``select_labels(batch, field, shift=True)``.
        field: The text field.

    Returns:
        At least float32, [S]: one sum for each entry of ``batch["index"]``. For preference pairs,
        ``.view(-1, 2).unbind(1)`` gives the chosen and the rejected sums.

    Raises:
        ValueError: ``field`` has no labels, or ``logits`` has another shape.
    """
    if "labels" not in batch[field]:
        raise ValueError(f"`batch[{field!r}]` must have labels, got none. Set augment=[CausalLM()].")
    indices, labels = select_labels(batch, field, shift=True)
    shape = batch[field]["labels"].shape
    if logits.shape[:-1] not in (shape, labels.shape):
        raise ValueError(
            f"`logits` must have the shape {list(shape)} or {list(labels.shape)}, followed by the vocabulary "
            f"size, got {list(logits.shape)}."
        )
    if logits.ndim == 3:
        logits = logits.flatten(0, 1).index_select(0, indices)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_probs = -F.cross_entropy(logits, labels, reduction="none")
    segment_ids = batch["meta"]["segment_ids"] if is_packed(batch["meta"], field) else None
    segments = indices // shape[1] if segment_ids is None else segment_ids.flatten()[indices]
    return log_probs.new_zeros(len(batch["index"])).index_add(0, segments, log_probs)


def shift_labels(batch: Batch) -> Batch:
    """Return a shallow copy of ``batch`` in which each label is at the position that predicts it."""
    shifted = {
        name: batch[name] | {"labels": F.pad(batch[name]["labels"][:, 1:], (0, 1), value=IGNORE)}
        for name in batch["meta"]["lengths"]
        if isinstance(batch[name], dict) and "labels" in batch[name]
    }
    return batch | shifted | {"meta": batch["meta"] | {"has_shifted_labels": True}}
