"""Assign samples to batches so that no two rows of a batch share a value.

Sorting the samples by value and distributing them round-robin separates equal values exactly if each sample
has one value. With several, swaps between batches resolve the remaining conflicts.
"""

from collections.abc import Sequence
from itertools import count
from typing import Final

import numpy as np
from numpy.typing import NDArray

from lit_seq.core.types import Ints
from lit_seq.ops.hashing import fold_in

type _Mask = NDArray[np.bool_]

NO_VALUE: Final = -1
"""The hash and the id of a missing value, which equals no other."""

_MAX_STALLED_ROUNDS: Final = 64
_EMPTY_SLOT: Final = -1
_VALUE_BITS: Final = 34


def assign_value_ids(corpora: Sequence[Ints]) -> Ints:
    """Replace the hashes [examples, columns] of ``corpora`` with consecutive ids, and concatenate them.

    A value that an example has in several columns keeps its id in one of them.
    """
    hashes = np.sort(np.concatenate(corpora), axis=1)
    ids = np.unique(hashes, return_inverse=True)[1].reshape(hashes.shape)
    ids[:, 1:][hashes[:, 1:] == hashes[:, :-1]] = NO_VALUE
    ids[hashes == NO_VALUE] = NO_VALUE
    return ids


def find_assignment(values: Ints, min_batch_count: int, key: Ints) -> tuple[int, Ints]:
    """Return a small batch count for which `assign_batches` succeeds, and its result."""
    batch_count = max(min_batch_count, int(np.bincount(values[values != NO_VALUE]).max(initial=0)))
    while (order := assign_batches(values, batch_count, key)) is None:
        batch_count = min(batch_count + 1 + batch_count // 32, len(values))
    return batch_count, order


def assign_batches(values: Ints, batch_count: int, key: Ints) -> Ints | None:
    """Divide samples into ``batch_count`` random batches, whose sizes differ by at most 1.

    Args:
        values: [samples, columns]: value ids or `NO_VALUE`. The ids of a sample are distinct.
        batch_count: At most the number of samples.
        key: [1]: the shuffle key.

    Returns:
        The sample indices, batch by batch with the larger batches first. None if conflicts remain.
    """
    samples = np.arange(len(values))
    frequencies = np.bincount(values.ravel() + 1)[values + 1] * (values != NO_VALUE)
    if frequencies.max() > batch_count:
        return None
    # A sample is grouped by its most frequent value, which is the hardest to separate by swaps.
    groups = np.where(frequencies == frequencies.max(axis=1, keepdims=True), values, NO_VALUE).max(axis=1)
    groups = np.where(groups == NO_VALUE, ~samples, groups)
    order = np.argsort(fold_in(fold_in(key, 0), samples))
    order = order[np.argsort(fold_in(fold_in(key, 1), groups[order]), kind="stable")]
    order = np.pad(order, (0, -len(order) % batch_count), constant_values=_EMPTY_SLOT)
    slots = order.reshape(-1, batch_count).T.copy()
    if values.shape[1] > 1 and not _resolve_conflicts(slots, values, fold_in(key, 2)):
        return None
    # Adjacent batches have almost the same values, so they must not be loaded in this order.
    slots = slots[np.lexsort((fold_in(fold_in(key, 3), np.arange(batch_count)), slots[:, -1] == _EMPTY_SLOT))]
    return slots[slots != _EMPTY_SLOT]


def _resolve_conflicts(slots: Ints, values: Ints, key: Ints) -> bool:
    """Swap samples in ``slots`` [batches, rows] in place, and return whether all conflicts are resolved."""
    values = np.pad(values, ((0, 1), (0, 0)), constant_values=NO_VALUE)  # the last row is `_EMPTY_SLOT`'s
    is_conflict, stalled_rounds = _flag_duplicates(values[slots]), 0
    for round_index in count():
        is_pending = is_conflict.any(axis=1)
        if not is_pending.any() or stalled_rounds == _MAX_STALLED_ROUNDS:
            break
        # The pairs of batches are disjoint, so their swaps are independent.
        round_key = fold_in(key, round_index)
        pairs = np.argsort(fold_in(round_key, np.arange(len(slots))))[: len(slots) // 2 * 2].reshape(-1, 2)
        pairs = np.where(is_pending[pairs[:, :1]], pairs, pairs[:, ::-1])
        first, second = pairs[is_pending[pairs[:, 0]]].T
        left, right = slots[first], slots[second]
        is_filled = right != _EMPTY_SLOT
        leaves, arrives = _select_many_swaps(
            values[left], values[right], is_conflict[first], is_filled, fold_in(round_key, -1)
        )
        is_stuck = ~leaves.any(axis=1)
        leaves[is_stuck], arrives[is_stuck] = _select_one_swap(
            values[left[is_stuck]],
            values[right[is_stuck]],
            is_conflict[first[is_stuck]],
            is_filled[is_stuck],
            fold_in(round_key, -2),
        )
        left[leaves], right[arrives] = right[arrives], left[leaves]
        slots[first], slots[second] = left, right
        changed = np.stack([first, second])[:, leaves.any(axis=1)].ravel()
        is_conflict[changed] = _flag_duplicates(values[slots[changed]])
        stalled_rounds = 0 if len(changed) else stalled_rounds + 1
    return not is_conflict.any()


def _select_many_swaps(
    left: Ints, right: Ints, is_conflict: _Mask, is_filled: _Mask, key: Ints
) -> tuple[_Mask, _Mask]:
    """Select conflicting rows of ``left`` and equally many of ``right`` that share no value with the other.

    Args:
        left: [pairs, rows, columns]: the values of each pair's first batch.
        right: Those of the second batch.
        is_conflict: [pairs, rows]: the rows of ``left`` that repeat a value.
        is_filled: [pairs, rows]: the slots of ``right`` that contain a sample.
        key: [1]: the random key.

    Returns:
        The rows of ``left`` and the rows of ``right`` to swap, as masks [pairs, rows].
    """
    # Only a random half may leave, because two conflicting rows must not leave together.
    leaves = is_conflict & (_sample_scores(is_conflict, key) < 0) & ~_flag_shared(left, right)
    leaves &= ~_flag_duplicates(np.where(leaves[..., None], left, NO_VALUE))
    arrives = is_filled & ~_flag_shared(right, left)
    counts = np.minimum(leaves.sum(axis=1), arrives.sum(axis=1))[:, None]
    return leaves & (leaves.cumsum(axis=1) <= counts), arrives & (arrives.cumsum(axis=1) <= counts)


def _select_one_swap(
    left: Ints, right: Ints, is_conflict: _Mask, is_filled: _Mask, key: Ints
) -> tuple[_Mask, _Mask]:
    """Select at most one row of each batch, as `_select_many_swaps` does. The two may share a value.

    This resolves conflicts if a frequent value, such as a class, is in almost every batch.
    """
    leaves = _choose_one(is_conflict, fold_in(key, 0))
    is_obstacle = _flag_shared(right, np.where(leaves[..., None], left, NO_VALUE))
    can_arrive = is_filled & (is_obstacle.sum(axis=1, keepdims=True) == is_obstacle)
    can_arrive &= ~_flag_shared(right, np.where(leaves[..., None], NO_VALUE, left))
    return leaves & can_arrive.any(axis=1, keepdims=True), _choose_one(can_arrive, fold_in(key, 1))


def _flag_shared(values: Ints, others: Ints) -> _Mask:
    """Return [batches, rows]: the rows of ``values`` with a value that the same batch of ``others`` has."""
    ordered = np.sort(_add_batch_index(others)[others != NO_VALUE])
    return np.asarray(_flag_members(_add_batch_index(values), ordered).any(axis=2))


def _flag_duplicates(values: Ints) -> _Mask:
    """Return [batches, rows]: the rows of ``values`` [batches, rows, columns] that repeat a batch's value."""
    keys = _add_batch_index(values)
    ordered = np.sort(keys[values != NO_VALUE])
    is_duplicate = _flag_members(keys, ordered[1:][ordered[1:] == ordered[:-1]])
    return np.asarray(is_duplicate.any(axis=2))


def _add_batch_index(values: Ints) -> Ints:
    """Return keys that are equal only for equal values in the same batch."""
    keys: Ints = values + (np.arange(len(values))[:, None, None] << _VALUE_BITS)
    return keys


def _choose_one(mask: _Mask, key: Ints) -> _Mask:
    """Return ``mask`` with all but one random true entry of each row cleared."""
    columns = np.where(mask, _sample_scores(mask, key), np.iinfo(np.int64).min).argmax(axis=1)
    chosen: _Mask = mask & (np.arange(mask.shape[1]) == columns[:, None])
    return chosen


def _sample_scores(mask: _Mask, key: Ints) -> Ints:
    return fold_in(key, np.arange(mask.size)).reshape(mask.shape)


def _flag_members(keys: Ints, ordered: Ints) -> _Mask:
    """Return `np.isin` of ``keys`` in the sorted ``ordered``, without sorting both arrays together."""
    is_member: _Mask = np.append(ordered, np.iinfo(np.int64).max)[np.searchsorted(ordered, keys)] == keys
    return is_member
