"""The base class of reports, with their three output formats: terminal, HTML and JSON."""

import dataclasses
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from lit_seq.core.atomic_file import open_atomic
from lit_seq.inspection.elements import Element
from lit_seq.inspection.html import render_html

_JSON_VERSION = 1
_FORMAT_BY_SUFFIX = {".json": "json", ".html": "html", ".htm": "html"}


class Report(ABC):
    """A dataclass of results that can be printed, or saved as JSON or HTML.

    The attribute names of a report, and of the dataclasses in it, are the keys of its JSON.
    """

    @abstractmethod
    def build_elements(self) -> Iterator[Element]:
        """Yield the human-readable form of the report, title first."""

    def print(self, file: IO[str] | None = None, *, width: int | None = None) -> None:
        """Print the report.

        Args:
            file: The output stream. The default is standard output.
            width: The number of columns. The default is the terminal's.

        Raises:
            ImportError: rich, of the extra ``inspect``, is not installed.
        """
        from lit_seq.inspection.terminal import print_elements  # imports rich

        print_elements(self.build_elements(), file, width)

    def to_json(self) -> str:
        """Return every attribute and a ``version`` as JSON. It is ASCII, so it is safe to print."""
        return json.dumps({"version": _JSON_VERSION} | _to_dict(self), default=_to_dict, allow_nan=False)

    def to_html(self) -> str:
        """Return a self-contained page without scripts. It has plots if matplotlib is installed."""
        return render_html(list(self.build_elements()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to ``path`` atomically, in the format that its suffix names.

        Raises:
            ValueError: ``path`` does not end in ``.json`` or ``.html``.
        """
        text = self.to_json() if get_output_format(path) == "json" else self.to_html()
        with open_atomic(Path(path)) as file:
            file.write(f"{text}\n".encode())


def get_output_format(path: str | os.PathLike[str]) -> str:
    """Return "json" or "html" for the suffix of ``path``, or raise `ValueError` if it is neither."""
    if (suffix := Path(path).suffix.lower()) not in _FORMAT_BY_SUFFIX:
        raise ValueError(f"A report's `path` must end in .json or .html, got {os.fspath(path)!r}.")
    return _FORMAT_BY_SUFFIX[suffix]


def _to_dict(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
