"""Divide files into partitions, so that adding, changing or removing a file leaves the others the same."""

import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Final

from lit_seq.sources.io.local_file import FileRange, LocalFile

PARTITION_BYTES = 64 << 20
"""The size of the ranges of a large file."""
MAX_UNGROUPED_FILES = 64
"""In a source with more files, small ones share a partition."""

_GROUP_BYTES: Final = 1 << 20
_SMALL_FILE_BYTES: Final = 256 << 10
_SEARCH_SIZES: Final = (1 << 16, 1 << 24)


def group_files(files: Sequence[LocalFile]) -> Iterator[slice]:
    """Yield a slice for each file, or for each group of small files with about `_GROUP_BYTES` in total.

    Whether a group ends after a file depends only on its name and size, as in content-defined chunking.
    """
    start = 0
    for index, file in enumerate(files):
        size = file.path.stat().st_size
        if size >= _SMALL_FILE_BYTES or len(files) <= MAX_UNGROUPED_FILES:
            if start < index:
                yield slice(start, index)
            start = index
        elif zlib.crc32(file.path.name.encode(errors="replace")) % _GROUP_BYTES >= size and index + 1 < len(
            files
        ):
            continue
        yield slice(start, index + 1)
        start = index + 1


def split_text_file(file: LocalFile, boundary: re.Pattern[bytes]) -> list[FileRange]:
    """Return byte ranges of about `PARTITION_BYTES` that each end where a match of ``boundary`` ends.

    That is the last match before a multiple of `PARTITION_BYTES`, so `read_blocks` yields the same blocks for
    the ranges as for the file. A block determines the type of a JSON column, and so which split has a record.
    """
    size, offsets = file.path.stat().st_size, [0]
    if size <= PARTITION_BYTES or file.compression:
        return []
    with file.path.open("rb") as stream:
        for position in range(PARTITION_BYTES, size - PARTITION_BYTES // 8, PARTITION_BYTES):
            for search_size in _SEARCH_SIZES:
                start = stream.seek(max(position - search_size, offsets[-1]))
                matches = boundary.finditer(stream.read(position - start + 1))  # one byte for a lookahead
                if ends := [end for match in matches if (end := start + match.end()) <= position]:
                    offsets.append(ends[-1])
                    break
    return [FileRange(start, stop) for start, stop in pairwise([*offsets, size])]
