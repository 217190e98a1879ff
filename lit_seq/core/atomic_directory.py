"""Create and delete directories atomically, with concurrent writers and crashes at any time."""

import errno
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lit_seq.core.file_lock import try_lock, wait_for_lock

_STALE_SECONDS = 24 * 3600


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Create a hidden directory in ``parent``, and delete it after the block unless it was committed."""
    parent.mkdir(parents=True, exist_ok=True)
    remove_stale_directories(parent)
    directory = _create_hidden_path(parent)
    try:
        # The lock is taken before the directory exists, so a directory with a free lock has no owner.
        with try_lock(_get_lock_path(directory)):
            directory.mkdir()
            try:
                yield directory
            finally:
                shutil.rmtree(directory, ignore_errors=True)
    finally:
        with suppress(OSError):
            _get_lock_path(directory).unlink()


def commit_directory(staging_directory: Path, target: Path) -> None:
    """Rename a complete ``staging_directory`` to ``target``, unless another process has created that."""
    try:
        staging_directory.rename(target)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
            raise


def create_directory_once(target: Path, populate: Callable[[Path], None], force: bool = False) -> None:
    """Create ``target`` unless it exists. One process runs ``populate`` while the others wait.

    Without file locks, each process runs ``populate``, and the first to finish commits its directory.

    Args:
        target: The directory to create.
        populate: Writes the content into the staging directory that it receives.
        force: Whether to replace an existing ``target``. It is kept if ``populate`` raises.
    """
    if target.exists() and not force:
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with wait_for_lock(target.with_name(f".{target.name}.lock")):
        if force or not target.exists():
            with create_staging_directory(target.parent) as staging_directory:
                populate(staging_directory)
                if force:
                    delete_directory(target)
                commit_directory(staging_directory, target)


def delete_directory(directory: Path) -> None:
    """Delete a committed directory so that no reader sees part of it. Open memory maps stay valid."""
    hidden_path = _create_hidden_path(directory.parent)
    with suppress(FileNotFoundError):
        directory.rename(hidden_path)
    shutil.rmtree(hidden_path, ignore_errors=True)


def remove_stale_directories(parent: Path) -> None:
    """Delete the staging directories in ``parent`` whose processes have exited."""
    for directory in parent.glob(".*.part"):
        with suppress(OSError):
            # Only age is reliable without locks, or for another host, whose locks may be invisible.
            is_stale = _is_stale(directory)
            if is_stale or directory.name.startswith(f".{socket.gethostname()}+"):
                with try_lock(_get_lock_path(directory)) as result:
                    if result == "acquired" or (result == "unavailable" and is_stale):
                        shutil.rmtree(directory, ignore_errors=True)
                        _get_lock_path(directory).unlink(missing_ok=True)
    for lock_path in parent.glob(".*.part.lock"):
        with suppress(OSError):
            if not lock_path.with_suffix("").exists() and _is_stale(lock_path):
                lock_path.unlink()


def _create_hidden_path(parent: Path) -> Path:
    return parent / f".{socket.gethostname()}+{uuid.uuid4().hex}.part"


def _get_lock_path(directory: Path) -> Path:
    return directory.with_name(f"{directory.name}.lock")


def _is_stale(path: Path) -> bool:
    return all(time.time() - entry.stat().st_mtime > _STALE_SECONDS for entry in (path, *path.glob("*")))
