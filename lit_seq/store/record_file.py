"""Named lists of records in one memory-mapped file.

The file contains a header, the bytes of the records, one (offset, size, type code) entry per record grouped
by key, and a JSON list of the keys with their record counts. All numbers are little-endian.
"""

import json
import mmap
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Final

import numpy as np
from numpy.typing import NDArray

from lit_seq.core.atomic_file import open_atomic
from lit_seq.store.arrays import DamagedError
from lit_seq.store.record_serialization import DESERIALIZERS, serialize_record

_MAGIC: Final = b"LITSEQRF"
_FORMAT_VERSION: Final = 1
_HEADER = struct.Struct("<8s4Q")  # magic, version, entry table offset, key list offset, file size
_ENTRY = struct.Struct("<3q")
_COPY_CHUNK_BYTES = 1 << 24


class RecordList(Sequence[Any]):
    """The records of one key. Indexing deserializes a record into newly allocated memory."""

    def __init__(self, path: Path, key: str, data: mmap.mmap, start: int, count: int) -> None:
        self._path_and_key = path, key
        self._data = data
        self._entries = range(start, start + count * _ENTRY.size, _ENTRY.size)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        try:
            offset, size, type_code = _ENTRY.unpack_from(self._data, self._entries[index])
        except (IndexError, TypeError) as error:  # validating first would slow every read
            if isinstance(index, slice):
                return [self[i] for i in range(len(self))[index]]
            raise type(error)(f"`index` must be an integer below {len(self)}, got {index!r}.") from None
        return DESERIALIZERS[type_code](self._data[offset : offset + size])

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_record_list, self._path_and_key

    def undecoded(self, position: int) -> bytes:
        """Return the stored bytes of the record at index ``position``."""
        offset, size, _ = _ENTRY.unpack_from(self._data, self._entries[position])
        return self._data[offset : offset + size]

    @property
    def entries(self) -> NDArray[np.int64]:
        """The file offset, size and type code (0 for bytes) of each record: [records, 3], read-only."""
        return np.frombuffer(self._data, "<i8", 3 * len(self), self._entries.start).reshape(-1, 3)


