"""The DataModule: its arguments, and access to its data. Its base classes have Lightning's hooks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, SupportsIndex, get_args

import lightning as L

from lit_seq.augment import MaskWords, Transforms
from lit_seq.augment.composition import contains_transform
from lit_seq.batch import LossUnit
from lit_seq.batching import Batching, Buckets, Mixture, Packing, Windows
from lit_seq.batching.phases import Phase, Schedule, parse_batching
from lit_seq.build import Builder
from lit_seq.callbacks.trainer_setup import (
    check_trainer_package,
    install_defaults,
    select_defaults,
)
from lit_seq.checkpoint import (
    Checkpoint,
    DataState,
    parse_allowed_changes,
)
from lit_seq.checkpoint_hooks import CheckpointHooks
from lit_seq.core.config import to_container
from lit_seq.core.types import Split
from lit_seq.core.validation import check_choice
from lit_seq.data_pipeline import DataPipeline
from lit_seq.dataloader_hooks import SPLITS_BY_STAGE
from lit_seq.fields import Field, FieldEncoders, Text
from lit_seq.lightning_patches.spawn_launcher import patch_spawn_launcher
from lit_seq.lightning_patches.val_loader_warning import suppress_val_loader_warning
from lit_seq.loading.training_position import TrainingPosition
from lit_seq.preprocessing.executors import Executor
from lit_seq.split_sources import resolve_splits
from lit_seq.store import Store
from lit_seq.vocab import Vocabulary


class SequenceDataModule(CheckpointHooks):
    """Load raw sequence files as batches, on any number of devices.

    A batch is a pure function of the data, these settings and its position in the run. Nothing is read until
    it is needed, and what is built is cached by content.

    Args:
        train: A path, glob, URL, list of those, ``{column: path}``, records, a source, or a `Mixture`.
        val: The same, except a mixture; a fraction of ``train``; or ``{name: files}`` for several sets.
        test: Like ``val``.
        predict: Like ``val``.
        fields: How to encode the columns, by their key in the batch. The default is ``{"text": Text()}``.
        batching: `Buckets` (the default), `Packing` or `Windows`.
        phases: Each `Phase` changes the mixture's weights or the batching of the training split from a step.
        skip_steps: Ranges of steps whose data is left out. At ``range(1200, 1400)``, step 1200 gets the data
            that step 1400 would have had.
        augment: Transforms to run on the device, in order: a list, or a mapping by name.
        loss_unit: Whether ``loss_weight`` counts each target, ``"token"``, or each ``"example"``. The default
            is ``"example"`` for a `Preference`, and else ``"token"``.
        cache_dir: The directory or URL for stores. The default is ``$LIT_SEQ_CACHE``, or the user's cache.
        local_cache_size: If ``cache_dir`` is a URL, the limit on the copies that all ranks of a node keep, in
            bytes or as in ``"50GB"``. By default, a tenth of the disk stays free.
        seed: Determines the order, the masks and the dropout. The default is Lightning's global seed, or 0.
        split_seed: Determines the examples that a fraction holds out, independently of ``seed``.
        executor: Where the build tokenizes: on ``"threads"``, or on the connected ``"ray"`` cluster.
        callbacks: False disables the defaults that are installed on the Trainer: ``seeding``, ``rng``,
            ``monitor``, ``tokens``, ``progress_bar``, ``metrics``, ``float_targets``, ``resume``,
            ``attention_backend`` and ``atomic_save``. A mapping such as ``{"monitor": False}`` disables
            some. The Trainer is always patched to save, check and restore the data state.
        allow_changes: Which of ``train``, ``seed``, ``batching``, ``augment``, ``fields``, ``phases`` and
            ``skip_steps`` may differ from a checkpoint's. The run continues with the data that it has not
            seen, except that a change of ``seed`` or ``fields`` restarts the interrupted epoch.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The splits, fields, schedule, ``loss_unit`` or ``allow_changes`` are invalid.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        fields: Mapping[str, Field] | None = None,
        batching: Batching | None = None,
        phases: Sequence[Phase | Mapping[str, Any]] = (),
        skip_steps: Sequence[range | Sequence[int]] = (),
        augment: Transforms | None = None,
        loss_unit: LossUnit | None = None,
        cache_dir: str | Path | None = None,
        local_cache_size: float | str | None = None,
        seed: int | None = None,
        split_seed: int = 0,
        executor: Executor = "threads",
        callbacks: bool | Mapping[str, bool] = True,
        allow_changes: Collection[str] = (),
    ) -> None:
        batching = Buckets() if batching is None else to_container(batching)
        if not isinstance(batching, Buckets | Packing | Windows):
            raise TypeError(f"`batching` must be Buckets, Packing or Windows, got {batching!r}.")
        if seed is not None and not isinstance(seed, SupportsIndex):
            raise TypeError(f"`seed` must be an integer or None, got {seed!r}.")
        if not isinstance(split_seed, SupportsIndex):
            raise TypeError(f"`split_seed` must be an integer, got {split_seed!r}.")
        check_choice("loss_unit", loss_unit, (*get_args(LossUnit.__value__), None))
        augment = to_container(augment) or []
        builder = Builder(
            {"text": Text()} if fields is None else to_container(fields),
            cache_dir,
            local_cache_size=local_cache_size,
            executor=executor,
            word_ids=contains_transform(augment, MaskWords),
        )
        splits = dict(zip(SPLITS_BY_STAGE[None], map(to_container, (train, val, test, predict)), strict=True))
        columns = [column for name, field in builder.fields.items() for column in field.get_columns(name)]
        mixture = splits["train"] if isinstance(splits["train"], Mixture) else None
        sources = resolve_splits(splits, columns, builder.cache_dir, int(split_seed))
        pipeline = DataPipeline(
            sources={split: builder.resolve_corpora(corpora) for split, corpora in sources.items()},
            builder=builder,
            batching=batching,
            augment=augment,
            mixture=mixture,
            loss_unit=loss_unit,
            schedule=Schedule.parse(to_container(phases), to_container(skip_steps), mixture),
        )
        allowed_changes = parse_allowed_changes(to_container(allow_changes))
        super().__init__(pipeline, None if seed is None else int(seed), allowed_changes, fields is not None)
        patch_spawn_launcher()  # its Trainer attaches the DataModule only in the spawned processes
        self._defaults = select_defaults(to_container(callbacks))

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, **arguments: Any) -> Self:
        """Create a DataModule with the vocabularies and tokenizers of ``checkpoint``.

        Args:
            checkpoint: A checkpoint or its path.
            **arguments: Arguments of the constructor. ``fields``, ``seed``, ``batching`` and ``loss_unit``
                default to the checkpoint's.

        Raises:
            ValueError: The checkpoint has no data state, or ``fields`` would give other ids.
        """
        state = DataState.from_checkpoint(checkpoint)
        has_explicit_fields = arguments.get("fields") is not None
        if not has_explicit_fields:
            arguments["fields"] = FieldEncoders.from_state(state.encoders).fields
        batching = state.settings["batching"]
        defaults = {"seed": state.settings["seed"], "batching": parse_batching(batching)}
        if unit := batching.get("loss_unit"):
            defaults["loss_unit"] = unit
        data = cls(**defaults | arguments)
        data._has_explicit_fields = has_explicit_fields
        data.restore_encoders(state)
        return data

    @property
    def trainer(self) -> L.Trainer | None:
        """The Trainer. Attaching one installs the defaults on it, even if a subclass overrides `setup`."""
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: L.Trainer | None) -> None:
        if trainer is not None:
            check_trainer_package(trainer)
            install_defaults(trainer, self._defaults)
            if self._is_default_hook("val_dataloader") and "val" not in self.pipeline.sources:
                suppress_val_loader_warning(trainer)
        self._defer_transfer_to_model(None if trainer is None else trainer.lightning_module)
        self._trainer = trainer

    @property
    def fields(self) -> dict[str, Field]:
        """The fields by name."""
        return (self.pipeline.restored_encoders or self.pipeline.builder).fields

    @property
    def batching(self) -> Batching:
        """The batching mode."""
        return self.pipeline.batching

    @property
    def augment(self) -> Transforms:
        """The transforms, as they were provided."""
        return self.pipeline.augment

    def update_batching(self, **settings: Any) -> None:
        """Replace settings of `batching` before a run, as ``Tuner.scale_batch_size`` does."""
        self._pipeline = replace(self.pipeline, batching=replace(self.batching, **settings))
        self._dataloaders, self._position = {}, TrainingPosition()

    def vocab(self, field: str = "text") -> Vocabulary:
        """Return the vocabulary of ``field``, which is built from the training split on first use."""
        return self.pipeline.encoders[field].vocabulary

    def store(self, split: Split, name: str | None = None) -> Store:
        """Return the binarized data of ``split``. ``name`` selects one of several corpora."""
        return self.pipeline.get_stores(split)[self._resolve_corpus_name(split, name)]

    def decode(self, ids: Any, field: str = "text") -> Any:
        """Convert the ids of one row or of a batch of ``field`` to text, tags or labels."""
        return self.pipeline.encoders[field].decode(ids)
