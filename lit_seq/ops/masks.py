"""Convert between lengths and masks. A mask is boolean, and true at non-padding positions."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from lit_seq.core.validation import check_choice

type Side = Literal["left", "right"]


def to_non_negative_integers(values: Tensor | Sequence[int], name: str) -> Tensor:
    """Convert the argument ``name`` to an int64 tensor. Raise unless ``values`` are non-negative integers."""
    tensor = torch.as_tensor(values)
    if tensor.numel():
        if tensor.is_floating_point() or tensor.dtype == torch.bool:
            raise TypeError(f"`{name}` must contain integers, got {tensor.dtype}.")
        if (minimum := int(tensor.long().min())) < 0:
            raise ValueError(f"`{name}` must be non-negative, got {minimum}.")
    return tensor.long()


def lengths_to_mask(
    lengths: Tensor | Sequence[int], width: int | None = None, *, dtype: torch.dtype = torch.bool
) -> Tensor:
    """Return a mask [..., width] that is true at the positions below each length.

    Args:
        lengths: [...], non-negative integers.
        width: At least the maximum length, which is the default.
        dtype: The dtype of the mask.

    >>> lengths_to_mask([3, 1, 0], dtype=torch.int64).tolist()
    [[1, 1, 1], [1, 0, 0], [0, 0, 0]]
    """
    lengths = to_non_negative_integers(lengths, "lengths")
    max_length = int(lengths.max()) if lengths.numel() else 0
    if width is not None and width < max_length:
        raise ValueError(f"`width` must be at least the maximum length ({max_length}), got {width}.")
    positions = torch.arange(max_length if width is None else width, device=lengths.device)
    return (positions < lengths.unsqueeze(-1)).to(dtype)


def lengths_from_padding(ids: Tensor, pad_id: int, dim: int = -1, *, side: Side = "right") -> Tensor:
    """Return the length of each sequence without its padding. The result has no dimension ``dim``.

    Args:
        ids: The padded sequences.
        pad_id: The padding id. Occurrences inside a sequence count toward its length.
        dim: The sequence dimension.
        side: The side on which the sequences are padded.

    >>> lengths_from_padding(torch.tensor([[1, 4], [0, 0], [3, 0]]), pad_id=0, dim=0).tolist()
    [3, 1]
    """
    check_choice("side", side, ("left", "right"))
    is_token = (ids != pad_id).movedim(dim, -1)
    if not is_token.shape[-1]:
        return is_token.sum(-1)
    lengths = torch.arange(1, is_token.shape[-1] + 1, device=ids.device)
    return (is_token * (lengths if side == "right" else lengths.flip(0))).amax(-1)


def mask_renormalize(probs: Tensor, mask: Tensor) -> Tensor:
    """Set the masked probabilities to zero, and rescale each row to sum to 1.

    A row without remaining probability mass is all zeros. Masked values, including NaN, affect neither the
    result nor the gradient.

    Args:
        probs: [..., n], floating point.
        mask: Broadcastable to ``probs``, and true at the positions to keep.

    Raises:
        TypeError: ``mask`` is floating point, or ``probs`` is not.

    >>> mask_renormalize(torch.tensor([0.1, 0.6, 0.3]), torch.tensor([True, False, True]))
    tensor([0.2500, 0.0000, 0.7500])
    """
    if mask.is_floating_point():  # an additive mask is 0 on real tokens, the opposite of this one
        raise TypeError(f"`mask` must be boolean and true at the positions to keep, got {mask.dtype}.")
    if not probs.is_floating_point():
        raise TypeError(f"`probs` must be floating point, got {probs.dtype}.")
    # A sum in half precision would overflow.
    masked = torch.where(mask.bool(), probs, 0).to(torch.promote_types(probs.dtype, torch.float32))
    total = masked.sum(-1, keepdim=True)
    return (masked / torch.where(total == 0, 1, total)).to(probs.dtype)
