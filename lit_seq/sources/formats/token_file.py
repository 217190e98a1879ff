"""Read token ids from NumPy files and from binary files without an index."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_seq.core.types import Ints
from lit_seq.core.validation import check_choice, check_integer
from lit_seq.sources import base
from lit_seq.sources.base import Rows
from lit_seq.sources.file_source import FileSource, get_single_column
from lit_seq.sources.io.local_file import LocalFile

_DTYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
_MAX_RECORD_BYTES = 512 << 20


@dataclass(frozen=True, repr=False)
class TokenFile(FileSource):
    """Token ids in ``.npy`` files or raw binary files. The single column matches any name.

    Each row of a matrix is a record. A flat array needs either ``separator`` or ``length``.

    Attributes:
        dtype: The little-endian integer type of a raw file, such as ``"uint16"``. NumPy files store theirs.
        separator: The id that ends each record, and is a part of it.
        length: The number of ids in each record. The last record of a file may be shorter.
        pad: An id to remove from both ends of each record.
        header_bytes: The number of bytes to skip at the start of a raw file.
    """

    _: KW_ONLY
    dtype: str | None = None
    separator: int | None = None
    length: int | None = None
    pad: int | None = None
    header_bytes: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype is not None and not isinstance(self.dtype, str):
            object.__setattr__(self, "dtype", str(np.dtype(self.dtype)))
        check_choice("dtype", self.dtype, (*_DTYPES, None))
        check_integer("separator", self.separator, 0, optional=True)
        check_integer("length", self.length, 1, optional=True)
        check_integer("pad", self.pad, -100, optional=True)
        check_integer("header_bytes", self.header_bytes, 0)
        if self.separator is not None and self.length is not None:
            raise ValueError(f"`length` must be None with a `separator`, got {self.length}.")

    def read_file(self, file: LocalFile, columns: Sequence[str]) -> Iterator[Rows]:
        name, first_record = get_single_column(columns, file.name, "token ids"), 1
        for ids, offsets in self._split_records(self._map_array(file), file):
            native_ids = np.array(ids, ids.dtype.newbyteorder("="))
            records = pa.LargeListArray.from_arrays(*self._remove_padding(offsets, native_ids))
            yield pa.table({name: records}), first_record + np.arange(len(records))
            first_record += len(records)

    def _map_array(self, file: LocalFile) -> NDArray[Any]:
        if file.compression:
            raise ValueError(f"{file.name} must be uncompressed, got {file.compression}. Decompress it.")
        with file.path.open("rb") as stream:
            has_header = stream.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
        if not has_header and self.dtype is None:
            raise ValueError(
                f"`dtype` must be set for {file.name}, which has no NumPy header, got None. Pass the type "
                "with which it was written, as in TokenFile(path, dtype='uint16', separator=50256)."
            )
        try:
            if has_header:
                array: NDArray[Any] = np.load(file.path, mmap_mode="r")
            elif file.path.stat().st_size == self.header_bytes:  # an empty range cannot be mapped
                array = np.zeros(0, self.dtype)
            else:
                array = np.memmap(file.path, np.dtype(self.dtype).newbyteorder("<"), "r", self.header_bytes)
        except ValueError as error:
            raise file.create_corruption_error(error) from None
        if array.dtype.name not in ([self.dtype] if self.dtype else _DTYPES) or array.ndim not in (1, 2):
            raise ValueError(
                f"{file.name} must contain {self.dtype or 'integers'} in one or two dimensions, got "
                f"{array.dtype.name} of shape {array.shape}."
            )
        return array

    def _split_records(self, array: NDArray[Any], file: LocalFile) -> Iterator[tuple[NDArray[Any], Ints]]:
        """Yield the ids of about one chunk of records, and the offsets [records + 1] into them."""
        if (array.ndim == 1) == (self.separator is None and self.length is None):
            raise ValueError(
                f"`separator` or `length` must be set for a flat array and for no other, got the shape "
                f"{array.shape} in {file.name} with separator={self.separator} and length={self.length}. "
                "Read a flat array with TokenFile(path, separator=END_ID)."
            )
        chunk_length = max(base.CHUNK_BYTES // array.itemsize, 1)
        if self.separator is None:
            length = self.length or max(array.shape[1], 1)
            step = max(chunk_length // length, 1) * (length if array.ndim == 1 else 1)
            for start in range(0, len(array), step):
                ids = array[start : start + step].reshape(-1)
                yield ids, np.append(np.arange(0, len(ids), length), len(ids))
            return
        start = 0
        for position in range(0, len(array), chunk_length):
            if (position - start) * array.itemsize > _MAX_RECORD_BYTES:
                raise ValueError(
                    f"{file.name} has no separator {self.separator} in the {_MAX_RECORD_BYTES >> 20} MiB "
                    f"after id {start:,}. Correct `separator` and `dtype`, or set `length` instead."
                )
            ends = position + 1 + np.flatnonzero(array[position : position + chunk_length] == self.separator)
            if len(ends):
                yield array[start : ends[-1]], np.append(start, ends) - start
                start = int(ends[-1])
        if start < len(array):
            yield array[start:], np.array([0, len(array) - start])

    def _remove_padding(self, offsets: Ints, ids: NDArray[Any]) -> tuple[Ints, NDArray[Any]]:
        if self.pad is None:
            return offsets, ids
        is_token, lengths = ids != self.pad, np.diff(offsets)
        counts = np.append(0, np.cumsum(is_token))
        is_kept = counts[1:] > counts[offsets[:-1]].repeat(lengths)
        is_kept &= counts[:-1] < counts[offsets[1:]].repeat(lengths)
        return np.append(0, np.cumsum(is_kept))[offsets], ids[is_kept]
