"""The local copies of remote caches, within one size limit for all processes of a node."""

import fcntl
import os
import shutil
import time
from collections.abc import Buffer, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Final

from lit_seq.core.atomic_directory import delete_directory
from lit_seq.core.file_lock import try_lock, wait_for_lock
from lit_seq.core.filesystems import CorruptReplyError
from lit_seq.store.arrays import MANIFEST, read_manifest
from lit_seq.store.remote.range_requests import RangeRequest
from lit_seq.store.shard import CHECKSUM_DTYPE, SHARDS_DIR, count_blocks
from lit_seq.store.shard_readers import ShardReader, ShardTable
from lit_seq.store.storage import Storage

_ENTRY_DIRS: Final = ("stores", "codecs")
_PIN_FILE: Final = "in-use.lock"
_RESERVED_DISK_FRACTION: Final = 0.1
_MEMO_BYTES_PER_SHARD: Final = 128
_MIN_IDLE_SECONDS: Final = 600  # an entry is fetched some time before it is pinned


@dataclass(frozen=True)
class LocalCache:
    """The copies of one remote cache. Those of other caches are its siblings, and count towards ``size``.

    A shuffled epoch reads every shard evenly, so replacing one of its shards with another gains nothing.
    Space is taken from the stores that no process has open, oldest copy first.

    Attributes:
        directory: Has the layout of a cache.
        size: The limit in bytes on entries and shards. If None, a tenth of the disk stays free.
    """

    directory: Path
    size: int | None

    def pin_entry(self, entry: Path) -> BinaryIO:
        """Protect the store in the directory ``entry`` from eviction, until the returned file is closed."""
        file = (entry / _PIN_FILE).open("a+b")
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(file, fcntl.LOCK_SH)  # `_is_pinned` holds an exclusive lock only for an instant
        return file

    def answer_request(self, request: RangeRequest) -> bool:
        """Set the reply of ``request`` from a copy, and return whether there is an intact one."""
        path = f"{self.directory}/{request.name}"
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than the system call)
                request.verify(data := os.pread(file.fileno(), request.stop - request.start, request.start))
        except CorruptReplyError:
            Path(path).unlink(missing_ok=True)
            return False
        except OSError:
            return False
        request.reply.set_result(data)
        return True

    def open_shards(self, table: ShardTable, entry: Path) -> ShardReader:
        """Return a reader of the copies, or raise `DamagedError` unless all of them exist and are intact."""
        return Storage(self.directory).open_shards(table, entry)

    def copy_shards(
        self, table: ShardTable, shards: Iterable[int], download: Callable[[int], Iterable[Buffer]]
    ) -> None:
        """Write ``download(shard)`` for each of ``shards`` that has no copy, until one does not fit."""
        file_sizes = (table.sizes + count_blocks(table.sizes) * CHECKSUM_DTYPE.itemsize).tolist()
        # One process copies at a time, so none needs to reserve space.
        with wait_for_lock(self.directory.parent / "copy.lock"):
            usage = self._measure_usage()
            usage.free_space(0, evict_pinned=True)  # the limit may have been higher
            for shard in shards:
                if (self.directory / table.names[shard]).exists():
                    continue
                if not usage.free_space(file_sizes[shard] + _MEMO_BYTES_PER_SHARD * len(file_sizes)):
                    return
                Storage(self.directory).write(table.names[shard], download(shard))
                usage.shard_bytes += file_sizes[shard]

    def free_space(self, byte_count: int) -> None:
        """Evict what is needed to add an entry of ``byte_count`` bytes, even the shards of open stores."""
        self._measure_usage().free_space(byte_count, evict_pinned=True)

    def _measure_usage(self) -> "_Usage":
        self.directory.mkdir(parents=True, exist_ok=True)
        return _Usage(self.directory.parent, self.size)


class _Usage:
    """The bytes in the caches under ``root``, and their files in the order of eviction."""

    def __init__(self, root: Path, limit: int | None) -> None:
        self._root = root
        shards = _stat_files(root.glob(f"*/{SHARDS_DIR}/*/*"))
        self.shard_bytes = sum(stat.st_size for stat in shards.values())
        if limit is None:
            disk = shutil.disk_usage(root)
            limit = self._count_bytes() + disk.free - int(_RESERVED_DISK_FRACTION * disk.total)
        self._limit, self._shards = limit, shards
        self._pinned: set[Path] = set()
        self._idle_entries: list[Path] = []
        for manifest, stat in self._stat_entry_files(f"[!.]*/{MANIFEST}").items():
            if _is_pinned(entry := manifest.parent):
                with suppress(OSError, ValueError):
                    names = read_manifest(entry)["meta"]["shards"]
                    self._pinned.update(entry.parent.parent / name for name in names)
            elif time.time() - stat.st_mtime > _MIN_IDLE_SECONDS:
                self._idle_entries.append(entry)
        self._eviction_order = sorted(
            shards, key=lambda path: (path in self._pinned, shards[path].st_ctime_ns), reverse=True
        )

    def free_space(self, byte_count: int, *, evict_pinned: bool = False) -> bool:
        """Evict until ``byte_count`` more bytes fit, and return whether they do."""
        excess = self._count_bytes() + byte_count - self._limit
        while excess > 0:
            shard = self._eviction_order[-1] if self._eviction_order else None
            if self._idle_entries and (shard is None or shard in self._pinned):
                delete_directory(self._idle_entries.pop())
                excess = self._count_bytes() + byte_count - self._limit
            elif shard and (evict_pinned or shard not in self._pinned):
                self._eviction_order.pop().unlink(missing_ok=True)
                self.shard_bytes -= self._shards[shard].st_size
                excess -= self._shards[shard].st_size
            else:
                return False
        return True

    def _count_bytes(self) -> int:
        # Entries are few, and other processes add them without the lock.
        return self.shard_bytes + sum(stat.st_size for stat in self._stat_entry_files("**/*.*").values())

    def _stat_entry_files(self, pattern: str) -> dict[Path, os.stat_result]:
        return _stat_files(path for name in _ENTRY_DIRS for path in self._root.glob(f"*/{name}/{pattern}"))


def _stat_files(paths: Iterable[Path]) -> dict[Path, os.stat_result]:
    stats = {}
    for path in paths:
        with suppress(FileNotFoundError):  # another process has evicted it
            stats[path] = path.stat()
    return stats


def _is_pinned(entry: Path) -> bool:
    if not (entry / _PIN_FILE).exists():
        return False
    with try_lock(entry / _PIN_FILE) as result:
        return result != "acquired"
