"""The dataloader: it collates the batches that a sampler selects."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch

from lit_seq.batch import Batch, LossUnit, TargetCounter
from lit_seq.batching import Batching, DistributedBatchSampler, SampledSteps
from lit_seq.batching.distributed_sampler import compute_chunk_size
from lit_seq.core.types import Ints, Split
from lit_seq.loading.collate import collate_batches
from lit_seq.loading.dataset import SplitDataset
from lit_seq.loading.loss_weights import BatchTargetCounter, LossWeights
from lit_seq.loading.prefetch import prefetch_batches
from lit_seq.loading.remote_prefetch import REMOTE_SEGMENTS_PER_CHUNK, prefetch_steps
from lit_seq.loading.step_totals import StepTotals

_logger = logging.getLogger("lit_seq")

_PREFETCHED_TOKENS = 2**18
_MAX_PREFETCHED_BATCHES = 256


class SequenceDataLoader:
    """One rank's batches of a split. Each iteration over the training split reads the next epoch.

    It is not a ``DataLoader``, because Lightning would shard one a second time.

    Args:
        dataset: The stores of the split.
        sampler: Selects this rank's batches.
        target_counter: Predicts the labels that the transforms will set, for ``loss_weight``.
        split: The split's name.
        device: The accelerator to pin each tensor for, if the consumer transfers them separately.
        track_batches: Wraps the batches of each iteration, given the split.
        loss_unit: What ``loss_weight`` counts. The default is examples for preference pairs, and else tokens.
        get_phase_loader: Returns a dataloader that collates and tracks the batches of a phase's batching
            mode, or None if this one does.

    Attributes:
        rank_sampler: The ``sampler`` argument. Lightning would try to replace an attribute of that name.
        device: The ``device`` argument.
        min_width: The minimum width of a batch: 2 where a causal objective needs room for a label.
    """

    def __init__(
        self,
        dataset: SplitDataset,
        sampler: DistributedBatchSampler,
        target_counter: TargetCounter,
        split: Split,
        device: torch.device | None = None,
        track_batches: Callable[[Iterator[Batch], Split], Iterator[Batch]] | None = None,
        loss_unit: LossUnit | None = None,
        get_phase_loader: "Callable[[Batching], SequenceDataLoader | None] | None" = None,
    ) -> None:
        self.dataset, self.rank_sampler = dataset, sampler
        self.min_width = 2 if split == "train" and target_counter.causal else 1
        self._split, self.device, self._track_batches = split, device, track_batches
        self._counter = BatchTargetCounter(dataset, target_counter, split)
        self._loss_unit: LossUnit = loss_unit or ("example" if dataset.pair_field else "token")
        self._needs_other_ranks = split == "train" and sampler.config.world_size > 1
        self._get_phase_loader = get_phase_loader and cache(get_phase_loader)
        self._phase_loaders: dict[str | None, SequenceDataLoader] = {}
        self._is_remote = any(store.is_remote for store in dataset.stores)
        if self._is_remote:
            sampler.segments_per_chunk = REMOTE_SEGMENTS_PER_CHUNK
        self._consumed = (0, 0)  # the epoch last read, and how many of its batches were yielded

    def __len__(self) -> int:
        return len(self.rank_sampler)

    def __iter__(self) -> Iterator[Batch]:
        return self.iterate()

    def iterate(self, all_reduce: Callable[[Ints], Ints] | None = None) -> Iterator[Batch]:
        """Yield the batches of the next iteration, prefetched.

        Args:
            all_reduce: Sums an array over the ranks, which must then all iterate together. Without it, each
                rank counts the targets of all the others for ``loss_weight``, at a cost that grows with them.
        """
        # As a generator this waits for the first next(): Lightning calls iter() before it restores anything.
        epoch, start, stop, trainer_all_reduce = self.rank_sampler.begin_iteration()
        if self.rank_sampler.is_exhausted(epoch):
            _logger.warning(
                f"Every corpus has reached `Mixture.max_passes`, so epoch {epoch} has no batches."
            )
        all_reduce = (trainer_all_reduce or all_reduce) if self._needs_other_ranks else None
        self._consumed = self.rank_sampler.next_start
        batches = self._load_batches(epoch, start, stop, all_reduce)
        prefetch_count = self._get_prefetch_count(all_ranks=self._needs_other_ranks and not all_reduce)
        batches = prefetch_batches(batches, prefetch_count, self.device)
        record_step = self.rank_sampler.trained_tokens.track_iteration(epoch, start, stop)
        accumulation = self.rank_sampler.config.for_epoch(epoch).accumulate_grad_batches
        for batch_count, batch in enumerate(self._track_phases(batches), start + 1):
            if all_reduce:
                batch["loss_weight"], step_totals = batch["loss_weight"]()
                batch["meta"].update(step_totals)
            if self._split == "train" and (batch_count % accumulation == 0 or batch_count == stop):
                record_step(batch_count, sum(batch["meta"]["step_tokens"]))
            self._consumed = (epoch, batch_count)
            yield batch

    def batches(self, epoch: int, first: int = 0, stop: int | None = None) -> Iterator[Batch]:
        """Yield this rank's batches of ``epoch``, in constant time for any ``first``.

        Args:
            epoch: The zero-based epoch.
            first: The index of the first batch.
            stop: The index at which the epoch ends, if that is before its last batch.
        """
        return self._load_batches(int(epoch), first, sys.maxsize if stop is None else stop)

    def for_batching(self, batching: Batching) -> "SequenceDataLoader":
        """Return the dataloader whose ``dataset`` and ``min_width`` apply in a phase with ``batching``."""
        loader = self._get_phase_loader(batching) if self._get_phase_loader else None
        return self if loader is None else loader

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration over the training split read ``epoch``."""
        self.rank_sampler.set_epoch(epoch)
        self._consumed = self.rank_sampler.next_start

    def state_dict(self) -> dict[str, Any]:
        """Return the sampler state after the last complete step that was yielded.

        Under a Trainer it is empty: Lightning restores it only sometimes, so the fit loop saves it instead.
        """
        if self.rank_sampler.external_range or self._split != "train":
            return {}
        epoch, batch_count = self._consumed
        accumulation = self.rank_sampler.config.accumulate_grad_batches
        batch_count -= batch_count % accumulation
        if batch_count >= self.rank_sampler.get_batch_count(epoch):
            epoch, batch_count = epoch + 1, 0
        state = self.rank_sampler.get_state(epoch, batch_count)
        return (
            state if "step" in state else state | {"step": (epoch * len(self) + batch_count) // accumulation}
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration resume from a `state_dict`, saved at any rank and world size."""
        if state and not self.rank_sampler.external_range:
            self.rank_sampler.load_state(state)
            self._consumed = self.rank_sampler.next_start

    def _track_phases(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Pass the batches of each batching mode through the ``track_batches`` of its dataloader."""
        for mode, group in groupby(batches, lambda batch: batch["meta"].get("batching")):
            track_batches = self._phase_loaders.get(mode, self)._track_batches or (lambda each, _: each)
            yield from track_batches(group, self._split)

    def _get_prefetch_count(self, all_ranks: bool) -> int:
        sampler, config = self.rank_sampler.batch_sampler, self.rank_sampler.config
        layout = sampler.layout
        batch_count = -(-_PREFETCHED_TOKENS // int((layout.rows_per_batch * layout.widths).max()))
        # At most one chunk: sampling a step for many ranks costs far more than loading this rank's part.
        chunk_size = compute_chunk_size(sampler, config, all_ranks, self.rank_sampler.segments_per_chunk)
        return min(batch_count, _MAX_PREFETCHED_BATCHES, chunk_size)

    def _load_batches(
        self, epoch: int, first: int, stop: int, all_reduce: Callable[[Ints], Ints] | None = None
    ) -> Iterator[Batch]:
        """Yield the batches. With ``all_reduce``, ``loss_weight`` is a function for the step's sums."""
        all_ranks = self._needs_other_ranks and not all_reduce
        stop = min(stop, self.rank_sampler.get_batch_count(epoch))
        chunks = self.rank_sampler.iterate_steps(epoch, first, stop, all_ranks)
        if self._is_remote:
            chunks = prefetch_steps(chunks, lambda steps: self._get_loader(steps).dataset)
        for steps in chunks:
            loader = self._get_loader(steps)
            phase_meta: dict[str, Any] = {}
            if steps.phase:
                phase_meta = {"phase": steps.phase.number}
                if loader is not self:
                    phase_meta["batching"] = mode = repr(steps.phase.batching)
                    self._phase_loaders[mode] = loader
            batches = loader._load_steps(epoch, steps, all_reduce, phase_meta)
            yield from islice(batches, max(first - steps.first_batch_idx, 0), None)

    def _get_loader(self, steps: SampledSteps) -> "SequenceDataLoader":
        return self.for_batching(steps.phase.batching) if steps.phase else self

    def _load_steps(
        self,
        epoch: int,
        steps: SampledSteps,
        all_reduce: Callable[[Ints], Ints] | None,
        phase_meta: dict[str, Any],
    ) -> Iterator[Batch]:
        weights = LossWeights(self._counter, steps, epoch, steps.config, self._loss_unit)
        values: Sequence[Any]
        if self._split != "train":
            values = [(weight, {}) for weight in weights.compute_for_evaluation()]
        else:
            sizes = np.maximum(steps.dataset_sizes or self.rank_sampler.batch_sampler.dataset_sizes, 1)
            totals = StepTotals(steps, sizes * (2 if self.dataset.pair_field else 1))

            @cache
            def sum_over_ranks() -> list[tuple[torch.Tensor, dict[str, object]]]:
                loss_weights = weights.compute_for_training(all_reduce)
                return list(zip(loss_weights, totals.compute_metadata(all_reduce), strict=True))

            # Collectives must run in the same order on every rank, so the consumer's thread makes the call.
            deferred = (
                partial(lambda i: sum_over_ranks()[i], index) for index in range(len(steps.positions))
            )
            values = [(each, {}) for each in deferred] if all_reduce else sum_over_ranks()
        widths = {name: np.maximum(width, self.min_width) for name, width in steps.segments.widths.items()}
        for batch, position, step, target_count, (weight, step_totals) in zip(
            collate_batches(self.dataset, replace(steps.segments, widths=widths)),
            steps.positions.tolist(),
            steps.global_steps.tolist(),
            weights.target_counts.tolist(),
            values,
            strict=True,
        ):
            batch["loss_weight"] = weight
            batch["meta"].update(
                split=self._split,
                epoch=epoch,
                step=step,
                position=position,
                targets=target_count,
                **phase_meta,
                **step_totals,
            )
            yield batch
