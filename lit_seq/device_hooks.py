"""The hooks of the DataModule that run at every step: the transfer, the transforms and the model's format."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from lit_seq.attention import ModelFormat, find_text_models, select_model_format
from lit_seq.batch import Batch
from lit_seq.batching import Batching, Packing
from lit_seq.callbacks.distributed import call_with_full_parameters
from lit_seq.data_pipeline import DataPipeline
from lit_seq.loading.transfer import can_use_single_copy, copy_through_buffer

_TRANSFER_HOOK = "transfer_batch_to_device"


class _LightningTransfer(partial[Any]):
    """Lightning's default transfer hook. Lightning unwraps a ``partial``, and so sees no override."""


class DeviceHooks(L.LightningDataModule):
    """The base of `SequenceDataModule` that moves a batch to the device and prepares it for the model."""

    def __init__(self, pipeline: DataPipeline) -> None:
        super().__init__()
        self._pipeline = pipeline
        # The formats are by batching mode, and the default is `ModelFormat()`.
        self._configured_formats: dict[Batching, ModelFormat] = {}
        self._model_formats: dict[Batching, ModelFormat] = {}
        self._is_trainer_model = False  # whether a missing format is selected for the Trainer's model

    @property
    def pipeline(self) -> DataPipeline:
        """The immutable pipeline. Loading a checkpoint replaces it."""
        return self._pipeline

    def configure_for_model(self, model: nn.Module) -> None:
        """Choose the format of the batches for ``model``, and verify it. A Trainer does this by itself.

        Call it once the model has its final device, type and attention implementation. Its weights, buffers
        and modes, and the random state, are unchanged afterwards.

        Args:
            model: A ``transformers`` model, or a module that contains one. Any other has no effect.

        Raises:
            ValueError: No packed batch gives the model's unpacked outputs.
        """
        self._configured_formats = {
            pipeline.batching: _select_format(pipeline, models)
            for pipeline in map(self.pipeline.for_batching, self.pipeline.batching_modes)
            if (models := _find_models(pipeline, model))
        }
        self._model_formats, self._is_trainer_model = {}, False

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Move the batch to ``device``, which for CUDA takes one copy from one pinned buffer."""
        is_transformed_next = self._is_trainer_running and self._is_default_hook(_TRANSFER_HOOK)
        return self._transfer_batch(batch, torch.device(device), dataloader_idx, is_transformed_next)

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        """Run the transforms, and convert the batch to the format of the model."""
        pipeline = self.pipeline.for_batch(batch)
        if pipeline.batching not in self._model_formats:
            # Only now is the model on its device, with its final type and wrappers. The formats of later
            # phases are verified too, so that an unsuitable one raises before the first step.
            for batching in dict.fromkeys([pipeline.batching, *self.pipeline.batching_modes]):
                self._model_formats[batching] = self._create_format(self.pipeline.for_batching(batching))
        return pipeline.apply_transforms(batch, self._model_formats[pipeline.batching])

    def _create_format(self, pipeline: DataPipeline) -> ModelFormat:
        configured_format = self._configured_formats.get(pipeline.batching, ModelFormat())
        if not self._is_trainer_model:
            return configured_format
        trainer = self.trainer
        if trainer and (models := _find_models(pipeline, trainer.lightning_module)):
            return call_with_full_parameters(trainer, partial(_select_format, pipeline, models))
        dtype = trainer.precision_plugin.convert_input(torch.zeros(())).dtype if trainer else None
        return replace(configured_format, dtype=dtype)

    @property
    def _is_trainer_running(self) -> bool:
        return self.trainer is not None and self.trainer.state.status == "running"

    def _is_default_hook(self, name: str) -> bool:
        """Return whether neither a user's subclass nor an attribute overrides the method ``name``."""
        owner = next(base for base in type(self).__mro__ if name in vars(base))
        return name not in vars(self) and owner.__module__.startswith("lit_seq.")

    def _defer_transfer_to_model(self, model: L.LightningModule | None) -> None:
        """Hide the transfer hook if ``model`` has one, since Lightning would otherwise ignore the model's."""
        if isinstance(vars(self).get(_TRANSFER_HOOK), _LightningTransfer):
            del vars(self)[_TRANSFER_HOOK]
        if self._is_default_hook(_TRANSFER_HOOK) and is_overridden(_TRANSFER_HOOK, model):
            vars(self)[_TRANSFER_HOOK] = _LightningTransfer(
                L.LightningDataModule.transfer_batch_to_device, self
            )

    def _transfer_batch(
        self, batch: Any, device: torch.device, dataloader_idx: int, is_transformed_next: bool
    ) -> Any:
        """Move ``batch``. If ``is_transformed_next``, `on_after_batch_transfer` receives it directly."""
        if not can_use_single_copy(batch, device):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        if is_transformed_next and self._is_default_hook("on_after_batch_transfer"):
            return self.pipeline.for_batch(batch).lookahead.transfer_batch(batch, device, copy_through_buffer)
        return copy_through_buffer(batch, device)

    def _get_pinning_device(self, device: torch.device | None) -> torch.device | None:
        """Return ``device`` if a user's transfer hook needs the dataloader to pin each tensor for it."""
        return (
            device if device and device.type == "cuda" and not self._is_default_hook(_TRANSFER_HOOK) else None
        )

    def _prepare_batches(self, batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
        """Pass ``batches`` through the hooks that a Trainer would call."""
        transfer = self.transfer_batch_to_device
        if self._is_default_hook(_TRANSFER_HOOK):
            transfer = partial(self._transfer_batch, is_transformed_next=True)
        for batch in batches:
            yield self.on_after_batch_transfer(transfer(batch, device, 0), 0)


def _find_models(pipeline: DataPipeline, module: nn.Module) -> list[Any]:
    """Return the ``transformers`` models in ``module``, if the format of the batches depends on them."""
    is_packed = isinstance(pipeline.batching, Packing)
    depends_on_model = is_packed or pipeline.transforms.causal or pipeline.left_padded_text
    return find_text_models(module) if depends_on_model else []


def _select_format(pipeline: DataPipeline, models: list[Any]) -> ModelFormat:
    batching, text = pipeline.batching, pipeline.left_padded_text
    packing = batching if isinstance(batching, Packing) and not pipeline.has_unpacked_text else None
    first_position = text.first_position if text else None
    return select_model_format(models, packing, pipeline.transforms.causal, first_position)
