"""Ranges, chunks, shards and coordinates."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Literal

import torch
from torch import Tensor

from lit_seq.core.validation import check_choice, check_integer
from lit_seq.ops.masks import to_non_negative_integers

type Remainder = Literal["drop", "repeat", "uneven"]


def batch_ranges(n: int, size: int, *, drop_last: bool = False) -> Iterator[tuple[int, int]]:
    """Return an iterator over half-open ``(start, stop)`` ranges that cover ``n`` items.

    Args:
        n: The number of items.
        size: The number of items per range.
        drop_last: Whether to omit a last range that is shorter than ``size``.

    >>> list(batch_ranges(10, 4))
    [(0, 4), (4, 8), (8, 10)]
    """
    check_integer("n", n, 0)
    check_integer("size", size, 1)
    return ((start, min(start + size, n)) for start in range(0, n - n % size if drop_last else n, size))


def map_chunks(function: Callable[[Tensor], Tensor], x: Tensor, size: int) -> Tensor:
    """Apply ``function`` to chunks of ``size`` rows of ``x``, and concatenate the results along dim 0.

    If ``x`` has no rows, ``function`` is called once.

    >>> map_chunks(lambda chunk: 2 * chunk, torch.arange(5), 2).tolist()
    [0, 2, 4, 6, 8]
    """
    check_integer("size", size, 1)
    return torch.cat([function(chunk) for chunk in torch.split(x, size)])


def shard[T](items: Iterable[T], rank: int, world_size: int, *, remainder: Remainder) -> Iterator[T]:
    """Return a lazy iterator over the items at indices ``rank``, ``rank + world_size`` and so on.

    Args:
        items: The same iterable on every rank.
        rank: From 0 to ``world_size - 1``.
        world_size: The number of ranks.
        remainder: The policy for the last items if there are fewer than ``world_size``. ``"drop"`` omits them
            and ``"repeat"`` pads them with the first items, so all ranks get equal counts, for training.
            ``"uneven"`` yields each item exactly once, for evaluation.

    >>> [list(shard(range(10), 2, 4, remainder=policy)) for policy in ("drop", "repeat", "uneven")]
    [[2, 6], [2, 6, 0], [2, 6]]
    """
    if not 0 <= rank < world_size:
        raise ValueError(f"`rank` must be at least 0 and less than `world_size` ({world_size}), got {rank}.")
    check_choice("remainder", remainder, ("drop", "repeat", "uneven"))
    if remainder == "uneven":
        return islice(items, rank, None, world_size)
    return _shard_evenly(iter(items), rank, world_size, repeat=remainder == "repeat")


def _shard_evenly[T](stream: Iterator[T], rank: int, world_size: int, *, repeat: bool) -> Iterator[T]:
    first_round = current_round = list(islice(stream, world_size))
    while len(current_round) == world_size:
        yield current_round[rank]
        current_round = list(islice(stream, world_size))
    if repeat and current_round:
        excess = rank - len(current_round)
        yield current_round[rank] if excess < 0 else first_round[excess % len(first_round)]


def expand_index(index: Tensor, size: int) -> tuple[Tensor, ...]:
    """Return the coordinates of the elements that ``index`` [*S] selects from a tensor [*S, size].

    The result has one flat tensor per dimension of that tensor, in row-major order.

    >>> [axis.tolist() for axis in expand_index(torch.tensor([[2, 0, 1], [1, 1, 0]]), 3)]
    [[0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2], [2, 0, 1, 1, 1, 0]]
    """
    index = to_non_negative_integers(index, "index")
    if index.numel() and (max_index := int(index.max())) >= size:
        raise ValueError(f"`index` must be less than `size` ({size}), got {max_index}.")
    axes = [torch.arange(extent, device=index.device) for extent in index.shape]
    grids = torch.meshgrid(axes, indexing="ij") if axes else ()
    return (*(grid.flatten() for grid in grids), index.flatten())
