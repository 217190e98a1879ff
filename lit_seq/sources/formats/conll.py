"""Read CoNLL-U and CoNLL files: one word per line, and a blank line after each sentence."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import SupportsInt

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.parallel import map_in_threads
from lit_seq.core.types import Ints
from lit_seq.sources.base import Rows
from lit_seq.sources.columns import get_column_index
from lit_seq.sources.file_source import TextSource, validate_column_names
from lit_seq.sources.io.line_reader import PARAGRAPH_BOUNDARY, LineBlock, find_paragraph_boundary, read_blocks
from lit_seq.sources.io.local_file import LocalFile

_CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_WORD_LINE = re.compile(rb"^(?!# |-DOCSTART-)[ \t]*\S.*", re.MULTILINE)
# In a space-separated file "# O" is a word and its tag, so a comment must contain "key = value" or a tab.
_COMMENT_PATTERNS = {"tabs": r"^# +\S", "spaces": r"^# +\S(.*\t|\S* = )"}
_NON_WORD_ID = re.compile(rb"\d+[-.]\d+|#.*")  # a multiword token, an empty node or a comment
_SAMPLE_LINES = 200
_TAB, _HASH = b"\t#"


@dataclass(frozen=True, repr=False)
class Conllu(TextSource):
    """Universal Dependencies files. A record is a sentence, and each column is a list with one item per word.

    The columns are ``id``, ``form``, ``lemma``, ``upos``, ``xpos``, ``feats``, ``head``, ``deprel``, ``deps``
    and ``misc``. ``id`` and ``head`` contain integers. Multiword tokens and empty nodes are skipped.
    """

    def _get_record_boundary(self, file: LocalFile) -> re.Pattern[bytes] | None:
        return PARAGRAPH_BOUNDARY

    def read_file(self, file: LocalFile, columns: Sequence[str]) -> Iterator[Rows]:
        indices = {name: get_column_index(name, _CONLLU_COLUMNS, file.name) for name in columns}
        blocks = read_blocks(file, self.encoding, find_paragraph_boundary)
        yield from map_in_threads(lambda block: ConlluWordLines(block, file).parse_sentences(indices), blocks)


class ConlluWordLines:
    """The word lines of a CoNLL-U block."""

    def __init__(self, block: LineBlock, file: LocalFile) -> None:
        self._block, self._file = block, file
        self._is_blank = np.asarray(pc.binary_length(block.split_lines(trim=" \t"))) == 0
        self._lines = np.flatnonzero(~self._is_blank & (block.array[block.offsets[:-1]] != _HASH))
        self._tabs = block.find_byte(_TAB)
        first_tabs = np.searchsorted(self._tabs, block.offsets)
        self._check_lines(np.diff(first_tabs)[self._lines] == 9, "a word must have 10 tab-separated columns")
        self._first_tabs = first_tabs[self._lines]

        ids = self._get_cells(0)
        is_word = np.asarray(pc.ascii_is_decimal(ids))
        is_valid = is_word.copy()
        is_valid[~is_word] = np.asarray(pc.match_substring_regex(ids.filter(~is_word), r"^\d+[-.]\d+$"))
        self._check_lines(is_valid, "an ID must have the form 3, 3-4 or 3.1")
        self._lines, self._first_tabs = self._lines[is_word], self._first_tabs[is_word]

    def parse_sentences(self, column_indices: dict[str, int]) -> Rows:
        """Return one row per sentence, with the columns at ``column_indices`` under their names."""
        offsets = _compute_sentence_offsets(self._is_blank, self._lines)
        expected_ids = np.arange(1, offsets[-1] + 1) - np.repeat(offsets[:-1], np.diff(offsets))
        rule = "word IDs must be consecutive from 1, and a blank line must end each sentence"
        self._check_lines(np.asarray(self._parse_column(0)) == expected_ids, rule)
        values = {name: self._parse_column(index) for name, index in column_indices.items()}
        return _group_by_sentence(offsets, values), self._block.first_line + self._lines[offsets[:-1]]

    def _parse_column(self, index: int) -> pa.Array:
        cells = self._get_cells(index)
        if _CONLLU_COLUMNS[index] not in ("id", "head"):
            return cells
        is_integer = np.asarray(pc.ascii_is_decimal(cells)) & (np.asarray(pc.binary_length(cells)) < 10)
        self._check_lines(is_integer, f"{_CONLLU_COLUMNS[index].upper()} must be a word index")
        return cells.cast(pa.int64())

    def _get_cells(self, index: int) -> pa.LargeStringArray:
        offsets, tabs = self._block.offsets, self._first_tabs + index
        starts = self._tabs[tabs - 1] + 1 if index else offsets[self._lines]
        if index < 9:
            return self._block.copy_ranges(starts, self._tabs[tabs])
        return pc.ascii_rtrim_whitespace(self._block.copy_ranges(starts, offsets[self._lines + 1]))

    def _check_lines(self, is_valid: NDArray[np.bool_], rule: str) -> None:
        if not is_valid.all():
            raise _create_line_error(self._block, int(self._lines[is_valid.argmin()]), rule, self._file)


@dataclass(frozen=True, repr=False)
class Conll(TextSource):
    """Columns of words and tags, as for named entities. A record is a sentence, and each column is a list.

    The separator is a tab if the first word line contains one, and otherwise spaces. A word may start with
    ``#``. ``-DOCSTART-`` lines are skipped.

    Attributes:
        columns: The names of all columns. By default the first is ``form`` and the last is ``tag``. Three
            columns of which the first counts the words are ``id``, ``form`` and ``tag``.
    """

    columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "columns", validate_column_names(self.columns))

    def read_file(self, file: LocalFile, columns: Sequence[str]) -> Iterator[Rows]:
        sample = self._read_sample(file)
        separator = "tabs" if sample and b"\t" in sample[0] else "spaces"
        names = self.columns
        for block in read_blocks(file, self.encoding, find_paragraph_boundary):
            lines = block.split_lines(trim=" \t")
            is_blank = np.asarray(pc.or_(pc.equal(lines, ""), pc.starts_with(lines, "-DOCSTART-")))
            is_comment = np.array(pc.starts_with(lines, "# "))
            matches = pc.match_substring_regex(lines.filter(is_comment), _COMMENT_PATTERNS[separator])
            is_comment[is_comment] = np.asarray(matches)
            if not len(word_lines := np.flatnonzero(~is_blank & ~is_comment)):
                continue
            if separator == "tabs":
                cells = pc.split_pattern(lines.take(word_lines), "\t")
            else:
                cells = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines.take(word_lines)))
            names = names or _get_default_names(len(cells[0]), sample, file, block.first_line + word_lines[0])
            if (is_ragged := np.diff(cells.offsets) != len(names)).any():
                rule = f"a word must have {len(names)} columns separated by {separator}"
                raise _create_line_error(block, word_lines[is_ragged.argmax()], rule, file)
            offsets = _compute_sentence_offsets(is_blank, word_lines)
            starts = np.arange(len(word_lines)) * len(names)
            values = {
                name: pc.ascii_trim(cells.values.take(starts + get_column_index(name, names, file.name)), " ")
                for name in columns
            }
            yield _group_by_sentence(offsets, values), block.first_line + word_lines[offsets[:-1]]

    def _read_sample(self, file: LocalFile) -> list[bytes]:
        """Return the first word lines."""
        blocks = read_blocks(file, self.encoding)
        lines = (match[0].rstrip() for block in blocks for match in _WORD_LINE.finditer(block.data))
        return list(islice(lines, _SAMPLE_LINES))


def _has_word_indices(first_cells: Sequence[bytes], width: int) -> bool:
    """Return whether ``first_cells`` count the words, from 0 or 1 in each sentence or through the file."""
    cells = [cell for cell in first_cells if not _NON_WORD_ID.fullmatch(cell)]
    if width < 2 or not cells or not all(cell.isdigit() and len(cell) < 10 for cell in cells):
        return False
    indices = np.array(list(map(int, cells)))
    is_increment = np.diff(indices) == 1
    return bool(
        (is_increment | (indices[1:] <= 1)).all() and (is_increment.any() or (width > 2 and indices[0] == 1))
    )


def _get_default_names(width: int, sample: Sequence[bytes], file: LocalFile, line: SupportsInt) -> list[str]:
    first_cells = [b"".join(text.split(maxsplit=1)[:1]) for text in sample]
    if _has_word_indices(first_cells, width):
        if width != 3 or not all(map(bytes.isdigit, first_cells)):
            raise ValueError(
                f"{file.format_location(line)}: the first of the {width} columns contains word indices. Name "
                "all columns, as in Conll(path, columns=['id', 'form', 'pos', 'tag']), or use Conllu(path)."
            )
        file.applied_fixes.add("word indices")
        return ["id", "form", "tag"]
    return ["form", *map(str, range(2, width)), "tag"][:width]


def _compute_sentence_offsets(is_blank: NDArray[np.bool_], word_lines: Ints) -> Ints:
    """Return the index in ``word_lines`` at which each sentence starts. Shape ``[sentences + 1]``."""
    return np.flatnonzero(np.diff(np.cumsum(is_blank)[word_lines], prepend=-1, append=-2))


def _group_by_sentence(offsets: Ints, values: dict[str, pa.Array]) -> pa.Table:
    return pa.table({name: pa.LargeListArray.from_arrays(offsets, flat) for name, flat in values.items()})


def _create_line_error(block: LineBlock, index: int, rule: str, file: LocalFile) -> ValueError:
    text = block.split_lines()[index].as_py()[:120]
    return ValueError(f"{file.format_location(block.first_line + index)}: {rule}, got {text!r}.")
