"""A local file and the name by which error messages refer to it."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import SupportsInt

_CODECS = {".gz": "gzip", ".tgz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_SHARD_SUFFIX = re.compile(r"[-_.](part[-_]?)?\d+([-_]of[-_]\d+)?$", re.IGNORECASE)


@dataclass
class FileRange:
    """A part of a file that is readable on its own.

    Attributes:
        start: The first byte of a text file, or the first row group of a Parquet file.
        stop: The end of the range, in the same unit.
        first_line: The number that its first line gets. In a text file it is 1, unless an error has
            made the build count the preceding lines.
        line_count: The number of its lines once it has been read, if it is a range of a text file.
    """

    start: int
    stop: int
    first_line: int = 1
    line_count: int = 0


@dataclass(frozen=True)
class LocalFile:
    """A file on the local file system.

    Attributes:
        path: The local path, which is in the cache for a download or an archive member.
        name: The name in error messages. It contains no credentials.
        url: The URL that the file was downloaded from, if any.
        range: The part to read, or None for all of the file.
        applied_fixes: The corrections to release 0.1 that reading the file has needed so far.
    """

    path: Path
    name: str
    url: str | None = field(default=None, repr=False)
    applied_fixes: set[str] = field(default_factory=set, repr=False, compare=False)
    range: FileRange | None = field(default=None, compare=False)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def first_line(self) -> int:
        """The number of the first line or record that is read."""
        return self.range.first_line if self.range else 1

    @property
    def is_continuation(self) -> bool:
        """Whether ``range`` excludes the start of the file."""
        return bool(self.range and self.range.start)

    @cached_property
    def compression(self) -> str | None:
        """The codec that the extension names, or None."""
        stem, _, extension = remove_shard_suffix(self.path.name).rpartition(".")
        return _CODECS.get(f".{extension.lower()}") if stem else None

    @cached_property
    def decompressed_name(self) -> str:
        """The file name without its compression extension."""
        return Path(remove_shard_suffix(self.path.name)).stem if self.compression else self.path.name

    def format_location(self, line: SupportsInt) -> str:
        """Return the prefix of an error message about ``line``."""
        return f"{self.name}, line {line}"

    def create_corruption_error(self, cause: object) -> ValueError:
        """Return the error for a file whose binary structure is invalid because of ``cause``."""
        return ValueError(f"{self.name} is truncated, corrupt or in another format ({cause}). Replace it.")


def remove_shard_suffix(name: str) -> str:
    """Return the file name ``name`` without a shard number after its extension.

    >>> remove_shard_suffix("train.jsonl-00000-of-00002")
    'train.jsonl'
    """
    return _SHARD_SUFFIX.sub("", name) if name[-1:].isdigit() else name
