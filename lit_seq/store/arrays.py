"""A directory of flat little-endian arrays with a versioned JSON manifest."""

import hashlib
import json
import math
import mmap
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Final

import numpy as np
from numpy.typing import NDArray

from lit_seq.core.atomic_directory import commit_directory, create_staging_directory
from lit_seq.core.atomic_file import write_memo
from lit_seq.core.hashing import hash_json
from lit_seq.core.parallel import map_requests
from lit_seq.core.types import Arrays

VERSION: Final = 1
SHARDED_VERSION: Final = 2
"""The version of a sharded store's entry and of its encoders', which readers of `VERSION` must reject."""
MANIFEST: Final = "manifest.json"
_SIGNATURES_FILE = "verified.json"


class DamagedError(ValueError):
    """A stored file is missing, truncated or corrupt."""


@dataclass
class _OpenArrayFile:
    file: BinaryIO
    dtype: np.dtype[Any]
    shape: list[int]
    digest: Any = field(default_factory=hashlib.sha256)


class ArrayWriter:
    """A writer that appends to named arrays in a staging directory. Create one with `write_arrays`."""

    def __init__(self, directory: Path, files: ExitStack) -> None:
        self.directory = directory
        self._files = files
        self._arrays: dict[str, _OpenArrayFile] = {}

    def append(self, name: str, rows: NDArray[Any]) -> None:
        """Append ``rows`` to the array ``name``. The first call sets its dtype and trailing dimensions.

        Raises:
            TypeError: ``rows`` is not numeric or has no dimensions.
            ValueError: The dtype or the trailing dimensions differ from those of the first call.
        """
        if rows.dtype.kind not in "biuf" or not rows.ndim:
            raise TypeError(f"`{name}` must be a numeric array, got {rows.dtype} of shape {rows.shape}.")
        dtype = rows.dtype.newbyteorder("<")
        if name not in self._arrays:
            file = self._files.enter_context(_get_array_path(self.directory, len(self._arrays)).open("wb"))
            self._arrays[name] = _OpenArrayFile(file, dtype, [0, *rows.shape[1:]])
        array = self._arrays[name]
        if dtype != array.dtype or list(rows.shape[1:]) != array.shape[1:]:
            raise ValueError(f"`{name}` must be {array.dtype} {array.shape}, got {dtype} {rows.shape}.")
        data = np.ascontiguousarray(rows, dtype).reshape(-1).data
        array.file.write(data)
        array.digest.update(data)
        array.shape[0] += len(rows)

    def commit(self, target: Path, metadata: Mapping[str, Any], version: int = VERSION) -> None:
        """Write the manifest with ``metadata``, and rename the directory to ``target`` unless that exists."""
        # A file system commits concurrent syncs together.
        signatures = dict(zip(self._arrays, map_requests(_close_file, self._arrays.values()), strict=True))
        entries = [
            {"name": name, "dtype": array.dtype.str, "shape": array.shape, "sha256": array.digest.hexdigest()}
            for name, array in self._arrays.items()
        ]
        body = json.loads(json.dumps({"version": version, "arrays": entries, "meta": metadata}))
        (self.directory / MANIFEST).write_text(json.dumps(body | {"sha256": hash_json(body)}))
        (self.directory / _SIGNATURES_FILE).write_text(json.dumps(signatures))
        commit_directory(self.directory, target)


@contextmanager
def write_arrays(parent: Path) -> Iterator[ArrayWriter]:
    """Yield a writer for a new directory in ``parent``, which is deleted unless it is committed."""
    with create_staging_directory(parent) as directory, ExitStack() as files:
        yield ArrayWriter(directory, files)


def save_arrays(target: Path, arrays: Arrays, metadata: Mapping[str, Any]) -> None:
    """Create the directory ``target`` atomically from ``arrays`` and ``metadata``, unless it exists."""
    with write_arrays(target.parent) as writer:
        for name, array in arrays.items():
            writer.append(name, array)
        writer.commit(target, metadata)


