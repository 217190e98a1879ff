"""Collect encoded chunks as the arrays of two shards: the final arrays, and those that await fitting."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Final, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_seq.core.strings import STRING, get_utf8_buffers, view_strings
from lit_seq.core.types import Arrays, Ints
from lit_seq.fields import EncodedChunk
from lit_seq.preprocessing.chunk_encoding import ChunkResult
from lit_seq.preprocessing.spill_buffer import SpillBuffer
from lit_seq.preprocessing.token_counter import TokenCounter
from lit_seq.store import StoreWriter

_CHUNK_ARRAYS: Final = ("values", "offsets", "inner")

type ReadArrays = Callable[[Iterable[str]], Arrays]
"""Returns at least the pending arrays of a part that have the given names."""


class PartSummary(TypedDict):
    """The metadata of the arrays of a `PartBuffer`, as JSON.

    Attributes:
        layers: The names of the auxiliary arrays of each final field.
        statistics: The statistics of each field.
        counted: For each field with ids, whether they are local.
        chunks: For each chunk and pending field, the ``global_ids`` and the names of its arrays.
    """

    layers: dict[str, list[str]]
    statistics: dict[str, dict[str, int]]
    counted: dict[str, bool]
    chunks: list[dict[str, dict[str, Any]]]


class TokenTable(NamedTuple):
    """The ``counts`` of a field's distinct ``tokens`` in a part, or else those of its final ``ids``."""

    counts: Ints
    tokens: pa.Array | None = None
    ids: NDArray[Any] | None = None


class ArrayBuffer(defaultdict[str, list[NDArray[Any]]]):
    """The parts of named arrays.

    Attributes:
        byte_count: The total size of what was appended.
    """

    def __init__(self) -> None:
        super().__init__(list)
        self.byte_count = 0

    def append(self, name: str, rows: NDArray[Any]) -> None:
        """Append ``rows`` to the array ``name``."""
        self[name].append(rows)
        self.byte_count += rows.nbytes

    def concatenate(self) -> dict[str, NDArray[Any]]:
        """Return each array in one piece."""
        return {name: parts[0] if len(parts) == 1 else np.concatenate(parts) for name, parts in self.items()}


class PartBuffer:
    """Consecutive encoded chunks, with one token table for each field.

    Attributes:
        final: The arrays of a `StoreWriter`, without the pending fields.
        pending: The chunks of the other fields, and after `finish` the token tables.
    """

    def __init__(self) -> None:
        self.final, self.pending = ArrayBuffer(), ArrayBuffer()
        self._writer = StoreWriter(self.final.append)
        self._statistics: dict[str, Counter[str]] = defaultdict(Counter)
        self._counters: dict[str, TokenCounter] = defaultdict(lambda: TokenCounter(SpillBuffer(None)))
        self._chunks: list[dict[str, dict[str, Any]]] = []

    def add(self, result: ChunkResult) -> None:
        """Append a chunk."""
        self._writer.add(result.columns, result.file, result.line, result.is_empty)
        for name, statistics in result.statistics.items():
            self._statistics[name] += statistics
        for name, counts in result.counts.items():
            if name in result.pending and (tokens := result.pending[name].local_vocab) is not None:
                self._counters[name].add_tokens(tokens, counts)
                self.pending.byte_count += tokens.nbytes
            else:
                self._counters[name].add_ids(counts)
        descriptions = {}
        for name, chunk in result.pending.items():
            prefix = f"chunks/{len(self._chunks)}/{name}"
            keys = [key for key in _CHUNK_ARRAYS if getattr(chunk, key) is not None]
            for key in keys:
                array = getattr(chunk, key)
                self.pending.append(f"{prefix}/{key}", array if key == "values" else narrow_integers(array))
            for key, array in chunk.layers.items():
                self.pending.append(f"{prefix}/layers/{key}", array)
            descriptions[name] = {
                "global_ids": list(map(int, chunk.global_ids)),
                "arrays": keys,
                "layers": list(chunk.layers),
            }
        self._chunks.append(descriptions)

    def add_tables(self, summary: PartSummary, tables: Mapping[str, TokenTable]) -> None:
        """Count the ``tables`` and the statistics of another part, as a chunk without records."""
        for name, statistics in summary["statistics"].items():
            self._statistics[name].update(statistics)
        for name, (counts, tokens, ids) in tables.items():
            if ids is None:
                self._counters[name].add_tokens(tokens, counts)
            else:
                self._counters[name].add_ids(np.bincount(ids.astype(np.int64), counts).astype(np.int64))
        self._chunks.append({})

    def finish(self) -> PartSummary:
        """Add the token tables to ``pending``, and return the metadata."""
        counted, tables = {}, dict[str, NDArray[Any]]()
        for name, counter in self._counters.items():
            totals = counter.get_frequencies()
            counted[name] = totals.tokens is not None
            if totals.tokens is None:
                ids = np.flatnonzero(totals.counts)
                table: dict[str, NDArray[Any]] = {"counts": totals.counts[ids], "ids": ids}
            else:
                text, offsets = get_utf8_buffers(totals.tokens.cast(STRING))
                table = {"counts": totals.counts, "text": text, "offsets": offsets}
                for index in range(len(self._chunks)):
                    indices = narrow_integers(counter.get_token_indices(index))
                    self.pending.append(f"chunks/{index}/{name}/indices", indices)
            tables |= {f"tables/{name}/{key}": array for key, array in table.items()}
        for key, array in tables.items():  # adjacent, so that they take one read
            self.pending.append(key, narrow_integers(array))
        return PartSummary(
            layers=dict(self._writer.get_metadata(None, {})["columns"]),
            statistics={name: dict(each) for name, each in self._statistics.items()},
            counted=counted,
            chunks=self._chunks,
        )


