"""Return the state of a run from the processes of ``ddp_spawn`` and ``ddp_fork`` to the main process.

Lightning attaches the DataModule only in those processes, and returns only the weights. No hook runs in the
main process, so the launcher's class is patched. It behaves as before for other DataModules.
"""

import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_seq.callbacks.protocols import CheckpointableDataModule
from lit_seq.checkpoint import CHECKPOINT_KEY, DataState
from lit_seq.lightning_patches.checkpoint_connector import patch_checkpoint_connector
from lit_seq.lightning_patches.stop_checkpoints import find_exception_checkpoints

_launch_processes = _MultiProcessingLauncher.launch


def patch_spawn_launcher() -> None:
    """Make every Trainer's main process receive the data state. This is idempotent."""
    _MultiProcessingLauncher.launch = _launch_and_restore_data  # type: ignore[method-assign, assignment]


def _launch_and_restore_data(
    launcher: _MultiProcessingLauncher,
    function: Callable[..., Any],
    *arguments: Any,
    trainer: Trainer | None = None,
    **options: Any,
) -> Any:
    data = next((each for each in arguments if isinstance(each, CheckpointableDataModule)), None)
    if data is None or trainer is None:
        return _launch_processes(launcher, function, *arguments, trainer=trainer, **options)
    # Not through the launcher's queue: it is read after the processes exit, so a large value blocks them.
    with TemporaryDirectory() as directory:
        path = Path(directory, "spawned.ckpt")
        function = partial(_run_and_save_data, trainer, path, function)
        for callback in find_exception_checkpoints(trainer):
            vars(callback).pop("on_exception", None)
        try:
            results = _launch_processes(launcher, function, *arguments, trainer=trainer, **options)
        except BaseException:
            for callback in find_exception_checkpoints(trainer):
                # It would replace their checkpoint with the weights from before the run.
                vars(callback)["on_exception"] = None
            raise
        # Mapped, so that the optimizer state takes no memory. Only this run's processes can write the file.
        checkpoint = torch.load(path, map_location="cpu", weights_only=False, mmap=True)
    data.restore_encoders(DataState.from_checkpoint(checkpoint))
    connector = patch_checkpoint_connector(trainer)
    if trainer.state.fn == TrainerFn.FITTING:
        connector.spawned_checkpoint = checkpoint
    vars(trainer)["datamodule"] = data
    return results


def _run_and_save_data(
    trainer: Trainer, path: Path, function: Callable[..., Any], *arguments: Any, **options: Any
) -> Any:
    try:
        results = function(*arguments, **options)
    except (Exception, SIGTERMException) as error:
        # Lightning calls `on_exception` only in the main process, which has none of the run's state.
        trainer.state.status = TrainerStatus.INTERRUPTED
        for callback in find_exception_checkpoints(trainer):
            callback.on_exception(trainer, trainer.lightning_module, error)
        if isinstance(error, SIGTERMException):
            # After an exit status of 0, the main process would wait for the results forever.
            raise SystemExit(128 + signal.SIGTERM) from None
        raise
    if trainer.state.fn == TrainerFn.FITTING:
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)  # a collective
    else:
        checkpoint = {CHECKPOINT_KEY: vars(trainer)["datamodule"].get_data_state().to_dict()}
    if trainer.local_rank == 0:
        torch.save(checkpoint, path)
    return results
