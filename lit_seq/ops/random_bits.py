"""Convert keyed random bits to samples, with integer arithmetic that is bit-identical on every device."""

from collections.abc import Callable, Sequence
from functools import wraps
from numbers import Real
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from lit_seq.ops.hashing import fold_in, top_bits

RATIO_SCALE: Final = 10**9
"""The fixed-point value of a ratio of 1. The scale is decimal so that 0.29 of 100 is exactly 29."""


def to_fixed_point(name: str, ratio: object) -> int:
    """Return ``ratio`` times `RATIO_SCALE`, rounded. ``name`` identifies the argument in errors.

    Raises:
        TypeError: If ``ratio`` is not a real number.
        ValueError: If ``ratio`` is outside [0, 1].
    """
    if isinstance(ratio, bool) or not isinstance(ratio, Real):
        raise TypeError(f"`{name}` must be a number in [0, 1], got {ratio!r}.")
    if not 0 <= float(ratio) <= 1:
        raise ValueError(f"`{name}` must be in [0, 1], got {ratio!r}. Write 15% as 0.15.")
    return round(float(ratio) * RATIO_SCALE)


def to_fixed_point_range(name: str, ratio: object) -> tuple[int, int]:
    """Apply `to_fixed_point` to both bounds of a ``(low, high)`` range. A scalar ``ratio`` is both bounds.

    Raises:
        ValueError: If a sequence is not two ascending bounds.
    """
    if isinstance(ratio, str) or not isinstance(ratio, Sequence):
        return (to_fixed_point(name, ratio),) * 2
    bounds = [to_fixed_point(name, bound) for bound in ratio]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise ValueError(f"`{name}` must be a number or (low, high) with low <= high, got {ratio!r}.")
    return bounds[0], bounds[1]


