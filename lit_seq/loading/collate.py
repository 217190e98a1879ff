"""Convert a table of sampled segments to batches of tensors."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from torch import from_numpy

from lit_seq.batch import SEQUENCE_STARTS, Batch
from lit_seq.batching import SegmentTable
from lit_seq.core.types import IGNORE
from lit_seq.loading.dataset import SplitDataset
from lit_seq.loading.gather import Gather, Mask, create_nested_gather, gather_values, scatter_by_mask
from lit_seq.loading.segment_offsets import SegmentOffsets
from lit_seq.loading.segment_reader import BufferedGather, SegmentReader
from lit_seq.ops.windows import concat_ranges
from lit_seq.store import ShardedArray


def collate_batches(dataset: SplitDataset, table: SegmentTable) -> Iterator[Batch]:
    """Yield each batch of ``table``, without ``loss_weight`` and without its position in the run."""
    collators = [SequenceCollator(dataset, table, *item) for item in dataset.locate_segments(table).items()]
    example_values = {}
    for name, columns in dataset.columns.items():
        if columns[0].offsets is None:
            example_values[name] = gather_values(
                [each.values for each in columns], table.source, table.example
            )
            if dataset.fields[name].role == "target":
                example_values[name][table.is_padding] = IGNORE
    indices = np.where(table.is_real, table.example, -1)
    example_counts = table.sum_per_batch(table.is_real).tolist()
    token_counts = table.sum_per_batch(table.token_counts).tolist()
    for batch_index, (start, stop) in enumerate(pairwise(table.batch_offsets.tolist())):
        segments = slice(start, stop)
        meta = {
            "examples": example_counts[batch_index],
            "tokens": token_counts[batch_index],
            "key": from_numpy(table.key[segments]),
            "source": from_numpy(table.source[segments]),
            "start": from_numpy(table.start[segments]),
            "lengths": {},
        }
        batch: Batch = {}
        for collator in collators:
            collator.add_fields(batch, meta, batch_index, segments)
        for name, values in example_values.items():
            batch[name] = dataset.fields[name].collate(from_numpy(values[segments]), None)
        batch["index"], batch["meta"] = from_numpy(indices[segments]), meta
        yield batch


class SequenceCollator:
    """Collate the field ``name``, which has a length, and the fields that are aligned to it."""

    def __init__(
        self, dataset: SplitDataset, table: SegmentTable, name: str, offsets: SegmentOffsets
    ) -> None:
        self._dataset, self._table, self._name, self._offsets = dataset, table, name, offsets
        aligned_names = [other for other, spec in dataset.fields.items() if spec.follows == name]
        self._values = {
            each: [column.values for column in dataset.columns[each]] for each in (name, *aligned_names)
        }
        columns = dataset.columns[name]
        self._auxiliary_arrays = {
            key: [column.layers[key] for column in columns]
            for key in columns[0].layers
            # A store of an earlier release has word ids even if they are not requested.
            if key != SEQUENCE_STARTS and all(key in column.layers for column in columns)
        }
        flat_values = [
            values for each, values in self._values.items() if dataset.columns[each][0].inner is None
        ]
        flat_arrays = [*flat_values, *self._auxiliary_arrays.values()]
        self._reader = None
        if any(isinstance(array, ShardedArray) for arrays in self._values.values() for array in arrays):
            self._reader = SegmentReader(table, offsets)
            for arrays in flat_arrays:
                self._reader.prefetch(arrays)
        for source, (store, column) in enumerate(zip(dataset.stores, columns, strict=True)):
            if not isinstance(column.values, ShardedArray):
                selected = table.source == source
                store.prefetch(
                    column.values, offsets.starts[selected], (offsets.starts + offsets.lengths)[selected]
                )
        self._has_partial_loss = None
        if offsets.loss_range is not None:
            start, stop = offsets.loss_range
            self._has_partial_loss = table.sum_per_batch((start > 0) | (stop < offsets.lengths)) > 0

    def add_fields(self, batch: Batch, meta: dict[str, Any], batch_index: int, segments: slice) -> None:
        """Add to ``batch`` and ``meta`` the table's batch ``batch_index``, which consists of ``segments``."""
        name, spec = self._name, self._dataset.fields[self._name]
        gather: Gather | BufferedGather
        if self._reader is None:
            gather = self._offsets.create_gather(batch_index, segments)
        else:
            gather = BufferedGather(
                self._offsets.create_mask(batch_index, segments), self._reader, batch_index
            )
        lengths = self._offsets.lengths[segments]
        meta["lengths"][name] = from_numpy(lengths)
        loss_mask = self._create_loss_mask(gather.mask, batch_index, segments)
        for field_name in self._values:
            batch[field_name] = self._collate_field(field_name, gather, segments, loss_mask)
        if spec.role == "text" and self._offsets.pad_left:
            # By default a model numbers the columns, so an example's output would depend on its padding.
            positions = np.maximum(gather.mask.cumsum(axis=1) - 1, 0)
            batch[name]["position_ids"] = from_numpy(positions + spec.first_position)
        if self._offsets.is_packed:
            meta["packed_size"] = (int(lengths.sum()), int(lengths.max()))
            segment_ids = np.repeat(np.arange(len(lengths)), lengths)
            meta["segment_ids"] = from_numpy(scatter_by_mask(segment_ids, gather.mask, -1))
            meta["positions"] = from_numpy(scatter_by_mask(concat_ranges(0, lengths), gather.mask, 0))
        for key, arrays in self._auxiliary_arrays.items():
            if key == "token_type_ids":
                batch[name][key] = from_numpy(gather.take(arrays, 0))
            elif key == "word_ids":
                meta.setdefault(key, {})[name] = from_numpy(gather.take(arrays, -1))
            else:
                loss_mask = gather.take(arrays, False) & (True if loss_mask is None else loss_mask)
        if loss_mask is not None:
            meta.setdefault("scored", {})[name] = from_numpy(loss_mask)

    def _collate_field(
        self, name: str, gather: Gather | BufferedGather, segments: slice, loss_mask: Mask | None
    ) -> Any:
        spec, columns = self._dataset.fields[name], self._dataset.columns[name]
        mask = from_numpy(gather.mask) if spec.has_length else None
        if columns[0].inner is not None:
            if isinstance(gather, BufferedGather):  # the inner offsets are in the store's index
                gather = self._offsets.create_gather(gather.batch_index, segments)
            gather = create_nested_gather(gather, [each.inner for each in columns if each.inner is not None])
        values = gather.take(self._values[name], spec.pad)
        if loss_mask is not None and spec.role == "target":
            values[~loss_mask] = IGNORE
        return spec.collate(from_numpy(values), mask)

    def _create_loss_mask(self, mask: Mask, batch_index: int, segments: slice) -> Mask | None:
        """Return the mask of the segments' loss ranges, or None if they cover every token of the batch."""
        loss_range = self._offsets.loss_range
        if loss_range is None or self._has_partial_loss is None or not self._has_partial_loss[batch_index]:
            return None
        lengths = self._offsets.lengths[segments]
        start, stop = (np.repeat(bound[segments], lengths) for bound in loss_range)
        positions = concat_ranges(0, lengths)
        return scatter_by_mask((start <= positions) & (positions < stop), mask, False)
