"""An encoded split."""

import mmap
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lit_seq.core.hashing import hash_json
from lit_seq.core.types import Arrays, Ints
from lit_seq.store.arrays import DamagedError, compute_checksum, open_arrays, save_arrays
from lit_seq.store.column import Column
from lit_seq.store.index import open_sharded_arrays
from lit_seq.store.readahead import ReadAhead
from lit_seq.store.sharded_array import ShardedArray
from lit_seq.store.storage import Storage


class Store:
    """The columns of one split, in memory or in a cache.

    Attributes:
        columns: The arrays of each field, which are read-only unless the store is in memory.
        blanks: The zero-based input indices of the empty records, which have no tokens and are not examples.
        info: The statistics of the build, as JSON values.
        path: The directory of its entry, as which it pickles, or None for an in-memory store.
        storage: The cache that contains it, or None for an in-memory store.

    >>> store = Store({"text": Column(np.array([5, 6, 7]), offsets=np.array([0, 2, 3]))})
    >>> len(store), store.origins([1])[1]
    (2, array([2]))
    """

    def __init__(self, columns: Mapping[str, Column], info: Mapping[str, Any] | None = None) -> None:
        example_counts = {name: column.example_count for name, column in columns.items()}
        if len(set(example_counts.values())) != 1:
            raise ValueError(f"`columns` must have one common number of examples, got {example_counts}.")
        self.columns: Mapping[str, Column] = dict(columns)
        self.blanks: Ints = np.zeros(0, np.int64)
        self.info: Mapping[str, Any] = dict(info or {})
        self.path: Path | None = None
        self.storage: Storage | None = None
        self._example_count = next(iter(example_counts.values()))
        self._arrays: Arrays = {}
        self._derived: dict[str, Arrays] = {}
        self._prefetchers: dict[int, ReadAhead] = {}

    @classmethod
    def open(
        cls, path: str | os.PathLike[str], *, verify: bool = False, storage: Storage | None = None
    ) -> Self:
        """Open the store in the directory ``path``, without reading its examples unless ``verify`` is true.

        ``storage`` defaults to the cache that contains ``path``. `open_arrays` describes ``verify`` and the
        exceptions.
        """
        directory = Path(os.path.abspath(path))  # noqa: PTH100 (unlike `Path.absolute`, it resolves "..")
        storage = storage or Storage(directory.parent.parent)
        arrays, metadata = open_arrays(directory, verify=verify)
        if "shards" in metadata:
            arrays = {**arrays, **open_sharded_arrays(storage, directory, arrays, metadata, verify=verify)}
        store = cls.from_arrays(arrays, metadata)
        store.path, store.storage = directory, storage
        return store

    @classmethod
    def from_arrays(cls, arrays: Arrays, metadata: Mapping[str, Any]) -> Self:
        """Create a store from the ``arrays`` and ``metadata`` that a `StoreWriter` produced."""
        columns = {
            name: Column(
                arrays[f"{name}/values"],
                arrays.get(f"{name}/offsets"),
                arrays.get(f"{name}/inner"),
                {layer: arrays[f"{name}/layers/{layer}"] for layer in layers},
            )
            for name, layers in metadata["columns"]
        }
        store = cls(columns, metadata["info"])
        store.blanks, store._arrays = arrays["blanks"], arrays
        if metadata["key"]:
            store.key = metadata["key"]
        return store

    def __len__(self) -> int:
        return self._example_count

    def __repr__(self) -> str:
        return f"<Store of {len(self):,} examples: {', '.join(self.columns)}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.path is None or self.storage is None:
            return super().__reduce_ex__(protocol)
        return _open_entry, (self.storage, self.path.relative_to(self.storage.directory).as_posix())

    @cached_property
    def key(self) -> str:
        """A hash of the content, independent of the location of the corpus and of the store."""
        return hash_json(
            [
                [name, part, array.dtype.str, array.shape, compute_checksum(array)]
                for name, column in self.columns.items()
                for part, array in [*vars(column).items(), *column.layers.items()]
                if isinstance(array, np.ndarray)
            ]
        )

    @property
    def is_remote(self) -> bool:
        """Whether its shards are in object storage."""
        return self.storage is not None and self.storage.is_remote

    def origins(self, examples: ArrayLike) -> tuple[Ints, Ints]:
        """Return the source location of each of the example indices ``examples``.

        Returns:
            The index of each example's file in the source's ``names``, and its one-based line number.

        Raises:
            IndexError: An index is out of range.
        """
        indices = np.asarray(examples, np.int64)
        if indices.size and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"`examples` must be from 0 to {len(self) - 1}, got {indices}.")
        if "lines" not in self._arrays:
            return np.zeros_like(indices), indices + 1
        starts, files = self._arrays["files"].T
        ranges = np.searchsorted(starts, indices, "right") - 1
        line_offsets = self._arrays["line_offsets"][ranges] if "line_offsets" in self._arrays else 0
        return files[ranges], self._arrays["lines"][indices] + line_offsets

    def count_examples_by_file(self, file_count: int) -> Ints:
        """Return [file_count]: the number of examples from each file in the source's ``names``."""
        starts, files = self._arrays.get("files", np.zeros((1, 2), np.int64)).T
        return np.bincount(files, np.diff(starts, append=len(self)), file_count).astype(np.int64)

    def prefetch(self, array: NDArray[Any] | ShardedArray, starts: Ints, stops: Ints) -> None:
        """Start reading ``array[starts[i]:stops[i]]`` from the disk, for every ``i`` concurrently.

        The cost is negligible if ``array`` is in memory or in the page cache.
        """
        if isinstance(array, ShardedArray):
            array.prefetch(starts, stops)
        elif isinstance(mapping := array.base, mmap.mmap):
            if id(mapping) not in self._prefetchers:
                self._prefetchers[id(mapping)] = ReadAhead(mapping)
            self._prefetchers[id(mapping)].request_rows(array, starts, stops)

    def get_derived_arrays(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        """Return arrays derived from this store, computed once and then memory-mapped from its directory.

        Args:
            name: The cache key. It must identify every input of ``compute`` other than this store.
            compute: Returns the arrays. If the directory is not writable, every process calls it.
        """
        if name not in self._derived:
            if self.path and self.storage:
                compute = partial(_load_or_compute, self.storage, self.path, name, compute)
            self._derived[name] = compute()
        return self._derived[name]


def _open_entry(storage: Storage, name: str) -> Store:
    return Store.open(storage.fetch_entry(name), storage=storage)


def _load_or_compute(
    storage: Storage, store_directory: Path, name: str, compute: Callable[[], Arrays]
) -> Arrays:
    directory = store_directory / "derived" / hash_json(name)[:32]
    entry = directory.relative_to(storage.directory).as_posix()
    with suppress(OSError):
        try:
            return open_arrays(storage.fetch_entry(entry))[0]
        except DamagedError:
            storage.delete_entry(entry)
    arrays = compute()
    with suppress(OSError, DamagedError):
        directory.parent.mkdir(exist_ok=True)  # no parents: a deleted store directory must not be recreated
        save_arrays(directory, arrays, {"name": name})
        storage.publish_entry(entry)
        return open_arrays(directory)[0]
    return arrays
