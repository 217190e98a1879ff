"""Read word embeddings in the text format of GloVe, word2vec and fastText."""

import os
from collections.abc import Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.vocab.line_reader import create_encoding_error, is_utf8, read_numbered_lines
from lit_seq.vocab.special import Special
from lit_seq.vocab.vocabulary import Vocabulary

if TYPE_CHECKING:
    import torch

_ROWS_PER_CHUNK = 4096


def read_vector_rows(path: str | os.PathLike[str]) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, the token and the unparsed values of each row of the file ``path``.

    A token may contain surrogate escapes, because word2vec truncates a long one in the middle of a character.

    Raises:
        ValueError: A row has the wrong width, the row count differs from the header's, or more than one
            token and more than 1% of them are not UTF-8.
    """
    lines = read_numbered_lines(path, strict=False)
    first_lines = list(islice(lines, 2))
    if not first_lines:
        return
    first_fields = first_lines[0][1].rstrip(" ").split(" ")
    expected_count, width = None, len(first_fields) - 1
    if len(first_fields) == 2 and all(map(str.isdecimal, first_fields)):
        expected_count, width = map(int, first_fields)
        del first_lines[0]
    if not width:
        raise ValueError(f"{path}: the first line must be a header or a vector, got {first_fields}.")
    row_count, invalid_lines = 0, []
    for line_number, line in chain(first_lines, lines):
        line = line.rstrip(" ")
        extra_spaces = line.count(" ") - width  # a token may contain spaces
        *words, values = line.split(" ", max(extra_spaces, 0) + 1)
        last_value = values.rpartition(" ")[2]
        if extra_spaces < 0 or not _is_number(last_value) or (extra_spaces and _is_number(words[-1])):
            if not is_utf8(line):
                raise create_encoding_error(path, line_number)
            raise ValueError(
                f"{path}, line {line_number}: expected a token and {width} numbers separated by spaces, "
                f"as the first line implies, got {line[:80]!r}."
            )
        row_count += 1
        if not is_utf8(values):
            raise create_encoding_error(path, line_number)
        if not is_utf8(token := " ".join(words)):
            invalid_lines.append(line_number)
        yield line_number, token, values
    if len(invalid_lines) > max(1, row_count // 100):  # the file has another encoding
        raise create_encoding_error(path, invalid_lines[0])
    if expected_count not in (None, row_count):
        raise ValueError(f"{path}: expected {expected_count} vectors, got {row_count}. Correct the header.")


def read_embeddings(
    path: str | os.PathLike[str], vocab: Vocabulary, *, generator: "torch.Generator | None" = None
) -> "tuple[torch.Tensor, torch.Tensor]":
    r"""Read the embedding of each token of ``vocab``. The file is streamed, and only those rows are parsed.

    Args:
        path: A GloVe, word2vec or fastText text file, which may be compressed.
        vocab: Determines the row order. A special token gets the vector of its string form.
        generator: If provided, missing rows other than the pad token's are sampled from a normal
            distribution with the standard deviation of the loaded rows. Otherwise they are zero.

    Returns:
        The float32 embeddings, [len(vocab), width], and a mask of the rows in the file, [len(vocab)].

    Raises:
        ValueError: The file is empty or malformed.

    >>> from pathlib import Path
    >>> from tempfile import TemporaryDirectory
    >>> directory = TemporaryDirectory()
    >>> path = Path(directory.name, "glove.txt")
    >>> _ = path.write_text("the 1 2\ncat 3 4\n")
    >>> matrix, found = read_embeddings(path, Vocabulary(["cat", "dog"]))
    >>> matrix.tolist(), found.tolist()
    ([[3.0, 4.0], [0.0, 0.0]], [True, False])
    >>> directory.cleanup()
    """
    import torch

    ids_by_token: dict[str, list[int]] = {}
    for index, token in enumerate(vocab):
        ids_by_token.setdefault(str(token) if isinstance(token, Special) else token, []).append(index)
    rows = read_vector_rows(path)
    first_row = next(rows, None)
    if first_row is None:
        raise ValueError(f"{path} contains no vectors.")
    matrix = np.zeros((len(vocab), first_row[2].count(" ") + 1), np.float32)
    found = np.zeros(len(vocab), bool)
    requested_rows = _select_rows(path, chain([first_row], rows), ids_by_token)
    while chunk := list(islice(requested_rows, _ROWS_PER_CHUNK)):
        ids, line_numbers, texts = map(list, zip(*chunk, strict=True))
        matrix[ids], found[ids] = _parse_rows(path, line_numbers, texts), True

    if generator is not None and found.any():
        is_random = ~found & (np.arange(len(vocab)) != vocab.special_id("pad", default=-1))
        noise = torch.randn(matrix[is_random].shape, generator=generator, device=generator.device)
        matrix[is_random] = noise.float().cpu().numpy() * matrix[found].std()
    return torch.from_numpy(matrix), torch.from_numpy(found)


def _select_rows(
    path: str | os.PathLike[str], rows: Iterator[tuple[int, str, str]], ids_by_token: dict[str, list[int]]
) -> Iterator[tuple[int, int, str]]:
    """Yield the id, line number and values of the first row of each token in ``ids_by_token``."""
    for line_number, token, text in rows:
        if not is_utf8(token) and token.encode(errors="surrogateescape").decode("latin-1") in ids_by_token:
            raise create_encoding_error(path, line_number)
        yield from ((index, line_number, text) for index in ids_by_token.pop(token, ()))


def _parse_rows(path: str | os.PathLike[str], lines: list[int], texts: list[str]) -> NDArray[np.float32]:
    fields = pc.split_pattern(pa.array(texts, pa.large_string()), " ").flatten()
    try:
        return np.asarray(fields.cast(pa.float32())).reshape(len(texts), -1)
    except pa.ArrowInvalid as error:
        if len(texts) > 1:  # parse row by row to find the invalid line
            for line, text in zip(lines, texts, strict=True):
                _parse_rows(path, [line], [text])
        raise ValueError(f"{path}, line {lines[0]}: a vector must be numeric: {error}") from None


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
