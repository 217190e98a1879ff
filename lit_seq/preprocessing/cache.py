"""The location of the cache, and how to load or build one of its entries."""

import errno
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

from lit_seq.core.atomic_directory import remove_stale_directories
from lit_seq.core.remote_path import AnyPath, check_no_credentials, parse_path
from lit_seq.core.validation import check_local_path, parse_byte_count
from lit_seq.store import DamagedError, Storage
from lit_seq.store.remote import RemoteStorage

STORES_DIR, ENCODERS_DIR, HASHES_DIR = "stores", "codecs", "hashes"

REMOTE_DIR: Final = "remote"
_WRITE_ERRNOS: Final = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def get_cache_dir(cache_dir: str | os.PathLike[str] | None = None) -> AnyPath:
    """Return ``cache_dir``, or else ``$LIT_SEQ_CACHE``, or else ``lit_seq`` in the user's cache directory."""
    storage = open_storage(cache_dir)
    return storage.root if isinstance(storage, RemoteStorage) else storage.directory


def open_storage(
    cache_dir: str | os.PathLike[str] | None = None, local_cache_size: float | str | None = None
) -> Storage:
    """Return the storage of the cache in ``cache_dir``, without a request. The arguments are `Builder`'s.

    Raises:
        ValueError: ``cache_dir`` contains credentials or is the `Path` of a URL, or the size is invalid.
    """
    size = None if local_cache_size is None else parse_byte_count("local_cache_size", local_cache_size)
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lit_seq")
    default = parse_path(os.environ.get("LIT_SEQ_CACHE") or user_cache)
    location = parse_path(cache_dir) if cache_dir else default
    if isinstance(location, Path):
        check_local_path("cache_dir", location, "Pass a URL as a string, because a Path removes a slash.")
        return Storage(location.expanduser().absolute())
    check_no_credentials("cache_dir", location.url)
    local_root = default if isinstance(default, Path) else user_cache
    return RemoteStorage(location, local_root.expanduser().absolute() / REMOTE_DIR, size)


def load_or_build[T](storage: Storage, name: str, load: Callable[[Path], T], build: Callable[[], T]) -> T:
    """Call ``load`` with the directory of the entry ``name``, or ``build`` if it is missing or corrupt.

    Several processes may call ``build`` at the same time, and divide its tasks.

    Raises:
        OSError: The entry must be built, and the cache is read-only or full.
    """
    with suppress(FileNotFoundError, DamagedError):
        return load(storage.fetch_entry(name))
    directory = storage.directory / name
    with _explain_write_errors(storage.directory):
        with storage.lock(directory.name):
            directory.parent.mkdir(parents=True, exist_ok=True)
            try:
                return load(storage.fetch_entry(name))
            except FileNotFoundError:
                remove_stale_directories(directory.parent)
            except DamagedError as error:
                warnings.warn(f"{str(error).rstrip('.')}; building it again.", stacklevel=2)
                storage.delete_entry(name)
        return build()


@contextmanager
def _explain_write_errors(cache_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        path = Path(error.filename or cache_dir)  # a failed write names no file
        concerns_cache = path.is_relative_to(cache_dir) or path in cache_dir.parents
        if error.errno not in _WRITE_ERRNOS or not concerns_cache:
            raise
        raise OSError(
            error.errno,
            f"Cannot write to the cache {cache_dir} ({error.strerror}). Free space or grant write access, or "
            "select another directory with cache_dir or LIT_SEQ_CACHE.",
        ) from error
