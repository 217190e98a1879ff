"""Split CSV text into records and cells with array operations.

``pyarrow.csv`` reports no line numbers and silently reads ``"a" b`` as ``a b``, so it would need the scan for
quotes too. After that scan, copying the cells is faster: parsing with Arrow lowers throughput by 20 to 40%.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.strings import view_strings
from lit_seq.core.types import Ints
from lit_seq.sources.io.line_reader import LF, MAX_RECORD_BYTES, LineBlock
from lit_seq.sources.io.local_file import LocalFile

QUOTE, SPACE, CR = b'" \r'


@dataclass(frozen=True)
class Dialect:
    """The syntax of a CSV file.

    Attributes:
        delimiter: The byte between cells.
        quoting: Whether a quote at the start of a cell opens a quoted cell. Any other quote is literal.
        skip_initial_space: Whether one space after a delimiter is part of the delimiter.
        is_single_column: Whether there is one column, so that the row ``""`` is an empty string.
    """

    delimiter: int
    quoting: bool = False
    skip_initial_space: bool = False
    is_single_column: bool = False


class QuoteRanges:
    """The quoted byte ranges of a block. ``starts_quoted`` continues an open range of the previous block.

    Attributes:
        bounds: Alternating start and end offsets of the ranges.
        is_open: Whether the last range has no end.
        error_offsets: The offset after each closing quote that more text follows.
        escapes: The offset of the second quote of each escaped quote.
        has_literal_quotes: Whether an unquoted cell contains a quote.
    """

    def __init__(self, block: LineBlock, dialect: Dialect, starts_quoted: bool = False) -> None:
        self.block, self.dialect = block, dialect
        array = block.array
        quotes = block.find_byte(QUOTE) if dialect.quoting and QUOTE in block.data else np.empty(0, np.int64)
        is_gap: NDArray[np.bool_] = np.diff(np.concatenate([[-2], quotes, [len(array) + 1]])) > 1
        # The bounds of each run of adjacent quotes.
        starts, stops = quotes.compress(is_gap[:-1]), quotes.compress(is_gap[1:]) + 1
        previous = array[starts - 1]  # offset -1 is the block's final LF
        starts_cell = (previous == dialect.delimiter) | (previous == LF)
        if dialect.skip_initial_space:
            starts_cell |= (previous == SPACE) & (array[starts - 2] == dialect.delimiter)

        # Only a run of odd length changes the state: it toggles it at the start of a cell, and otherwise
        # resets it to unquoted. So the state is the parity of the toggles since the last reset.
        is_odd = (stops - starts) & 1 == 1
        toggles = np.cumsum(is_odd & starts_cell) + starts_quoted
        quoted_after = (toggles - np.maximum.accumulate(np.where(is_odd & ~starts_cell, toggles, 0))) & 1 == 1
        quoted_before = np.concatenate([[starts_quoted], quoted_after])[:-1]

        self.bounds: Ints = np.append(np.full(int(starts_quoted), -1), starts[quoted_after != quoted_before])
        self.is_open = len(self.bounds) % 2 == 1
        is_syntax = quoted_before | starts_cell
        is_escaped = is_syntax & (stops - starts - ~quoted_before > 1)
        content_starts = (starts + ~quoted_before)[is_escaped]  # after an opening quote
        counts = (stops[is_escaped] - content_starts) // 2
        run_offsets = np.repeat(content_starts - 2 * (np.cumsum(counts) - counts), counts)
        self.escapes: Ints = run_offsets + 2 * np.arange(len(run_offsets)) + 1
        self.has_literal_quotes = not is_syntax.all()
        closed = stops[is_syntax & ~quoted_after]
        ends = closed + (array[closed] == SPACE)
        ends_cell = (array[ends] == dialect.delimiter) | (array[ends + (array[ends] == CR)] == LF)
        self.error_offsets: Ints = closed[~ends_cell]

    def is_quoted(self, offsets: Ints) -> NDArray[np.bool_]:
        """Return whether each of the ascending ``offsets`` is in a quoted range."""
        return np.repeat(np.arange(len(self.bounds) + 1) & 1 == 1, _count_between(self.bounds, offsets))


class CsvRecords:
    """The non-empty records of a block that starts and ends outside quotes.

    Attributes:
        lines: The line number at which each record starts. Shape ``[records]``.
        empty_lines: The line number of each empty row, which is not a record.
        cell_counts: The number of cells of each record. Shape ``[records]``.
    """

    def __init__(self, quotes: QuoteRanges) -> None:
        self._block, self._dialect, array = quotes.block, quotes.dialect, quotes.block.array
        separators = self._block.find_byte(self._dialect.delimiter, LF)
        quoted_newlines = separators[:0]
        if len(quotes.bounds):
            is_quoted = quotes.is_quoted(separators)
            quoted, separators = separators[is_quoted], separators[~is_quoted]
            quoted_newlines = quoted[array.take(quoted) == LF]
        self._separators = np.append(-1, separators)  # cell i is between separators i and i + 1
        first_cells = np.flatnonzero(np.append(True, array.take(separators) == LF))
        offsets = self._separators.take(first_cells) + 1
        is_empty = self._is_empty(offsets)
        self._has_empty_rows = bool(is_empty.any())
        rows = ~is_empty if self._has_empty_rows else slice(None)  # a slice avoids copies
        self._first_cells = first_cells[:-1][rows]
        self.cell_counts: Ints = np.diff(first_cells)[rows]
        lines = np.arange(self._block.first_line, self._block.first_line + len(offsets))
        if len(quoted_newlines):
            counts = _count_between(quoted_newlines, offsets)
            lines += np.repeat(np.arange(len(counts)), counts)
        self.lines: Ints = lines[:-1][rows]
        self.empty_lines: Ints = lines[:-1][is_empty]
        self._starts, self._stops = offsets[:-1][rows], offsets[1:][rows]
        quoted_crs = quoted_newlines[array.take(quoted_newlines - 1) == CR] - 1
        self._dropped_offsets = np.sort(np.append(quotes.escapes, quoted_crs))

    def __len__(self) -> int:
        return len(self.lines)

    def get_raw_text(self, index: int) -> str:
        """Return record ``index`` as it is stored in the file."""
        return self._block.data[self._starts[index] : self._stops[index]].decode()

    def find_lines(self, raw_text: str) -> Ints:
        """Return the lines of the records that equal ``raw_text``, except for the line ending."""
        raw_text = raw_text.strip("\r\n")
        extra_bytes = self._stops - self._starts - len(raw_text.encode())
        candidates = np.flatnonzero((extra_bytes > 0) & (extra_bytes <= 3))
        texts = self._block.copy_ranges(self._starts[candidates], self._stops[candidates])
        return self.lines[candidates[np.asarray(pc.equal(pc.utf8_trim(texts, "\r\n"), raw_text))]]

    def parse_first_record(self) -> list[str]:
        """Return the cells of the first record."""
        return list(self._copy_cells(self._first_cells[0] + np.arange(self.cell_counts[0])).to_pylist())

    def parse_column(self, index: int, width: int) -> pa.LargeStringArray:
        """Return the cell at ``index`` of each record. Each record must have ``width`` cells."""
        cells = self._first_cells + index if self._has_empty_rows else slice(index, None, width)
        return self._copy_cells(cells)

    def _copy_cells(self, cells: Ints | slice) -> pa.LargeStringArray:
        block, array = self._block, self._block.array
        starts, stops = self._separators[:-1][cells] + 1, self._separators[1:][cells].copy()
        if CR in block.data:
            stops -= (array.take(stops - 1) == CR) & (array.take(stops) == LF)
        if self._dialect.skip_initial_space:
            starts += (array[starts] == SPACE) & (array[starts - 1] != LF)
        if self._dialect.quoting:
            quoted = np.flatnonzero(array.take(starts) == QUOTE)
            starts[quoted] += 1
            stops[quoted] -= 1 + (array.take(stops[quoted] - 1) == SPACE)
        return _copy_ranges_without(block, starts, stops, self._dropped_offsets)

    def _is_empty(self, offsets: Ints) -> NDArray[np.bool_]:
        dialect, array = self._dialect, self._block.array
        first_bytes = array.take(offsets[:-1])
        is_empty: NDArray[np.bool_] = (first_bytes <= SPACE) | (first_bytes == dialect.delimiter)
        quoted = np.flatnonzero(first_bytes == QUOTE)
        is_empty[quoted] = array.take(offsets[quoted] + 1) == QUOTE
        if is_empty.any():  # only these candidates pay for the regular expression
            cell = r'[ \t]*(""[ \t]*)?' if dialect.quoting and not dialect.is_single_column else r"[ \t]*"
            pattern = rf"^{cell}(\x{dialect.delimiter:02x}{cell})*\r?\n$"
            candidates = self._block.view_strings(offsets).filter(is_empty)
            is_empty[is_empty] = np.asarray(pc.match_substring_regex(candidates, pattern))
        return is_empty


def _count_between(bounds: Ints, offsets: Ints) -> Ints:
    """Return the sizes of the groups into which ``bounds`` split ``offsets``. Shape ``[bounds + 1]``."""
    return np.diff(np.concatenate([[0], np.searchsorted(offsets, bounds, "right"), [len(offsets)]]))


def _copy_ranges_without(block: LineBlock, starts: Ints, stops: Ints, dropped: Ints) -> pa.LargeStringArray:
    """Return the result of `LineBlock.copy_ranges` without the bytes at the offsets ``dropped``."""
    rows = np.searchsorted(stops, dropped, "right")
    is_in_range = np.append(starts, len(block.data)).take(rows) <= dropped
    rows, dropped = rows[is_in_range], dropped[is_in_range]
    if not len(dropped):
        return block.copy_ranges(starts, stops)
    # Split each range at its dropped bytes. The copies are contiguous, so deleting an offset joins two.
    parts = block.copy_ranges(np.insert(starts, rows + 1, dropped + 1), np.insert(stops, rows, dropped))
    _, offsets, data = parts.buffers()
    joined = np.delete(np.frombuffer(offsets, np.int64, len(parts) + 1), rows + 1 + np.arange(len(rows)))
    return view_strings(data, joined)


def align_to_records(blocks: Iterator[LineBlock], dialect: Dialect, file: LocalFile) -> Iterator[QuoteRanges]:
    """Split ``blocks`` again so that no record spans two. Raise `ValueError` for malformed quoting."""
    pending: list[bytes] = []
    first_line = pending_size = 0
    for block in blocks:
        quotes = QuoteRanges(block, dialect, starts_quoted=bool(pending))
        if len(quotes.error_offsets):
            line = block.first_line + block.data.count(b"\n", 0, quotes.error_offsets[0])
            raise ValueError(
                f"{file.format_location(line)}: a quoted cell must end at its closing quote. Escape a quote "
                'within quotes as "", or pass quoting=False if quotes are literal text.'
            )
        if not pending and not quotes.is_open:
            yield quotes
            continue
        if not pending:
            first_line = block.first_line
        record_ends = np.flatnonzero(~quotes.is_quoted(block.offsets[1:] - 1)) + 1
        if boundary := int(block.offsets[record_ends[-1]]) if len(record_ends) else 0:
            aligned_block = LineBlock(b"".join([*pending, block.data[:boundary]]), first_line)
            pending, first_line, pending_size = [], block.first_line + int(record_ends[-1]), 0
            yield QuoteRanges(aligned_block, dialect)
        if quotes.is_open:
            pending.append(block.data[boundary:])
            pending_size += len(pending[-1])
        if pending_size > MAX_RECORD_BYTES:
            break
    if pending:
        raise ValueError(
            f"{file.format_location(first_line)}: a quote is not closed within the file or the record "
            f"limit of {MAX_RECORD_BYTES >> 20} MiB. Close it, or pass quoting=False if it is literal text."
        )
