"""The entry of a sharded store: its list of shards, and one index of the examples in all of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from lit_seq.core.atomic_file import write_memo
from lit_seq.core.parallel import map_in_threads
from lit_seq.core.types import Arrays
from lit_seq.store.arrays import SHARDED_VERSION, write_arrays
from lit_seq.store.shard import CHECKSUMS, ArrayParts, Shard
from lit_seq.store.shard_readers import SIGNATURES_FILE, MappedShardReader, ShardTable
from lit_seq.store.sharded_array import ShardedArray
from lit_seq.store.storage import Storage
from lit_seq.store.writer import OffsetsWriter, is_offsets

_INDEXED_ARRAYS: Final = ("files", "blanks")


@dataclass(frozen=True)
class StorePart:
    """Consecutive records of a store.

    Attributes:
        shards: Together they have the arrays of a `StoreWriter`.
        file_offset: The index in the source of the file that the shards number 0.
        line_offset: The number of lines before the one that the shards number 1.
    """

    shards: Sequence[Shard]
    file_offset: int = 0
    line_offset: int = 0

    @property
    def example_count(self) -> int:
        """The number of records that are not empty."""
        return self.shards[0].arrays["lines"].shape[0]

    @property
    def empty_count(self) -> int:
        """The number of empty records."""
        return self.shards[0].arrays["blanks"].shape[0]


def arrange_arrays(arrays: ArrayParts) -> ArrayParts:
    """Return the ``arrays`` of a `StoreWriter` as a shard stores them.

    Those that `write_index` copies come last, so that it needs one read. The copy lets offsets be narrow.
    """
    arranged = {name: arrays[name] for name in sorted(arrays, key=_is_indexed)}
    for name in filter(is_offsets, arrays):
        dtype = np.min_scalar_type(max(part.max(initial=0) for part in arrays[name]))
        arranged[name] = [part.astype(dtype) for part in arrays[name]]
    return arranged


def write_index(storage: Storage, name: str, parts: Sequence[StorePart], metadata: Mapping[str, Any]) -> None:
    """Create the entry ``name`` of the store that consists of ``parts``, with ``metadata`` in its manifest.

    Raises:
        ValueError: The parts have different arrays or types.
    """
    # The types in a part without examples are arbitrary.
    listed = {index for index, part in enumerate(parts) if part.example_count} or {0}
    shards = {shard.name: shard for index in sorted(listed) for shard in parts[index].shards}
    extents, types = _compute_extents([parts[index] for index in sorted(listed)], list(shards))

    # Parts share a shard if they are small, or if their files are equal.
    first_parts = {
        shard.name: index for index in sorted(listed, reverse=True) for shard in parts[index].shards
    }

    def read_indexed_arrays(index: int) -> list[Arrays]:
        return [
            shard.read_arrays(
                storage,
                [*filter(_is_indexed, shard.arrays), *[CHECKSUMS] * (first_parts.get(shard.name) == index)],
            )
            for shard in parts[index].shards
        ]

    directory = storage.directory / name
    arrays_by_part = map_in_threads(read_indexed_arrays, range(len(parts)), sends_requests=storage.is_remote)
    with write_arrays(directory.parent) as writer:
        offsets_writer, example_count, record_count = OffsetsWriter(writer.append), 0, 0
        for index, arrays_by_shard in enumerate(arrays_by_part):
            part, arrays = (
                parts[index],
                {key: array for each in arrays_by_shard for key, array in each.items()},
            )
            writer.append("blanks", arrays["blanks"] + record_count)
            writer.append("files", arrays["files"] + [example_count, part.file_offset])
            writer.append("line_offsets", np.full(len(arrays["files"]), part.line_offset))
            for array in filter(is_offsets, arrays) if index in listed else ():
                offsets_writer.append(array, arrays[array])
            for shard_arrays in arrays_by_shard:
                if CHECKSUMS in shard_arrays:
                    writer.append(CHECKSUMS, shard_arrays[CHECKSUMS])
            example_count += part.example_count
            record_count += part.example_count + part.empty_count
        for array, rows in extents.items():
            writer.append(f"{array}/extents", np.array(rows, np.int64))
        write_memo(
            writer.directory / SIGNATURES_FILE, {key: shard.signature for key, shard in shards.items()}
        )
        sizes = {key: shard.size for key, shard in shards.items()}
        writer.commit(directory, {**metadata, "shards": sizes, "sharded_arrays": types}, SHARDED_VERSION)
    storage.publish_entry(name)


def open_sharded_arrays(
    storage: Storage, entry: Path, index: Arrays, metadata: Mapping[str, Any], *, verify: bool
) -> dict[str, Any]:
    """Return the arrays in the shards of the store in ``entry``, given its ``index`` and ``metadata``.

    An array is a `ShardedArray`, unless it is in a single memory-mapped shard.
    """
    sizes = metadata["shards"]
    table = ShardTable(list(sizes), np.array(list(sizes.values()), np.int64), index[CHECKSUMS])
    reader = storage.open_shards(table, entry, verify=verify)
    arrays: dict[str, NDArray[Any] | ShardedArray] = {}
    for name, (dtype, row_shape) in metadata["sharded_arrays"].items():
        extents = index[f"{name}/extents"]
        arrays[name] = array = ShardedArray(reader, extents, dtype, row_shape)
        if len(extents) == 1 and isinstance(reader, MappedShardReader):
            shard, position, _ = extents[0].tolist()
            arrays[name] = reader.view_array(shard, position, array.dtype, array.shape)
    return arrays


def _is_indexed(array: str) -> bool:
    return array in _INDEXED_ARRAYS or is_offsets(array)


def _compute_extents(
    parts: Sequence[StorePart], shard_names: Sequence[str]
) -> tuple[dict[str, list[tuple[int, int, int]]], dict[str, Any]]:
    """Return the extents of each `ShardedArray`, and its dtype and row shape."""
    shard_indices = {name: index for index, name in enumerate(shard_names)}
    extents, expected = defaultdict(list), None
    for part in parts:
        types = {}
        for shard in part.shards:
            for name, (dtype, shape, position, _) in shard.arrays.items():
                if not _is_indexed(name):
                    extents[name].append((shard_indices[shard.name], position, shape[0]))
                    types[name] = [dtype, list(shape[1:])]
        if types != (expected := expected or types):
            raise ValueError(f"All records must be encoded as the arrays {expected}, got {types}.")
    return extents, expected or {}
