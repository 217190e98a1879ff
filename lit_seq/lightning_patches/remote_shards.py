"""Save and load the checkpoints of sharded strategies at a URL, which Lightning would convert to a `Path`.

The strategy works in a temporary directory on each node. Object storage cannot rename a directory, so the
shards are uploaded to a new one, ``.NAME.shards/VERSION``. The object at the URL then commits them: it has
the checkpoint's other keys, and lists the shards.
"""

import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Final
from uuid import uuid4

import torch
from lightning import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from lit_seq.callbacks.checkpoint_io import AtomicCheckpointIO
from lit_seq.callbacks.distributed import all_gather_by_rank, run_on_local_rank_zero_first
from lit_seq.checkpoint.remote_files import download_checkpoint
from lit_seq.core.filesystems import CorruptReplyError
from lit_seq.core.remote_path import RemotePath, parse_path
from lit_seq.lightning_patches.patching import override_attributes

_SHARDS_KEY: Final = "lit_seq_shards"
"""The key of ``{"version": directory name, "checksums": {relative path: CRC-32}}`` in the object."""


def patch_remote_checkpoints(trainer: Trainer) -> None:
    """Make a sharded strategy of ``trainer`` accept URLs. This is idempotent."""
    strategy = trainer.strategy
    if isinstance(strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy):
        for function in (_save_checkpoint, _load_checkpoint, _remove_checkpoint):
            name = function.__name__.removeprefix("_")
            if getattr(method := getattr(strategy, name), "func", None) is not function:
                vars(strategy)[name] = partial(function, trainer, method)


def _save_checkpoint(
    trainer: Trainer,
    save: Callable[..., None],
    checkpoint: dict[str, Any],
    filepath: str | Path,
    storage_options: Any | None = None,
) -> None:
    strategy = trainer.strategy
    if not isinstance(url := parse_path(filepath), RemotePath):
        save(checkpoint, filepath, storage_options)
        return
    url, version = strategy.broadcast((url, uuid4().hex))
    metadata = {key: checkpoint[key] for key in checkpoint if key not in ("state_dict", "optimizer_states")}
    with _create_local_path(trainer) as path:
        with override_attributes(strategy, _checkpoint_io=TorchCheckpointIO()):  # it must be synchronous
            type(strategy).save_checkpoint(strategy, checkpoint, path, storage_options)
        strategy.barrier()
        if strategy.broadcast(path.is_file()):  # the strategy has gathered the weights
            _run_on_each_node(trainer, lambda: _upload_file(path, url) if trainer.is_global_zero else None)
            return
        local = _run_on_each_node(trainer, lambda: _upload_shards(path, _get_shard_directory(url) / version))
    checksums = {
        name: crc for each in all_gather_by_rank(trainer, local or {}).values() for name, crc in each.items()
    }
    if trainer.is_global_zero:
        metadata[_SHARDS_KEY] = {"version": version, "checksums": checksums}
        AtomicCheckpointIO().save_checkpoint(metadata, url.url)
        _delete_shards(url, current_version=version)


def _load_checkpoint(
    trainer: Trainer,
    load: Callable[..., dict[str, Any]],
    checkpoint_path: str | Path,
    weights_only: bool | None = None,
) -> dict[str, Any]:
    if not isinstance(url := parse_path(checkpoint_path), RemotePath):
        return load(checkpoint_path, weights_only)
    with _create_local_path(trainer) as path:
        _run_on_each_node(trainer, partial(_download_checkpoint, url, path, weights_only))
        return load(path, weights_only)


def _remove_checkpoint(trainer: Trainer, remove: Callable[..., None], filepath: str | Path) -> None:
    if not isinstance(url := parse_path(filepath), RemotePath):
        remove(filepath)
    elif trainer.is_global_zero:
        if url.exists():
            url.unlink()
        _delete_shards(url)


@contextmanager
def _create_local_path(trainer: Trainer) -> Iterator[Path]:
    """Yield a path in a new temporary directory. It is the same on all nodes, as the strategies require."""
    directory = trainer.strategy.broadcast(Path(tempfile.gettempdir(), f"lit_seq-{uuid4().hex}"))
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        yield directory / "checkpoint.ckpt"
        trainer.strategy.barrier()
    finally:
        shutil.rmtree(directory, ignore_errors=True)  # the other ranks of the node delete it too


def _run_on_each_node[T](trainer: Trainer, transfer: Callable[[], T]) -> T | None:
    """Return the result of ``transfer`` on local rank 0. The others wait, and raise if it does."""
    return run_on_local_rank_zero_first(trainer, lambda: transfer() if trainer.local_rank == 0 else None)


def _get_shard_directory(url: RemotePath) -> RemotePath:
    return RemotePath(url.url.rstrip("/").rpartition("/")[0]) / f".{url.name}.shards"


def _upload_shards(directory: Path, target: RemotePath) -> dict[str, int]:
    """Upload the files in ``directory``, and return the CRC-32 of each by its relative path."""
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
    for name, path in paths.items():
        _upload_file(path, target / name)
    return {name: _compute_checksum(path) for name, path in paths.items()}


def _upload_file(path: Path, url: RemotePath) -> None:
    url.write_with(lambda filesystem, remote_path: filesystem.put_file(str(path), remote_path))


def _download_checkpoint(url: RemotePath, path: Path, weights_only: bool | None) -> None:
    """Recreate at ``path`` the file or directory that the strategy had saved."""
    with download_checkpoint(url) as local_path:
        shards = torch.load(local_path, "meta", weights_only=weights_only, mmap=True).get(_SHARDS_KEY)
        if shards is None:
            shutil.move(local_path, path)
            return
    for name, checksum in shards["checksums"].items():
        if not (shard_path := path / name).resolve().is_relative_to(path.resolve()):
            raise ValueError(f"The shards of {url} must be inside its directory, got {name!r}.")
        _download_file(_get_shard_directory(url) / shards["version"] / name, shard_path, checksum)


def _download_file(url: RemotePath, path: Path, checksum: int) -> None:
    temporary_path = path.with_name(uuid4().hex)  # the nodes may share their temporary directory

    def download(filesystem: Any, remote_path: str) -> None:
        filesystem.get_file(remote_path, str(temporary_path))
        if _compute_checksum(temporary_path) != checksum:
            raise CorruptReplyError("the shard does not match its checksum")

    path.parent.mkdir(parents=True, exist_ok=True)
    url.call(download)
    temporary_path.replace(path)


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _delete_shards(url: RemotePath, current_version: str | None = None) -> None:
    """Delete the shards of earlier and of interrupted saves."""
    for directory in _get_shard_directory(url).glob("*"):
        if directory.name != current_version:
            directory.call(lambda filesystem, path: filesystem.rm(path, recursive=True))
