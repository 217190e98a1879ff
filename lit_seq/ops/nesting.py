"""Distinguish containers from leaves, and flatten nested containers."""

from collections.abc import Iterable
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np

from lit_seq.core.lazy_imports import is_tensor
from lit_seq.core.types import Ints


def is_container(value: object) -> bool:
    """Return whether ``value`` is an iterable other than a string, bytes, or a 0-d array or tensor.

    >>> is_container([]), is_container(range(3)), is_container("ab"), is_container(b"ab")
    (True, True, False, False)
    """
    if isinstance(value, str | bytes | bytearray):
        return False
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def is_array(value: object) -> bool:
    """Return whether ``value`` is a tensor or a numeric NumPy array with at least one dimension."""
    is_numeric = is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")
    return is_numeric and is_container(value)


def flatten_levels(items: Iterable[Any], *, keep_arrays: bool = False) -> tuple[list[Any], list[Ints]]:
    """Flatten nested containers one level at a time, without a Python call per leaf.

    Only the first item of a level is tested for being a leaf. Call `check_leaves` to validate the others.

    Args:
        items: Containers nested to a uniform depth.
        keep_arrays: Whether a level that consists only of arrays counts as leaves.

    Returns:
        The leaves in order, and the container sizes of each level, outermost first.

    >>> flatten_levels([[1, 2], [3]])
    ([1, 2, 3], [array([2]), array([2, 1])])
    """
    if not is_container(items):
        raise TypeError(f"`items` must be a list or another iterable of rows, got {items!r}.")
    level = list(items)
    sizes = [np.array([len(level)])]
    while level and is_container(level[0]):
        if not (types := set(map(type, level))) <= {list, tuple}:
            if keep_arrays and ((len(types) == 1 and is_tensor(level[0])) or all(map(is_array, level))):
                break
            level = list(map(_to_child_list, level))
        sizes.append(np.fromiter(map(len, level), np.int64, len(level)))
        level = reduce(iadd, level, [])
    return level, sizes


def check_leaves(leaves: list[Any]) -> None:
    """Raise `ValueError` if ``leaves`` contains a container."""
    if not set(map(type, leaves)) <= {int, float, bool, str}:
        for container in filter(is_container, leaves):
            raise ValueError(f"`items` must have a uniform depth, got {container!r} and {leaves[0]!r}.")


def _to_child_list(item: Any) -> list[Any]:
    if not is_container(item):
        raise ValueError(f"`items` must have a uniform depth, got {item!r} among containers.")
    return list(item.tolist() if hasattr(item, "tolist") else item)
