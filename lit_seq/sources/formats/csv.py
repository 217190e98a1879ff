"""Read CSV and TSV files, and detect their dialect."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import chain, islice
from typing import ClassVar

import numpy as np
import pyarrow as pa

from lit_seq.core.parallel import map_in_threads
from lit_seq.core.types import Ints
from lit_seq.core.validation import check_integer
from lit_seq.sources.arrow_conversion import build_table
from lit_seq.sources.base import Rows
from lit_seq.sources.columns import get_column_index, match_columns
from lit_seq.sources.file_source import TextSource, validate_column_names
from lit_seq.sources.formats.csv_records import QUOTE, CsvRecords, Dialect, QuoteRanges, align_to_records
from lit_seq.sources.io.line_reader import LF, LineBlock, read_blocks
from lit_seq.sources.io.local_file import LocalFile
from lit_seq.sources.messages import find_tools_columns

_TAB = ord("\t")
_NON_EMPTY_ROW = re.compile(rb'^[ \t,;"]*[^ \t,;"\r\n].*\n', re.MULTILINE)
_SEP_DIRECTIVE = re.compile(rb'"?sep=([^"\r\n\0])"? *\r?\n')  # declares the delimiter to Excel
_QUOTED_TEXT = re.compile(rb'"[^"]*"')
_MAX_TITLE_ROWS = 20
_SAMPLE_LINES = 1000


@dataclass(frozen=True, repr=False)
class Csv(TextSource):
    """Comma-separated values. Every cell is a string, and empty rows are skipped.

    Attributes:
        columns: The names of all columns, for a file without a header.
        delimiter: One ASCII character. By default, comma, semicolon, tab or ``|`` is detected from the first
            row.
        quoting: Whether cells may be quoted. Defaults to True, except in a tab-separated file. There quotes
            are literal unless the entire file is quoted as a spreadsheet exports it.
        skip_lines: The number of lines to skip at the start, such as a title.
    """

    columns: Sequence[str] | None = None
    _: KW_ONLY
    delimiter: str | None = None
    quoting: bool | None = None
    skip_lines: int = 0

    _DELIMITERS: ClassVar[bytes] = b",;\t|"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "columns", validate_column_names(self.columns))
        if self.delimiter is not None and not re.fullmatch(r'(?!["\r\n])[\x01-\x7f]', self.delimiter):
            raise ValueError(f"`delimiter` must be one ASCII character, such as ';', got {self.delimiter!r}.")
        check_integer("skip_lines", self.skip_lines, 0)

    def read_file(self, file: LocalFile, columns: Sequence[str]) -> Iterator[Rows]:
        quoted_blocks = self._scan_blocks(file)
        if (first_records := next(filter(len, map(CsvRecords, quoted_blocks)), None)) is None:
            return

        first_row, first_line = first_records.parse_first_record(), first_records.lines[0]
        has_header = self._is_header(first_row)
        names = first_row if has_header else self.columns or ()
        hint = "" if self.columns else _get_header_hint(first_records, columns)
        tools = find_tools_columns(columns, names)
        requested = [*columns, *tools]
        indices = [
            get_column_index(name, names, file.format_location(first_line), hint) for name in requested
        ]
        header = first_records.get_raw_text(0) if has_header and len(names) > 1 else None

        def parse_records(records: CsvRecords, start: int = 0) -> Rows:
            _check_cell_counts(records, len(names), file)
            if header and (line := next((n for n in records.find_lines(header) if n > first_line), None)):
                raise ValueError(
                    f"{file.format_location(line)} repeats the header. Remove it, and pass several files as "
                    "a list or a glob."
                )
            arrays = [records.parse_column(index, len(names)) for index in indices]
            table, lines = pa.table(arrays, names=requested)[start:], records.lines[start:]
            if tools and len(lines):
                table = build_table(table.to_pylist(), columns, lambda row: file.format_location(lines[row]))
            return table, lines

        yield parse_records(first_records, int(has_header))
        yield from map_in_threads(lambda quotes: parse_records(CsvRecords(quotes)), quoted_blocks)

    def find_empty_rows(self) -> list[Ints]:
        return list(map(self._find_empty_lines, self._files))

    def _find_empty_lines(self, file: LocalFile) -> Ints:
        if (head := next(self._read_from_first_row(file), None)) is None:
            return np.arange(self.skip_lines, sum(map(len, read_blocks(file, self.encoding)))) + 1
        lines, header_line = [np.arange(self.skip_lines + 1, head.first_line)], None
        for records in map(CsvRecords, self._scan_blocks(file)):
            lines.append(records.empty_lines)
            if header_line is None and len(records):
                header_line = records.lines[0] if self._is_header(records.parse_first_record()) else 0
        all_lines: Ints = np.concatenate(lines)
        return all_lines[all_lines > (header_line or 0)]

    def _is_header(self, row: Sequence[str]) -> bool:
        return all(match_columns(name, row) for name in self.columns or ())

    def _scan_blocks(self, file: LocalFile) -> Iterator[QuoteRanges]:
        """Yield the quoted ranges of the blocks from the first row, in the detected dialect."""
        blocks = self._read_from_first_row(file)
        if (head := next(blocks, None)) is None:
            return
        if re.match(rb".*\r\r\n", head.data):  # the default output of Python's csv module on Windows
            head, blocks = head.normalize_newlines(), map(LineBlock.normalize_newlines, blocks)
        dialect = self._detect_dialect(head, file)
        if directive := _SEP_DIRECTIVE.match(head.data):
            head = LineBlock(head.data[directive.end() :], head.first_line + 1)
        yield from self._find_quotes(chain([head], blocks), dialect, file)

    def _read_from_first_row(self, file: LocalFile) -> Iterator[LineBlock]:
        """Yield the blocks from the first non-empty row after ``skip_lines``."""
        blocks = read_blocks(file, self.encoding)
        for block in blocks:
            skip_count = self.skip_lines + 1 - block.first_line
            start = block.offsets[min(skip_count, len(block))] if skip_count > 0 else 0
            if row := _NON_EMPTY_ROW.search(block.data, start):
                line = block.first_line + block.data.count(b"\n", 0, row.start())
                yield LineBlock(block.data[row.start() :], line)
                yield from blocks

    def _detect_dialect(self, head: LineBlock, file: LocalFile) -> Dialect:
        # `csv.Sniffer` guesses from character frequencies, so it splits one column of prose at its spaces.
        row = head.data[: head.data.index(b"\n") + 1]
        unquoted = _QUOTED_TEXT.sub(b"", row)
        if self.columns is None and b"\r" in unquoted.rstrip():
            raise ValueError(
                f"{file.format_location(head.first_line)}: the header contains a CR, so both CR and LF "
                "seem to end lines. Save the file with LF or CRLF."
            )
        if self.delimiter is not None:
            delimiter = ord(self.delimiter)
        elif directive := _SEP_DIRECTIVE.match(row):
            delimiter = ord(directive[1])
        elif self.columns is not None:
            delimiter = self._detect_delimiter(row, len(self.columns) - 1, file)
        else:
            delimiter = _TAB if _TAB in unquoted.strip() else max(self._DELIMITERS, key=unquoted.count)
        # Only in a header is a space after each delimiter certainly not data.
        has_spaces = not self.columns and unquoted.count(b"%c " % delimiter) == unquoted.count(delimiter) > 0
        return Dialect(delimiter, skip_initial_space=has_spaces, is_single_column=delimiter not in unquoted)

    def _detect_delimiter(self, row: bytes, count: int, file: LocalFile) -> int:
        """Return the delimiter that occurs ``count`` times in the first ``row`` and in the next rows."""
        unquoted = _QUOTED_TEXT.sub(b"", row)
        candidates = [byte for byte in self._DELIMITERS if count in (row.count(byte), unquoted.count(byte))]
        if len(candidates) < 2 or not count or candidates[0] == _TAB:
            return (candidates or self._DELIMITERS)[0]
        lines = (line for block in self._read_from_first_row(file) for line in io.BytesIO(block.data))
        sample = b"".join(islice(lines, _SAMPLE_LINES))
        if self.quoting is not False:  # the sample may end within a quoted cell
            sample = re.sub(rb'(?m)^.*"[^"]*\Z', b"", _QUOTED_TEXT.sub(b"_", sample)) or sample
        rows = _NON_EMPTY_ROW.findall(sample)
        matches = [byte for byte in candidates if all(line.count(byte) == count for line in rows)]
        if len(matches) > 1:
            raise ValueError(
                f"{file.name} has an ambiguous delimiter: each of {list(map(chr, matches))} splits its first "
                f"rows, such as {row.decode().strip()[:80]!r}, into {count + 1} cells. Set `delimiter`."
            )
        if matches and matches[0] != candidates[0]:
            file.applied_fixes.add("delimiter")
        return (matches or candidates)[0]

    def _find_quotes(
        self, blocks: Iterator[LineBlock], dialect: Dialect, file: LocalFile
    ) -> Iterator[QuoteRanges]:
        for block in blocks:
            if QUOTE not in block.data:  # detection may read the entire file, so defer it to the first quote
                yield QuoteRanges(block, dialect)
                continue
            if (quoting := self.quoting) is None:
                all_blocks = self._read_from_first_row(file)
                quoting = dialect.delimiter != _TAB or _is_quoted_tsv(
                    all_blocks, dialect.is_single_column, file
                )
            yield from align_to_records(chain([block], blocks), replace(dialect, quoting=bool(quoting)), file)


@dataclass(frozen=True, repr=False)
class Tsv(Csv):
    """Tab-separated values, with the options of `Csv`."""

    _DELIMITERS: ClassVar[bytes] = b"\t,;|"


def _is_quoted_tsv(blocks: Iterator[LineBlock], is_single_column: bool, file: LocalFile) -> bool:
    """Return whether all quotes are well formed, and either a cell requires them or each line has some."""
    requires_quotes, has_multiline_cell, quoted_cell_count, line_count = False, False, 0, 0
    try:
        for quotes in align_to_records(blocks, Dialect(_TAB, quoting=True), file):
            if quotes.has_literal_quotes:
                return False
            has_tab, has_newline = (
                np.diff(np.searchsorted(quotes.block.find_byte(byte), quotes.bounds))[::2] > 0
                for byte in (_TAB, LF)
            )
            # Literal quotes on two rows enclose both a tab and a newline, which a real cell rarely contains.
            requires_quotes |= len(quotes.escapes) > 0 or bool((has_tab & ~has_newline).any())
            has_multiline_cell |= bool((has_newline & ~has_tab).any())
            quoted_cell_count += len(has_tab)
            is_counted = np.diff(quotes.block.offsets) > 2
            if is_single_column:
                is_counted &= ~quotes.is_quoted(quotes.block.offsets[:-1] - 1)
            line_count += int(is_counted.sum())
    except ValueError:
        return False
    if requires_quotes or quoted_cell_count >= line_count > 1:
        return True
    if has_multiline_cell and is_single_column:  # without tabs, that is also a quotation over several rows
        file.applied_fixes.add("quotation in one column")
    return has_multiline_cell and not is_single_column


def _get_header_hint(records: CsvRecords, columns: Sequence[str]) -> str:
    for index, line in enumerate(records.lines[1:_MAX_TITLE_ROWS], 1):
        names = re.split(r"[,;\t|]", records.get_raw_text(index).replace('"', ""))
        if all(match_columns(name, names) for name in columns):
            return f" Line {line} looks like the header: remove the title, or pass skip_lines={line - 1}."
    return " If the file has no header, name its columns, as in Csv(path, columns=['text', 'label'])."


def _check_cell_counts(records: CsvRecords, expected: int, file: LocalFile) -> None:
    counts = records.cell_counts
    if (is_ragged := counts != expected).any():
        index = int(is_ragged.argmax())
        raise ValueError(
            f"{file.format_location(records.lines[index])}: expected {expected} cells, got {counts[index]} "
            f"in {records.get_raw_text(index)[:80].strip()!r}. Quote a cell that contains the delimiter, "
            "remove a title above the header, or check the `delimiter`, `quoting` and `columns` options."
        )
