import os
import signal
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from resume.processes import run_on_ranks
from resume.runs import RunConfig

from lit_seq.callbacks import AtomicCheckpointIO


class Unpicklable:
    """Kills the process or raises when a save pickles it."""

    def __init__(self, kill):
        self.kill = kill

    def __reduce__(self):
        if self.kill:
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError("No space left on device")


def test_kill_during_save_keeps_previous_checkpoint(tmp_path):
    path, writer = tmp_path / "new" / "last[1].ckpt", AtomicCheckpointIO()
    writer.save_checkpoint({"step": 1}, path)

    assert run_on_ranks(1, save_and_kill, path)[0].killed
    assert writer.load_checkpoint(path, weights_only=True) == {"step": 1}
    assert len(list(path.parent.iterdir())) == 2

    writer.save_checkpoint({"step": 3}, path)
    assert writer.load_checkpoint(path, weights_only=True) == {"step": 3}
    assert list(path.parent.iterdir()) == [path]


def save_and_kill(path):
    AtomicCheckpointIO().save_checkpoint({"weights": torch.ones(9), "step": Unpicklable(kill=True)}, path)


def test_failed_save_keeps_previous_checkpoint_and_deletes_temporary_file(tmp_path):
    path, writer = tmp_path / "last.ckpt", AtomicCheckpointIO()
    writer.save_checkpoint({"step": 1}, path)
    with pytest.raises(OSError, match="No space"):
        writer.save_checkpoint({"step": Unpicklable(kill=False)}, path)
    assert torch.load(path) == {"step": 1}
    assert list(tmp_path.iterdir()) == [path]


def test_file_is_complete_and_synced_before_rename(tmp_path, monkeypatch):
    path, fsync_calls = tmp_path / "last.ckpt", []
    monkeypatch.setattr(os, "fsync", lambda file: fsync_calls.append((path.exists(), os.fstat(file))))
    AtomicCheckpointIO().save_checkpoint({"step": 1}, path)
    (renamed_early, file), (renamed, directory) = fsync_calls
    assert (renamed_early, file.st_size) == (False, path.stat().st_size)
    assert (renamed, directory.st_ino) == (True, tmp_path.stat().st_ino)


def test_remote_path_is_written_through_fsspec():
    AtomicCheckpointIO().save_checkpoint({"step": 1}, "memory://runs/last.ckpt")
    with fsspec.open("memory://runs/last.ckpt") as file:
        assert torch.load(file) == {"step": 1}


def fit_with_async_writer(run):
    run = run.replace(trainer={"max_steps": 2, "plugins": [AsyncCheckpointIO()]})
    trainer, model, data = run.create_components(ModelCheckpoint("run", "{step}", every_n_train_steps=1))
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(
        extra=model.global_step == 2 and Unpicklable(kill=False)
    )
    with pytest.raises(OSError, match="No space"):
        trainer.fit(model, datamodule=data)
    return trainer


def test_failed_async_save_keeps_previous_checkpoint(tmp_path):
    trainer = fit_with_async_writer(RunConfig(tmp_path))
    assert isinstance(trainer.strategy.checkpoint_io.checkpoint_io, AtomicCheckpointIO)
    assert [path.name for path in Path("run").iterdir()] == ["step=1.ckpt"]
