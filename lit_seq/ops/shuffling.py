"""Random orders. A function that receives a generator does not use torch's global generator."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap

import numpy as np
import torch
from torch import Tensor

from lit_seq.core.validation import check_integer
from lit_seq.ops.indexing import batch_ranges
from lit_seq.ops.windows import compute_offsets, count_windows, locate_in_groups


def derangement(n: int, generator: torch.Generator | None = None) -> Tensor:
    """Return a uniformly random permutation [n] without fixed points, on the device of ``generator``.

    Raises:
        ValueError: ``n`` is negative or 1, for which no derangement exists.

    >>> derangement(2).tolist()
    [1, 0]
    """
    if n < 0 or n == 1:
        raise ValueError(f"`n` must be 0 or at least 2, got {n}.")
    # Rejection sampling accepts with probability 1/e. Swapping fixed points would bias the distribution.
    while True:
        order = _sample_permutation(n, generator)
        if (order != torch.arange(n, device=order.device)).all():
            return order


def window_batches(
    sequences: Iterable[Tensor | Sequence[float]],
    width: int,
    batch_size: int,
    *,
    stride: int = 1,
    generator: torch.Generator | None = None,
) -> Iterator[Tensor]:
    """Return an iterator over shuffled batches [batch_size, width, ...] of all full sliding windows.

    Args:
        sequences: Each [length, ...]. No window spans two sequences.
        width: The length of a window.
        batch_size: The number of windows per batch. The last batch may have fewer.
        stride: The distance between the starts of consecutive windows.
        generator: Determines the order.

    >>> sorted(next(window_batches([[0, 1, 2, 3, 4], [5, 6]], width=3, batch_size=8)).tolist())
    [[0, 1, 2], [1, 2, 3], [2, 3, 4]]
    """
    check_integer("batch_size", batch_size, 1)
    rows = [row if isinstance(row, Tensor) else torch.tensor(row) for row in sequences if len(row) >= width]
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    offsets = compute_offsets(count_windows(lengths, width, stride))
    if not rows:
        return iter(())
    windows, row_starts = torch.cat(rows).unfold(0, width, 1).movedim(-1, 1), compute_offsets(lengths)
    order = _sample_permutation(int(offsets[-1]), generator).cpu().numpy()

    def gather_batch(start: int, stop: int) -> Tensor:
        row, window_index = locate_in_groups(offsets, order[start:stop])
        return windows[torch.from_numpy(row_starts[row] + window_index * stride).to(windows.device)]

    return starmap(gather_batch, batch_ranges(len(order), batch_size))


def _sample_permutation(n: int, generator: torch.Generator | None) -> Tensor:
    return torch.randperm(n, generator=generator, device=None if generator is None else generator.device)
