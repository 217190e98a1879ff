"""Store each rank's random state in the checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lit_seq.callbacks.distributed import all_gather_by_rank
from lit_seq.callbacks.rng import (
    Generator,
    get_generator_state,
    get_rng_state,
    set_generator_state,
    set_rng_state,
)
from lit_seq.lightning_patches.fetch_hook import get_fetch_observer

_CHECKPOINT_KEY = "lit_seq_rng"


class RNGCheckpoint(Callback):
    """Save and restore each rank's Python, NumPy, torch and accelerator generators, and registered ones.

    A rank that is not in the checkpoint keeps its current state.

    Args:
        generators: Additional generators by name, of torch, NumPy or Python. See also `register`.
    """

    def __init__(self, generators: Mapping[str, Generator] | None = None) -> None:
        self._generators: dict[str, Generator] = {}
        self._device: torch.device | None = None
        self._loaded_state: dict[str, Any] | None = None
        # A resume repeats an incomplete step or validation, so it needs the state at their start.
        self._step_start_state: dict[str, Any] | None = None
        self._validation_start_state: dict[str, Any] | None = None
        self._has_validation_ended = False
        for name, generator in (generators or {}).items():
            self.register(name, generator)

    def register(self, name: str, generator: Generator) -> None:
        """Store ``generator`` in checkpoints under ``name``. Call this no later than ``on_train_start``.

        Raises:
            TypeError: ``generator`` is not one of torch, NumPy or Python.
        """
        get_generator_state(generator)  # raise for an unsupported type now, not at the first save
        self._generators[name] = generator

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        is_repeated = trainer.validating and (trainer.interrupted or not self._has_validation_ended)
        validation_state = self._validation_start_state if is_repeated else None
        state = self._loaded_state or self._step_start_state or validation_state
        checkpoint[_CHECKPOINT_KEY] = all_gather_by_rank(trainer, state or self._capture_state())

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            self._loaded_state = checkpoint.get(_CHECKPOINT_KEY, {}).get(trainer.global_rank)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._device = trainer.strategy.root_device
        if stage == TrainerFn.FITTING:
            self._loaded_state = self._step_start_state = self._validation_start_state = None
            # The batch transfer hooks may use the generators, and precede `on_train_batch_start`.
            get_fetch_observer(trainer).register_hook(self._begin_step)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_state()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        is_partial_step = trainer.is_last_batch and not trainer.strategy.handles_gradient_accumulation
        if is_partial_step or (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            self._step_start_state = None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._restore_state()
            self._validation_start_state, self._has_validation_ended = self._capture_state(), False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_validation_ended = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_state()
        self._step_start_state = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin_step()  # for a save after `fit`, when the generators have advanced

    def _begin_step(self) -> None:
        self._restore_state()
        self._step_start_state = self._step_start_state or self._capture_state()

    def _capture_state(self) -> dict[str, Any]:
        registered = {name: get_generator_state(generator) for name, generator in self._generators.items()}
        return {"global": get_rng_state(self._device), "registered": registered}

    def _restore_state(self) -> None:
        """Restore the loaded state once. This is deferred because the start-up hooks use the generators."""
        if self._loaded_state is None:
            return
        state, self._loaded_state = self._loaded_state, None
        set_rng_state(state["global"])
        for name in self._generators.keys() & state["registered"].keys():
            set_generator_state(self._generators[name], state["registered"][name])
