"""The file operations of the cache, which a subclass can direct to object storage."""

import os
import time
from collections.abc import Buffer, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lit_seq.core.atomic_directory import delete_directory
from lit_seq.core.atomic_file import open_atomic
from lit_seq.core.file_lock import wait_for_lock
from lit_seq.store.shard_readers import ShardReader, ShardTable, open_local_shards


class Storage:
    """A cache in the local or shared file system. It is thread-safe, and is pickled for Ray's workers.

    A cache has *files*, which are written once and read by range, and *entries*, which are directories of
    `save_arrays` and are always opened locally. Names are relative to its root, such as ``stores/KEY``.

    Attributes:
        is_remote: Whether each read is a request, so that a scan of a store is slow.
        directory: The local directory of the entries, the cached hashes and temporary files.
    """

    is_remote = False

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def read(
        self,
        name: str,
        start: int = 0,
        stop: int | None = None,
        is_valid: Callable[[bytes], bool] | None = None,
    ) -> bytes:
        """Return the bytes from ``start`` to ``stop`` of the file ``name``, or raise `FileNotFoundError`.

        A remote storage repeats the request while ``is_valid`` rejects the reply.
        """
        with (self.directory / name).open("rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def write(self, name: str, buffers: Iterable[Buffer], *, sync: bool = True) -> None:
        """Create or replace the file ``name`` atomically.

        A power failure may remove it, or without ``sync`` damage it.
        """
        with open_atomic(self.directory / name, sync="content" if sync else "none") as file:
            file.writelines(buffers)
            file.flush()
            # Backdate the file, so that even a write within the current clock tick changes its signature.
            os.utime(file.fileno(), (time.time() - 5,) * 2)

    def delete(self, name: str) -> None:
        """Delete the file ``name`` if it exists."""
        (self.directory / name).unlink(missing_ok=True)

    def measure_files(self, prefix: str) -> dict[str, int]:
        """Return the size of each file under ``prefix`` by name."""
        sizes = {}
        for path in filter(Path.is_file, (self.directory / prefix).rglob("*")):
            with suppress(FileNotFoundError):  # another process has removed it
                sizes[path.relative_to(self.directory).as_posix()] = path.stat().st_size
        return sizes

    def get_signature(self, name: str) -> list[int]:
        """Return the size of the file ``name``, then values that an edit changes.

        Raises:
            FileNotFoundError: It does not exist.
        """
        stat = os.stat(f"{self.directory}/{name}")  # noqa: PTH116 (a Path costs more than the system call)
        return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]

    def fetch_entry(self, name: str) -> Path:
        """Return the local directory of the entry ``name``, which exists if the entry does."""
        return self.directory / name

    def publish_entry(self, name: str) -> None:
        """Make the entry ``name``, which has been committed to `directory`, available to other machines."""

    def delete_entry(self, name: str) -> None:
        """Delete the entry ``name`` if it exists."""
        delete_directory(self.directory / name)

    @contextmanager
    def lock(self, name: str, *, wait: bool = True) -> Iterator[bool]:
        """Hold the advisory lock ``name``. Without ``wait``, yield False if another process has it.

        Locks only avoid duplicate work. The block must be correct without mutual exclusion.
        """
        path = self.directory / "locks" / f"{name}.lock"
        with wait_for_lock(path, wait=wait) as is_held:
            yield is_held
            if is_held:  # the work is done, so later processes do not need the file
                with suppress(OSError):
                    path.unlink()

    def open_shards(self, table: ShardTable, entry: Path, *, verify: bool = False) -> ShardReader:
        """Return a reader of the shards in ``table``, which belong to the store in the directory ``entry``.

        Raises:
            DamagedError: A shard is missing or corrupt. Only with ``verify`` are unmodified ones read.
        """
        return open_local_shards(self, table, entry, verify=verify)
