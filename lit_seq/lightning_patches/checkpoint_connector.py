"""Store the data state under a fixed key of every checkpoint, and load it before anything else.

No public hook can save it. ``Callback.on_save_checkpoint`` is skipped for weights-only checkpoints, and
``DataModule.state_dict`` is stored under the class name, so a subclass silently loses it.

No public hook can load it in time. Lightning reads the checkpoint after ``setup``, where a model may size its
layers by the vocabulary. It then loads the weights first, so another vocabulary would be reported only as a
shape mismatch.
"""

import glob
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from lightning import LightningModule, Trainer
from lightning.fabric.utilities.cloud_io import _load
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector
from lightning.pytorch.trainer.states import TrainerFn

from lit_seq.callbacks.protocols import get_datamodule
from lit_seq.checkpoint import CHECKPOINT_KEY, DataState
from lit_seq.checkpoint.progress import FitProgress
from lit_seq.lightning_patches.atomic_saves import recover_replaced_checkpoints
from lit_seq.lightning_patches.batch_size_finder import patch_batch_size_finders, restore_tuned_limit
from lit_seq.lightning_patches.fit_loop import ResumableFitLoop
from lit_seq.lightning_patches.model_state import substitute_buffers
from lit_seq.lightning_patches.patching import find_callbacks, patch_class
from lit_seq.lightning_patches.stock_callbacks import (
    patch_callbacks_for_resume,
    remove_pruning_keys,
    undo_weight_swap,
)


def patch_checkpoint_connector(trainer: Trainer) -> "_PatchedCheckpointConnector":
    """Make ``trainer`` save the data state in every checkpoint, and check and restore it on load."""
    vars(trainer)["_run"] = partial(_run_trainer, patch_class(trainer._data_connector, _PatchedDataConnector))
    return patch_class(trainer._checkpoint_connector, _PatchedCheckpointConnector)


def read_data_state(source: str | Path | IO[bytes], weights_only: bool | None) -> DataState:
    """Read the data state from a path, URL or file that Lightning's ``load_from_checkpoint`` accepts."""
    if isinstance(source, str | Path):
        return DataState.from_checkpoint(_load(source, "meta", weights_only))
    position = source.tell()
    checkpoint = _load(source, "meta", weights_only)
    source.seek(position)
    return DataState.from_checkpoint(checkpoint)


class _PatchedDataConnector(_DataConnector):
    """Loads the checkpoint between ``prepare_data`` and ``setup``."""

    load_arguments: tuple[str | Path | None, bool | None] = None, None

    def prepare_data(self) -> None:
        super().prepare_data()
        trainer, (path, weights_only) = self.trainer, self.load_arguments
        connector = cast(_PatchedCheckpointConnector, trainer._checkpoint_connector)
        connector.is_preloaded = False
        patch_batch_size_finders(trainer)
        # A sharded strategy loads into the model, which does not exist yet.
        if path and get_datamodule(trainer) and not trainer.strategy.restore_checkpoint_after_setup:
            connector.resume_start(path, weights_only)
            connector.is_preloaded = True


def _run_trainer(
    connector: _PatchedDataConnector,
    model: LightningModule,
    ckpt_path: str | Path | None = None,
    weights_only: bool | None = None,
) -> Any:
    """Wrap ``Trainer._run``, which keeps ``ckpt_path`` in a local variable until ``setup`` has run."""
    connector.load_arguments, trainer = (ckpt_path, weights_only), connector.trainer
    is_resuming = ckpt_path and trainer.state.fn == TrainerFn.FITTING
    with patch_callbacks_for_resume(trainer) if is_resuming else nullcontext():
        return type(trainer)._run(trainer, model, ckpt_path=ckpt_path, weights_only=weights_only)


