"""Read the lines of a vocabulary file."""

import io
import os
from collections.abc import Iterator

import pyarrow as pa


def read_numbered_lines(
    path: str | os.PathLike[str], *, keep_single_space: bool = False, strict: bool = True
) -> Iterator[tuple[int, str]]:
    """Yield the one-based line number and the text of each line that is not blank.

    Args:
        path: A UTF-8 file, which may be compressed.
        keep_single_space: Whether to yield a line that consists of exactly one space.
        strict: If false, bytes that are not UTF-8 are yielded as surrogate escapes.

    Raises:
        ValueError: A line is not valid UTF-8.
    """
    # A strict decoder raises for a whole buffer, so the line number of an invalid byte would be unknown.
    with io.TextIOWrapper(pa.input_stream(os.fspath(path)), "utf-8-sig", "surrogateescape") as stream:
        for line_number, raw_line in enumerate(stream, 1):
            line = raw_line.removesuffix("\n")
            if strict and not is_utf8(line):
                raise create_encoding_error(path, line_number)
            if line.strip(" \t") or (keep_single_space and line == " "):
                yield line_number, line


def is_utf8(text: str) -> bool:
    """Return whether ``text`` has no surrogate escapes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def create_encoding_error(path: str | os.PathLike[str], line_number: int) -> ValueError:
    """Return the error for a line of ``path`` that is not valid UTF-8."""
    return ValueError(f"{path}, line {line_number}: not UTF-8 text. Save it as UTF-8.")
