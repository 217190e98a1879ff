"""Read FASTA files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.strings import view_strings
from lit_seq.core.types import Ints
from lit_seq.sources.base import Rows
from lit_seq.sources.columns import get_column_index
from lit_seq.sources.file_source import TextSource
from lit_seq.sources.io.line_reader import LineBlock, read_blocks
from lit_seq.sources.io.local_file import LocalFile

_COLUMNS = ("id", "description", "sequence")
_HEADER, _COMMENT, _SPACE = b">; "


@dataclass(frozen=True, repr=False)
class Fasta(TextSource):
    """Biological sequences, in the columns ``id``, ``description`` and ``sequence``.

    ``id`` is the first word of the header, and ``description`` is the rest. ``sequence`` preserves letter
    case and has no whitespace. Lines that start with ``;`` are comments.
    """

    def _get_record_boundary(self, file: LocalFile) -> re.Pattern[bytes] | None:
        return re.compile(rb"\n(?=>)")

    def read_file(self, file: LocalFile, columns: Sequence[str]) -> Iterator[Rows]:
        keys = {name: _COLUMNS[get_column_index(name, _COLUMNS, file.name)] for name in columns}
        for block in read_blocks(file, self.encoding, lambda data: data.rfind(b"\n>") + 1):
            header_lines = np.flatnonzero(block.array[block.offsets[:-1]] == _HEADER)
            values = {"sequence": _parse_sequences(block, header_lines, file)}
            if set(keys.values()) != {"sequence"}:
                headers = block.copy_ranges(block.offsets[header_lines] + 1, block.offsets[header_lines + 1])
                # The trailing LF splits even a header without a description into two parts.
                parts = pc.ascii_split_whitespace(pc.ascii_ltrim(headers, " \t"), max_splits=1)
                values["id"] = pc.list_element(parts, 0)
                values["description"] = pc.ascii_trim_whitespace(pc.list_element(parts, 1))
            yield pa.table({name: values[key] for name, key in keys.items()}), block.first_line + header_lines


def _parse_sequences(block: LineBlock, header_lines: Ints, file: LocalFile) -> pa.LargeStringArray:
    starts = block.offsets[:-1]
    is_skipped = np.isin(block.array[starts], (_HEADER, _COMMENT))
    lines = block.copy_ranges(starts, np.where(is_skipped, starts, block.offsets[1:] - 1))
    if _view_bytes(lines).min(initial=255) <= _SPACE:
        lines = pc.ascii_trim_whitespace(lines)
        if _view_bytes(lines).min(initial=255) <= _SPACE:
            lines = pc.replace_substring_regex(lines, r"\s+", "")

    # The lines are now contiguous, so each sequence is a range of their data buffer.
    _, offsets_buffer, data = lines.buffers()
    line_offsets = np.frombuffer(offsets_buffer, np.int64, len(lines) + 1)
    offsets = np.append(line_offsets[header_lines], line_offsets[-1])
    if offsets[0]:
        location = file.format_location(block.first_line + int(np.argmax(line_offsets > 0)) - 1)
        raise ValueError(f"{location}: a sequence must follow a header. Add a line such as '>name' above it.")
    if len(markers := np.flatnonzero(_view_bytes(lines) == _HEADER)):
        location = file.format_location(block.first_line + int((line_offsets <= markers[0]).sum()) - 1)
        raise ValueError(f"{location}: a header's '>' must start its line. Insert a newline before it.")
    return view_strings(data, offsets)


def _view_bytes(lines: pa.LargeStringArray) -> NDArray[np.uint8]:
    return np.frombuffer(lines.buffers()[2], np.uint8, pc.sum(pc.binary_length(lines)).as_py())
