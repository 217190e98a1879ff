"""Write chunks of examples as the arrays of a store."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_seq.store.column import Column


class OffsetsWriter:
    """A writer that concatenates arrays of offsets, each of which starts at 0, through ``append``."""

    def __init__(self, append: Callable[[str, NDArray[Any]], object]) -> None:
        self._append = append
        self._last_offsets: dict[str, int] = {}

    def append(self, name: str, offsets: NDArray[Any]) -> None:
        """Continue the int64 array ``name`` with ``offsets``."""
        last_offset = self._last_offsets.get(name)
        new_offsets: NDArray[Any] = offsets if last_offset is None else offsets[1:]
        shifted: NDArray[np.int64] = np.add(new_offsets, last_offset or 0, dtype=np.int64)
        self._append(name, shifted)
        self._last_offsets[name] = (last_offset or 0) + int(offsets[-1])


def is_offsets(name: str) -> bool:
    """Return whether the array ``name`` of a `StoreWriter` contains offsets."""
    return name.endswith(("/offsets", "/inner")) and not name.endswith(("/layers/offsets", "/layers/inner"))


def expand_file_ranges(ranges: NDArray[np.int64], example_count: int) -> NDArray[np.int64]:
    """Return [examples]: the index of each example's file, given the array ``files`` of a `StoreWriter`."""
    return ranges[:, 1].repeat(np.diff(ranges[:, 0], append=example_count))


class StoreWriter:
    """A writer that concatenates chunks of examples. The output does not depend on the chunk boundaries.

    Args:
        append: Appends rows to the named array, like `ArrayWriter.append`.
    """

    def __init__(self, append: Callable[[str, NDArray[Any]], object]) -> None:
        self.num_examples = 0
        self.num_records = 0
        self._append = append
        self._layer_names: dict[str, list[str]] = {}
        self._offsets_writer = OffsetsWriter(append)
        self._last_file_index = -1

    def add(
        self,
        columns: Mapping[str, Column],
        file_indices: NDArray[np.int32],
        line_numbers: NDArray[np.int64],
        is_empty: NDArray[np.bool_],
    ) -> None:
        """Append a chunk of records.

        Args:
            columns: The non-empty records, with offsets that start at 0.
            file_indices: [records], the index of each record's file in the source.
            line_numbers: [records], the line on which each record starts.
            is_empty: [records], true for a record that is not an example.
        """
        self.add_columns(columns)
        file_indices = file_indices[~is_empty]
        file_starts = np.flatnonzero(np.diff(file_indices, prepend=self._last_file_index))
        self._append("files", np.stack([file_starts + self.num_examples, file_indices[file_starts]], axis=1))
        self._append("lines", line_numbers[~is_empty])
        self._append("blanks", np.flatnonzero(is_empty) + self.num_records)
        self._last_file_index = int(file_indices[-1]) if len(file_indices) else self._last_file_index
        self.num_examples += len(file_indices)
        self.num_records += len(is_empty)

    def add_columns(self, columns: Mapping[str, Column]) -> None:
        """Append ``columns`` for records whose locations another writer has."""
        for name, column in columns.items():
            self._layer_names[name] = list(column.layers)
            self._append(f"{name}/values", column.values)
            for part, offsets in (("offsets", column.offsets), ("inner", column.inner)):
                if offsets is not None:
                    self._offsets_writer.append(f"{name}/{part}", offsets)
            for layer, values in column.layers.items():
                self._append(f"{name}/layers/{layer}", values)

    def get_metadata(self, key: str | None, info: Mapping[str, Any]) -> dict[str, Any]:
        """Return the metadata for `Store.from_arrays`, with the store's ``key`` and ``info``."""
        return {"key": key, "columns": list(self._layer_names.items()), "info": info}
