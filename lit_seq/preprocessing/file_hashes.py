"""Hash the content of files, cache the hashes while the files are unmodified, and detect modifications."""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final, NamedTuple

from lit_seq.core.atomic_file import write_memo
from lit_seq.core.file_lock import wait_for_lock
from lit_seq.core.hashing import hash_json
from lit_seq.preprocessing.executors import ChunkPool, Executor, divide_tasks

_BATCH_BYTES: Final = 4 << 20
_LARGE_FILE_BYTES: Final = 1 << 20


class FileState(NamedTuple):
    """A file as it was when it was hashed.

    Attributes:
        path: Its path.
        signature: Values that any edit changes, provided that ``is_stable``.
        digest: Its SHA-256 digest.
        is_stable: False if it was modified so recently that another edit could get the same time.
    """

    path: Path
    signature: list[int]
    digest: str
    is_stable: bool

    def check_unchanged(self) -> None:
        """Raise `ValueError` if the file has been modified."""
        path = self.path
        if _get_signature(path) != self.signature or (not self.is_stable and _hash_file(path) != self.digest):
            raise ValueError(f"{path} changed while it was being read. Run again when it is complete.")


def hash_files(files: Sequence[Path], directory: Path, executor: Executor = "threads") -> list[FileState]:
    """Return the state of each of ``files``. Their digests are cached in ``directory`` if it is writable."""
    if not files:
        return []
    cache_file, start_ns = directory / f"{_hash_paths(files)}.json", time.time_ns()
    signatures = list(map(_get_signature, files))
    states = [
        FileState(file, signature, digest, _is_stable(signature[-1], start_ns))
        for file, signature, digest in zip(
            files, signatures, _read_digests(cache_file, signatures), strict=True
        )
    ]
    batches: list[list[int]] = []
    batch_bytes = _BATCH_BYTES
    for index in (index for index, state in enumerate(states) if not state.digest):
        if batch_bytes >= _BATCH_BYTES:
            batches.append([])
            batch_bytes = 0
        batches[-1].append(index)
        batch_bytes += signatures[index][0]
    if batches:
        is_small = len(batches) == 1 and batch_bytes < _BATCH_BYTES
        items = [[states[index] for index in batch] for batch in batches]
        results: list[list[str]] = divide_tasks(
            "threads" if is_small else executor, _HashTask(directory), items, "Hashing"
        )
        for batch, digests in zip(batches, results, strict=True):
            for index, digest in zip(batch, digests, strict=True):
                states[index] = states[index]._replace(digest=digest)
        _write_digests(cache_file, states)
    return states


@dataclass(frozen=True)
class _HashTask:
    """A task that hashes files. A large one has its own cache file, which any list of files can use."""

    directory: Path

    def __call__(self, states: Sequence[FileState], pool: ChunkPool, *, wait: bool) -> list[str] | None:
        digests = []
        for state in states:
            is_large = state.signature[0] >= _LARGE_FILE_BYTES and state.is_stable
            if (digest := self._hash_once(state, wait) if is_large else _hash_file(state.path)) is None:
                return None
            digests.append(digest)
        return digests

    def _hash_once(self, state: FileState, wait: bool) -> str | None:
        key = _hash_paths([state.path])
        cache_file = self.directory / key[:2] / f"{key}.json"
        with wait_for_lock(cache_file.with_suffix(".lock"), wait=wait) as has_lock:
            (digest,) = _read_digests(cache_file, [state.signature])
            if has_lock and not digest:
                _write_digests(cache_file, [state._replace(digest=(digest := _hash_file(state.path)))])
        return digest or None


def _hash_paths(files: Sequence[Path]) -> str:
    cwd = os.getcwd()  # noqa: PTH109
    return hash_json([os.path.join(cwd, file) for file in files])[:32]  # noqa: PTH118


def _read_digests(cache_file: Path, signatures: Sequence[list[int]]) -> list[str]:
    """Return the cached digest of each file that still has its signature, and "" for the others."""
    with suppress(OSError, ValueError, TypeError):
        entries = zip(json.loads(cache_file.read_bytes()), signatures, strict=True)
        return [digest if cached == signature else "" for (cached, digest), signature in entries]
    return [""] * len(signatures)


def _write_digests(cache_file: Path, states: Sequence[FileState]) -> None:
    write_memo(cache_file, [(each.signature if each.is_stable else None, each.digest) for each in states])


def _get_signature(path: Path) -> list[int]:
    """Return values that any edit changes. Unlike the modification time, the change time cannot be reset."""
    stat = path.stat()
    return [stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]


def _hash_file(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < _LARGE_FILE_BYTES:  # `file_digest` allocates 256 KiB
            return hashlib.sha256(file.readall()).hexdigest()
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_stable(change_ns: int, now_ns: int) -> bool:
    """Return whether another edit would get a later change time. Some file systems store only seconds."""
    return now_ns - change_ns > (2e9 if change_ns % 10**9 == 0 else 2e7)
