"""Buffer arrays until the vocabulary is known."""

import mmap
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

MEMORY_BYTES = 128 << 20

type DeferredArray = Callable[[], NDArray[Any]]


class SpillBuffer:
    """Keeps arrays in memory up to `MEMORY_BYTES`, and spills the rest to an anonymous temporary file.

    Args:
        directory: The directory of the file. None keeps all arrays in memory.
    """

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._free_bytes = MEMORY_BYTES
        self._file: IO[bytes] | None = None

    def add_array(self, array: NDArray[Any]) -> DeferredArray:
        """Store ``array``, and return a thread-safe function that reads it."""
        self._free_bytes -= array.nbytes
        if self._free_bytes >= 0 or self._directory is None or not array.nbytes:
            return lambda: array
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
        file, start = self._file, self._file.tell()
        dtype, shape, byte_count = array.dtype, array.shape, array.nbytes
        file.write(np.ascontiguousarray(array).data)
        file.flush()

        def read_array() -> NDArray[Any]:
            padding = start % mmap.ALLOCATIONGRANULARITY
            mapping = mmap.mmap(
                file.fileno(), padding + byte_count, access=mmap.ACCESS_READ, offset=start - padding
            )
            return np.frombuffer(mapping, dtype, offset=padding).reshape(shape)

        return read_array

    def close(self) -> None:
        """Delete the file."""
        if self._file is not None:
            self._file.close()
