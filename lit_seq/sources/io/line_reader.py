"""Read a text file as blocks of complete records in valid UTF-8."""

import codecs
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.strings import view_strings
from lit_seq.core.types import Ints
from lit_seq.sources import base
from lit_seq.sources.io.compression import open_binary
from lit_seq.sources.io.local_file import FileRange, LocalFile

MAX_RECORD_BYTES = 512 << 20
SMALL_FILE_BYTES = 64 << 10
LF = ord("\n")
_SCAN_BYTES = 1 << 18  # a mask of this size fits the CPU cache and causes no page faults
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\noid ")
PARAGRAPH_BOUNDARY = re.compile(rb"\n[ \t\r]*\n")
_THROUGH_LAST_BLANK_LINE = re.compile(rb".*\n[ \t\r]*\n", re.DOTALL)


@dataclass(frozen=True)
class LineBlock:
    """Consecutive complete lines of a file. Its length is the number of lines.

    Attributes:
        data: The bytes of the lines. Each line ends in LF.
        first_line: The one-based line number of the first line.
    """

    data: bytes
    first_line: int

    def __len__(self) -> int:
        return self._line_count

    @cached_property
    def _line_count(self) -> int:
        if "offsets" in vars(self):
            return len(self.offsets) - 1
        # Several times faster than `bytes.count`.
        return sum(int(np.count_nonzero(mask)) for mask in self._scan_for(LF))

    @cached_property
    def array(self) -> NDArray[np.uint8]:
        """A read-only view of ``data``."""
        return np.frombuffer(self.data, np.uint8)

    @cached_property
    def offsets(self) -> Ints:
        """The byte offset of each line, and the end offset. Shape ``[lines + 1]``."""
        return np.concatenate([[0], self.find_byte(LF) + 1])

    def find_byte(self, *values: int) -> Ints:
        """Return the ascending offsets of the bytes that equal one of ``values``."""
        if 0 < len(self.data) < _SCAN_BYTES:
            return np.flatnonzero(next(self._scan_for(*values)))
        bits = np.concatenate([np.empty(0, np.uint8), *map(np.packbits, self._scan_for(*values))])
        # NumPy searches a dense mask without branching, so drop each group of eight that has no match.
        groups = np.flatnonzero(bits != 0)
        matches = np.flatnonzero(np.unpackbits(bits.take(groups)).view(np.bool_))
        return (groups << 3).take(matches >> 3) + (matches & 7)

    def view_strings(self, offsets: Ints) -> pa.LargeStringArray:
        """Return a zero-copy view of the text between consecutive ``offsets``."""
        return view_strings(self.data, offsets)

    def copy_ranges(self, starts: Ints, stops: Ints) -> pa.LargeStringArray:
        """Return the text of the ascending, disjoint byte ranges from ``starts`` to ``stops``."""
        bounds = np.zeros(2 * len(starts) + 1, np.int64)
        bounds[1::2], bounds[2::2] = starts, stops
        return pc.take(self.view_strings(bounds), np.arange(1, len(bounds), 2), boundscheck=False)

    def split_lines(self, trim: str = "") -> pa.LargeStringArray:
        """Return the lines without trailing LF, CR or characters of ``trim``."""
        return pc.ascii_rtrim(self.view_strings(self.offsets), "\r\n" + trim)

    def normalize_newlines(self) -> "LineBlock":
        """Return the block with LF in place of CRLF, and of the CR CR LF of a file converted twice."""
        if b"\r" not in self.data:
            return self
        return LineBlock(self.data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n"), self.first_line)

    def _scan_for(self, value: int, *other_values: int) -> Iterator[NDArray[np.bool_]]:
        for start in range(0, len(self.data), _SCAN_BYTES):
            part = self.array[start : start + _SCAN_BYTES]
            mask = part == value
            for other_value in other_values:
                mask |= part == other_value
            yield mask


def find_paragraph_boundary(data: bytes) -> int:
    """Return the offset after the last blank line of ``data``, or 0."""
    match = _THROUGH_LAST_BLANK_LINE.match(data)
    return match.end() if match else 0


def read_blocks(
    file: LocalFile, encoding: str, find_boundary: Callable[[bytes], int] = lambda data: data.rfind(b"\n") + 1
) -> Iterator[LineBlock]:
    """Yield the blocks of a file. Only LF ends a line. In a file without LF, CR does.

    Args:
        file: The file to read.
        encoding: The canonical name of the text encoding.
        find_boundary: Returns the offset of the last record boundary in the bytes of one read, or 0 if there
            is none. By default each line is a record.

    Raises:
        ValueError: The file is not text in ``encoding``, or a record exceeds `MAX_RECORD_BYTES`.
    """
    first_line, pending_size = file.first_line, 0
    pending: list[bytes | memoryview] = []
    buffers = _read_as_utf8(file, encoding)
    head = next(buffers)
    has_bom = (_read_signature(file) if file.range else head).startswith(codecs.BOM_UTF8)
    has_bom = has_bom or encoding in ("utf-16", "utf-32")
    buffers = chain([head.removeprefix(codecs.BOM_UTF8)], buffers)
    del head
    for data in buffers:
        if end := find_boundary(data):
            block = LineBlock(b"".join([*pending, memoryview(data)[:end]]), first_line)
            pending_size, pending = 0, []
            yield _remove_boms(_validate_utf8(block, file), has_bom, file)
            first_line += len(block)  # free if the consumer has computed the offsets
        pending.append(data[end:])
        pending_size += len(data) - end
        if pending_size > MAX_RECORD_BYTES:
            raise ValueError(
                f"{file.format_location(first_line)}: a record must be at most {MAX_RECORD_BYTES >> 20} MiB. "
                "Check the file's format and look for an unclosed quote, or split the record."
            )
    if pending_size:
        tail = b"".join(pending)
        pending.clear()
        if first_line == 1 and b"\n" not in tail and not file.is_continuation:
            tail = tail.replace(b"\r", b"\n")
        tail += b"" if tail.endswith(b"\n") else b"\n"
        block = LineBlock(tail, first_line)
        yield _remove_boms(_validate_utf8(block, file), has_bom, file)
        first_line += len(block)
    if file.range:
        file.range.line_count = first_line - file.range.first_line


def join_small_files(files: Sequence[LocalFile]) -> tuple[LineBlock, Ints] | None:
    """Return the lines of the UTF-8 ``files`` as one block, and [files + 1] offsets into its lines.

    Return None unless each file is small, and `read_blocks` would neither change nor reject its bytes.
    """
    contents = []
    for file in files:
        if file.compression:
            return None
        with file.path.open("rb", buffering=0) as stream:
            if os.fstat(stream.fileno()).st_size > SMALL_FILE_BYTES:
                return None
            data = stream.readall()
        if _LFS_POINTER.match(data) or (b"\n" not in data and b"\r" in data):
            return None
        contents.append(data if data.endswith(b"\n") or not data else data + b"\n")
    block = LineBlock(b"".join(contents), 1)
    try:
        text = block.data.decode()
    except UnicodeDecodeError:
        return None
    if "\0" in text or "\ufeff" in text:
        return None
    return block, np.searchsorted(block.offsets, np.cumsum([0, *map(len, contents)]))


def count_preceding_lines(file: LocalFile) -> int:
    """Return the number of lines before the byte range of ``file``."""
    assert file.range is not None
    with open_binary(replace(file, range=FileRange(0, file.range.start))) as stream:
        return sum(data.count(b"\n") for data in iter(lambda: stream.read(base.CHUNK_BYTES), b""))


def read_single_block(file: LocalFile, encoding: str) -> LineBlock:
    """Return all of ``file`` as one block. An empty file has one blank line."""
    return next(read_blocks(file, encoding, lambda _: 0), LineBlock(b"\n", 1))


def _read_signature(file: LocalFile) -> bytes:
    with file.path.open("rb") as stream:
        return stream.read(len(codecs.BOM_UTF8))


def _read_as_utf8(file: LocalFile, encoding: str) -> Iterator[bytes]:
    with open_binary(file) as stream:
        buffers: Iterator[bytes] = iter(lambda: stream.read(base.CHUNK_BYTES), b"")
        if file.range:  # each read ends where one of the complete file would
            buffers = chain([stream.read(base.CHUNK_BYTES + -file.range.start % base.CHUNK_BYTES)], buffers)
        if encoding != "utf-8":
            buffers = _transcode_to_utf8(buffers, file, encoding)
        head = next(buffers, b"")
        if b"\0" in head[:2] and not file.is_continuation:  # ASCII text in UTF-16 is also valid UTF-8
            raise _create_encoding_error(file, 1, encoding, head[:4])
        if _LFS_POINTER.match(head) and not file.is_continuation:
            raise ValueError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        yield head
        yield from buffers


def _transcode_to_utf8(buffers: Iterator[bytes], file: LocalFile, encoding: str) -> Iterator[bytes]:
    line = 1
    try:
        for text in codecs.iterdecode(buffers, encoding):
            line += text.count("\n")
            yield text.encode()
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise _create_encoding_error(file, line, encoding, error.object[error.start : error.end]) from None
    except UnicodeError as error:  # UTF-16 without a byte-order mark
        raise ValueError(f"{file.format_location(line)}: {error}. Check the `encoding` option.") from None


def _remove_boms(block: LineBlock, has_bom: bool, file: LocalFile) -> LineBlock:
    """Remove the byte-order marks of concatenated files. ``has_bom`` tells whether the first file had one."""
    if codecs.BOM_UTF8[0] not in block.data or not len(starts := _find_boms(block)):
        return block
    if not has_bom:  # otherwise a mark is within a line if the previous file has no final newline
        is_run_start = np.diff(starts, prepend=-4) > 3
        starts_line = block.array[starts[is_run_start] - 1] == LF  # offset -1 is the block's final LF
        if not len(starts := starts[starts_line[np.cumsum(is_run_start) - 1]]):
            return block
    file.applied_fixes.add("byte-order mark")
    parts = map(slice, [0, *(starts + 3).tolist()], [*starts.tolist(), None])
    return LineBlock(b"".join(map(memoryview(block.data).__getitem__, parts)), block.first_line)


def _find_boms(block: LineBlock) -> Ints:
    first_byte, second_byte, third_byte = codecs.BOM_UTF8
    matches, start = [np.empty(0, np.int64)], 0
    while (start := block.data.find(first_byte, start)) >= 0:  # much faster than a search for three bytes
        part = block.array[start : start + _SCAN_BYTES + 1]
        starts = start + np.flatnonzero((part[:-1] == first_byte) & (part[1:] == second_byte))
        matches.append(starts[block.array[starts + 2] == third_byte])
        start += _SCAN_BYTES
    return np.concatenate(matches)


def _validate_utf8(block: LineBlock, file: LocalFile) -> LineBlock:
    try:
        block.view_strings(np.array([0, len(block.data)])).validate(full=True)
    except pa.ArrowInvalid:
        try:
            block.data.decode()
        except UnicodeDecodeError as error:  # unlike Arrow, Python reports the offset
            line = block.first_line + block.data.count(b"\n", 0, error.start)
            raise _create_encoding_error(file, line, "utf-8", block.data[error.start : error.end]) from None
    return block


def _create_encoding_error(file: LocalFile, line: int, encoding: str, invalid_bytes: bytes) -> ValueError:
    return ValueError(
        f"{file.format_location(line)}: {invalid_bytes!r} is not text in {encoding.upper()}. Save the file "
        "as UTF-8, or set the `encoding` option, as in Files(path, encoding='cp1252') or 'utf-16'."
    )
