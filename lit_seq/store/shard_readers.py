"""Read byte ranges from any number of shards, without keeping a file descriptor for each."""

import ctypes
import json
import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.atomic_file import write_memo
from lit_seq.core.types import Ints
from lit_seq.store.readahead import ReadAhead
from lit_seq.store.shard import count_blocks, verify_shard

if TYPE_CHECKING:
    from lit_seq.store.storage import Storage

SIGNATURES_FILE: Final = "verified-shards.json"
MAX_MAPPED_SHARDS = 40_000
"""The limit for all stores of a process. By default, Linux allows a process 65,530 memory maps."""

_MAP_FIXED: Final = 0x10  # on Linux, macOS and the BSDs
_mapped_readers: "weakref.WeakSet[MappedShardReader]" = weakref.WeakSet()


@dataclass(frozen=True)
class ShardTable:
    """The shards of a store.

    Attributes:
        names: The name of each shard in the `Storage`.
        sizes: [shards]: the number of bytes before its checksums.
        checksums: [blocks]: the checksums of all shards, in order.
    """

    names: Sequence[str]
    sizes: Ints
    checksums: NDArray[np.uint32]

    @cached_property
    def block_starts(self) -> Ints:
        """[shards + 1]: the index in ``checksums`` of each shard's first block."""
        return np.append(0, np.cumsum(count_blocks(self.sizes)))


class ShardReader(Protocol):
    """A thread-safe reader. Range ``i`` is the bytes from ``starts[i]`` to ``stops[i]`` of ``shards[i]``."""

    def read(self, shards: Ints, starts: Ints, stops: Ints) -> NDArray[np.uint8]:
        """Return the concatenation of the ranges."""

    def prefetch(self, shards: Ints, starts: Ints, stops: Ints) -> None:
        """Start loading ranges that `read` will request."""


class MappedShardReader:
    """A `ShardReader` that maps all shards into one address range, so that one call copies from any of them.

    Attributes:
        shard_count: The number of memory maps that it uses.
        memory: The bytes of the address range.
        addresses: [shards + 1]: the offset of each shard in ``memory``.
    """

    def __init__(self, directory: Path, table: ShardTable) -> None:
        self.shard_count = len(table.names)
        self.addresses = np.append(0, np.cumsum(-(-table.sizes // mmap.PAGESIZE) * mmap.PAGESIZE))
        # This reserves the range. Python unmaps all of it, and so the shards, once nothing references it.
        self._mapping = mmap.mmap(-1, int(self.addresses[-1]), mmap.MAP_PRIVATE, mmap.PROT_READ)
        self._buffer = pa.py_buffer(self._mapping)
        self.memory = np.frombuffer(self._mapping, np.uint8)
        addresses = (self.addresses[:-1] + self._buffer.address).tolist()
        libc = ctypes.CDLL(None, use_errno=True)  # Python's `mmap` cannot choose an address
        libc.mmap.restype = ctypes.c_void_p
        libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
        for name, size, address in zip(table.names, table.sizes.tolist(), addresses, strict=True):
            descriptor = os.open(path := f"{directory}/{name}", os.O_RDONLY)
            result = libc.mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0)
            os.close(descriptor)
            if result != address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
        _mapped_readers.add(self)

    def read(self, shards: Ints, starts: Ints, stops: Ints) -> NDArray[np.uint8]:
        """Return the concatenation of the ranges."""
        # Each range is an item of a binary array, which Arrow copies with one memcpy. The items between the
        # ranges are never read, and Arrow only estimates the size of its output from the outer offsets.
        offsets = np.zeros(2 * len(shards) + 2, np.int64)
        addresses = self.addresses.take(shards)
        offsets[1:-1:2], offsets[2::2] = addresses + starts, addresses + stops
        byte_count = int((stops - starts).sum())
        if not byte_count:
            return np.zeros(0, np.uint8)
        offsets[-1] = min(3 * byte_count, self._buffer.size)
        items = pa.Array.from_buffers(
            pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), self._buffer]
        )
        copied = pc.take(items, np.arange(1, len(offsets) - 1, 2), boundscheck=False)
        return np.frombuffer(copied.buffers()[2], np.uint8, byte_count)

    def prefetch(self, shards: Ints, starts: Ints, stops: Ints) -> None:
        """Start reading the ranges from the disk, unless they are in the page cache."""
        addresses = self.addresses.take(shards)
        self.read_ahead.request(addresses + starts, addresses + stops)

    def view_array(
        self, shard: int, position: int, dtype: np.dtype[Any], shape: Sequence[int]
    ) -> NDArray[Any]:
        """Return the read-only array at the byte ``position`` of ``shard``, without a copy."""
        return np.ndarray(shape, dtype, self._mapping, int(self.addresses[shard]) + position)

    @cached_property
    def read_ahead(self) -> ReadAhead:
        """The prefetcher of ``memory``."""
        return ReadAhead(self._mapping)


class UnmappedShardReader:
    """A `ShardReader` that opens a shard for each range, for more shards than a process can map."""

    def __init__(self, directory: Path, table: ShardTable) -> None:
        self._paths = [f"{directory}/{name}" for name in table.names]

    def read(self, shards: Ints, starts: Ints, stops: Ints) -> NDArray[np.uint8]:
        """Return the concatenation of the ranges."""
        data = bytearray()
        for shard, start, stop in zip(shards.tolist(), starts.tolist(), stops.tolist(), strict=True):
            descriptor = os.open(self._paths[shard], os.O_RDONLY)
            try:
                data += os.pread(descriptor, stop - start, start)
            finally:
                os.close(descriptor)
        return np.frombuffer(data, np.uint8, int((stops - starts).sum()))

    def prefetch(self, shards: Ints, starts: Ints, stops: Ints) -> None:
        """Do nothing."""


def open_local_shards(storage: "Storage", table: ShardTable, entry: Path, *, verify: bool) -> ShardReader:
    """Return a reader of the shards in ``storage.directory``. `Storage.open_shards` has the arguments."""
    verified = {}
    if not verify:
        with suppress(OSError, ValueError, TypeError):
            verified = dict(json.loads((entry / SIGNATURES_FILE).read_bytes()))
    signatures = {
        name: verify_shard(storage, name, size, verified.get(name))
        for name, size in zip(table.names, table.sizes.tolist(), strict=True)
    }
    if signatures != verified:
        write_memo(entry / SIGNATURES_FILE, signatures)
    can_map = len(table.names) + sum(each.shard_count for each in _mapped_readers) <= MAX_MAPPED_SHARDS
    return (MappedShardReader if can_map else UnmappedShardReader)(storage.directory, table)
