"""The `Storage` of a cache at a URL. It has the layout of a local cache."""

import hashlib
import json
import os
import socket
import zlib
from collections.abc import Buffer, Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, Final

import numpy as np

from lit_seq.core.atomic_directory import create_directory_once, delete_directory
from lit_seq.core.filesystems import CorruptReplyError
from lit_seq.core.hashing import hash_json
from lit_seq.core.parallel import map_requests
from lit_seq.core.remote_path import RemotePath
from lit_seq.store.arrays import MANIFEST, DamagedError, count_array_bytes, open_arrays
from lit_seq.store.remote.blocks import plan_requests
from lit_seq.store.remote.leases import hold_lease
from lit_seq.store.remote.local_cache import LocalCache
from lit_seq.store.remote.reader import RemoteShardReader
from lit_seq.store.shard_readers import ShardReader, ShardTable
from lit_seq.store.storage import Storage

_PUBLISHED_FILE: Final = "published.json"


class RemoteStorage(Storage):
    """A cache under ``root``. Files are written directly to it, and entries are copied in both directions.

    Args:
        root: Any URL that fsspec opens.
        local_root: The node's directory for the copies of all remote caches.
        local_size: The limit in bytes on the entries and shards in ``local_root``.
    """

    is_remote = True

    def __init__(self, root: RemotePath, local_root: Path, local_size: int | None) -> None:
        super().__init__(local_root / hash_json(root.url.rstrip("/"))[:32])
        self.root = root
        self._local_cache = LocalCache(self.directory, local_size)

    def read(
        self,
        name: str,
        start: int = 0,
        stop: int | None = None,
        is_valid: Callable[[bytes], bool] | None = None,
    ) -> bytes:
        def verify(data: bytes) -> None:
            if is_valid and not is_valid(data):
                raise CorruptReplyError("a range does not match its checksum")

        return (self.root / name).read_range(start, stop, verify)

    def write(self, name: str, buffers: Iterable[Buffer], *, sync: bool = True) -> None:
        (self.root / name).write_bytes(b"".join(buffers))

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (self.root / name).unlink()
        super().delete(name)

    def measure_files(self, prefix: str) -> dict[str, int]:
        def find_sizes(filesystem: Any, root: str) -> dict[str, int]:
            files = filesystem.find(root, detail=True)
            return {prefix + path.removeprefix(root): info["size"] for path, info in files.items()}

        return (self.root / prefix).call(find_sizes)

    def read_manifest(self, name: str) -> bytes:
        """Return the verified manifest of the remote entry ``name``, or raise `FileNotFoundError`."""
        return (self.root / name / MANIFEST).read_range(0, None, _verify_manifest)

    def get_signature(self, name: str) -> list[int]:
        if not (stat := (self.root / name).stat()):
            raise FileNotFoundError(f"{self.root / name} does not exist.")
        return [stat["size"], zlib.crc32(str(stat.get("ETag", stat.get("etag"))).encode())]

    def fetch_entry(self, name: str) -> Path:
        """Return the local directory of the entry ``name``, after making it equal to the remote one.

        Raises:
            OSError: The entry cannot be fetched, or the replies are corrupt despite retries.
        """
        directory = self.directory / name
        was_published = (directory / _PUBLISHED_FILE).exists()
        try:
            content = self.read_manifest(name)
        except FileNotFoundError:
            if was_published:  # and deleted since, perhaps with its shards
                delete_directory(directory)
            elif _is_intact(directory):  # its builder was killed, or is still uploading
                with suppress(PermissionError):
                    self.publish_entry(name)
            return directory

        def is_current() -> bool:
            return _is_intact(directory) and (directory / MANIFEST).read_bytes() == content

        if not is_current():
            with super().lock(f"fetch-{directory.name}"):
                if not is_current():
                    delete_directory(directory)
                    create_directory_once(directory, partial(self._download_entry, name, content))
        with suppress(OSError):
            os.utime(directory / MANIFEST)  # recently used entries are not evicted
        return directory

    def publish_entry(self, name: str) -> None:
        directory = self.directory / name
        self._local_cache.free_space(0)

        def upload(path: Path) -> None:
            (self.root / name / path.name).write_with(lambda fs, target: fs.put_file(str(path), target))

        map_requests(upload, list(directory.glob("*.bin")))
        upload(directory / MANIFEST)  # last, so that an entry is complete if it has one
        (directory / _PUBLISHED_FILE).touch()

    def delete_entry(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (self.root / name / MANIFEST).unlink()
        with suppress(FileNotFoundError):
            (self.root / name).call(lambda filesystem, path: filesystem.rm(path, recursive=True))
        self.delete_local_entry(name)

    def delete_local_entry(self, name: str) -> None:
        """Delete this node's copy of the entry ``name``."""
        super().delete_entry(name)

    @contextmanager
    def lock(self, name: str, *, wait: bool = True) -> Iterator[bool]:
        owner = hash_json([socket.gethostname(), str(self.directory)])
        with super().lock(name, wait=wait) as is_held:
            lease = (
                hold_lease(self.root / "locks" / name, owner, wait=wait) if is_held else nullcontext(False)
            )
            with lease as has_lease:
                yield has_lease

    def open_shards(self, table: ShardTable, entry: Path, *, verify: bool = False) -> ShardReader:
        if verify:
            map_requests(partial(self._verify_shard, table), range(len(table.names)))
        return RemoteShardReader(self.root, table, self._local_cache, entry)

    def _verify_shard(self, table: ShardTable, shard: int) -> None:
        """Raise `DamagedError` if ``shard`` is missing, or its replies are corrupt despite retries."""
        name, blocks = table.names[shard], np.arange(*table.block_starts[shard : shard + 2])
        try:
            for request in plan_requests(table, blocks, blocks).values():
                (self.root / name).read_range(request.start, request.stop, request.verify)
            self.read(name, int(table.sizes[shard]), is_valid=table.checksums[blocks].tobytes().__eq__)
        except (FileNotFoundError, CorruptReplyError) as error:
            raise DamagedError(str(error)) from None

    def _download_entry(self, name: str, manifest: bytes, directory: Path) -> None:
        arrays = json.loads(manifest)["arrays"]
        self._local_cache.free_space(len(manifest) + sum(map(count_array_bytes, arrays)))

        def download(index: int, filesystem: Any, path: str) -> None:
            filesystem.get_file(path, local_path := str(directory / f"{index}.bin"))
            with Path(local_path).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != arrays[index]["sha256"]:
                    raise CorruptReplyError("it does not match its checksum")

        map_requests(
            lambda index: (self.root / name / f"{index}.bin").call(partial(download, index)),
            range(len(arrays)),
        )
        (directory / MANIFEST).write_bytes(manifest)
        (directory / _PUBLISHED_FILE).touch()


def _verify_manifest(content: bytes) -> None:
    with suppress(ValueError, TypeError):
        manifest = dict(json.loads(content))
        if manifest.pop("sha256", None) == hash_json(manifest):
            return
    raise CorruptReplyError("it does not match its checksum")


def _is_intact(directory: Path) -> bool:
    try:
        open_arrays(directory)
    except (FileNotFoundError, DamagedError):
        return False
    return True
