"""The tasks of a build, which read and write their own files and may run on other machines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from lit_seq.core.hashing import hash_json
from lit_seq.core.types import Arrays
from lit_seq.fields import EncodeOptions, FieldEncoders, RecordError
from lit_seq.preprocessing.chunk_encoding import (
    ChunkEncoder,
    ChunkResult,
    add_location_to_errors,
    select_columns,
)
from lit_seq.preprocessing.class_labels import ClassNames
from lit_seq.preprocessing.executors import ChunkPool
from lit_seq.preprocessing.file_hashes import FileState
from lit_seq.preprocessing.id_assignment import PartFinalizer, PendingPart
from lit_seq.preprocessing.part_buffer import (
    ArrayBuffer,
    PartBuffer,
    PartSummary,
    read_token_indices,
    read_token_tables,
)
from lit_seq.preprocessing.referenced_files import split_by_file_size
from lit_seq.preprocessing.stored_padding import check_masks_complete
from lit_seq.preprocessing.task_results import TaskResult, load_or_run
from lit_seq.sources import Chunk, HashSplitSource, Source
from lit_seq.sources.base import Partition
from lit_seq.sources.io.line_reader import count_preceding_lines
from lit_seq.store import Storage
from lit_seq.store.index import arrange_arrays
from lit_seq.store.shard import Shard, write_shard
from lit_seq.store.writer import expand_file_ranges

MAX_SHARD_BYTES = 64 << 20
"""The size at which a task writes what it has buffered."""


@dataclass(frozen=True)
class EncodeInput:
    """A ``partition`` with the state of its ``files``, its ``class_names`` and each split's cache key."""

    partition: Partition
    files: Sequence[FileState]
    class_names: ClassNames
    keys: Sequence[str]


@dataclass(frozen=True)
class EncodeTask:
    """Read a partition, and write a final and a pending shard for each `MAX_SHARD_BYTES` of each split.

    The metadata of the result has the `PartSummary` of these ``parts``, the number of ``filtered`` records,
    and the ``line_count`` of a byte range.
    """

    storage: Storage
    encoders: FieldEncoders
    options: EncodeOptions

    def __call__(self, item: EncodeInput, pool: ChunkPool, *, wait: bool) -> TaskResult | None:
        try:
            return load_or_run(self.storage, item.keys[0], partial(self._encode, item, pool), wait=wait)
        except Exception as error:
            # A byte range numbers its lines from 1. Only an error justifies counting the preceding ones.
            file = item.partition.file
            if pool.is_closed or not (file and file.range and file.is_continuation and file.first_line == 1):
                raise
            original = error
        file.range.first_line += count_preceding_lines(file)
        for _ in self._encode_chunks(item, pool):
            pass
        raise original

    def _encode(self, item: EncodeInput, pool: ChunkPool) -> TaskResult:
        source, file = item.partition.source, item.partition.file
        check_masks_complete(source, self.encoders)
        writers = [_PartWriter(self.storage, key) for key in item.keys]
        for index, chunk in self._encode_chunks(item, pool):
            writers[index].add(chunk)
            pool.report_bytes(chunk.byte_count)
        for state in item.files:
            state.check_unchanged()
        line_count = file.range.line_count if file and file.range else 0
        result, *others = (each.finish(source.get_filtered_count(), line_count) for each in writers)
        for other in others:
            other.save(self.storage)
        return result

    def _encode_chunks(self, item: EncodeInput, pool: ChunkPool) -> Iterator[tuple[int, ChunkResult]]:
        source = item.partition.source
        encode = ChunkEncoder(self.encoders, self.options, source.names, item.class_names)
        return pool.map(lambda pair: (pair[0], encode(pair[1])), self._read_chunks(source, len(item.keys)))

    def _read_chunks(self, source: Source, split_count: int) -> Iterator[tuple[int, Chunk]]:
        """Yield each chunk with the index of its split."""
        columns = select_columns(source, self.encoders, self.options)
        if isinstance(source, HashSplitSource) and split_count > 1:
            chunks = source.read_all_splits(*columns)
        else:
            chunks = ((0, chunk) for chunk in source.read_with_extra_columns(*columns))
        fields = self.encoders.fields
        return ((index, part) for index, chunk in chunks for part in split_by_file_size([chunk], fields))


