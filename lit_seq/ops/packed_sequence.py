"""Operations on torch's `PackedSequence`, whose rows are sorted by descending length."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lit_seq.ops.masks import to_non_negative_integers


def time_steps(packed: PackedSequence) -> Iterator[Tensor]:
    """Return an iterator over views of the data of ``packed``, one [batch_sizes[t], ...] per time step.

    Rows are in descending order of length. ``packed.sorted_indices`` gives their original indices.

    >>> packed = PackedSequence(torch.tensor([1, 5, 7, 2, 6, 3, 4]), torch.tensor([3, 2, 1, 1]))
    >>> [step.tolist() for step in time_steps(packed)]
    [[1, 5, 7], [2, 6], [3], [4]]
    """
    return iter(torch.split(packed.data, packed.batch_sizes.tolist()))


def step_sizes(lengths: Tensor | Sequence[int]) -> Tensor:
    """Convert descending ``lengths`` to the number of sequences at each time step. It is its own inverse.

    >>> step_sizes([4, 2, 1]).tolist(), step_sizes([3, 2, 1, 1]).tolist()
    ([3, 2, 1, 1], [4, 2, 1])
    """
    lengths = to_non_negative_integers(lengths, "lengths")
    if lengths.ndim != 1 or (lengths.diff() > 0).any():
        raise ValueError(f"`lengths` must be flat and in descending order, got {lengths}.")
    return len(lengths) - lengths.bincount().cumsum(0)[:-1]


def transpose_packed(packed: PackedSequence) -> PackedSequence:
    """Convert time-major ``packed`` data with step sizes to sequence-major data with lengths, or back.

    Sequences are in descending order of length, and the result has no ``sorted_indices``. To restore the
    original batch order after a round trip, use ``packed._replace(data=result.data)``.

    >>> packed = PackedSequence(torch.tensor([1, 5, 7, 2, 6, 3, 4]), torch.tensor([3, 2, 1, 1]))
    >>> by_sequence = transpose_packed(packed)
    >>> by_sequence.data.tolist(), by_sequence.batch_sizes.tolist()
    ([1, 2, 3, 4, 5, 6, 7], [4, 2, 1])
    """
    sizes = packed.batch_sizes
    lengths = step_sizes(sizes)
    row_indices = torch.repeat_interleave(lengths)
    step_indices = (
        torch.arange(len(row_indices), device=row_indices.device) - (lengths.cumsum(0) - lengths)[row_indices]
    )
    source_indices = (sizes.cumsum(0) - sizes)[step_indices] + row_indices
    return PackedSequence(packed.data.index_select(0, source_indices.to(packed.data.device)), lengths)
