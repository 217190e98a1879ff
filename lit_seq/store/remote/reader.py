"""Read byte ranges of remote shards, each verified before it is returned."""

import os
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lit_seq.core.remote_path import RemotePath
from lit_seq.core.types import Ints
from lit_seq.store.arrays import DamagedError
from lit_seq.store.remote.blocks import RequestCache, find_blocks, plan_requests
from lit_seq.store.remote.local_cache import LocalCache
from lit_seq.store.remote.range_requests import RangeRequest, RangeRequestQueue
from lit_seq.store.shard import BLOCK_BYTES
from lit_seq.store.shard_readers import ShardReader, ShardTable

MAX_PREFETCHED_BYTES = 64 << 20
"""The limit for one call of `prefetch`. The ranges beyond it are requested when they are read."""

_readers: "weakref.WeakSet[RemoteShardReader]" = weakref.WeakSet()


class RemoteShardReader:
    """A `ShardReader` that requests the blocks which contain the ranges.

    After the first `prefetch`, a thread copies the shards that fit into ``local_cache``. Their blocks are
    then read from the disk. If all of them fit, a local reader takes over.

    Args:
        root: The cache that contains the shards.
        table: The shards.
        local_cache: The node's copies.
        entry: The local directory of the store's entry.
    """

    def __init__(self, root: RemotePath, table: ShardTable, local_cache: LocalCache, entry: Path) -> None:
        self._root, self._table, self._local_cache, self._entry = root, table, local_cache, entry
        self._local_reader: ShardReader | None = None
        self._has_started_copying: bool
        self._reset()
        weakref.finalize(self, local_cache.pin_entry(entry).close)
        _readers.add(self)

    def prefetch(self, shards: Ints, starts: Ints, stops: Ints) -> None:
        """Request the ranges, in order, without waiting for the replies."""
        if self._local_reader:
            self._local_reader.prefetch(shards, starts, stops)
            return
        count = np.searchsorted(np.cumsum(stops - starts), MAX_PREFETCHED_BYTES)
        requests = self._request_blocks(shards[:count], starts[:count], stops[:count], is_read=False)
        if not self._has_started_copying:
            self._has_started_copying = True
            arguments = weakref.ref(self), list(requests.values())
            threading.Thread(
                target=self._copy_shards, args=arguments, name="lit_seq-copy", daemon=True
            ).start()

    def read(self, shards: Ints, starts: Ints, stops: Ints) -> NDArray[np.uint8]:
        """Return the concatenation of the ranges.

        Raises:
            OSError: A shard is missing, or its replies are errors or corrupt despite retries.
        """
        if self._local_reader:
            return self._local_reader.read(shards, starts, stops)
        requests = self._request_blocks(shards, starts, stops, is_read=True)
        data = bytearray()
        first_blocks = self._table.block_starts[shards].tolist()
        for first_block, start, stop in zip(first_blocks, starts.tolist(), stops.tolist(), strict=True):
            while start < stop:
                request = requests[first_block + start // BLOCK_BYTES]
                data += memoryview(request.reply.result())[start - request.start : stop - request.start]
                start = request.stop
        return np.frombuffer(data, np.uint8)

    def _reset(self) -> None:
        self._lock, self._has_started_copying = threading.Lock(), False
        self._queue: RangeRequestQueue | None = None
        self._requests = RequestCache()

    def _request_blocks(
        self, shards: Ints, starts: Ints, stops: Ints, *, is_read: bool
    ) -> dict[int, RangeRequest]:
        """Return the request of each block of the ranges, and send those that are new."""
        blocks, first_uses = find_blocks(self._table, shards, starts, stops)
        with self._lock:
            is_missing = self._requests.flag_missing(blocks.tolist())
            planned = plan_requests(self._table, blocks[is_missing], first_uses[is_missing])
            unanswered = [each for each in planned.values() if not self._local_cache.answer_request(each)]
            self._queue = self._queue or RangeRequestQueue(self._root)
            self._queue.submit(unanswered, is_urgent=is_read)
            for run, request in planned.items():
                self._requests.add(run, request)
            return self._requests.collect(blocks.tolist(), is_read=is_read)

    @staticmethod
    def _copy_shards(reference: "weakref.ref[RemoteShardReader]", first_requests: list[RangeRequest]) -> None:
        """Copy shards for as long as the reader exists, and then give it a local reader if possible."""
        wait([request.reply for request in first_requests])  # the first batches have priority
        first_requests.clear()
        if (reader := reference()) is None:
            return
        root, table, local_cache, entry = reader._root, reader._table, reader._local_cache, reader._entry
        del reader
        shards = takewhile(lambda _: reference(), range(len(table.names)))
        # The copies are optional. Range reads report the errors of the bucket, and delete corrupt copies.
        with suppress(OSError, DamagedError):
            local_cache.copy_shards(table, shards, partial(_download_shard, RangeRequestQueue(root), table))
            local_reader = local_cache.open_shards(table, entry)
            if reader := reference():
                with reader._lock:
                    reader._local_reader, reader._requests = local_reader, RequestCache()


def _download_shard(queue: RangeRequestQueue, table: ShardTable, shard: int) -> Iterator[bytes]:
    """Yield the verified content of the file of ``shard``."""
    blocks = np.arange(*table.block_starts[shard : shard + 2])
    queue.submit(requests := list(plan_requests(table, blocks, blocks).values()))
    yield from (request.reply.result() for request in requests)
    yield table.checksums[blocks].tobytes()


def _reset_readers() -> None:
    """Forget the parent's requests in a forked child, which has none of the threads that answer them."""
    for reader in _readers:
        reader._reset()


os.register_at_fork(after_in_child=_reset_readers)
