"""The driver of a build. It plans tasks, and merges their counts and their lists of shards."""

import logging
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import batched, chain, pairwise
from typing import Any, Final

import numpy as np

from lit_seq.core.hashing import hash_json
from lit_seq.core.parallel import map_in_threads
from lit_seq.fields import EncodeOptions, FieldEncoders
from lit_seq.fields.tokenization.subwords import IdMismatchError
from lit_seq.preprocessing.chunk_encoding import select_columns
from lit_seq.preprocessing.class_labels import resolve_class_names
from lit_seq.preprocessing.encoded_source import EncodedPart, EncodedSource, MergedTables
from lit_seq.preprocessing.executors import Executor, divide_tasks
from lit_seq.preprocessing.id_assignment import IdAssignment, PartFinalizer
from lit_seq.preprocessing.part_buffer import ArrayBuffer
from lit_seq.preprocessing.snapshot import SourceSnapshot, hash_content
from lit_seq.preprocessing.stored_padding import check_masks_complete, warn_about_unread_masks
from lit_seq.preprocessing.task_results import TaskResult, load_result
from lit_seq.preprocessing.tasks import (
    EncodeInput,
    EncodeTask,
    FinalizeInput,
    FinalizeTask,
    MergeInput,
    MergeTask,
)
from lit_seq.sources import HashSplitSource, Source
from lit_seq.store import Column, Storage, StoreWriter
from lit_seq.store.index import StorePart, write_index
from lit_seq.store.shard import write_shard

MAX_FILE_NAMES: Final = 100
"""The number of file names that a manifest lists."""
MERGED_PART_COUNT = 16
"""The number of parts whose token tables one task merges. The driver merges those results and the rest."""
MIN_MERGED_BYTES = 32 << 20
"""The size of all pending shards below which the driver is faster at merging their tables alone."""
FINALIZED_BYTES = 4 << 20
"""The size of the pending shards that one task finalizes together, because each task has a fixed cost."""

_logger = logging.getLogger("lit_seq")