def _can_use_numpy(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and not torch.compiler.is_compiling()


def use_numpy_on_cpu[**P](function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Decorate ``function`` to receive NumPy views of its tensors if its first argument is a CPU tensor.

    NumPy takes half of torch's time on the integers of one batch. ``function`` must accept both array types,
    since it receives tensors on other devices and under ``torch.compile``.
    """

    @wraps(function)
    def dispatch(*args: Any) -> Any:
        call: Any = function
        if type(args[0]) is np.ndarray or not _can_use_numpy(args[0]):
            return call(*args)
        return torch.from_numpy(call(*[arg.numpy() if isinstance(arg, Tensor) else arg for arg in args]))

    return dispatch  # type: ignore[return-value]


def compile_as_custom_op[**P](function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Decorate ``function`` so that ``torch.compile`` calls it as an opaque operator, without tracing it."""
    operator = torch.library.custom_op(f"lit_seq::{function.__name__.lstrip('_')}", function, mutates_args=())
    operator.register_fake(function)

    @wraps(function)
    def dispatch(*args: Any) -> Any:
        call: Any = operator if torch.compiler.is_compiling() else function
        return call(*args)

    return dispatch  # type: ignore[return-value]


# Inlined, the hash overflows a multiple of the loop index, and the C++ compiler then miscompiles the loop.
@compile_as_custom_op
def _fold_in_tensor(keys: Tensor, values: Tensor) -> Tensor:
    return fold_in(keys, values)


@use_numpy_on_cpu
def generate_bits(keys: Tensor, values: Tensor | int, /) -> Tensor:
    """Return ``fold_in(keys, values)``, 64 random bits per element, by the fastest path for the device."""
    return _fold_in_tensor(keys, values) if isinstance(values, Tensor) else fold_in(keys, values)


@use_numpy_on_cpu
def sample_below(bits: Tensor, bound: Tensor | int, /) -> Tensor:
    """Convert the top 32 of the int64 ``bits`` to uniform integers in [0, bound), for ``bound`` <= 2**31."""
    samples = top_bits(bits, 32)
    samples *= bound
    samples >>= 32
    return samples


@use_numpy_on_cpu
def scale_counts(totals: Tensor, ratio: Tensor | int, bits: Tensor, at_least_one: bool, /) -> Tensor:
    """Return ``totals`` times ``ratio``, rounded stochastically so that the mean is exact.

    Args:
        totals: int64 counts.
        ratio: Fixed-point ratios that broadcast to ``totals``.
        bits: Random bits for the rounding, in the shape of ``totals``.
        at_least_one: Whether a positive product is never rounded to 0.
    """
    products = totals * ratio
    counts = (products + sample_below(bits, RATIO_SCALE)) // RATIO_SCALE
    return counts + ((counts == 0) & (products > 0)) if at_least_one else counts


@use_numpy_on_cpu
def select_where(condition: Tensor, if_true: Tensor | int, if_false: Tensor | int, /) -> Tensor:
    """Compute ``torch.where`` on int64 without branches, which on a CPU is twice as fast on a random mask."""
    result = condition * (if_true - if_false)
    result += if_false
    return result


@use_numpy_on_cpu
def take_flat(table: Tensor, index: Tensor, /) -> Tensor:
    """Return ``table.flatten()[index]``. An index of -1 selects the last element."""
    return table.flatten()[index] if isinstance(table, Tensor) else table.take(index)


class Subset:
    """The elements at which the bool ``mask`` is true, for elementwise arithmetic on only those.

    On a CPU, where a data-dependent shape causes no synchronization, they are gathered into NumPy arrays.
    Elsewhere the arithmetic runs on the complete tensors. All tensors have the shape of ``mask``.

    >>> subset, values = Subset(torch.tensor([True, False, True])), torch.tensor([1, 2, 3])
    >>> subset.scatter(subset.gather(values) * 10, values)
    tensor([10,  2, 30])
    """

    def __init__(self, mask: Tensor) -> None:
        self._mask = mask
        self._indices = mask.numpy().ravel().nonzero()[0] if _can_use_numpy(mask) else None

    def gather(self, values: Tensor) -> Tensor:
        """Return the subset of ``values``, as an argument for functions that `use_numpy_on_cpu`."""
        return values if self._indices is None else values.numpy().take(self._indices)

    def scatter(self, values: Tensor, other: Tensor | int) -> Tensor:
        """Return a tensor with ``values``, computed from `gather`, at the subset and ``other`` elsewhere."""
        if self._indices is None:
            return torch.where(self._mask, values, other)
        result = np.empty(self._mask.shape, values.dtype)  # type: ignore[call-overload]
        result[...] = other.numpy() if isinstance(other, Tensor) else other
        result.ravel()[self._indices] = values
        return torch.from_numpy(result)


def group_into_ranges(ids: Sequence[int]) -> list[tuple[int, int]]:
    """Return the ascending half-open ranges that contain exactly ``ids``.

    >>> group_into_ranges([7, 0, 1, 2])
    [(0, 3), (7, 8)]
    """
    ranges: list[tuple[int, int]] = []
    for token_id in sorted(set(map(int, ids))):
        ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == token_id else token_id, token_id + 1))
    return ranges


class IdRange:
    """The ids in [low, high) that are not in ``excluded``. It has no tensors, so it works on any device.

    Raises:
        ValueError: If no id remains, or more than 2**31.
    """

    def __init__(self, low: int, high: int, excluded: Sequence[int] = ()) -> None:
        gaps = group_into_ranges([token_id for token_id in excluded if low <= token_id < high])
        self.size = int(high - low) - sum(stop - start for start, stop in gaps)
        if not 0 < self.size <= 2**31:
            raise ValueError(
                f"The id range [{low}, {high}) must contain 1 to 2**31 ids that are not special or"
                f" protected, got {max(self.size, 0)}."
            )
        # Special ids are usually at either end, where excluding them needs no pass over the samples.
        self.low = gaps.pop(0)[1] if gaps and gaps[0][0] == low else int(low)
        self.gaps = tuple(gap for gap in gaps if gap[1] != high)

    def sample_ids(self, bits: Tensor) -> Tensor:
        """Convert int64 random ``bits`` to uniformly distributed ids of the same shape.

        >>> IdRange(0, 6, excluded=[0, 2, 3]).sample_ids(torch.tensor([0, -(2**63), -1]))
        tensor([1, 4, 5])
        """
        return _sample_ids(bits, self.low, self.size, self.gaps)


@use_numpy_on_cpu
def _sample_ids(bits: Tensor, low: int, size: int, gaps: tuple[tuple[int, int], ...], /) -> Tensor:
    ids = sample_below(bits, size)
    ids += low
    for start, stop in gaps:
        ids += (ids >= start) * (stop - start)
    return ids