class _PatchedCheckpointConnector(_CheckpointConnector):
    """Saves and loads the data state and the progress of the fit loop."""

    is_preloaded = False
    spawned_checkpoint: dict[str, Any] | None = None
    """In the main process of ``ddp_spawn``, the checkpoint of the spawned processes at the end of ``fit``."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"spawned_checkpoint": None}

    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        if (spawned := self.spawned_checkpoint) and not weights_only:
            # The main process has only the weights, which its user may have changed since.
            weights = self._get_lightning_module_state_dict()
            state_dict = {name: weights.get(name, value) for name, value in spawned["state_dict"].items()}
            return spawned | {"state_dict": state_dict}
        data, loop = get_datamodule(self.trainer), self.trainer.fit_loop
        if isinstance(loop, ResumableFitLoop) and self.trainer.state.fn == TrainerFn.FITTING:
            step_start = loop.epoch_loop.step_start
            with substitute_buffers(step_start.buffers if step_start else {}):
                checkpoint = super().dump_checkpoint(weights_only)
            if loop.epoch_loop.is_validating:
                undo_weight_swap(checkpoint)
        else:
            checkpoint = super().dump_checkpoint(weights_only)
        if data is not None:
            checkpoint[CHECKPOINT_KEY] = state = data.get_data_state().to_dict()
            class_name = type(data).__qualname__
            if checkpoint.get(class_name, {}).keys() == state.keys():  # otherwise a subclass has added state
                del checkpoint[class_name]
            if isinstance(loop, ResumableFitLoop) and not weights_only:
                state["progress"] = loop.get_progress()
        return checkpoint

    def _select_ckpt_path(self, state_fn: TrainerFn, ckpt_path: Any, *arguments: Any, **options: Any) -> Any:
        if ckpt_path:
            recover_replaced_checkpoints(Path(ckpt_path).parent, glob.escape(Path(ckpt_path).name))
            for callback in find_callbacks(self.trainer, ModelCheckpoint):
                if callback.dirpath:  # `ckpt_path="last"` selects one of its checkpoints
                    recover_replaced_checkpoints(Path(callback.dirpath), f"*{callback.FILE_EXTENSION}")
        return super()._select_ckpt_path(state_fn, ckpt_path, *arguments, **options)

    def resume_start(
        self, checkpoint_path: str | Path | None = None, weights_only: bool | None = None
    ) -> None:
        if self.is_preloaded:
            self.is_preloaded = False
            return
        super().resume_start(checkpoint_path, weights_only)
        data, loop = get_datamodule(self.trainer), self.trainer.fit_loop
        if data is None:
            return
        stored = self._loaded_checkpoint.get(CHECKPOINT_KEY)
        state = None if stored is None else DataState.from_dict(stored)
        is_resuming = checkpoint_path and self.trainer.state.fn == TrainerFn.FITTING
        if not (is_resuming and isinstance(loop, ResumableFitLoop)):
            data.prepare_stage(state)
            return
        progress = _get_saved_progress(state, checkpoint_path)
        if state is not None and patch_batch_size_finders(self.trainer):
            restore_tuned_limit(data, state)
        changes = data.prepare_stage(state)
        progress["sampler_state"] = changes.annotate_position(progress["sampler_state"])
        if not changes.keeps_history:
            progress["fit_intervals"] = []
        if changes.restarts_epoch:
            progress["sampler_state"] = None
        if changes.restarts_epoch and progress["stage"] != "epoch_schedulers":
            progress["stage"], progress["validation_due"] = "epoch_start", False
            metrics = progress["logged_metrics"]
            progress["logged_metrics"] = {rank: metrics[rank] | {"torchmetrics": {}} for rank in metrics}
        loop.loaded_progress = progress
        self.trainer.should_stop |= progress["should_stop"]  # this early, so that a hook may clear it
        # A sharded strategy creates the optimizers first, which may create a dataloader with other ids.
        loop._combined_loader = None

    def restore_model(self) -> None:
        loop = self.trainer.fit_loop
        if isinstance(loop, ResumableFitLoop) and loop.loaded_progress:
            state_dict = self._loaded_checkpoint.get("state_dict", {})
            remove_pruning_keys(
                state_dict, self.trainer.lightning_module, loop.loaded_progress["callback_state"]
            )
            if isinstance(precision := self.trainer.precision_plugin, DoublePrecision):
                precision.convert_module(self.trainer.lightning_module)  # Lightning loads into float32 first
        super().restore_model()

    def restore_loops(self) -> None:
        super().restore_loops()
        loop = self.trainer.fit_loop
        if isinstance(loop, ResumableFitLoop) and loop.loaded_progress:
            loop.epoch_loop.val_loop.restarting = True  # the uninterrupted run has no sanity check here


def _get_saved_progress(state: DataState | None, path: str | Path | None) -> FitProgress:
    if state is None or state.progress is None:
        raise ValueError(
            f"`ckpt_path` must contain the position of its run in the data, got {path}, which has only "
            "weights or was saved without lit_seq's exact resume. To start a new run from its weights, use "
            "the model's `load_from_checkpoint`. To use Lightning's counters, pass "
            '`callbacks={"resume": False}` to the DataModule.'
        )
    return state.progress.copy()