@dataclass(frozen=True)
class ShardedBuild:
    """Builds stores in two passes: `encode_sources` with any encoders, then `write_store` with fitted ones.

    Attributes:
        compute_key: Returns the cache key of JSON values, for the classes of the fields.
    """

    storage: Storage
    executor: Executor
    options: EncodeOptions
    compute_key: Callable[..., str]

    def encode_sources(
        self, snapshots: Sequence[SourceSnapshot], encoders: FieldEncoders
    ) -> list[EncodedSource]:
        """Encode each partition of the sources that is not cached.

        Raises:
            ValueError: A record is invalid, or a source changes, or is empty and not for prediction.
        """
        for snapshot in snapshots:
            check_masks_complete(snapshot.source, encoders)
            warn_about_unread_masks(snapshot.source, encoders)
        sources = self._encode_partitions(snapshots, encoders)
        for source in sources:
            self._check_source(source, encoders)
            if sum(part.pending.size for part in source.parts) >= MIN_MERGED_BYTES:
                self._merge_tables(source)
        return sources

    def list_held_out_tokens(
        self, snapshots: Sequence[SourceSnapshot], encoders: FieldEncoders, name: str
    ) -> list[str]:
        """Return the tokens of the field ``name`` in the records that fractions hold out of ``snapshots``."""
        tokens: set[str] = set()
        for snapshot in snapshots:
            if not isinstance(source := snapshot.source, HashSplitSource):
                continue
            bounds = sorted({0.0, source.start, *chain.from_iterable(source.other_ranges)})
            for bound_pair in pairwise(bounds):
                # `encode_sources` has cached the other ranges. The remaining records are for prediction.
                build = replace(
                    self, options=replace(self.options, predict=bound_pair not in source.other_ranges)
                )
                with suppress(ValueError):  # the build of that split reports it
                    (encoded,) = build._encode_partitions(
                        [snapshot.with_source(source.with_range(*bound_pair))], encoders
                    )
                    for part in encoded.parts:
                        counts, part_tokens, _ = part.read_tables()[name]
                        tokens.update(
                            () if part_tokens is None else part_tokens.filter(counts > 0).to_pylist()
                        )
        return sorted(tokens)

    def write_store(
        self, name: str, encoded: EncodedSource, encoders: FieldEncoders, assignment: IdAssignment
    ) -> None:
        """Create the entry ``name`` for ``encoded``. An invalid record raises `ValueError`."""
        parts, results = [part.location for part in encoded.parts], list(encoded.results)
        layers = [dict(part.summary["layers"]) for part in encoded.parts]
        if any(len(each) < len(encoders) for each in layers):
            results += (finalized := self._finalize_parts(encoded, encoders, assignment))
            outputs = (
                (result.shards[0].select_arrays(f"{index}/"), part_layers)
                for result in finalized
                for index, part_layers in enumerate(result.metadata)
            )
            for index, (shard, part_layers) in enumerate(outputs):
                parts[index] = replace(parts[index], shards=[*parts[index].shards, shard])
                layers[index] |= part_layers
        if not parts:  # a store has its columns even without records
            parts, layers = [self._write_empty_part(encoders)], [{each: [] for each in encoders}]
        example_counts = [part.example_count for part in parts]
        info = {
            "files": encoded.snapshot.source.names[:MAX_FILE_NAMES],
            "examples": sum(example_counts),
            "blanks": sum(part.empty_count for part in parts),
            "fields": assignment.summarize_fields(encoded.tables),
            **({"filtered": encoded.filtered_count} if encoded.filtered_count else {}),
            "content": encoded.snapshot.content_hash,
            "reader_version": 2,
        }
        metadata: dict[str, Any] = {
            "key": name.rpartition("/")[2],
            "columns": [(each, layers[int(np.argmax(example_counts))][each]) for each in encoders],
            "info": info,
            "build_files": [file_name for result in results for file_name in result.file_names],
        }
        with self.storage.lock(metadata["key"]):
            if not self.storage.fetch_entry(name).exists():
                write_index(self.storage, name, parts, metadata)

    def _encode_partitions(
        self, snapshots: Sequence[SourceSnapshot], encoders: FieldEncoders
    ) -> list[EncodedSource]:
        # A mismatch is cached too, so that no later or concurrent build uses the accelerated shards.
        mismatch_key = self.compute_key(encoders.get_encoding_state(self.options), "mismatch")
        if not load_result(self.storage, mismatch_key):
            try:
                sources = self._run_encode_tasks(snapshots, encoders, self.options)
            except IdMismatchError as error:
                TaskResult(mismatch_key, [], None).save(self.storage)
                warnings.warn(str(error), stacklevel=2)
            else:
                if not load_result(self.storage, mismatch_key):
                    return sources
        return self._run_encode_tasks(snapshots, encoders, replace(self.options, accelerate=False))

    def _run_encode_tasks(
        self, snapshots: Sequence[SourceSnapshot], encoders: FieldEncoders, options: EncodeOptions
    ) -> list[EncodedSource]:
        key = self.compute_key(encoders.get_encoding_state(options))
        plans = [_plan_tasks(snapshot, encoders, key) for snapshot in snapshots]
        task, items = (
            EncodeTask(self.storage, encoders, options),
            [item for plan in plans for item, _ in plan],
        )
        results = iter(self._run_uncached_tasks(task, items, [item.keys[0] for item in items], "Binarizing"))
        sources = [EncodedSource(snapshot) for snapshot in snapshots]
        for encoded, plan in zip(sources, plans, strict=True):
            line_offset = 0
            for (item, file_offset), result in zip(plan, results, strict=False):
                line_offset *= bool(item.partition.file and item.partition.file.is_continuation)
                shards, names = result.shards, item.partition.source.names
                for summary, final, pending in zip(
                    result.metadata["parts"], shards[::2], shards[1::2], strict=True
                ):
                    location = StorePart([final], file_offset, line_offset)
                    read_arrays = partial(pending.read_arrays, self.storage)
                    encoded.parts.append(EncodedPart(summary, read_arrays, location, pending, names))
                encoded.results.append(result)
                encoded.filtered_count += result.metadata["filtered"]
                line_offset += result.metadata["line_count"]
        return sources

    def _merge_tables(self, encoded: EncodedSource) -> None:
        groups = [
            parts
            for parts in batched(encoded.parts, MERGED_PART_COUNT)
            if len(parts) == MERGED_PART_COUNT
            and all(part.summary["counted"] == parts[0].summary["counted"] for part in parts)
        ]
        items = [
            MergeInput([part.pending for part in parts], [part.summary for part in parts]) for parts in groups
        ]
        results = self._run_uncached_tasks(
            MergeTask(self.storage), items, [item.key for item in items], "Counting"
        )
        for parts, result in zip(groups, results, strict=True):
            (shard,) = result.shards
            tables = MergedTables(result.metadata, partial(shard.read_arrays, self.storage), shard)
            encoded.merged |= {part: (tables, index) for index, part in enumerate(parts)}
        encoded.results += results

    def _finalize_parts(
        self, encoded: EncodedSource, encoders: FieldEncoders, assignment: IdAssignment
    ) -> list[TaskResult]:
        get_ids = lru_cache(1)(assignment.get_ids)

        def create_input(part: EncodedPart) -> FinalizeInput:
            tables, index = encoded.merged.get(part, (None, 0))
            ids, merged = get_ids(tables or part), (tables.shard, index) if tables else None
            final, line_offset = part.location.shards[0], part.location.line_offset
            return FinalizeInput(final, part.pending, part.summary, ids, merged, part.file_names, line_offset)

        finalizer = PartFinalizer(encoders, self.options, assignment.unknown_ids)
        task = FinalizeTask(self.storage, finalizer, encoders.fingerprint)
        groups = encoded.group_parts(FINALIZED_BYTES)
        keys = [task.compute_key([part.pending for part in parts]) for parts in groups]
        return self._run_uncached_tasks(
            task, groups, keys, "Assigning ids", lambda parts: list(map(create_input, parts))
        )

    def _run_uncached_tasks[T](
        self,
        task: Callable[..., TaskResult | None],
        items: Sequence[T],
        keys: Sequence[str],
        description: str,
        create_input: Callable[[T], object] = lambda item: item,
    ) -> list[TaskResult]:
        """Return the result of ``task`` for each of ``items``, whose results are cached under ``keys``."""
        is_remote = self.storage.is_remote
        cached = list(map_in_threads(partial(load_result, self.storage), keys, sends_requests=is_remote))
        missing = [item for item, result in zip(items, cached, strict=True) if not result]
        results = iter(
            divide_tasks(self.executor, task, missing, description, create_input, sends_requests=is_remote)
        )
        return [result or next(results) for result in cached]

    def _write_empty_part(self, encoders: FieldEncoders) -> StorePart:
        buffer, empty = ArrayBuffer(), np.zeros(0, np.int64)
        columns = {name: Column(empty, np.zeros(1, np.int64)) for name in encoders}
        StoreWriter(buffer.append).add(columns, empty.astype(np.int32), empty, empty.astype(bool))
        return StorePart([write_shard(self.storage, buffer, "")])

    def _check_source(self, encoded: EncodedSource, encoders: FieldEncoders) -> None:
        source = encoded.snapshot.source
        encoded.snapshot.check_unchanged()
        if encoded.filtered_count:
            _logger.warning(f"{source.names[0]}: `filter` dropped {encoded.filtered_count:,} records")
        if (
            isinstance(source, HashSplitSource) and not encoded.parts
        ):  # unlike its partitions, it explains why
            deque(source.read(select_columns(source, encoders, self.options)[0]), maxlen=0)
        if not self.options.predict and not any(part.location.example_count for part in encoded.parts):
            raise create_empty_error(source)


def create_empty_error(source: Source) -> ValueError:
    """Return the error for a ``source`` without examples."""
    first, *others = source.names
    location = f"{first} and {len(others)} more" if others else first
    return ValueError(f"There are no examples in {location}: it has no records, or only empty ones.")


def _plan_tasks(snapshot: SourceSnapshot, encoders: FieldEncoders, key: str) -> list[tuple[EncodeInput, int]]:
    """Return each partition's input and the index of its first file. ``key`` identifies the encoders."""
    plan: list[tuple[EncodeInput, int]] = []
    start = stop = 0
    for partition in snapshot.source.split_into_partitions():
        source, file = partition.source, partition.file
        if not (file and file.is_continuation):
            start, stop = stop, stop + len(source.names)
        files = snapshot.select_files(source)
        class_names = {name: names[start:stop] for name, names in snapshot.class_names.items()}
        common = [
            key,
            resolve_class_names(class_names, encoders),
            file and file.range and [file.range.start, file.range.stop],
        ]
        splits = source.get_splits() if isinstance(source, HashSplitSource) else [source]
        keys = [hash_json([hash_content(split, files), *common])[:32] for split in splits]
        plan.append((EncodeInput(partition, files, class_names, keys), start))
    return plan
