"""``lit-seq train``: fit a model, and resume from the last checkpoint when the same job is restarted."""

import warnings

from hydra.utils import instantiate
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from omegaconf import DictConfig

from lit_seq.callbacks import set_seed
from lit_seq.checkpoint import DataState, load_checkpoint
from lit_seq.cli.data import create_datamodule
from lit_seq.cli.run_directory import RunDirectory
from lit_seq.cli.saved_run import ConfigSaver
from lit_seq.cli.sweeps import get_sweep_position, run_job_in_subprocess
from lit_seq.cli.trainer import create_trainer
from lit_seq.cli.validation_printer import ValidationPrinter
from lit_seq.core.remote_path import AnyPath
from lit_seq.datamodule import SequenceDataModule
from lit_seq.models import HFModel, ReferenceModel


def run_command(config: DictConfig) -> None:
    """Fit, validate and test ``config.model``. Invalid input raises before the other ranks start."""
    run_directory = RunDirectory(config, get_sweep_position())
    config.run_dir = str(run_directory.path)
    set_seed(config.seed)
    model, last_checkpoint = instantiate(config.model), instantiate(config.checkpoint)
    printer = ValidationPrinter()
    checkpoint_callbacks = [last_checkpoint] if config.trainer.get("enable_checkpointing", True) else []
    # `last_checkpoint` runs after any other checkpoint callback, so that it saves their updated state.
    trainer = _create_trainer(config, [run_directory, ConfigSaver(config), printer, *checkpoint_callbacks])
    if get_sweep_position() and _launches_processes(trainer):
        run_directory.save_initial_settings()
        run_job_in_subprocess(config.run_dir)
        return

    resume_path = run_directory.find_checkpoint(last_checkpoint.path)
    data = create_datamodule(config)
    if resume_path:
        _restore_data_state(resume_path, data, model)
    if isinstance(model, ReferenceModel | HFModel):
        model.configure_task(data)
    data.prepare_data()
    if "val" not in data.pipeline.sources:
        trainer.limit_val_batches = 0

    rank_zero_info(f"Resuming from {resume_path}" if resume_path else f"Starting a run in {config.run_dir}")
    # A resumed run's directory is not empty, and the logging interval counts steps across epochs.
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists|.* smaller than the logging interval")
    trainer.fit(
        model, datamodule=data, ckpt_path=str(resume_path) if resume_path else None, weights_only=True
    )
    if trainer.enable_validation and printer.last_validation_step != trainer.global_step:
        trainer.validate(model, datamodule=data, verbose=False)
    if "test" in data.pipeline.sources:
        trainer.test(model, datamodule=data, verbose=False)
    if checkpoint_callbacks:
        rank_zero_info(f"The last checkpoint is {last_checkpoint.path}")


def _create_trainer(config: DictConfig, extra_callbacks: list[Callback]) -> Trainer:
    configured = instantiate(config.get("callbacks"), _convert_="all") or {}
    return create_trainer(config.trainer, [*filter(None, configured.values()), *extra_callbacks])


def _restore_data_state(path: AnyPath, data: SequenceDataModule, model: LightningModule) -> None:
    """Load the checkpoint's vocabularies, which size the model, or raise `ValueError` if incompatible."""
    checkpoint = load_checkpoint(path, tensors=False)
    try:
        data.load_state_dict(DataState.from_checkpoint(checkpoint).to_dict())
        if isinstance(model, ReferenceModel | HFModel):
            model.configure_task(data)
            model.check_architecture(checkpoint.get("hyper_parameters", {}))
    except ValueError as error:
        raise ValueError(f"{path}: {error}\nTo start from step 0, pass resume=null.") from error


def _launches_processes(trainer: Trainer) -> bool:
    environment = getattr(trainer.strategy, "cluster_environment", None)
    return environment is not None and not environment.creates_processes_externally