def read_token_tables(read_arrays: ReadArrays, summary: PartSummary) -> dict[str, TokenTable]:
    """Return the table of each field with ids in a part."""
    counted, tables = summary["counted"], {}
    keys = {name: ("counts", "offsets", "text") if counted[name] else ("counts", "ids") for name in counted}
    arrays = read_arrays(f"tables/{name}/{key}" for name in keys for key in keys[name])
    for name, is_local in counted.items():
        counts = arrays[f"tables/{name}/counts"].astype(np.int64)
        if is_local:
            offsets = arrays[f"tables/{name}/offsets"].astype(np.int64)
            tables[name] = TokenTable(counts, view_strings(arrays[f"tables/{name}/text"], offsets))
        else:
            tables[name] = TokenTable(counts, ids=arrays[f"tables/{name}/ids"])
    return tables


def read_token_indices(read_arrays: ReadArrays, index: int, names: Collection[str]) -> Arrays:
    """Return, for each of the fields ``names``, the table index of each local id of chunk ``index``."""
    arrays = read_arrays(f"chunks/{index}/{name}/indices" for name in names)
    return {name: arrays[f"chunks/{index}/{name}/indices"] for name in names}


def read_chunk(
    read_arrays: ReadArrays, summary: PartSummary, index: int, name: str
) -> tuple[EncodedChunk, NDArray[Any] | None]:
    """Return chunk ``index`` of the pending field ``name``, and the table index of each of its local ids."""
    prefix, description = f"chunks/{index}/{name}/", summary["chunks"][index][name]
    keys = [*description["arrays"], *(f"layers/{key}" for key in description["layers"])]
    stored = read_arrays(
        prefix + key for key in ([*keys, "indices"] if summary["counted"].get(name) else keys)
    )
    arrays: dict[str, Any] = {
        key: stored[prefix + key] if key == "values" else stored[prefix + key].astype(np.int64)
        for key in description["arrays"]
    }
    layers = {key: stored[f"{prefix}layers/{key}"] for key in description["layers"]}
    chunk = EncodedChunk(global_ids=tuple(description["global_ids"]), layers=layers, **arrays)
    return chunk, stored.get(f"{prefix}indices")


def narrow_integers(array: NDArray[Any]) -> NDArray[Any]:
    """Return the non-negative integers in ``array`` in the smallest type that represents them."""
    return array.astype(np.min_scalar_type(array.max(initial=0)), copy=False)
