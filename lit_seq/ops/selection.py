"""Sample an exact number of positions from random bits, and mask or randomize the tokens of a tensor.

All arithmetic is on integers and no shape depends on the data, so devices agree and never synchronize.
"""

from collections.abc import Sequence
from math import prod
from typing import Final

import numpy as np
import torch
from torch import Tensor

from lit_seq.core.validation import is_integer
from lit_seq.ops import random_bits
from lit_seq.ops.random_bits import IdRange, generate_bits, sample_below, take_flat, use_numpy_on_cpu

SORT_KEY_BITS: Final = 23
"""The number of low random bits that `sample_positions` uses."""
MAX_PACKED_WIDTH: Final = 2 ** ((62 - SORT_KEY_BITS) // 2)
"""The maximum width of a packed row whose sort keys fit in 63 bits."""


@use_numpy_on_cpu
def sort_rows(values: Tensor, /) -> Tensor:
    """Sort integer ``values`` along the last dimension. On a CPU, NumPy is 30 times as fast as torch."""
    return values.sort().values if isinstance(values, Tensor) else np.sort(values)


def _arange_like(reference: Tensor, start: int, stop: int, step: int = 1) -> Tensor:
    if isinstance(reference, Tensor):
        return torch.arange(start, stop, step, device=reference.device)
    return np.arange(start, stop, step, reference.dtype)


@use_numpy_on_cpu
def sample_positions(
    bits: Tensor, eligible: Tensor, counts: Tensor, starts: Tensor | None = None, /
) -> Tensor:
    """Sample exactly ``counts`` eligible positions of each segment, uniformly and without replacement.

    >>> eligible = torch.tensor([[True, True, False, True]])
    >>> sample_positions(torch.tensor([[5, 1, 0, 3]]), eligible, torch.tensor([2]))
    tensor([[False,  True, False,  True]])

    Args:
        bits: int64 [R, W], from `generate_bits`. The bits above `SORT_KEY_BITS` are free for other samples.
        eligible: bool [R, W].
        counts: int64 [R], or [R, W] with ``starts``; at most the segment's number of eligible positions.
        starts: int64 [R, W], the first column of each position's segment. If None, a row is one segment.

    Returns:
        bool [R, W], true at the sampled positions.

    Raises:
        ValueError: If ``starts`` is set and W exceeds `MAX_PACKED_WIDTH`.
    """
    width = bits.shape[-1]
    if starts is None:
        counts = counts[..., None]
    if starts is None and width <= 2 ** (31 - SORT_KEY_BITS) and not isinstance(bits, Tensor):
        bits = bits.astype(np.int32)  # The keys of a short row fit, and every pass reads half the bytes.
    sort_keys = bits | -(2**SORT_KEY_BITS)  # Negative, so that the 0 of an ineligible position sorts last.
    sort_keys *= eligible
    # The flat index, after sorting, of the last sampled key of each segment.
    last_index = counts + _arange_like(counts, -1, prod(bits.shape) - 1, width).reshape(*bits.shape[:-1], 1)
    if starts is not None:
        if width > MAX_PACKED_WIDTH:
            raise ValueError(f"A packed row must have at most {MAX_PACKED_WIDTH:,} tokens, got {width:,}.")
        # With `starts` as the major key, sorting leaves each segment in its columns.
        sort_keys += starts << (SORT_KEY_BITS + 1)
        last_index += starts
    # The column breaks ties, so keys are unique and their order is independent of the segment's offset.
    sort_keys *= width
    sort_keys += _arange_like(bits, 0, width)
    selected = sort_keys <= take_flat(sort_rows(sort_keys), last_index)
    selected &= counts > 0
    return selected


def _select_tokens(
    ids: Tensor,
    ratio: float | Sequence[float],
    mask: Tensor | None,
    protected: Sequence[int],
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """Return the mask of the selected tokens and their random bits, both in the shape of ``ids``."""
    low, high = random_bits.to_fixed_point_range("ratio", ratio)
    shape = list(ids.shape)
    if ids.ndim == 0 or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"`ids` must be integers with at least one dimension, got {ids.dtype} {shape}.")
    if mask is not None and (mask.dtype != torch.bool or mask.shape != ids.shape):
        raise ValueError(f"`mask` must be bool {shape}, got {mask.dtype} {list(mask.shape)}.")
    eligible = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
    for token_id in protected:
        eligible = eligible & (ids != token_id)
    if ids.numel() == 0:
        return eligible, ids.long()
    device = ids.device if generator is None else generator.device
    keys = torch.randint(-(2**63), 2**63 - 1, (*shape[:-1], 1), generator=generator, device=device)
    keys = keys.to(ids.device)
    ratios = low + sample_below(generate_bits(keys, -1), high - low + 1)
    counts = random_bits.scale_counts(eligible.sum(-1, keepdim=True), ratios, keys, False)
    bits = generate_bits(keys, torch.arange(shape[-1], device=ids.device))
    return sample_positions(bits, eligible, counts[..., 0]), bits


def _check_id(name: str, value: int, dtype: torch.dtype) -> None:
    if not is_integer(value):
        raise TypeError(f"`{name}` must be an integer, got {value!r}.")
    if not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
        raise ValueError(f"`{name}` must fit in {dtype}, got {value}. Convert `ids` to a wider dtype.")


def mask_tokens(
    ids: Tensor,
    mask_id: int,
    ratio: float | Sequence[float] = 0.15,
    *,
    mask: Tensor | None = None,
    protected: Sequence[int] = (),
    generator: torch.Generator | None = None,
) -> Tensor:
    """Replace ``ratio`` of the eligible tokens along the last dimension with ``mask_id``.

    The count of each row is exact. A fractional count is rounded stochastically.

    >>> mask_tokens(torch.tensor([2, 5, 6, 3, 1]), 4, ratio=1.0, protected=[1, 2, 3])
    tensor([2, 4, 4, 3, 1])

    Args:
        ids: Integers with at least one dimension.
        mask_id: The replacement id.
        ratio: A fraction in [0, 1], or a ``(low, high)`` range from which each row samples one.
        mask: bool in the shape of ``ids``, false on padding, which is never replaced.
        protected: Ids that are never replaced.
        generator: The random number generator; by default the global one.

    Returns:
        A new tensor with the shape and dtype of ``ids``.

    Raises:
        TypeError: If ``ids`` or ``mask_id`` is not integral, or ``ratio`` is not a number.
        ValueError: If ``ratio`` or ``mask_id`` is out of range, or ``mask`` has another shape or dtype.
    """
    selected, _ = _select_tokens(ids, ratio, mask, protected, generator)
    _check_id("mask_id", mask_id, ids.dtype)
    return ids.masked_fill(selected, mask_id)


def randomize_tokens(
    ids: Tensor,
    low: int,
    high: int,
    ratio: float | Sequence[float] = (0.1, 1.0),
    *,
    mask: Tensor | None = None,
    protected: Sequence[int] = (),
    generator: torch.Generator | None = None,
) -> Tensor:
    """Replace ``ratio`` of the eligible tokens along the last dimension with uniform ids in [low, high).

    Ids in ``protected`` are never sampled, and a replacement may equal the original. The other arguments,
    the result and the exceptions are those of `mask_tokens`.

    >>> randomize_tokens(torch.tensor([2, 9, 9, 3]), 2, 5, ratio=1.0, protected=[2, 3])
    tensor([2, 4, 4, 3])

    Raises:
        ValueError: If [low, high) contains no id outside ``protected``.
    """
    selected, bits = _select_tokens(ids, ratio, mask, protected, generator)
    _check_id("low", low, ids.dtype)
    _check_id("high - 1", high - 1, ids.dtype)
    return torch.where(selected, IdRange(low, high, protected).sample_ids(bits).to(ids.dtype), ids)
