"""The order of an epoch's batches, with random access in constant time and memory."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from lit_seq.core.types import Ints
from lit_seq.ops.hashing import fold_in, top_bits
from lit_seq.ops.windows import concat_ranges

_MIN_BLOCK_SIZE, MAX_BLOCK_SIZE = 32, 4096  # in batches


class BlockPartition:
    """Divide an epoch into blocks, over which the items of each group are distributed evenly and in order.

    Args:
        counts: [groups]: the items of each group, such as the batches of each bucket.
        key: [1]: the shuffle key.
        block_count: The number of blocks.
    """

    def __init__(self, counts: Ints, key: Ints, block_count: int) -> None:
        self._block_count = block_count
        self._quotients, self._remainders = np.divmod(counts, block_count)  # avoids integer overflow
        # Without a random phase, groups with fewer items than there are blocks would all come last.
        self._phases = top_bits(fold_in(fold_in(key, -1), np.arange(len(counts))), 63) % block_count
        self._get_start = lru_cache(maxsize=256)(lambda block: int(self._count_before(block).sum()))

    def get_ranges(self, block: int) -> tuple[Ints, Ints]:
        """Return two arrays [groups]: the items of each group that precede ``block``, and those in it."""
        starts = self._count_before(block)
        return starts, self._count_before(block + 1) - starts

    def split_by_block(self, indices: Ints) -> Iterator[tuple[int, Ints]]:
        """Yield a block and the offsets in it for each run of the epoch ``indices`` that is in one block."""
        while len(indices):
            block = bisect_right(range(self._block_count), indices[0], key=self._get_start) - 1
            start, stop = self._get_start(block), self._get_start(block + 1)
            count = int(((indices < start) | (indices >= stop)).argmax()) or len(indices)
            yield block, indices[:count] - start
            indices = indices[count:]

    def _count_before(self, block: int) -> Ints:
        counts: Ints = (
            block * self._quotients + (block * self._remainders + self._phases) // self._block_count
        )
        return counts


class BatchOrder:
    """A random interleaving of the buckets' batches that preserves the order within each bucket.

    Only the block being read is shuffled.

    Args:
        batch_counts: [buckets]: the batches of each bucket.
        key: The shuffle key.
        pass_count: The maximum number of passes over a corpus in an epoch. Each pass gets a block, so that an
            oversampled corpus's short and long examples are consumed at the same rate.
    """

    def __init__(self, batch_counts: Ints, key: int, pass_count: int) -> None:
        self._key, total = np.array([key]), int(batch_counts.sum())
        block_count = max(-(-total // MAX_BLOCK_SIZE), min(pass_count, total // _MIN_BLOCK_SIZE))
        self._blocks = BlockPartition(batch_counts, self._key, block_count)
        self._get_block = lru_cache(maxsize=4)(self._shuffle_block)

    def locate_batches(self, indices: Ints) -> tuple[Ints, Ints]:
        """Return the bucket and the index within it for each of the epoch ``indices``."""
        parts = [
            self._get_block(block)[:, offsets] for block, offsets in self._blocks.split_by_block(indices)
        ]
        buckets, ordinals = np.concatenate([np.empty((2, 0), np.int64), *parts], axis=1)
        return buckets, ordinals

    def _shuffle_block(self, block: int) -> Ints:
        """Return [2, batches]: the bucket of each batch of ``block``, and its index in the bucket."""
        starts, counts = self._blocks.get_ranges(block)
        buckets = np.repeat(np.arange(len(counts)), counts)
        buckets = buckets[np.argsort(fold_in(fold_in(self._key, block), np.arange(len(buckets))))]
        ordinals = np.empty_like(buckets)
        ordinals[np.argsort(buckets, kind="stable")] = concat_ranges(starts, counts)
        return np.stack([buckets, ordinals])
