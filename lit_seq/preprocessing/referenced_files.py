"""Account for the files that records name, such as arrays of frames, in cache keys and chunk sizes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Final

import numpy as np

from lit_seq.fields import Field
from lit_seq.sources import Chunk, HashSplitSource, Source

_CHUNK_BYTES: Final = 8 << 20


def find_referenced_files(source: Source, fields: Mapping[str, Field]) -> list[Path]:
    """Return the existing files that ``fields`` read for ``source``. The build reports a missing one."""
    while isinstance(source, HashSplitSource):  # Its records depend on the columns that are read.
        source = source.source
    return [
        path
        for name, field in fields.items()
        if field.reads_files
        for chunk in source.read(field.get_columns(name))
        for path in filter(os.path.isfile, field.get_record_files(name, chunk.table))
    ]


def split_by_file_size(chunks: Iterable[Chunk], fields: Mapping[str, Field]) -> Iterator[Chunk]:
    """Split ``chunks`` so that the files of each fit in memory, since a few megabytes of paths may not."""
    readers = {name: field for name, field in fields.items() if field.reads_files}
    if not readers:
        yield from chunks
        return
    for chunk in chunks:
        files = [field.get_record_files(name, chunk.table) for name, field in readers.items()]
        sizes = [
            sum(path.stat().st_size for path in filter(os.path.isfile, row))
            for row in zip(*files, strict=True)
        ]
        _, starts = np.unique(np.cumsum(sizes) // _CHUNK_BYTES, return_index=True)
        yield from (chunk.slice(start, stop) for start, stop in pairwise([*starts.tolist(), len(chunk)]))
