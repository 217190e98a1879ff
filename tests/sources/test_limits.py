"""Test the documented limits at their real sizes, in a process with a memory limit."""

import gzip
import os
import struct
import subprocess
import sys
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sources.sample_files import build_archive, write_file

from lit_seq.sources import as_source

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_DATA as on Linux")

MIB = 1 << 20
MEMORY_LIMIT_SCRIPT = """
import re, resource, sys
from lit_seq.sources import as_source
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (int(sys.argv[1]) << 20),) * 2)
for path in sys.argv[3:]:
    try:
        print(sum(chunk.table.nbytes for chunk in as_source(path, "cache").read([sys.argv[2]])))
    except ValueError as error:
        print(error)
"""


def read_with_memory_limit(mebibytes, *paths):
    """Return the size of each file's column, or its error message."""
    command = [sys.executable, "-c", MEMORY_LIMIT_SCRIPT, str(mebibytes), "sequence", *paths]
    environment = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"}  # the others reserve gigabytes unused
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, env=environment
    ).stdout.splitlines()


def write_repeated(name, head, fragment, count):
    """Write ``head`` and ``count`` fragments, with padding to stay within the decompression limit."""
    frame = pa.compress(fragment, "zstd", asbytes=True)
    padding = struct.pack("<II", 0x184D2A50, 20 * MIB) + bytes(20 * MIB)
    return write_file(name, pa.compress(head, "zstd", asbytes=True) + frame * count + padding)


@pytest.mark.slow
def test_chromosome_sized_record_fits_memory_limit():
    wrapped = write_repeated("a.fasta.zst", b">chr1\n", (b"ACGT" * 15 + b"\n") * 16_667, 250)
    unwrapped = write_repeated("b.fasta.zst", b">chr1\n", b"ACGT" * 250_000, 250)
    assert list(map(int, read_with_memory_limit(1400, wrapped, unwrapped))) == pytest.approx(
        [250e6] * 2, rel=1e-3
    )


def test_record_above_size_limit_raises():
    line, lines = b"x" * MIB, (b"x" * 1023 + b"\n") * 1024
    paths = [
        write_repeated("a.txt.zst", b"fine\n", line, 4000),
        write_repeated("a.csv.zst", b'sequence\n"', lines, 4000),
        write_repeated("a.fasta.zst", b">fine\n>long\n", lines, 4000),
    ]
    for path, message in zip(paths, read_with_memory_limit(700, *paths), strict=True):
        assert message.startswith(f"{path}, line 2: ")
        assert "512 MiB" in message


def test_file_larger_than_memory_streams_and_decompression_bomb_raises():
    lines = (b"x" * 1023 + b"\n") * 1024
    large = write_repeated("large.txt.zst", b"", lines, 1000)
    bomb = write_file("bomb.txt.zst", pa.compress(lines, "zstd", asbytes=True) * 4000)
    size, error_message = read_with_memory_limit(100, large, bomb)
    assert int(size) > 1000 * MIB
    assert error_message.startswith("bomb.txt.zst expands to more than")


def test_oversized_archive_member_raises_before_extraction():
    header = tarfile.TarInfo("huge")
    header.size = 1 << 32
    tar = write_file("a.tar.gz", gzip.compress(header.tobuf() + bytes(MIB)))
    data = bytearray(build_archive("zip", {"huge": b"x"}))
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, 1 << 31)
    for path, message in zip(
        [tar, "a.zip"], read_with_memory_limit(100, tar, write_file("a.zip", data)), strict=True
    ):
        assert message.startswith(f"{path} expands to more than")


def write_bomb(name):
    """Write a small file whose column expands to a gigabyte or more."""
    if name.endswith(".gz"):
        return write_file(name, gzip.compress(b"\n" * 16 * MIB) * 128)
    text, row_count = ("x" * MIB, 20_000) if "long" in name else ("x" * 100, 100_000)
    column = pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), row_count), [text])
    table = pa.table({"sequence": column})
    with pq.ParquetWriter(name, table.schema, compression="zstd", store_schema=False) as writer:
        for _ in range(1 if "long" in name else 100):
            writer.write_table(table)
    return name


@pytest.mark.parametrize("name", ["a.txt.gz", "short.parquet", "long.parquet"])
def test_decompression_bomb_raises_before_most_records_are_yielded(name):
    chunks, sizes = as_source(write_bomb(name)).read(["sequence"]), []
    with pytest.raises(ValueError, match=f"{name} expands to more than"):
        sizes.extend(chunk.table.nbytes for chunk in chunks)
    assert sum(sizes) < 128 * MIB
