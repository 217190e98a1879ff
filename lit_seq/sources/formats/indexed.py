"""Read the binarized ``.idx`` and ``.bin`` file pairs of fairseq and Megatron."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from lit_seq.core.types import Ints
from lit_seq.sources import base
from lit_seq.sources.base import Rows
from lit_seq.sources.combined import get_shared_vocab_file
from lit_seq.sources.file_source import FileSource, get_single_column
from lit_seq.sources.io.local_file import LocalFile
from lit_seq.sources.io.paths import find_sibling_file

_HEADER = struct.Struct("<9sQBQ")  # magic, version, dtype code, sequence count
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_INDEX_BATCH_ROWS = 1 << 18


@dataclass(frozen=True, repr=False)
class Indexed(FileSource):
    """Token ids that fairseq or Megatron binarized, read unchanged. The single column matches any name.

    ``path`` names the ``.idx`` or the ``.bin`` file. The other file must be in the same directory, which is
    also searched for fairseq's ``dict.LANG.txt`` or ``dict.txt``.
    """

    def read_file(self, file: LocalFile, columns: Sequence[str]) -> Iterator[Rows]:
        name = get_single_column(columns, file.name, "binarized ids")
        header, data_file = IndexHeader(file), self._find_paired_file(file)
        file_size, item_size, first_record = data_file.path.stat().st_size, header.dtype.itemsize, 1
        with data_file.path.open("rb") as stream:
            for offsets in header.read_offsets():
                if offsets[-1] * item_size > file_size:
                    raise data_file.create_corruption_error("it is shorter than its index declares")
                ids = np.frombuffer(stream.read((offsets[-1] - offsets[0]) * item_size), header.dtype)
                sequences = pa.LargeListArray.from_arrays(offsets - offsets[0], ids)
                yield pa.table({name: sequences}), first_record + np.arange(len(sequences))
                first_record += len(sequences)
            if stream.tell() != file_size:
                raise data_file.create_corruption_error("it is longer than its index declares")

    def get_files(self) -> list[Path]:
        groups = ((file, self._find_paired_file(file), self._find_dictionary(file)) for file in self._files)
        return [file.path for group in groups for file in group if file is not None]

    def find_vocab_file(self, column: str) -> Path | None:
        dictionaries = map(self._find_dictionary, self._files)
        return get_shared_vocab_file([file.path if file else None for file in dictionaries])

    @cached_property
    def _files(self) -> list[LocalFile]:
        """The index files. A pair counts once, even if a glob matches both of its files."""
        files = list(chain.from_iterable(self.files_by_location))
        paths = {file.path for file in files}
        return [
            self._find_paired_file(file) if _is_data_file(file) else file
            for file in files
            if not _is_data_file(file) or file.path.with_name(_get_paired_name(file)) not in paths
        ]

    def _find_paired_file(self, file: LocalFile) -> LocalFile:
        try:
            return self._find_sibling_file(file, _get_paired_name(file))
        except FileNotFoundError as error:
            if _is_data_file(file):
                error.add_note("For ids without an index, use TokenFile(path, dtype=..., separator=...).")
            raise

    def _find_sibling_file(self, file: LocalFile, name: str) -> LocalFile:
        if (file, name) not in self._sibling_files:  # each lookup of a URL sends a request
            self._sibling_files[file, name] = find_sibling_file(file, name, self.cache_dir)
        return self._sibling_files[file, name]

    @cached_property
    def _sibling_files(self) -> dict[tuple[LocalFile, str], LocalFile]:
        return {}

    def _find_dictionary(self, index_file: LocalFile) -> LocalFile | None:
        if IndexHeader(index_file).is_fairseq:
            for name in (f"dict{Path(index_file.path.stem).suffix}.txt", "dict.txt"):
                with suppress(FileNotFoundError):
                    return self._find_sibling_file(index_file, name)
        return None


def _is_data_file(file: LocalFile) -> bool:
    return file.path.suffix.lower() == ".bin"


def _get_paired_name(file: LocalFile) -> str:
    suffix = ".idx" if _is_data_file(file) else ".bin"
    return file.path.stem + (suffix.upper() if file.path.suffix.isupper() else suffix)


class IndexHeader:
    """The validated header of an ``.idx`` file.

    After the header, both formats store an int32 length and an int64 byte offset for each sequence. Megatron
    stores a document count before them, and after them the document bounds and, for multimodal data, one byte
    per sequence. Only the file size distinguishes the formats.
    """

    def __init__(self, file: LocalFile) -> None:
        with file.path.open("rb") as stream:
            head = stream.read(_HEADER.size + 8)
        if head.startswith(b"TNTIDX"):
            raise ValueError(f"{file.name} has the legacy 'lazy' format. Binarize with --dataset-impl mmap.")
        if len(head) < _HEADER.size or not head.startswith(_MAGIC):
            raise file.create_corruption_error("it has no fairseq or Megatron index header")
        _, version, dtype_code, count = _HEADER.unpack_from(head)
        if version != 1 or dtype_code not in _DTYPES:
            raise ValueError(
                f"{file.name} must be an index of version 1 over integers, got version {version} and type "
                f"code {dtype_code}. Binarize the data again."
            )
        extra_bytes = file.path.stat().st_size - _HEADER.size - 12 * count
        document_bytes = 8 + 8 * int.from_bytes(head[_HEADER.size :], "little")
        if extra_bytes not in (0, document_bytes, document_bytes + count):
            raise file.create_corruption_error(f"its size does not match {count:,} sequences")
        self._file, self._sequence_count = file, count
        self.dtype, self.is_fairseq = np.dtype(_DTYPES[dtype_code]), extra_bytes == 0

    def read_offsets(self) -> Iterator[Ints]:
        """Yield the token offsets of each chunk's sequences in the data file. Shape ``[sequences + 1]``."""
        path, count = self._file.path, self._sequence_count
        table_start, token_count = _HEADER.size + (0 if self.is_fairseq else 8), 0
        for row in range(0, count, _INDEX_BATCH_ROWS):
            row_count = min(_INDEX_BATCH_ROWS, count - row)
            lengths = np.fromfile(path, "<i4", row_count, offset=table_start + 4 * row)
            pointers = np.fromfile(path, "<i8", row_count, offset=table_start + 4 * count + 8 * row)
            offsets = token_count + np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            if (is_invalid := (lengths < 0) | (pointers != offsets[:-1] * self.dtype.itemsize)).any():
                cause = f"sequence {row + is_invalid.argmax() + 1} does not follow the previous one"
                raise self._file.create_corruption_error(cause)
            token_count = offsets[-1]
            bounds = np.flatnonzero(np.diff(pointers // base.CHUNK_BYTES, prepend=-1, append=-1))
            yield from (offsets[start : stop + 1] for start, stop in pairwise(bounds))
