"""Strided views of a chart, for span-based dynamic programming.

The views use the input's strides and storage offset, so they support any memory layout, and writes and
gradients propagate to the chart. Trailing dimensions are preserved.
"""

from collections.abc import Sequence

from torch import Tensor


def stripe(x: Tensor, n: int, w: int, offset: Sequence[int] = (0, 0), *, vertical: bool = False) -> Tensor:
    """Return a view [n, w, ...] whose entry ``(i, j)`` is ``x[r + i, c + i + j]``.

    Args:
        x: [rows, columns, ...].
        n: The number of positions along the diagonal.
        w: The number of entries at each position.
        offset: The first entry ``(r, c)``.
        vertical: Whether entry ``(i, j)`` is ``x[r + i + j, c + i]`` instead.

    Raises:
        ValueError: The stripe exceeds the bounds of ``x``.

    >>> import torch
    >>> x = torch.arange(25).view(5, 5)
    >>> stripe(x, 3, 2, (0, 1)).tolist(), stripe(x, 3, 2, (0, 1), vertical=True).tolist()
    ([[1, 2], [7, 8], [13, 14]], [[1, 6], [7, 12], [13, 18]])
    """
    if x.ndim < 2 or len(offset) != 2:
        raise ValueError(f"`x` must be at least 2-d and `offset` a pair, got {tuple(x.shape)} and {offset}.")
    (r, c), (rows, columns, *trailing) = offset, x.shape
    row_stride, column_stride, *strides = x.stride()
    height, width = (n + w - 1, n) if vertical else (n, n + w - 1)
    if min(n, w, r, c) < 0 or (n and w and (r + height > rows or c + width > columns)):
        raise ValueError(f"The stripe must be inside `x` {tuple(x.shape)}, got {n=}, {w=}, {offset=}.")
    view_strides = (row_stride + column_stride, row_stride if vertical else column_stride, *strides)
    start = x.storage_offset() + r * row_stride + c * column_stride
    return x.as_strided((n, w, *trailing), view_strides, start)


def diagonal_stripe(x: Tensor, offset: int = 1) -> Tensor:
    """Return a view [L - |d|, |d|, ...] of the split points of each span of width ``d = offset``.

    ``x`` has the shape [L, L, L, ...]. Entry ``(i, j)`` is ``x[i, i + d, i + j]`` for positive ``d``, and
    ``x[i - d, i, i + j]`` for negative ``d``.

    >>> import torch
    >>> diagonal_stripe(torch.arange(125).view(5, 5, 5), 2).tolist()
    [[10, 11], [41, 42], [72, 73]]
    """
    if x.ndim < 3 or len(set(x.shape[:3])) > 1:
        raise ValueError(f"`x` must have the shape (L, L, L, ...), got {tuple(x.shape)}.")
    width, (stride_0, stride_1, stride_2, *strides) = abs(offset), x.stride()
    if width > len(x):
        raise ValueError(f"`offset` must be from {-len(x)} to {len(x)}, got {offset}.")
    start = x.storage_offset() + width * (stride_1 if offset > 0 else stride_0)
    view_strides = (stride_0 + stride_1 + stride_2, stride_2, *strides)
    return x.as_strided((len(x) - width, width, *x.shape[3:]), view_strides, start)


def expanded_stripe(x: Tensor, n: int, w: int, start: int = 0) -> Tensor:
    """Return a view [n, w, ...] of ``x`` [rows, ...] whose entry ``(i, j)`` is ``x[start + i + j]``.

    The windows overlap in memory, so do not write to them.

    >>> import torch
    >>> expanded_stripe(torch.arange(8).view(4, 2), 2, 2, start=1).tolist()
    [[[2, 3], [4, 5]], [[4, 5], [6, 7]]]
    """
    if not x.ndim or min(n, w, start) < 0 or (n and w and start + n + w - 1 > len(x)):
        raise ValueError(f"The stripe must be inside `x` {tuple(x.shape)}, got {n=}, {w=}, {start=}.")
    storage_offset = x.storage_offset() + start * x.stride(0)
    return x.as_strided((n, w, *x.shape[1:]), (x.stride(0), *x.stride()), storage_offset)
