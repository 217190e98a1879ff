"""Read plain text files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Final, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lit_seq.core.validation import check_choice
from lit_seq.sources.base import Chunk, Rows, coalesce_chunks
from lit_seq.sources.file_source import TextSource, get_single_column
from lit_seq.sources.io.line_reader import (
    PARAGRAPH_BOUNDARY,
    find_paragraph_boundary,
    join_small_files,
    read_blocks,
    read_single_block,
)
from lit_seq.sources.io.local_file import LocalFile

_JOINED_FILE_COUNT: Final = 128


@dataclass(frozen=True, repr=False)
class PlainText(TextSource):
    """Plain text. Its single column matches any name.

    Attributes:
        unit: What one record is: a ``"line"``, including a blank one; a ``"paragraph"`` of consecutive
            non-blank lines; or a ``"file"``. LF joins the lines of a record.
    """

    unit: Literal["line", "paragraph", "file"] = "line"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("unit", self.unit, ("line", "paragraph", "file"))

    def _get_record_boundary(self, file: LocalFile) -> re.Pattern[bytes] | None:
        return {"line": re.compile(rb"\n"), "paragraph": PARAGRAPH_BOUNDARY}.get(self.unit)

    def read(self, columns: Sequence[str]) -> Iterator[Chunk]:
        if self.unit == "line" and self.encoding == "utf-8" and len(self._files) > 1 and self._reads_any_line:
            return coalesce_chunks(self._read_joined_files(columns))
        return super().read(columns)

    @property
    def _reads_any_line(self) -> bool:
        """Whether `read_file` yields each line of the files, which that of a subclass may not."""
        return type(self).read_file is PlainText.read_file

    def _read_joined_files(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Split many small files into lines at once, because the cost for each file would dominate."""
        for start in range(0, len(self._files), _JOINED_FILE_COUNT):
            files = self._files[start : start + _JOINED_FILE_COUNT]
            if joined := join_small_files(files):
                block, offsets = joined
                table = pa.table(
                    {get_single_column(columns, files[0].name, "plain text"): block.split_lines()}
                )
                indices = np.arange(len(files), dtype=np.int32).repeat(np.diff(offsets))
                yield Chunk(table, start + indices, 1 + np.arange(len(block)) - offsets[indices])
            else:
                for chunk in TextSource.read(replace(self, path=files), columns):
                    yield replace(chunk, file=chunk.file + start)

    def read_file(self, file: LocalFile, columns: Sequence[str]) -> Iterator[Rows]:
        name = get_single_column(columns, file.name, "plain text")
        if self.unit == "line":
            for block in read_blocks(file, self.encoding):
                yield pa.table({name: block.split_lines()}), block.first_line + np.arange(len(block))
        elif self.unit == "paragraph":
            for raw_block in read_blocks(file, self.encoding, find_paragraph_boundary):
                block = raw_block.normalize_newlines()
                has_text = np.asarray(pc.not_equal(block.split_lines(trim=" \t"), ""))
                starts, stops = (
                    np.flatnonzero(np.diff(has_text, prepend=False, append=False)).reshape(-1, 2).T
                )
                texts = block.copy_ranges(block.offsets[starts], block.offsets[stops] - 1)
                yield pa.table({name: texts}), block.first_line + starts
        else:  # an empty file is a record too, so that parallel lists of files stay aligned
            block = read_single_block(file, self.encoding).normalize_newlines()
            yield (
                pa.table({name: block.view_strings(np.array([0, len(block.data) - 1]))}),
                np.ones(1, np.int64),
            )