def open_arrays(directory: Path, *, verify: bool = False) -> tuple[Arrays, dict[str, Any]]:
    """Memory-map the arrays in ``directory`` read-only, and return them with the manifest's metadata.

    Args:
        directory: A directory that `ArrayWriter.commit` created.
        verify: Whether to verify every checksum. By default, only files whose modification or change time
            differs from that of their last verification are verified.

    Raises:
        FileNotFoundError: ``directory`` does not exist.
        DamagedError: A file is missing, truncated or modified.
        ValueError: The format version is newer than this release supports.
    """
    manifest = read_manifest(directory)
    verified = {}
    if not verify:
        with suppress(OSError, ValueError, TypeError):
            verified = dict(json.loads((directory / _SIGNATURES_FILE).read_bytes()))
    arrays, signatures = {}, {}
    for index, entry in enumerate(manifest["arrays"]):
        name = entry["name"]
        arrays[name], signatures[name] = _map_array(_get_array_path(directory, index), entry)
        if signatures[name] != verified.get(name) and compute_checksum(arrays[name]) != entry["sha256"]:
            raise DamagedError(f"{_get_array_path(directory, index)} ({name}) does not match its checksum.")
    if signatures != verified:
        write_memo(directory / _SIGNATURES_FILE, signatures)
    return arrays, manifest["meta"]


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the verified manifest of ``directory``. It raises the same exceptions as `open_arrays`."""
    path = directory / MANIFEST
    if not directory.is_dir():
        raise FileNotFoundError(f"There is no store at {directory}.")
    try:
        manifest: dict[str, Any] = dict(json.loads(path.read_bytes()))
        is_newer = manifest["version"] > SHARDED_VERSION
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"{path} is missing or is not a manifest.") from error
    if is_newer:
        raise ValueError(
            f"{directory} must have a format version of at most {SHARDED_VERSION}, got "
            f"{manifest['version']}. Upgrade lit_seq, or delete the directory."
        )
    if manifest.pop("sha256", None) != hash_json(manifest):
        raise DamagedError(f"{path} does not match its checksum.")
    return manifest


def compute_checksum(array: NDArray[Any]) -> str:
    """Return the SHA-256 hex digest of the bytes of the C-contiguous ``array``."""
    return hashlib.sha256(array.data).hexdigest()


def count_array_bytes(entry: Mapping[str, Any]) -> int:
    """Return the size of the file of an ``entry`` in a manifest's list of arrays."""
    return int(math.prod(entry["shape"]) * np.dtype(entry["dtype"]).itemsize)


def _get_array_path(directory: Path, index: int) -> Path:
    # Array names come from users, so they are not safe as file names.
    return directory / f"{index}.bin"


def _close_file(array: _OpenArrayFile) -> list[int]:
    """Sync and close the file of ``array``, and return its signature."""
    array.file.flush()
    # Backdate the file, so that even a write within the current clock tick changes its signature.
    os.utime(array.file.name, (time.time() - 5,) * 2)
    os.fsync(array.file.fileno())
    array.file.close()
    return _get_signature(Path(array.file.name).stat())


def _get_signature(stat: os.stat_result) -> list[int]:
    return [stat.st_mtime_ns, stat.st_ctime_ns]


def _map_array(path: Path, entry: Mapping[str, Any]) -> tuple[NDArray[Any], list[int]]:
    dtype = np.dtype(entry["dtype"])
    size = count_array_bytes(entry)
    if dtype.kind not in "biuf" or not path.is_file():
        raise DamagedError(f"{path} ({entry['name']}) is missing or has a non-numeric dtype.")
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        if stat.st_size != size:
            raise DamagedError(f"{path} ({entry['name']}) must have {size} bytes, got {stat.st_size}.")
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""
    return np.ndarray(entry["shape"], dtype, buffer), _get_signature(stat)
