"""Find the stores of a source in a remote cache without its files.

A store's key is the hash of the source's content. So a remote cache also has an *alias* for each source that
was prepared: its content hash and file names, under the hash of its locations and options.
"""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Final, Self

from lit_seq.core import urls
from lit_seq.core.filesystems import CorruptReplyError
from lit_seq.core.hashing import hash_json
from lit_seq.core.parallel import map_requests
from lit_seq.core.remote_path import RemotePath
from lit_seq.fields import Field
from lit_seq.preprocessing.snapshot import SourceSnapshot
from lit_seq.sources import Chunk, Source
from lit_seq.sources.file_source import FileSource
from lit_seq.sources.function_identity import hash_function
from lit_seq.sources.in_memory import IterableSource
from lit_seq.sources.io.paths import get_location_version

ALIASES_DIR: Final = "aliases"

_logger = logging.getLogger("lit_seq")


@dataclass(frozen=True)
class Alias:
    """What a `Builder` needs of a source whose stores exist.

    Attributes:
        names: The names of its files.
        content_hash: The result of `Builder.compute_content_hash`.
        input_hashes: The result of `Builder.describe_inputs`.
        class_names: The names that its schemas declare for the fields.
        versions: The result of `get_location_version` for each of its locations.
    """

    names: list[str]
    content_hash: str
    input_hashes: list[str]
    class_names: dict[str, Any]
    versions: list[str | None]


@dataclass(frozen=True, eq=False)
class PreparedSource(Source):
    """A ``source`` that is identified by its ``alias``. Only reading its records needs its files."""

    source: Source
    alias: Alias

    def read(self, columns: Sequence[str]) -> Iterator[Chunk]:
        return self.source.read(columns)

    def get_files(self) -> list[Path]:
        return []

    def get_settings(self) -> dict[str, Any]:
        return {"content": self.alias.content_hash}

    @property
    def names(self) -> list[str]:
        return self.alias.names

    def with_cache_dir(self, cache_dir: Path) -> Self:
        return replace(self, source=self.source.with_cache_dir(cache_dir))


class PreparedSnapshot(SourceSnapshot):
    """The snapshot that the alias of ``source`` records."""

    def __init__(self, source: PreparedSource) -> None:
        self.source, self.files = source, []
        self.content_hash, self.class_names = source.alias.content_hash, source.alias.class_names
        self._input_hashes = source.alias.input_hashes

    def hash_inputs(self) -> list[str]:
        return self._input_hashes


class NotPreparedError(Exception):
    """A store of a `PreparedSource` must be built."""


def restore_source(source: Source) -> Source:
    """Return the original of a `PreparedSource`, or raise `FileNotFoundError` if its files are missing."""
    if not isinstance(source, PreparedSource):
        return source
    try:
        source.source.get_files()
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{error} The cache has these files only for other fields or vocabularies. Run `lit-seq prepare` "
            "with the same settings on a machine that has them."
        ) from None
    return source.source


class AliasTable:
    """The aliases in the remote cache ``root``, for sources that are read by ``fields``."""

    def __init__(self, root: RemotePath, fields: Mapping[str, Field]) -> None:
        self._root = root
        # They determine the class names, and the files that records name.
        self._columns = {
            name: [type(field).__name__, field.get_columns(name), field.reads_files]
            for name, field in fields.items()
        }
        self._versions: dict[RemotePath, list[str | None]] = {}

    def resolve_source(self, source: Source) -> Source:
        """Return a `PreparedSource` if ``source`` has an alias, and its files are missing or unchanged URLs.

        Local files are always hashed, so an edit is never missed.
        """
        path, locations = self._locate_alias(source)
        if path is None:
            return source
        # Before any download, so that a file which changes during it is downloaded again.
        self._versions[path] = versions = map_requests(get_location_version, locations)
        if "" in versions or not (alias := _read_alias(path)):
            return source
        if any(current not in (None, saved) for current, saved in zip(versions, alias.versions, strict=True)):
            return source
        if None in versions:
            _logger.warning(
                f"{urls.redact_url(locations[versions.index(None)])} is not available here. Using the "
                f"version last prepared in {self._root}, with the content hash {alias.content_hash[:16]}."
            )
        return PreparedSource(source, alias)

    def save_alias(self, snapshot: SourceSnapshot) -> None:
        """Record the alias of a source whose store exists, unless the cache is read-only."""
        if isinstance(snapshot, PreparedSnapshot):
            return
        path, locations = self._locate_alias(snapshot.source)
        if path is None:
            return
        versions = self._versions.get(path, [""] * len(locations))
        hashes = snapshot.content_hash, snapshot.hash_inputs()
        body = json.dumps(vars(Alias(snapshot.source.names, *hashes, snapshot.class_names, versions)))
        with suppress(PermissionError):
            if _read_alias(path) != Alias(**json.loads(body)):
                path.write_bytes(f"{hash_json(body)}\n{body}".encode())

    def _locate_alias(self, source: Source) -> tuple[RemotePath | None, list[str]]:
        """Return the path of the alias and the locations of ``source``. Data in memory has no alias."""
        locations: list[str] = []
        try:
            key = hash_json([_describe_source(source, locations), self._columns])[:32]
        except TypeError:
            return None, []
        return self._root / ALIASES_DIR / key, locations


class ResolvedCorpora(Mapping[str, Source]):
    """The result of `AliasTable.resolve_source` for each of ``corpora``, computed on first access."""

    def __init__(self, corpora: Mapping[str, Source], aliases: AliasTable) -> None:
        self._corpora, self._aliases = corpora, aliases
        self._resolved: dict[str, Source] = {}

    def __getitem__(self, name: str) -> Source:
        if name not in self._resolved:
            self._resolved[name] = self._aliases.resolve_source(self._corpora[name])
        return self._resolved[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._corpora)

    def __len__(self) -> int:
        return len(self._corpora)


def _describe_source(value: Any, locations: list[str]) -> Any:
    """Return the arguments of a source as JSON, without opening a file, and append its ``locations``.

    Raises:
        TypeError: The source has data in memory, or is of an unknown kind.
    """
    if isinstance(value, FileSource):
        locations += (paths := [os.fspath(location) for location in value.locations])
        return [
            type(value).__name__,
            [urls.split_credentials(path)[0] for path in paths],
            value.get_options(),
        ]
    if isinstance(value, Source):
        if isinstance(value, IterableSource) or not is_dataclass(value):
            raise TypeError
        arguments = [getattr(value, each.name) for each in fields(value) if each.compare]
        return [type(value).__name__, _describe_source(arguments, locations)]
    if isinstance(value, Mapping | list | tuple):
        return [
            _describe_source(each, locations)
            for each in (value.items() if isinstance(value, Mapping) else value)
        ]
    return hash_function(value) if callable(value) else value


def _read_alias(path: RemotePath) -> Alias | None:
    def verify(content: bytes) -> None:
        checksum, _, body = content.decode(errors="replace").partition("\n")
        if checksum != hash_json(body):
            raise CorruptReplyError("it does not match its checksum")

    with suppress(FileNotFoundError):
        return Alias(**json.loads(path.read_range(0, None, verify).partition(b"\n")[2]))
    return None
