"""Write small sample files, and read them through a source."""

import bz2
import gzip
import io
import lzma
import stat
import struct
import tarfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa

from lit_seq.sources import as_source

COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def write_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def patch_chunk_bytes(size):
    return mock.patch("lit_seq.sources.base.CHUNK_BYTES", size)


def read_rows_once(spec, *columns):
    """Return each record as ``(file name, line, *values)``."""
    source = as_source(spec, "cache")
    rows = []
    for chunk in source.read(columns or ["text"]):
        chunk.table.validate(full=True)
        assert chunk.table.column_names == list(columns or ["text"])
        assert all(column.num_chunks == 1 for column in chunk.table.columns)
        assert 0 < len(chunk.table) == len(chunk.file) == len(chunk.line)
        assert (chunk.file.dtype, chunk.line.dtype) == (np.int32, np.int64)
        names = np.array(source.names)[chunk.file].tolist()
        rows += zip(names, chunk.line.tolist(), *chunk.table.to_pydict().values(), strict=True)
    return rows


def read_rows(spec, *columns):
    """Return the result of `read_rows_once`, and check that it does not depend on the chunk size."""
    rows = read_rows_once(spec, *columns)
    for size in (5, 23):
        with patch_chunk_bytes(size):
            assert read_rows_once(spec, *columns) == rows
    return rows


def read_values(spec, *columns):
    """Return the values of one column, or tuples of several."""
    return [row[2:] if len(columns) > 1 else row[2] for row in read_rows(spec, *columns)]


def read_line_numbers(spec, *columns):
    return [row[1] for row in read_rows(spec, *columns)]


def read_table(spec, *columns):
    return pa.concat_tables(chunk.table for chunk in as_source(spec, "cache").read(columns))


def write_indexed(stem, sequences, *, megatron=False, dtype="<u2", code=8, modes=False):
    lengths = np.array([len(item) for item in sequences], "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    documents = np.arange(len(sequences) + 1, dtype="<i8")
    parts = [b"MMIDIDX\0\0", struct.pack("<QBQ", 1, code, len(sequences))]
    parts += [struct.pack("<Q", len(documents))] if megatron else []
    parts += [lengths.tobytes(), pointers.tobytes(), documents.tobytes() if megatron else b""]
    parts += [bytes(len(sequences))] if modes else []
    write_file(f"{stem}.bin", b"".join(np.array(item, dtype).tobytes() for item in sequences))
    return write_file(f"{stem}.idx", b"".join(parts))


def build_archive(suffix, members):
    """Return the bytes of an archive. A member is its bytes, or ``(tar type, target)`` for a link."""
    buffer = io.BytesIO()
    if suffix == "zip":
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                info = zipfile.ZipInfo(name)
                info.external_attr = (stat.S_IFREG if isinstance(content, bytes) else stat.S_IFLNK) << 16
                archive.writestr(info, content if isinstance(content, bytes) else content[1])
        return buffer.getvalue()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
            else:
                info.type, info.linkname = content
                archive.addfile(info)
    return COMPRESSORS.get(suffix.replace("tgz", "gz").split(".")[-1], bytes)(buffer.getvalue())
