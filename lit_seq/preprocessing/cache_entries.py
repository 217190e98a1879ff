"""List, verify and remove the entries of a cache."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Final, Self

from lit_seq.core.atomic_directory import delete_directory
from lit_seq.preprocessing.cache import ENCODERS_DIR, REMOTE_DIR, STORES_DIR
from lit_seq.preprocessing.task_results import RESULTS_DIR
from lit_seq.store import Storage, Store, open_arrays
from lit_seq.store.arrays import MANIFEST, read_manifest
from lit_seq.store.shard import SHARDS_DIR

ENTRY_TYPES: Final = {
    STORES_DIR: "store",
    ENCODERS_DIR: "codecs",
    "downloads": "download",
    "unpacked": "archive",
    REMOTE_DIR: "copy",
}
"""The type of the entries in each subdirectory."""

KEY_PATTERN: Final = re.compile(r"[0-9a-f]{32}")
"""A part of each entry's name. The user's own files may be in directories with the same names."""

_SHARD_FILE: Final = re.compile(
    rf"({SHARDS_DIR}|{RESULTS_DIR})/[0-9a-f]{{2}}/"
    rf"({KEY_PATTERN.pattern}|\.{KEY_PATTERN.pattern}\.\w+\.partial)"
)


@dataclass(frozen=True)
class CacheEntry:
    """A store, fitted fields, a download, an extracted archive, a remote cache's copy or unused shards.

    Shards are unused if no store lists them, as after a killed build or for a held-out split not yet loaded.

    Attributes:
        path: Its directory, whose name is its key.
        size: Bytes on disk, including derived indexes, and shards that other stores may share.
        built: When it was written, in seconds since the epoch.
        origin: The names of the files that it was built from or contains, without credentials.
        fields: The names of its fields.
        examples: The number of examples. None unless it is a store with a readable manifest.
        shard_files: The size of each of its shards and task results, by their path in the cache.
    """

    path: Path
    size: int
    built: float
    origin: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()
    examples: int | None = None
    shard_files: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def from_directory(cls, path: Path) -> Self:
        """Describe the entry in ``path``, or raise `FileNotFoundError` if it has been removed."""
        files = sorted(file for file in path.rglob("*") if file.is_file())
        entry = cls(path, sum(file.stat().st_size for file in files), path.stat().st_mtime)
        if entry.kind == "copy":
            stores = map(cls.from_directory, sorted((path / STORES_DIR).glob("[!.]*")))
            return replace(entry, origin=tuple(name for store in stores for name in store.origin))
        if not entry.has_checksums:
            return replace(entry, origin=tuple(file.name for file in files))
        try:
            info = read_manifest(path)["meta"]["info"]
        except (ValueError, KeyError):
            return entry
        built = (path / MANIFEST).stat().st_mtime
        sizes = _get_sizes(path.parent.parent, _list_shard_files(path))
        size = entry.size + sum(sizes.values())
        return cls(
            path, size, built, tuple(info["files"]), tuple(info["fields"]), info.get("examples"), sizes
        )

    @property
    def key(self) -> str:
        """The hash that identifies it."""
        return self.path.name

    @property
    def kind(self) -> str:
        """``"store"``, ``"codecs"``, ``"download"``, ``"archive"``, ``"copy"`` or ``"shards"``."""
        return SHARDS_DIR if self.key == SHARDS_DIR else ENTRY_TYPES[self.path.parent.name]

    @property
    def has_checksums(self) -> bool:
        """Whether `verify` can detect corruption."""
        return self.kind in ("store", "codecs")

    def verify(self) -> str | None:
        """Check every file that has a checksum, and return the first error message, or None."""
        if not self.has_checksums:
            return None
        try:
            (Store.open if self.kind == "store" else open_arrays)(self.path, verify=True)
            for directory in self.path.glob("derived/[!.]*"):
                open_arrays(directory, verify=True)
        except (OSError, ValueError) as error:
            return str(error)
        return None

    def remove(self) -> None:
        """Delete the entry, and its shards that no other store lists. The next run rebuilds it."""
        cache_dir = self.path.parent
        if self.kind != SHARDS_DIR:
            delete_directory(self.path)
            cache_dir = cache_dir.parent
        other_stores = (cache_dir / STORES_DIR).glob("[!.]*") if self.shard_files else ()
        for name in set(self.shard_files).difference(*map(_list_shard_files, other_stores)):
            (cache_dir / name).unlink(missing_ok=True)


def list_entries(cache_dir: Path) -> list[CacheEntry]:
    """Return the entries of the cache in ``cache_dir``, oldest first."""
    entries = []
    for subdirectory in ENTRY_TYPES:
        paths = (cache_dir / subdirectory).glob("[!.]*")
        for path in (each for each in paths if KEY_PATTERN.search(each.name)):
            with suppress(FileNotFoundError):  # another process has removed it
                entries.append(CacheEntry.from_directory(path))
    if unused := select_unused_shards(measure_shards(Storage(cache_dir)), entries):
        built = max(
            (cache_dir / prefix).stat().st_mtime for prefix in {name.partition("/")[0] for name in unused}
        )
        entries.append(CacheEntry(cache_dir / SHARDS_DIR, sum(unused.values()), built, shard_files=unused))
    return sorted(entries, key=lambda entry: (entry.built, entry.key))


def measure_shards(storage: Storage) -> dict[str, int]:
    """Return the size of each shard and task result in ``storage`` by name, including unfinished ones."""
    sizes = storage.measure_files(SHARDS_DIR) | storage.measure_files(RESULTS_DIR)
    return {name: size for name, size in sizes.items() if _SHARD_FILE.fullmatch(name)}


def select_unused_shards(sizes: Mapping[str, int], entries: Iterable[CacheEntry]) -> dict[str, int]:
    """Return the items of ``sizes``, the result of `measure_shards`, that none of ``entries`` lists."""
    return {name: sizes[name] for name in set(sizes).difference(*(entry.shard_files for entry in entries))}


def get_shard_files(metadata: Mapping[str, Any]) -> set[str]:
    """Return the names of the shards and task results in the ``metadata`` of a manifest."""
    return {*metadata.get("build_files", ()), *metadata.get("shards", ())}


def compute_total_size(entries: Iterable[CacheEntry]) -> int:
    """Return the bytes of ``entries``, counting a shard of several stores once."""
    total, shard_files = 0, dict[str, int]()
    for entry in entries:
        total += entry.size - sum(entry.shard_files.values())
        shard_files |= entry.shard_files
    return total + sum(shard_files.values())


def _list_shard_files(store_directory: Path) -> set[str]:
    with suppress(OSError, ValueError, KeyError):
        return get_shard_files(read_manifest(store_directory)["meta"])
    return set()


def _get_sizes(cache_dir: Path, names: Iterable[str]) -> dict[str, int]:
    """Return the size of each existing shard or task result among ``names``, which a manifest provides."""
    sizes = {}
    for name in filter(_SHARD_FILE.fullmatch, names):
        with suppress(FileNotFoundError):
            sizes[name] = (cache_dir / name).stat().st_size
    return sizes