class _PartWriter:
    """A writer of the shards of the task ``key``."""

    def __init__(self, storage: Storage, key: str) -> None:
        self._storage, self._key, self._buffer = storage, key, PartBuffer()
        self._shards: list[Shard] = []
        self._summaries: list[PartSummary] = []

    def add(self, result: ChunkResult) -> None:
        self._buffer.add(result)
        if self._buffer.final.byte_count + self._buffer.pending.byte_count >= MAX_SHARD_BYTES:
            self._flush()

    def finish(self, filtered_count: int, line_count: int) -> TaskResult:
        self._flush()
        metadata = {"parts": self._summaries, "filtered": filtered_count, "line_count": line_count}
        return TaskResult(self._key, self._shards, metadata)

    def _flush(self) -> None:
        buffer, self._buffer = self._buffer, PartBuffer()
        if buffer.final:
            self._summaries.append(buffer.finish())
            for arrays in (arrange_arrays(buffer.final), buffer.pending):
                self._shards.append(write_shard(self._storage, arrays, f"{self._key}/{len(self._shards)}"))


@dataclass(frozen=True)
class MergeInput:
    """The pending ``shards`` of consecutive parts, and their ``summaries``."""

    shards: Sequence[Shard]
    summaries: Sequence[PartSummary]

    @property
    def key(self) -> str:
        """The cache key of the task."""
        return hash_json([shard.name for shard in self.shards])[:32]


@dataclass(frozen=True)
class MergeTask:
    """Merge the token tables of parts, so that the driver reads one. The metadata is its `PartSummary`."""

    storage: Storage

    def __call__(self, item: MergeInput, pool: ChunkPool, *, wait: bool) -> TaskResult | None:
        def merge() -> TaskResult:
            buffer = PartBuffer()
            for shard, summary in zip(item.shards, item.summaries, strict=True):
                buffer.add_tables(
                    summary, read_token_tables(partial(shard.read_arrays, self.storage), summary)
                )
            summary = buffer.finish()
            return TaskResult(item.key, [write_shard(self.storage, buffer.pending, item.key)], summary)

        return load_or_run(self.storage, item.key, merge, wait=wait)


@dataclass(frozen=True)
class FinalizeInput:
    """The shards and the ``summary`` of a part, with what locates its records.

    Attributes:
        ids: The result of `IdAssignment.get_ids` for its tables, or else for those of ``merged``.
        merged: The shard of the `MergeTask` that read its tables, if any, and its index in that task's input.
        file_names: The names of the files of its partition.
        line_offset: The number of lines before its partition.
    """

    final: Shard
    pending: Shard
    summary: PartSummary
    ids: Arrays
    merged: tuple[Shard, int] | None
    file_names: Sequence[str]
    line_offset: int


@dataclass(frozen=True)
class FinalizeTask:
    """Write the pending fields of consecutive parts as one shard with final values.

    The arrays of part ``i`` have the prefix ``i/``. The metadata has the layers of each part's fields.

    Attributes:
        key: Identifies the fitted encoders.
    """

    storage: Storage
    finalizer: PartFinalizer
    key: str

    def compute_key(self, pending: Sequence[Shard]) -> str:
        """Return the cache key of the task for the parts with the shards ``pending``."""
        return hash_json([[shard.name for shard in pending], self.key, self.finalizer.unknown_ids])[:32]

    def __call__(self, items: Sequence[FinalizeInput], pool: ChunkPool, *, wait: bool) -> TaskResult | None:
        key = self.compute_key([item.pending for item in items])

        def finalize() -> TaskResult:
            buffers, layers = zip(*(self._finalize_part(item, pool) for item in items), strict=True)
            arrays = {
                f"{index}/{name}": parts
                for index, buffer in enumerate(buffers)
                for name, parts in arrange_arrays(buffer).items()
            }
            return TaskResult(key, [write_shard(self.storage, arrays, key)], layers)

        return load_or_run(self.storage, key, finalize, wait=wait)

    def _finalize_part(
        self, item: FinalizeInput, pool: ChunkPool
    ) -> tuple[ArrayBuffer, dict[str, list[str]]]:
        ids = item.ids
        if item.merged:
            shard, index = item.merged
            indices = read_token_indices(partial(shard.read_arrays, self.storage), index, ids)
            ids = {name: ids[name][indices[name]] for name in ids}
        try:
            part = PendingPart(item.summary, partial(item.pending.read_arrays, self.storage))
            return self.finalizer.finalize(part, ids, pool.map)
        except RecordError:
            arrays = item.final.read_arrays(self.storage, ["files", "lines"])
            lines = arrays["lines"] + item.line_offset
            files = expand_file_ranges(arrays["files"], len(lines))
            with add_location_to_errors(item.file_names, files, lines):
                raise
