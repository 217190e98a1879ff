"""Pad ragged lists and tensors to a rectangular shape."""

import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from math import prod
from operator import mul, sub
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.types import Device

from lit_seq.core.types import Ints
from lit_seq.core.validation import check_choice, check_integer
from lit_seq.ops.masks import Side, lengths_to_mask
from lit_seq.ops.nesting import check_leaves, flatten_levels, is_array
from lit_seq.ops.windows import concat_ranges

type Shape = Sequence[int | None]

_MAX_SCATTER_NUMEL = 512  # above this, one copy per item is faster than one index per element


def pad(
    items: Iterable[Any],
    fill: float = 0,
    *,
    side: Side = "right",
    shape: Shape = (),
    multiple: int = 1,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> Tensor:
    """Stack tensors or nested lists into one tensor, padding every dimension to its maximum size.

    Args:
        items: Tensors or NumPy arrays with equal ``ndim``, or numbers nested to a uniform depth. Gradients
            flow through tensors.
        fill: The padding value.
        side: The side to pad, in every dimension except the batch dimension.
        shape: Fixed sizes for the leading dimensions of the result, with None for the maximum size.
            ``(None, 4)`` fixes the length, and ``(8,)`` appends padding rows.
        multiple: Sizes that are not fixed, except the batch size, are rounded up to a multiple of this.
        dtype: By default the tensors' dtype, or ``int64`` for lists without floats or booleans. It is
            required if ``items`` is empty.
        device: By default the tensors' device.

    Raises:
        TypeError: A leaf is not numeric, or the dtypes differ and ``dtype`` is None.
        ValueError: The depths differ, ``shape`` is too small, or an integer dtype cannot represent a value.

    >>> pad([[1, 2], [3]]).tolist()
    [[1, 2], [3, 0]]
    >>> pad([torch.tensor([1, 2, 3]), torch.tensor([4])], side="left", shape=(None, 4)).tolist()
    [[0, 1, 2, 3], [0, 0, 0, 4]]
    """
    check_choice("side", side, ("left", "right"))
    leaves, sizes = flatten_levels(items, keep_arrays=True)
    if not sizes[0][0] and dtype is None:
        raise ValueError("`dtype` must be set if `items` is empty, got None.")
    if not (leaves and is_array(leaves[0])):
        values = _cast_exactly(_convert_scalars(leaves, dtype), dtype, "items").to(device)
        return _pad_by_scatter(values, sizes, _compute_shape(sizes, shape, multiple), fill, side)

    tensors = _convert_arrays(leaves, dtype)
    shapes = [tensor.shape for tensor in tensors]
    if len(ndims := set(map(len, shapes))) > 1:
        raise ValueError(f"`items` must have an equal number of dimensions, got {sorted(ndims)}.")
    extents = np.fromiter(chain.from_iterable(shapes), np.int64).reshape(len(shapes), -1)
    levels, trailing = [*sizes, extents[:, 0]], extents[:, 1:]
    widths = _compute_shape(levels, shape, multiple, trailing.max(0).tolist())
    # The backward pass of each per-item copy would process the entire batch.
    use_scatter = prod(widths[len(sizes) :]) <= _MAX_SCATTER_NUMEL or tensors[0].requires_grad
    if use_scatter and (trailing == widths[len(levels) :]).all():
        padded = _pad_by_scatter(torch.cat(tensors), levels, widths, fill, side)
    else:
        padded = _pad_by_copy(tensors, sizes, widths, fill, side)
    return padded.to(device)


def pad_with_mask(
    rows: Iterable[Any], fill: float = 0, *, min_width: int = 0, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Pad ``rows`` on the right to at least ``min_width``. ``fill`` and ``dtype`` are those of `pad`.

    Returns:
        The padded rows, [batch, width, ...], and a mask that is false at padding, [batch, width].

    >>> rows, mask = pad_with_mask([[1, 2], [4]], fill=9, min_width=4)
    >>> rows.tolist(), mask.int().tolist()
    ([[1, 2, 9, 9], [4, 9, 9, 9]], [[1, 1, 0, 0], [1, 0, 0, 0]])
    """
    check_integer("min_width", min_width, 0)
    rows = list(rows)
    lengths = list(map(len, rows))
    width = max([min_width, *lengths])
    padded = pad(rows, fill, shape=(None, width), dtype=dtype if rows else dtype or torch.int64)
    return padded, lengths_to_mask(torch.tensor(lengths, dtype=torch.int64), width).to(padded.device)


def pad_time_major(rows: Iterable[Any], fill: float = 0) -> tuple[Tensor, Tensor]:
    """Pad ``rows`` on the right with ``fill``, with time as the first dimension.

    Returns:
        The padded rows, [time, batch, ...], and their lengths, [batch], on the CPU as packing requires.

    >>> padded, lengths = pad_time_major([torch.tensor([1, 2, 3]), torch.tensor([4])])
    >>> padded.tolist(), lengths.tolist()
    ([[1, 4], [2, 0], [3, 0]], [3, 1])
    """
    rows = list(rows)
    lengths = torch.tensor(list(map(len, rows)), dtype=torch.int64, device="cpu")
    return pad(rows, fill).transpose(0, 1).contiguous(), lengths


def pad_lists(items: Iterable[Any], fill: Any = 0, *, shape: Shape = (), multiple: int = 1) -> list[Any]:
    """Pad like `pad`, but accept leaves of any type and return nested lists, each a distinct object.

    >>> pad_lists([[["a"], ["b", "c"]], [["d"]]], fill="")
    [[['a', ''], ['b', 'c']], [['d', ''], ['', '']]]
    """
    leaves, sizes = flatten_levels(items)
    check_leaves(leaves)
    widths = _compute_shape(sizes, shape, multiple)
    padded = np.empty(prod(widths), object)
    padded.fill(fill)
    padded[_compute_flat_indices(sizes, widths, "right")] = np.fromiter(leaves, object, len(leaves))
    return list(padded.reshape(widths).tolist())


def _compute_shape(sizes: list[Ints], shape: Shape, multiple: int, trailing: Sequence[int] = ()) -> list[int]:
    """Return the padded shape for the container ``sizes`` of each level and the ``trailing`` dimensions."""
    check_integer("multiple", multiple, 1)
    required = [*(int(level.max(initial=0)) for level in sizes), *trailing]
    if not required[len(sizes) - 1] and not trailing:  # without leaves, any greater depth is valid
        required += [0] * (max(len(shape), 2) - len(required))
    if len(shape) > len(required):
        raise ValueError(f"`shape` must have at most {len(required)} sizes for `items`, got {tuple(shape)}.")
    widths = [required[0], *(size + -size % multiple for size in required[1:])]
    for dim, fixed_size in enumerate(shape):
        if fixed_size is not None:
            if fixed_size < required[dim]:
                raise ValueError(f"`shape` must be at least {tuple(required)}, got {tuple(shape)}.")
            widths[dim] = fixed_size
    return widths


def _compute_flat_indices(sizes: list[Ints], widths: list[int], side: Side) -> Ints:
    """Return the index of each leaf in the flattened result."""
    indices = np.arange(sizes[0][0])
    for level, width in zip(sizes[1:], widths[1:], strict=False):
        indices = concat_ranges(indices * width + (width - level if side == "left" else 0), level)
    return indices


def _convert_scalars(leaves: list[Any], dtype: torch.dtype | None) -> Tensor:
    if not leaves or type(leaves[0]) is int:
        numbers = np.empty(len(leaves), np.int64)
        with suppress(struct.error, TypeError):
            # The fastest way to check that all leaves are Python integers, and to convert them.
            if type(sum(leaves)) is int:
                struct.Struct(f"{len(leaves)}q").pack_into(numbers.data, 0, *leaves)
                return torch.from_numpy(numbers)
    check_leaves(leaves)
    if isinstance(leaves[0], Tensor):
        return torch.stack(list(map(torch.as_tensor, leaves)))
    numbers = np.array(leaves)
    if not is_array(numbers):
        raise TypeError(f"`items` must contain numbers, got {numbers!r}. Use `pad_lists` for other types.")
    is_python_float = dtype is None and numbers.dtype == np.float64 and not isinstance(leaves[0], np.generic)
    return torch.from_numpy(numbers).to(torch.get_default_dtype() if is_python_float else None)


def _convert_arrays(arrays: list[Any], dtype: torch.dtype | None) -> list[Tensor]:
    """Convert ``arrays`` to tensors with a common dtype."""
    tensors = [array if isinstance(array, Tensor) else torch.from_numpy(array.copy()) for array in arrays]
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1 and dtype in (None, *dtypes):
        return tensors
    if dtype is None:
        dtypes = {tensor.dtype for tensor in tensors if tensor.numel()}  # torch.tensor([]) is a float
        if len(dtypes) > 1:
            raise TypeError(f"`items` must have one dtype, got {sorted(map(str, dtypes))}. Pass `dtype`.")
        dtype = next(iter(dtypes), tensors[0].dtype)
    return [_cast_exactly(tensor, dtype, "items") for tensor in tensors]


def _pad_by_scatter(values: Tensor, sizes: list[Ints], widths: list[int], fill: float, side: Side) -> Tensor:
    """Pad the concatenated leaves ``values`` with one indexed write."""
    padded = _create_filled(widths, fill, values)
    if values.numel() or values.requires_grad:
        indices = torch.from_numpy(_compute_flat_indices(sizes, widths, side)).to(values.device)
        padded.flatten(0, len(sizes) - 1).index_put_((indices,), values)
    return padded


def _pad_by_copy(
    items: list[Tensor], sizes: list[Ints], widths: list[int], fill: float, side: Side
) -> Tensor:
    """Pad with one copy for each tensor."""
    padded = _create_filled(widths, fill, items[0])
    item_stride, *strides_in_item = padded.stride()[len(sizes) - 1 :]
    item_shape = widths[len(sizes) :]
    for index, tensor in zip(_compute_flat_indices(sizes, widths, side).tolist(), items, strict=True):
        start = index * item_stride
        if side == "left":
            start += sum(map(mul, map(sub, item_shape, tensor.shape), strides_in_item))
        padded.as_strided(tensor.shape, strides_in_item, start).copy_(tensor)
    return padded


def _create_filled(shape: Sequence[int], fill: float, like: Tensor) -> Tensor:
    if fill not in (0, 1):
        _cast_exactly(torch.from_numpy(np.array([fill])), like.dtype, "fill")
    return like.new_full(shape, fill)


def _cast_exactly(values: Tensor, dtype: torch.dtype | None, name: str) -> Tensor:
    if dtype is None or dtype == values.dtype:
        return values
    cast = values.to(dtype)
    if not (dtype.is_floating_point or dtype.is_complex):
        changed = values[(cast.to(values.dtype) != values) | ((cast.double() < 0) != (values.double() < 0))]
        if len(changed):
            raise ValueError(f"`{name}` must fit {dtype}, got {changed[0].item()}. Choose another dtype.")
    return cast
