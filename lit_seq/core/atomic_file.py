"""Write a file so that a crash at any time leaves either the old content or the new content."""

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from lit_seq.core.file_lock import try_lock_file
from lit_seq.core.validation import check_local_path

type Sync = Literal["none", "content", "all"]
"""What must survive a power failure once a file is written: with ``"all"``, its name too."""

_STALE_SECONDS = 3600
_MAX_ATTEMPTS = 100  # bounded, because some file systems deny every lock with EACCES


@contextmanager
def open_atomic(path: Path, *, overwrite: bool = True, sync: Sync = "all") -> Iterator[BinaryIO]:
    """Open a temporary file that is renamed to ``path`` when the block ends without an exception.

    Parent directories are created, and temporary files that killed writers of ``path`` left are deleted.

    Args:
        path: The destination.
        overwrite: Whether an existing file may be replaced.
        sync: What must be on the disk before the block ends.

    Raises:
        FileExistsError: ``overwrite`` is false and ``path`` exists, even if it appeared during the write.
        ValueError: ``path`` was made from a URL.
    """
    check_local_path("path", path)
    _check_writable(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    _delete_abandoned_files(path)
    temporary_path, file = _create_temporary_file(path)
    try:
        with file:
            yield file
            file.flush()
            if sync != "none":
                os.fsync(file.fileno())
            _commit_file(temporary_path, path, overwrite)
    finally:
        temporary_path.unlink(missing_ok=True)
    if sync == "all":
        _sync_directory(path.parent)


def write_memo(path: Path, value: object) -> None:
    """Write ``value`` as JSON to the cache file ``path``. A cache is optional, so `OSError` is ignored."""
    with suppress(OSError), open_atomic(path, sync="none") as file:
        file.write(json.dumps(value).encode())


def _check_writable(path: Path, overwrite: bool) -> None:
    if not overwrite and path.exists():
        raise FileExistsError(f"{path} exists. Pass overwrite=True to replace it.")


def _create_temporary_file(path: Path) -> tuple[Path, BinaryIO]:
    for attempts_left in reversed(range(_MAX_ATTEMPTS)):
        temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
        file = temporary_path.open("wb")
        if (try_lock_file(file) != "contended" and temporary_path.exists()) or not attempts_left:
            break
        file.close()  # another writer found it before it was locked, and deletes it
        temporary_path.unlink(missing_ok=True)
    return temporary_path, file


def _delete_abandoned_files(path: Path) -> None:
    prefix, names = f".{path.name}.", []
    with suppress(OSError):
        names = os.listdir(path.parent)  # noqa: PTH208 (`glob` would compile a pattern for each file)
    for name in names:
        if name.startswith(prefix) and name.removeprefix(prefix).endswith(".partial"):
            with suppress(OSError), (candidate := path.with_name(name)).open("rb") as file:
                if _is_abandoned(file):
                    candidate.unlink()


def _is_abandoned(file: BinaryIO) -> bool:
    result = try_lock_file(file, shared=True)
    if result == "unavailable":  # only age distinguishes a killed writer from a running one
        return time.time() - os.fstat(file.fileno()).st_mtime > _STALE_SECONDS
    return result == "acquired"


def _commit_file(temporary_path: Path, path: Path, overwrite: bool) -> None:
    if not overwrite:
        with suppress(OSError):  # the file exists, or the file system has no hard links
            os.link(temporary_path, path)  # unlike a rename, this fails if another process was first
            return
        _check_writable(path, overwrite)
    temporary_path.replace(path)


def _sync_directory(directory: Path) -> None:
    """Make a rename durable, because the caller may delete an older file next."""
    with suppress(OSError):  # not every file system can sync a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
