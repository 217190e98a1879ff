"""Write predictions as lines of text, CSV, TSV or JSON."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Final

from lit_seq.core.atomic_file import open_atomic
from lit_seq.core.escaping import escape_unprintable

_JSON_ENCODER: Final = json.JSONEncoder(ensure_ascii=False, default=lambda array: array.tolist())
# JSON allows these unescaped, but they are control codes, or line breaks for `str.splitlines`.
_UNSAFE_IN_JSON: Final = re.compile("[\x7f-\x9f\u2028\u2029]")
_DELIMITERS: Final = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
# A signed number and a single sign, which are common labels, are not formulas.
_FORMULA: Final = re.compile(r"(?![+-]\d*\.?\d+(?:[eE][+-]?\d+)?$)\s*[=+@-].")


def write_predictions(path: Path, predictions: Iterable[Any]) -> None:
    """Write one line for each of ``predictions``, in the format that `PredictionWriter` describes."""
    extension = path.suffix.lower()
    lines: Iterator[str] = map(_format_json if extension == ".jsonl" else _format_text, predictions)
    if extension in _DELIMITERS:
        lines = (_format_cell(line, _DELIMITERS[extension]) for line in lines)
    with _open_output(path) as file:
        if file.isatty():
            lines = map(escape_unprintable, lines)
        file.writelines(f"{line}\n".encode() for line in lines)


def _open_output(path: Path) -> AbstractContextManager[BinaryIO]:
    """Open ``path`` to be replaced atomically, unless it is a stream or names an open file descriptor."""
    is_descriptor = path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve()
    for descriptor in [int(path.name)] if is_descriptor else [1, 2]:
        with suppress(OSError):  # the file does not exist, or the descriptor is closed
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                # Reopening /dev/stdout would truncate a file that the output is redirected to.
                return open(descriptor, "wb", closefd=False)
    return path.open("wb") if path.is_fifo() or path.is_char_device() else open_atomic(path.resolve())


def _format_json(prediction: Any) -> str:
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", _JSON_ENCODER.encode(prediction))


def _format_text(prediction: Any) -> str:
    if isinstance(prediction, str | None):
        return " ".join((prediction or "").splitlines())
    return _format_json(prediction)


def _format_cell(text: str, delimiter: str) -> str:
    # Spreadsheets in many locales split a CSV file at semicolons. `csv` also quotes an empty cell, so that
    # readers do not skip its row.
    quoting: Any = csv.QUOTE_ALL if re.search("[;\t]", text) else csv.QUOTE_MINIMAL
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, quoting=quoting, lineterminator="")
    writer.writerow([f"'{text}" if _FORMULA.match(text) and text != "-Infinity" else text])
    return buffer.getvalue()
