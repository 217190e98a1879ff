"""Make asynchronous and sharded saves atomic, which `AtomicCheckpointIO` alone does not.

``AsyncCheckpointIO`` wraps Lightning's writer, and deletes a checkpoint before its replacement exists.
The sharded strategies use no ``CheckpointIO``, and overwrite their directory in place.
"""

import ctypes
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Final

from lightning import Trainer
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.plugins.io.wrapper import _WrappingCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, Strategy

from lit_seq.callbacks.checkpoint_io import AtomicCheckpointIO
from lit_seq.lightning_patches.patching import patch_class
from lit_seq.lightning_patches.remote_shards import patch_remote_checkpoints

_SHARDED_FILE_PATTERNS: Final = (
    *("meta.pt", ".metadata*", "*.distcp"),  # FSDP and model parallelism
    *("checkpoint", "latest", "zero_to_*.py"),  # DeepSpeed
)
_AT_FDCWD: Final = -100
_RENAME_EXCHANGE: Final = 2


def patch_checkpoint_writers(trainer: Trainer) -> None:
    """Make every save of ``trainer`` atomic, unless it has a custom writer."""
    strategy = trainer.strategy
    owner: Any = strategy
    while isinstance(owner.checkpoint_io, _WrappingCheckpointIO):
        owner = owner.checkpoint_io
        if type(owner) is AsyncCheckpointIO:
            patch_class(owner, _OrderedAsyncCheckpointIO)
    if type(owner.checkpoint_io) is TorchCheckpointIO:
        owner._checkpoint_io = AtomicCheckpointIO()
    options = vars(strategy)  # of FSDPStrategy and of ModelParallelStrategy
    is_sharded = options.get("_state_dict_type") == "sharded" or options.get("_save_distributed_checkpoint")
    if is_sharded or isinstance(strategy, DeepSpeedStrategy):
        options["save_checkpoint"] = partial(_save_sharded_checkpoint, strategy)
    patch_remote_checkpoints(trainer)


def recover_replaced_checkpoints(directory: Path, pattern: str) -> None:
    """Rename back each checkpoint that matches ``pattern`` and whose replacement a kill has interrupted."""
    for backup_path in directory.glob(f".{pattern}.previous"):
        path = backup_path.with_name(backup_path.stem[1:])
        if not os.path.lexists(path):
            with suppress(FileNotFoundError):  # another rank has renamed it
                backup_path.rename(path)


class _OrderedAsyncCheckpointIO(AsyncCheckpointIO):
    """Deletes a checkpoint only after the earlier saves have succeeded."""

    def remove_checkpoint(self, *arguments: Any, **options: Any) -> None:
        remove_checkpoint = partial(super().remove_checkpoint, *arguments, **options)
        if self._executor is None:
            remove_checkpoint()
        else:
            self._executor.submit(lambda: self._error or remove_checkpoint())


def _save_sharded_checkpoint(
    strategy: Strategy, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any | None = None
) -> None:
    """Write the shards to a staging directory, which global rank 0 renames once all ranks have finished."""
    path = Path(filepath).absolute()
    staging_path = path.with_name(f".{path.name}.partial")
    if strategy.is_global_zero:
        _delete_path(staging_path)  # left by a killed run
    # A rename would delete the user's other files in the directory.
    is_staged = strategy.broadcast(strategy.is_global_zero and not _has_other_files(path))
    if isinstance(strategy, DeepSpeedStrategy) and strategy.deepspeed_engine.use_node_local_storage():
        is_staged = False  # each node has a directory of its own
    type(strategy).save_checkpoint(strategy, checkpoint, staging_path if is_staged else path, storage_options)
    strategy.barrier()
    if is_staged and strategy.is_global_zero:
        for file_path in filter(Path.is_file, staging_path.rglob("*")):
            with file_path.open("rb") as file:
                os.fsync(file.fileno())
        _replace_path(staging_path, path)


def _has_other_files(path: Path) -> bool:
    return path.is_dir() and not all(any(map(each.match, _SHARDED_FILE_PATTERNS)) for each in path.iterdir())


def _replace_path(source: Path, target: Path) -> None:
    """Rename the directory ``source`` to ``target``, which may exist."""
    backup_path = target.with_name(f".{target.name}.previous")
    if not os.path.lexists(target):
        source.rename(target)
    elif not _exchange_paths(source, target):
        _delete_path(backup_path)
        target.rename(backup_path)
        source.rename(target)
    _delete_path(source)
    _delete_path(backup_path)


def _exchange_paths(first: Path, second: Path) -> bool:
    """Exchange two paths atomically, and return whether the system and the file system support that."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return (
        rename is not None
        and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0
    )


def _delete_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
