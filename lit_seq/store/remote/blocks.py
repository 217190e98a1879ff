"""Plan and keep the requests for blocks of shards. A block is named by its index in a `ShardTable`."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Final

import numpy as np
from numpy.typing import NDArray

from lit_seq.core.filesystems import CorruptReplyError
from lit_seq.core.types import Ints
from lit_seq.store.remote.range_requests import RangeRequest
from lit_seq.store.shard import BLOCK_BYTES, compute_checksums
from lit_seq.store.shard_readers import ShardTable

MAX_UNREAD_BYTES = 384 << 20
MAX_READ_BYTES = 64 << 20
"""Replies that have been read stay in memory, because counting targets and collating both read them."""
_MAX_REQUEST_BLOCKS: Final = 1024


def find_blocks(table: ShardTable, shards: Ints, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Return the sorted blocks that contain the byte ranges, and the order in which each is first needed."""
    first_blocks = starts // BLOCK_BYTES
    counts = np.where(starts < stops, (stops - 1) // BLOCK_BYTES + 1 - first_blocks, 0)
    shifts = table.block_starts[shards] + first_blocks + counts - counts.cumsum()
    return np.unique(np.arange(counts.sum()) + shifts.repeat(counts), return_index=True)


def plan_requests(table: ShardTable, blocks: Ints, priorities: Ints) -> dict[range, RangeRequest]:
    """Return a request for each run of the sorted ``blocks``, in the order of their lowest ``priorities``."""
    shards = np.searchsorted(table.block_starts, blocks, "right") - 1
    is_start = (np.diff(blocks, prepend=-2) != 1) | (np.diff(shards, prepend=-1) != 0)
    indices = np.flatnonzero(is_start | (blocks % _MAX_REQUEST_BLOCKS == 0))
    shards, first_blocks, counts = shards[indices], blocks[indices], np.diff(indices, append=len(blocks))
    starts = (first_blocks - table.block_starts[shards]) * BLOCK_BYTES
    stops = np.minimum(starts + counts * BLOCK_BYTES, table.sizes[shards])
    runs = np.stack([shards, first_blocks, first_blocks + counts, starts, stops], axis=1)
    return {
        range(first, last): RangeRequest(
            table.names[shard],
            start,
            stop,
            partial(_verify_blocks, stop - start, table.checksums[first:last]),
        )
        for shard, first, last, start, stop in runs[
            np.argsort(np.minimum.reduceat(priorities, indices))
        ].tolist()
    }


class RequestCache:
    """The requests by block, in bounded memory. The oldest are evicted, unread ones at a higher limit."""

    def __init__(self) -> None:
        self._requests: dict[int, tuple[range, RangeRequest]] = {}
        self._unread: OrderedDict[range, None] = OrderedDict()
        self._read: OrderedDict[range, None] = OrderedDict()
        self._read_block_count = 0

    def flag_missing(self, blocks: Sequence[int]) -> NDArray[np.bool_]:
        """Return whether each of ``blocks`` needs a request, because it has none or that has failed."""
        for block in blocks:
            if (
                (cached := self._requests.get(block))
                and (reply := cached[1].reply).done()
                and reply.exception()
            ):
                self._remove(cached[0])
        return np.array([block not in self._requests for block in blocks], bool)

    def add(self, blocks: range, request: RangeRequest) -> None:
        """Add the unread ``request`` for ``blocks``."""
        self._requests.update(dict.fromkeys(blocks, (blocks, request)))
        self._unread[blocks] = None

    def collect(self, blocks: Sequence[int], *, is_read: bool) -> dict[int, RangeRequest]:
        """Return the requests of ``blocks``, mark them as read or unread, and evict what exceeds a limit."""
        source, target = (self._unread, self._read) if is_read else (self._read, self._unread)
        requests = {}
        for block in blocks:
            run, requests[block] = self._requests[block]
            if run in source:
                target[run] = source.pop(run)
                self._read_block_count += len(run) if is_read else -len(run)
        while self._read_block_count * BLOCK_BYTES > MAX_READ_BYTES:
            self._remove(next(iter(self._read)))
        while (len(self._requests) - self._read_block_count) * BLOCK_BYTES > MAX_UNREAD_BYTES:
            self._remove(next(iter(self._unread)))
        return requests

    def _remove(self, blocks: range) -> None:
        self._read_block_count -= len(blocks) * (blocks in self._read)
        (self._read if blocks in self._read else self._unread).pop(blocks)
        for block in blocks:
            del self._requests[block]


def _verify_blocks(size: int, checksums: NDArray[np.uint32], data: bytes) -> None:
    if len(data) != size:
        raise CorruptReplyError(f"a range must have {size} bytes, got {len(data)}")
    if compute_checksums(data).tolist() != checksums.tolist():
        raise CorruptReplyError("a range does not match its checksum")
