"""``lit-seq validate`` and ``lit-seq test``: print the metrics of a checkpoint."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig

from lit_seq.checkpoint import DataState
from lit_seq.cli.config import instantiate_value
from lit_seq.cli.saved_run import SavedRun
from lit_seq.cli.trainer import create_trainer
from lit_seq.core.types import Split
from lit_seq.datamodule import SequenceDataModule


def evaluate_checkpoint(config: DictConfig, split: Split) -> None:
    """Evaluate ``config.checkpoint`` on ``split``, with the batching, masks and precision of its run.

    Raises:
        ValueError: Neither ``config`` nor the run has the split, or the model has no step for it.
    """
    run = SavedRun(config)
    data = _create_datamodule(config, run, split)
    model = run.create_model()
    if not is_overridden(step_name := "test_step" if split == "test" else "validation_step", model):
        raise ValueError(f"`model` must define `{step_name}`, got a {type(model).__name__} without one.")
    if config.trainer.precision is None:
        config.trainer.precision = run.settings.get("trainer", {}).get("precision", "32-true")
    trainer = create_trainer(config.trainer)
    data.pipeline.get_stores(split)  # report an invalid file once, before the other ranks start
    run_loop = trainer.test if split == "test" else trainer.validate
    results = run_loop(model, datamodule=data, ckpt_path=str(run.path), verbose=False, weights_only=True)
    if trainer.is_global_zero:
        for name, value in {name: each[name] for each in results for name in each}.items():
            print(f"{name} {value:.4f}")


def _create_datamodule(config: DictConfig, run: SavedRun, split: Split) -> SequenceDataModule:
    def get_setting(name: str) -> Any:
        value = config.data.get(name)
        return run.instantiate_data_setting(name) if value is None else instantiate_value(value)

    arguments = {name: get_setting(name) for name in (split, "augment")}
    if arguments[split] is None:
        raise ValueError(f"`data.{split}` must be set, because the checkpoint's run has no such split.")
    if (
        not (run.settings or arguments["augment"])
        and DataState.from_checkpoint(run.checkpoint).settings["augment"]
    ):
        raise ValueError(f"{run.path} has no config of its transforms. Select them, such as augment=mask.")
    sets = arguments[split].values() if isinstance(arguments[split], Mapping) else [arguments[split]]
    if any(isinstance(each, float) for each in sets):  # the held-out records depend on all of these
        arguments |= {name: get_setting(name) for name in ("train", "val", "test", "split_seed")}
    provided = {name: value for name, value in arguments.items() if value is not None}
    return run.create_datamodule(**provided, cache_dir=config.data.cache_dir)
