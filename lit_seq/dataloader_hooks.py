"""The hooks of the DataModule that build the splits and return their dataloaders."""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from lit_seq.attention import disable_cudnn_attention
from lit_seq.batch import Batch
from lit_seq.batching import DistributedConfig, Packing
from lit_seq.callbacks.distributed import (
    get_data_parallel_rank,
)
from lit_seq.core.types import Split
from lit_seq.data_pipeline import DataPipeline
from lit_seq.device_hooks import DeviceHooks
from lit_seq.lightning_patches.epoch_length import get_accumulation_schedule
from lit_seq.lightning_patches.sampler_sync import sync_sampler_with_trainer
from lit_seq.loading import SequenceDataLoader
from lit_seq.loading.loss_weights import create_all_reduce
from lit_seq.loading.training_position import TrainingPosition

SPLITS_BY_STAGE: dict[str | None, tuple[Split, ...]] = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
    None: ("train", "val", "test", "predict"),
}


class DataLoaderHooks(DeviceHooks):
    """The base of `SequenceDataModule` that creates each rank's dataloaders."""

    def __init__(self, pipeline: DataPipeline, seed: int | None) -> None:
        super().__init__(pipeline)
        self._seed = seed
        # A dataloader tracks its epoch, so repeated calls must return the same one.
        self._dataloaders: dict[object, SequenceDataLoader] = {}
        self._position = TrainingPosition()

    @property
    def seed(self) -> int:
        """The seed of the run, which is fixed on first access."""
        if self._seed is None:
            self._seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        return self._seed

    @property
    def has_static_shapes(self) -> bool:
        """Whether the batches have only a few shapes."""
        return all(
            mode.attention != "varlen"
            if isinstance(mode, Packing)
            else mode.static_shapes or getattr(mode, "concatenate", False)
            for mode in self.pipeline.batching_modes
        )

    def loader(
        self,
        split: Split,
        name: str | None = None,
        *,
        rank: int | None = None,
        ranks: int | None = None,
        accumulation: int | None = None,
    ) -> SequenceDataLoader:
        """Return one rank's dataloader. The defaults come from the Trainer, or else ``torch.distributed``.

        Args:
            split: "train", "val", "test" or "predict".
            name: One of several evaluation sets.
            rank: The data-parallel rank.
            ranks: The number of data-parallel ranks.
            accumulation: The batches that each rank contributes to an optimizer step.

        Raises:
            ValueError: The split or the set does not exist, or ``rank`` is out of range.
        """
        name = None if split == "train" else self._resolve_corpus_name(split, name)
        default = self._get_distributed_config(split)
        config = DistributedConfig(
            default.rank if rank is None else rank,
            default.world_size if ranks is None else ranks,
            default.accumulate_grad_batches if accumulation is None else accumulation,
            is_assumed=default.is_assumed and ranks is None,
            accumulation_schedule=default.accumulation_schedule if accumulation is None else (),
        )
        device = None if self.trainer is None else self.trainer.strategy.root_device
        key = (split, name, self.seed, config, self._get_pinning_device(device))
        if key not in self._dataloaders:
            self._dataloaders[key] = self.pipeline.create_dataloader(*key)
            if split == "train" and self.trainer is None:
                self._position.track_loader(self._dataloaders[key])
        return self._dataloaders[key]

    def iterate_batches(
        self,
        split: Split,
        name: str | None = None,
        *,
        device: torch.device | str | None = None,
        accumulation: int | None = None,
    ) -> Iterator[Batch]:
        """Yield this rank's batches of ``split``, transferred and transformed, for a loop without a Trainer.

        Each call for the training split reads the next epoch. In a process group, all ranks must then iterate
        together, because they exchange their target counts.

        Args:
            split: "train", "val", "test" or "predict".
            name: One of several evaluation sets.
            device: The device of the batches. The default is the CPU.
            accumulation: The batches that each rank contributes to an optimizer step.
        """
        loader, target = self.loader(split, name, accumulation=accumulation), torch.device(device or "cpu")
        loader.device = self._get_pinning_device(target)
        batches = loader.iterate(None if self.trainer else create_all_reduce(target))
        with nullcontext() if self.has_static_shapes else disable_cudnn_attention():
            yield from self._prepare_batches(batches, target)

    def prepare_data(self) -> None:
        """Build every split. A running Trainer calls `prepare_stage` instead, with its checkpoint."""
        if not self._is_trainer_running:
            self._build_splits(None)

    def setup(self, stage: str | None = None) -> None:
        """Build the splits of ``stage``, unless a Trainer is running."""
        if not self._is_trainer_running:
            self._build_splits(stage)

    def train_dataloader(self) -> SequenceDataLoader:
        """Return the training dataloader. Without a Trainer, each iteration reads the next epoch."""
        loader = self.loader("train")
        if self.trainer is not None:
            sync_sampler_with_trainer(self.trainer, loader.rank_sampler)
        return loader

    def val_dataloader(self) -> Any:
        """Return the validation dataloader, a dict of them for named sets, or ``[]`` without the split."""
        return self._get_dataloaders("val")

    def test_dataloader(self) -> Any:
        """Return the test dataloader, or a dict of them for named sets."""
        return self._get_dataloaders("test") or self.loader("test")

    def predict_dataloader(self) -> Any:
        """Return the prediction dataloader, a dict of them for named sets, or ``[]`` without examples."""
        self.pipeline.get_stores("predict")  # raises if the split was not provided
        return self._get_dataloaders("predict")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trainer": None, "_dataloaders": {}, "_position": TrainingPosition()}

    def _build_splits(self, stage: str | None) -> None:
        for split in SPLITS_BY_STAGE[stage]:
            self._get_dataloaders(split)

    def _get_dataloaders(
        self, split: Split
    ) -> SequenceDataLoader | dict[str, SequenceDataLoader | range] | list[SequenceDataLoader]:
        names = list(self.pipeline.sources.get(split, ()))
        if not names or (split == "predict" and not any(map(len, self.pipeline.get_stores(split).values()))):
            return []  # Lightning skips an empty list
        if split == "train" or names == [split]:
            return self.loader(split)
        # An empty predict set keeps its `dataloader_idx`. Lightning would remove an empty list.
        stores = self.pipeline.get_stores(split)
        return {name: self.loader(split, name) if len(stores[name]) else range(0) for name in names}

    def _resolve_corpus_name(self, split: Split, name: str | None) -> str:
        names = list(self.pipeline.get_stores(split))
        if name is None and len(names) == 1:
            return names[0]
        if name is None or name not in names:
            raise ValueError(f"`name` must be one of the {split} sets, {names}, got {name!r}.")
        return name

    def _get_distributed_config(self, split: Split) -> DistributedConfig:
        if self.trainer is None:
            return DistributedConfig.from_process_group()
        config = DistributedConfig(*get_data_parallel_rank(self.trainer))
        if split != "train":
            return config
        if schedule := get_accumulation_schedule(self.trainer):
            return replace(config, accumulation_schedule=schedule)
        return replace(config, accumulate_grad_batches=self.trainer.accumulate_grad_batches)
