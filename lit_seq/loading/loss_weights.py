"""Compute ``loss_weight``. It needs the targets of a complete step, which ranks sum or each count alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, from_numpy

from lit_seq.batch import LossUnit, TargetCounter, TokenCounts
from lit_seq.batching import DistributedConfig, SampledSteps, SegmentTable
from lit_seq.core.types import IGNORE, Ints, Split
from lit_seq.loading.collate import collate_batches
from lit_seq.loading.dataset import SplitDataset
from lit_seq.loading.gather import Mask, RaggedRows, gather_values
from lit_seq.loading.prefix_counts import BitmapPrefixCount, DirectCount, FlagCount
from lit_seq.loading.segment_offsets import SegmentOffsets
from lit_seq.ops.hashing import hash_to_key
from lit_seq.store import Column

# Why a token is not a target. These strings are hashed into cache keys.
type Exclusion = Literal["ignored", "unscored", "unmaskable"]


class BatchTargetCounter:
    """Count the first of these that a split has: objective labels, per-token targets, labels, or tokens.

    Tokens are those of the text fields. Without a text field, they are the positions of the other sequences.
    """

    def __init__(self, dataset: SplitDataset, transforms: TargetCounter, split: Split) -> None:
        self._dataset, self._transforms, self._split = dataset, transforms, split
        self._has_objective = transforms.has_objective(split)
        self._target_names = [name for name, spec in dataset.fields.items() if spec.role == "target"]
        self._get_prefix_counts = cache(partial(_create_prefix_counts, dataset))

    def count_targets(self, table: SegmentTable, epoch: int, steps: Ints) -> Ints:
        """Return [N]: the targets of each batch of ``table`` at its optimizer step. A dummy batch has 0."""
        fields, columns = self._dataset.fields, self._dataset.columns
        counts = {
            name: SegmentTokenCounts(table, name, offsets, self._get_prefix_counts)
            for name, offsets in self._dataset.locate_segments(table).items()
        }
        text_counts: dict[str, TokenCounts] = {
            name: counts[name] for name in counts if fields[name].role == "text"
        }
        if self._has_objective:
            segment_steps = from_numpy(np.repeat(steps, np.diff(table.batch_offsets)))
            predicted = self._transforms.count_targets(
                self._split, text_counts, from_numpy(table.key), segment_steps
            )
            if predicted is None:
                return self._replay_targets(table, epoch, steps) * (table.sum_per_batch(table.is_real) > 0)
            targets = predicted.numpy()
        elif name := next(
            (each for each in self._target_names if columns[each][0].offsets is not None), None
        ):
            targets = counts[fields[name].follows or name].count_tokens(
                name, "ignored", size=fields[name].target_size or 1
            )
        elif self._target_names and all(fields[each].target_size for each in self._target_names):
            targets = np.sum([self._count_labels(table, each) for each in self._target_names], axis=0)
        elif self._target_names or not counts:
            targets = self._flag_labeled(table).astype(np.int64)
        else:
            targets = np.sum([each.scored.numpy() for each in (text_counts or counts).values()], axis=0)
        return table.sum_per_batch(targets * table.is_real)

    def _flag_labeled(self, table: SegmentTable) -> Mask:
        """Return [segments]: false where every target consists of numbers that are all -100."""
        is_labeled = np.full(len(table.key), not self._target_names)
        for name in self._target_names:
            values = self._dataset.columns[name][0].values
            if self._dataset.fields[name].is_multi_label:  # an unlabeled row starts with -100
                arrays = [column.values for column in self._dataset.columns[name]]
                is_labeled |= gather_values(arrays, table.source, table.example)[:, 0] != IGNORE
                continue
            if isinstance(values, RaggedRows) or (
                values.ndim > 1 and not self._dataset.fields[name].target_size
            ):
                return np.ones_like(is_labeled)
            is_labeled |= self._count_labels(table, name) > 0
        return is_labeled

    def _count_labels(self, table: SegmentTable, name: str) -> Ints:
        """Return [segments]: the elements of the per-example field ``name`` that are not -100."""
        arrays = [column.values for column in self._dataset.columns[name]]
        is_label = gather_values(arrays, table.source, table.example) != IGNORE
        counts: Ints = is_label.sum(axis=tuple(range(1, is_label.ndim)), dtype=np.int64)
        return counts

    def _replay_targets(self, table: SegmentTable, epoch: int, steps: Ints) -> Ints:
        counts = []
        for batch, step in zip(collate_batches(self._dataset, table), steps.tolist(), strict=True):
            batch["meta"].update(split=self._split, epoch=epoch, step=step)
            counts.append(self._transforms.count_targets_by_replay(batch))
        return np.array(counts)


def create_all_reduce(device: torch.device) -> Callable[[Ints], Ints] | None:
    """Return a function that sums counts over the default process group, if that can reach ``device``."""
    if not dist.is_initialized() or device.type not in dist.get_backend_config():
        return None

    def all_reduce(counts: Ints) -> Ints:
        total = torch.tensor(counts, device=device)
        dist.all_reduce(total)
        return total.cpu().numpy()

    return all_reduce


class LossWeights:
    """The target counts and the ``loss_weight`` of this rank's N batches in some steps.

    Attributes:
        target_counts: [N].
    """

    def __init__(
        self,
        counter: BatchTargetCounter,
        steps: SampledSteps,
        epoch: int,
        config: DistributedConfig,
        unit: LossUnit,
    ) -> None:
        self._batches_per_step = config.batches_per_step
        self._step_indices = steps.global_steps - steps.global_steps[0]
        table, rank, rank_count = steps.all_segments, config.rank, config.world_size
        if table is None:
            table, rank, rank_count = steps.segments, 0, 1
        targets = counter.count_targets(table, epoch, steps.global_steps.repeat(rank_count))
        # A batch without targets has only a dummy label, which must have no weight.
        units = targets if unit == "token" else table.sum_per_batch(table.is_real) * (targets > 0)
        self.target_counts, self._unit_counts = targets[rank::rank_count], units[rank::rank_count]
        self._totals = units.reshape(-1, rank_count).sum(axis=1)

    def compute_for_training(self, all_reduce: Callable[[Ints], Ints] | None = None) -> tuple[Tensor, ...]:
        """Return each batch's fraction of its step's targets or examples, times the batches in a step.

        Args:
            all_reduce: Sums counts over the ranks. It is needed if only this rank's batches were counted.
        """
        totals = self._totals if all_reduce is None else all_reduce(self._totals)
        step_totals = np.bincount(self._step_indices, totals)[self._step_indices]
        weights = self._batches_per_step * self._unit_counts / np.maximum(step_totals, 1)
        return from_numpy(weights.astype(np.float32)).unbind()

    def compute_for_evaluation(self) -> tuple[Tensor, ...]:
        """Return 1 for each batch with targets, and 0 for the others."""
        return from_numpy(np.minimum(self.target_counts, 1).astype(np.float32)).unbind()


@dataclass(frozen=True)
class SegmentTokenCounts:
    """The `TokenCounts` of the field ``name`` in the segments of ``table``."""

    table: SegmentTable
    name: str
    offsets: SegmentOffsets
    get_prefix_counts: Callable[[str, Exclusion], list[FlagCount]]

    @property
    def length(self) -> Tensor:
        return from_numpy(self.offsets.lengths)

    @property
    def scored(self) -> Tensor:
        return from_numpy(self.count_tokens(self.name, "unscored"))

    @property
    def continuations(self) -> Tensor:
        return from_numpy(self.count_tokens(self.name, "unscored", min_position=1))

    @property
    def maskable(self) -> Tensor:
        return from_numpy(self.count_tokens(self.name, "unmaskable"))

    def count_tokens(self, name: str, exclusion: Exclusion, min_position: int = 0, size: int = 1) -> Ints:
        """Count each segment's loss range from ``min_position``, less the field's excluded tokens.

        With ``size``, each position is that many separate elements.
        """
        lengths = self.offsets.lengths
        start, stop = self.offsets.loss_range or (np.zeros_like(lengths), lengths)
        stop = np.minimum(stop, lengths)
        start = np.minimum(np.maximum(start, min_position), stop)
        counts: Ints = (stop - start) * size
        prefix_counts = self.get_prefix_counts(name, exclusion)
        for source, excluded in enumerate(prefix_counts):
            if excluded:
                selected = self.table.source == source if len(prefix_counts) > 1 else slice(None)
                for low, high, shift in self.offsets.regions:
                    first, last = ((np.clip(bound, low, high) + shift)[selected] for bound in (start, stop))
                    counts[selected] -= excluded.count_ranges(first * size, last * size)
        return counts


def _create_prefix_counts(dataset: SplitDataset, name: str, exclusion: Exclusion) -> list[FlagCount]:
    special_ids = dataset.fields[name].special_ids if exclusion == "unmaskable" else ()
    key = f"{hash_to_key(name, exclusion, *special_ids) % 2**64:016x}"
    columns = dataset.columns[name]
    if exclusion == "ignored" and dataset.fields[name].target_size:
        columns = [Column(column.values.ravel()) for column in columns]
    return [
        DirectCount(get_flags)
        if store.is_remote
        else BitmapPrefixCount(store, key, len(column.values), get_flags)
        for store, column in zip(dataset.stores, columns, strict=True)
        for get_flags in [partial(_flag_excluded, column, exclusion, special_ids)]
        if exclusion != "unscored" or "scored" in column.layers
    ]


def _flag_excluded(
    column: Column, exclusion: Exclusion, special_ids: tuple[int, ...], tokens: slice | Ints
) -> Mask:
    values = column.values[tokens]
    if exclusion == "ignored":
        is_ignored: Mask = values.reshape(len(values), -1)[:, 0] == IGNORE
        return is_ignored
    flags = np.zeros(len(values), bool)
    for special_id in special_ids:
        flags |= values == special_id
    return flags | ~column.layers["scored"][tokens] if "scored" in column.layers else flags