class RecordFile(Mapping[str, RecordList]):
    """A read-only mapping from key to records. It pickles as its path, so each worker maps the file itself.

    Args:
        path: A file that `write_records` or `merge_records` wrote.

    Raises:
        DamagedError: The file has the wrong size or a corrupt index.
        ValueError: The file is not a record file, or has another format version.

    >>> from tempfile import TemporaryDirectory
    >>> directory = TemporaryDirectory()
    >>> path = Path(directory.name, "data.records")
    >>> _ = write_records(path, {"x": [[1, 2], [3]], "y": ["a"]})
    >>> records = RecordFile(path)
    >>> list(records["x"]), records["x"][1], records["y"].undecoded(0)
    ([[1, 2], [3]], [3], b'a')
    >>> directory.cleanup()
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        with self.path.open("rb") as file:
            self._entries_offset, keys_offset = _read_header(file, self.path)
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._lists: dict[str, RecordList] = {}
        start = self._entries_offset
        try:
            for key, count in json.loads(self._data[keys_offset:]):
                self._lists[key] = RecordList(self.path, key, self._data, start, count)
                start += count * _ENTRY.size
        except (TypeError, ValueError):
            start = -1
        if start != keys_offset:
            raise DamagedError(f"{self.path} has a corrupt index. Write it again.")

    def __getitem__(self, key: str) -> RecordList:
        try:
            return self._lists[key]
        except KeyError:
            raise KeyError(f"`key` must be one of {list(self)} in {self.path}, got {key!r}.") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._lists)

    def __len__(self) -> int:
        return len(self._lists)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

    @property
    def index(self) -> dict[str, NDArray[np.int64]]:
        """For each key, the file offset and the size of each record: [records, 2]."""
        return {key: records.entries[:, :2] for key, records in self.items()}


def write_records(path: str | os.PathLike[str], records: Mapping[str, Iterable[Any]]) -> RecordFile:
    """Stream ``records`` to a file that atomically replaces ``path``, and return the opened file.

    Args:
        path: The destination.
        records: The records of each key. A record is any nesting of lists, tuples and dicts of None, numbers,
            strings, bytes, arrays and tensors. Tensors are read back on the CPU.

    Raises:
        TypeError: A key is not a string, or a record contains an unsupported type.
    """
    for key, items in records.items():
        if not isinstance(key, str) or isinstance(items, str | bytes | Mapping):
            raise TypeError(f"`records` must map strings to lists, got {key!r}: {type(items).__name__}.")
    entries = {key: bytearray() for key in records}
    with open_atomic(Path(path)) as file:
        offset = file.seek(_HEADER.size)
        for key, items in records.items():
            for index, record in enumerate(items):
                try:
                    type_code, data = serialize_record(record)
                except TypeError as error:
                    raise TypeError(f"records[{key!r}][{index}]: {error}") from None
                entries[key] += _ENTRY.pack(offset, len(data), type_code)
                offset += file.write(data)
        _write_index(file, entries)
    return RecordFile(path)


def merge_records(path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]]) -> RecordFile:
    """Concatenate record files key by key without deserializing, and return the opened result.

    Args:
        path: The destination, which is replaced atomically. It may be one of ``inputs``.
        inputs: The files to concatenate, in order.

    Raises:
        FileNotFoundError: An input does not exist.
        ValueError: ``inputs`` is empty, or an input is not a valid record file.

    >>> from tempfile import TemporaryDirectory
    >>> directory = TemporaryDirectory()
    >>> a = write_records(Path(directory.name, "a"), {"x": [[1, 2], [3]]})
    >>> b = write_records(Path(directory.name, "b"), {"x": [[9]]})
    >>> list(merge_records(a.path, [a.path, b.path])["x"])
    [[1, 2], [3], [9]]
    >>> directory.cleanup()
    """
    if isinstance(inputs, str | os.PathLike):
        raise TypeError(f"`inputs` must be a list of paths, got {inputs!r}.")
    paths = list(map(Path, inputs))
    if not paths:
        raise ValueError(f"`inputs` must name at least one file to merge into {path}, got none.")
    if missing := [str(input_path) for input_path in paths if not input_path.is_file()]:
        raise FileNotFoundError(f"`inputs` must be existing files, got {', '.join(missing)}.")
    entries: dict[str, bytearray] = {}
    with open_atomic(Path(path)) as file:
        file.seek(_HEADER.size)
        for source in map(RecordFile, paths):  # one at a time, since each memory map uses a file descriptor
            shift = np.array([file.tell() - _HEADER.size, 0, 0])
            for key, records in source.items():
                entries.setdefault(key, bytearray()).extend((records.entries + shift).astype("<i8").tobytes())
            for start in range(_HEADER.size, source._entries_offset, _COPY_CHUNK_BYTES):
                file.write(source._data[start : min(start + _COPY_CHUNK_BYTES, source._entries_offset)])
        _write_index(file, entries)
    return RecordFile(path)


def _open_record_list(path: Path, key: str) -> RecordList:
    return RecordFile(path)[key]


def _write_index(file: BinaryIO, entries: Mapping[str, bytearray]) -> None:
    entries_offset = file.tell()
    file.writelines(entries.values())
    keys_offset = file.tell()
    file.write(json.dumps([[key, len(table) // _ENTRY.size] for key, table in entries.items()]).encode())
    size = file.tell()
    file.seek(0)
    file.write(_HEADER.pack(_MAGIC, _FORMAT_VERSION, entries_offset, keys_offset, size))


def _read_header(file: BinaryIO, path: Path) -> tuple[int, int]:
    header, actual_size = file.read(_HEADER.size), os.fstat(file.fileno()).st_size
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise ValueError(f"{path} is not a record file: it starts with {header[: len(_MAGIC)]!r}.")
    if actual_size < _HEADER.size:
        raise DamagedError(f"{path} is truncated: it has only {actual_size} bytes. Copy or write it again.")
    _, version, entries_offset, keys_offset, size = _HEADER.unpack(header)
    if version != _FORMAT_VERSION:
        raise ValueError(
            f"{path} must have format version {_FORMAT_VERSION}, got {version}. Upgrade lit_seq."
        )
    if actual_size != size:
        problem = "is truncated" if actual_size < size else "was appended to"
        raise DamagedError(
            f"{path} {problem}: expected {size} bytes, got {actual_size}. Copy or write it again."
        )
    return entries_offset, keys_offset
