"""The hooks of the DataModule that save, check and restore its data state."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, Any, Self, cast

import lightning as L

from lit_seq.callbacks.distributed import (
    all_gather_by_rank,
    run_on_local_rank_zero_first,
)
from lit_seq.callbacks.trainer_setup import (
    check_trainer_settings,
)
from lit_seq.checkpoint import (
    DataState,
    ResumeChanges,
    check_ranks_agree,
)
from lit_seq.data_pipeline import DataPipeline
from lit_seq.dataloader_hooks import SPLITS_BY_STAGE, DataLoaderHooks
from lit_seq.lightning_patches.checkpoint_connector import read_data_state
from lit_seq.loading.training_position import TrainingPosition
from lit_seq.restoration import restore_pipeline


class CheckpointHooks(DataLoaderHooks):
    """The base of `SequenceDataModule` that applies a checkpoint, by replacing the pipeline.

    Args:
        pipeline: The pipeline of the DataModule's arguments.
        seed: The seed of the run, or None for Lightning's global one.
        allowed_changes: The settings that may differ from a checkpoint's.
        has_explicit_fields: Whether the user provided the fields.
    """

    def __init__(
        self,
        pipeline: DataPipeline,
        seed: int | None,
        allowed_changes: Collection[str],
        has_explicit_fields: bool,
    ) -> None:
        super().__init__(pipeline, seed)
        self._allowed_changes, self._has_explicit_fields = allowed_changes, has_explicit_fields

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: str | Path | IO[bytes],
        map_location: Any = None,
        hparams_file: str | Path | None = None,
        weights_only: bool | None = None,
        **arguments: Any,
    ) -> Self:
        """Create a DataModule as Lightning does, and give it the checkpoint's vocabularies and tokenizers.

        Unlike in `from_checkpoint`, ``seed`` and ``batching`` do not default to the checkpoint's.

        Raises:
            ValueError: The checkpoint has no data state, or ``fields`` would give other ids.
        """
        state = read_data_state(checkpoint_path, weights_only)
        data = super().load_from_checkpoint(
            checkpoint_path, map_location, hparams_file, weights_only, **arguments
        )
        data.restore_encoders(state)
        return data

    def prepare_stage(self, state: DataState | None) -> ResumeChanges:
        """Build the splits of the Trainer's stage. Every rank must call this.

        Args:
            state: The state in the Trainer's checkpoint, if there is one.

        Returns:
            The consequences of the settings in ``allow_changes`` that differ from ``state``.

        Raises:
            ValueError: Another setting differs from ``state``, or the ranks differ from each other.
        """
        trainer = cast(L.Trainer, self.trainer)
        stage = trainer.state.fn
        check_trainer_settings(trainer)
        self._model_formats, self._is_trainer_model = {}, True

        def build() -> ResumeChanges:
            self._pipeline, self._dataloaders = self.pipeline.with_saved_phase(None), {}
            changes = self._load_data_state(state, resume=stage == "fit") if state else ResumeChanges()
            self._build_splits(stage)
            return changes

        changes = run_on_local_rank_zero_first(trainer, build)
        outputs = self.pipeline.describe_outputs(self.seed, SPLITS_BY_STAGE[stage])
        check_ranks_agree(all_gather_by_rank(trainer, outputs))
        return changes

    def get_data_state(self) -> DataState:
        """Return the vocabularies, the tokenizers and the settings that a resumed run must share."""
        return self.pipeline.get_data_state(self.seed)

    def restore_encoders(self, state: DataState) -> None:
        """Use the vocabularies and tokenizers of ``state``, whatever its data and other settings were.

        Raises:
            ValueError: ``fields`` would give other ids.
        """
        self._load_data_state(state, resume=False)

    def state_dict(self) -> dict[str, Any]:
        """Return the data state and, in a loop without a Trainer, the position of the training dataloader.

        A Trainer saves both separately, so a subclass may override this.
        """
        position = None if self.trainer else self._position.get_state()
        return self.get_data_state().to_dict() | ({"position": position} if position else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Use the vocabularies and tokenizers of a `state_dict`, and resume training at its position.

        Raises:
            ValueError: It was saved with other data or settings than ``allow_changes`` permits.
        """
        if not self._is_trainer_running:  # otherwise `prepare_stage` has loaded it
            changes = self._load_data_state(
                DataState.from_dict(state_dict), resume=True, position=state_dict.get("position")
            )
            if self.pipeline.saved_phase is not None:  # earlier dataloaders cannot continue another order
                self._position.load_state(state_dict.get("position"), restart_epoch=True)
                self._position = TrainingPosition()
            position = changes.annotate_position(state_dict.get("position"))
            self._position.load_state(position, changes.restarts_epoch)

    def _load_data_state(
        self, state: DataState, *, resume: bool, position: Mapping[str, Any] | None = None
    ) -> ResumeChanges:
        self._pipeline, changes = restore_pipeline(
            self.pipeline,
            state,
            self.seed,
            self._allowed_changes,
            resume=resume,
            has_explicit_fields=self._has_explicit_fields,
            position=position,
        )
        self._dataloaders = {}
        return changes
