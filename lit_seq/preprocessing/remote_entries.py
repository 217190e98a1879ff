"""List, verify and remove the entries of a cache in object storage. Listing downloads only manifests."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lit_seq.core.filesystems import CorruptReplyError
from lit_seq.core.parallel import map_requests
from lit_seq.core.remote_path import get_modification_time
from lit_seq.preprocessing.cache import ENCODERS_DIR, STORES_DIR
from lit_seq.preprocessing.cache_entries import (
    KEY_PATTERN,
    CacheEntry,
    get_shard_files,
    measure_shards,
    select_unused_shards,
)
from lit_seq.store import Store
from lit_seq.store.arrays import MANIFEST
from lit_seq.store.remote import RemoteStorage
from lit_seq.store.shard import SHARDS_DIR


@dataclass(frozen=True)
class RemoteCacheEntry(CacheEntry):
    """An entry of ``storage``. Its ``path`` is the directory for its local copy."""

    storage: RemoteStorage = field(kw_only=True, repr=False, compare=False)

    def verify(self) -> str | None:
        try:
            if self.has_checksums:
                self.storage.delete_local_entry(self._name)  # the remote files are to be verified
                self.storage.fetch_entry(self._name)
            if self.kind == "store":
                Store.open(self.path, verify=True, storage=self.storage)
        except (OSError, ValueError) as error:
            return str(error)
        return None

    def remove(self) -> None:
        if self.kind != SHARDS_DIR:
            self.storage.delete_entry(self._name)
        unused = set(self.shard_files)
        for key in (self.storage.root / STORES_DIR).list_children() if unused else ():
            with suppress(FileNotFoundError):
                unused -= get_shard_files(_read_metadata(self.storage, f"{STORES_DIR}/{key}"))
        map_requests(self.storage.delete, unused)

    @property
    def _name(self) -> str:
        return self.path.relative_to(self.storage.directory).as_posix()


def list_remote_entries(storage: RemoteStorage) -> list[CacheEntry]:
    """Return the entries of ``storage``, oldest first."""
    shard_sizes = measure_shards(storage)
    entry_sizes: dict[str, dict[str, int]] = {}
    for name, size in (storage.measure_files(STORES_DIR) | storage.measure_files(ENCODERS_DIR)).items():
        subdirectory, _, path = name.partition("/")
        if KEY_PATTERN.fullmatch(key := path.partition("/")[0]):
            entry_sizes.setdefault(f"{subdirectory}/{key}", {})[name] = size

    def describe_entry(name: str) -> CacheEntry:
        metadata: Mapping[str, Any] = {"info": {"files": [], "fields": []}}
        with suppress(FileNotFoundError, CorruptReplyError):
            metadata = _read_metadata(storage, name)
        info, files = metadata["info"], entry_sizes[name]
        sizes = {each: shard_sizes[each] for each in get_shard_files(metadata) if each in shard_sizes}
        size = sum(files.values()) + sum(sizes.values())
        built = get_modification_time(storage.root / min(files, key=lambda each: not each.endswith(MANIFEST)))
        description = tuple(info["files"]), tuple(info["fields"]), info.get("examples"), sizes
        return RemoteCacheEntry(storage.directory / name, size, built, *description, storage=storage)

    entries = map_requests(describe_entry, entry_sizes)
    if unused := select_unused_shards(shard_sizes, entries):
        directory, built = storage.directory / SHARDS_DIR, get_modification_time(storage.root / min(unused))
        entries.append(
            RemoteCacheEntry(directory, sum(unused.values()), built, shard_files=unused, storage=storage)
        )
    return sorted(entries, key=lambda entry: (entry.built, entry.key))


def _read_metadata(storage: RemoteStorage, name: str) -> Mapping[str, Any]:
    return dict(json.loads(storage.read_manifest(name))["meta"])
