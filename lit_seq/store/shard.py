"""An immutable file of arrays, with a checksum for each block, so that any range is verifiable."""

import hashlib
import json
import math
from collections.abc import Buffer, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Final, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lit_seq.core.types import Arrays
from lit_seq.core.zlib_backend import crc32
from lit_seq.store.arrays import DamagedError

if TYPE_CHECKING:
    from lit_seq.store.storage import Storage

SHARDS_DIR: Final = "shards"
BLOCK_BYTES: Final = 4096
CHECKSUM_DTYPE: Final = np.dtype("<u4")
CHECKSUMS: Final = "checksums"
"""The name under which `Shard.read_arrays` returns the checksum of each block."""
_ALIGNMENT: Final = 64
_VERIFIED_BYTES: Final = 2048 * BLOCK_BYTES

type ArrayParts = Mapping[str, Sequence[NDArray[Any]]]
"""For each array, the consecutive ranges of rows that it consists of."""


class ArrayLayout(NamedTuple):
    """The NumPy type, the shape, the byte position and the CRC-32 of an array in a shard."""

    dtype: str
    shape: Sequence[int]
    position: int
    checksum: int = 0

    @property
    def byte_count(self) -> int:
        """The size of the array."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def stop(self) -> int:
        """The position after its last byte."""
        return self.position + self.byte_count


@dataclass(frozen=True)
class Shard:
    """The description of a shard, without which its bytes have no meaning.

    Attributes:
        name: Its name in the `Storage`, which is derived from its content.
        size: The number of bytes before the checksums.
        arrays: The layout of each array.
        signature: The result of `Storage.get_signature` when the shard was last known to be intact.
        table_checksum: The CRC-32 of its checksums.
    """

    name: str
    size: int
    arrays: Mapping[str, ArrayLayout]
    signature: Sequence[int]
    table_checksum: int

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        """Return the shard whose attributes are in ``value``."""
        return cls(
            **{**value, "arrays": {name: ArrayLayout(*each) for name, each in value["arrays"].items()}}
        )

    def read_arrays(self, storage: "Storage", names: Iterable[str]) -> Arrays:
        """Return the read-only arrays ``names``, with one read for each run of adjacent ones."""
        table = ArrayLayout(CHECKSUM_DTYPE.str, [count_blocks(self.size)], self.size, self.table_checksum)
        layouts = {name: table if name == CHECKSUMS else self.arrays[name] for name in names}
        runs: list[dict[str, ArrayLayout]] = []
        stop = 0
        for name, layout in sorted(layouts.items(), key=lambda item: (item[1].position, item[1].stop)):
            if not runs or layout.position > stop + BLOCK_BYTES:
                runs.append({})
            runs[-1][name], stop = layout, layout.stop
        return {name: array for run in runs for name, array in self._read_run(storage, run).items()}

    def select_arrays(self, prefix: str) -> Self:
        """Return a view of the arrays whose names start with ``prefix``, which is removed."""
        arrays = {
            name.removeprefix(prefix): each for name, each in self.arrays.items() if name.startswith(prefix)
        }
        return replace(self, arrays=arrays)

    def check(self, storage: "Storage") -> Self:
        """Call `verify_shard`, and return the shard with its current signature."""
        return replace(self, signature=verify_shard(storage, self.name, self.size, self.signature))

    def _read_run(self, storage: "Storage", layouts: Mapping[str, ArrayLayout]) -> Arrays:
        start, stop = (
            min(each.position for each in layouts.values()),
            max(each.stop for each in layouts.values()),
        )

        def is_valid(data: bytes) -> bool:
            view = memoryview(data)
            return all(
                crc32(view[each.position - start : each.stop - start]) == each.checksum
                for each in layouts.values()
            )

        data = storage.read(self.name, start, stop, is_valid) if start < stop else b""
        return {
            name: np.ndarray(each.shape, each.dtype, data, each.position - start)
            for name, each in layouts.items()
        }


def write_shard(storage: "Storage", arrays: ArrayParts, key: str) -> Shard:
    """Write ``arrays`` as a shard. ``key`` identifies their origin, since checksums alone may collide.

    Raises:
        TypeError: An array is not numeric.
        ValueError: The parts of an array differ in their dtype or trailing dimensions.
    """
    layouts, size = {}, 0
    buffers: list[Buffer] = []
    for name, parts in arrays.items():
        first = parts[0]
        if first.dtype.kind not in "biuf" or not first.ndim:
            raise TypeError(f"`{name}` must be a numeric array, got {first.dtype} of shape {first.shape}.")
        for part in parts:
            if (part.dtype, part.shape[1:]) != (first.dtype, first.shape[1:]):
                raise ValueError(
                    f"`{name}` must be {first.dtype} {first.shape}, got {part.dtype} {part.shape}."
                )
        dtype, checksum = first.dtype.newbyteorder("<"), 0
        for part in parts:
            buffers.append(np.ascontiguousarray(part, dtype).reshape(-1).view(np.uint8).data)
            checksum = crc32(buffers[-1], checksum)
        layouts[name] = layout = ArrayLayout(
            dtype.str, [sum(map(len, parts)), *first.shape[1:]], size, checksum
        )
        size = layout.stop + -layout.stop % _ALIGNMENT
        buffers.append(bytes(size - layout.stop))
    if not size:  # an empty range cannot be memory-mapped
        buffers.append(bytes(size := _ALIGNMENT))
    checksums = compute_checksums(*buffers)
    digest = hashlib.sha256(json.dumps([key, layouts]).encode() + checksums.tobytes()).hexdigest()[:32]
    shard_name = f"{SHARDS_DIR}/{digest[:2]}/{digest}"
    storage.write(shard_name, [*buffers, checksums.data])
    return Shard(shard_name, size, layouts, storage.get_signature(shard_name), crc32(checksums))


def compute_checksums(*buffers: Buffer) -> NDArray[np.uint32]:
    """Return the CRC-32 of each `BLOCK_BYTES` bytes of the joined ``buffers``. The last may be shorter."""
    checksums: list[int] = []
    size = 0
    for buffer in buffers:
        view = memoryview(buffer)
        if first_start := -size % BLOCK_BYTES:
            checksums[-1] = crc32(view[:first_start], checksums[-1])
        starts = range(first_start, len(view), BLOCK_BYTES)
        checksums += [crc32(view[start : start + BLOCK_BYTES]) for start in starts]
        size += len(view)
    return np.array(checksums, CHECKSUM_DTYPE)


def count_blocks[T: (int, NDArray[np.int64])](size: T) -> T:
    """Return the number of checksums of a shard of ``size`` bytes."""
    return (size + BLOCK_BYTES - 1) // BLOCK_BYTES


def verify_shard(storage: "Storage", name: str, size: int, signature: Sequence[int] | None) -> list[int]:
    """Return the signature of the shard ``name`` of ``size`` bytes, and read it unless that is ``signature``.

    Raises:
        DamagedError: The shard is missing, truncated or corrupt.
    """
    try:
        actual = storage.get_signature(name)
    except FileNotFoundError:
        raise DamagedError(f"The cache file {name} is missing.") from None
    if actual[0] != (expected := size + count_blocks(size) * CHECKSUM_DTYPE.itemsize):
        raise DamagedError(f"The cache file {name} must have {expected} bytes, got {actual[0]}.")
    if actual != signature:
        checksums = np.concatenate(list(map(compute_checksums, _read_content(storage, name, size))))
        if checksums.tobytes() != storage.read(name, size):
            raise DamagedError(f"The cache file {name} does not match its checksum.")
    return actual


def _read_content(storage: "Storage", name: str, size: int) -> Iterator[bytes]:
    for start in range(0, size, _VERIFIED_BYTES):
        yield storage.read(name, start, min(start + _VERIFIED_BYTES, size))
