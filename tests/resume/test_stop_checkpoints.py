"""A mid-epoch stop by `max_steps` or `max_time` never loses the final weights."""

from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from resume.runs import QUIET_OPTIONS

from lit_seq import Buckets, SequenceDataModule


class ImprovingModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        self.log("step_loss", -float(self.global_step))
        return self.weight.square()

    def validation_step(self, batch):
        self.log("val_loss", -float(self.global_step))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit_model(checkpoint, ckpt_path=None, **limits):
    """Fit with four steps per epoch."""
    records = {"text": ["a b"] * 4}
    data = SequenceDataModule(records, val=records, batching=Buckets(2))
    trainer = L.Trainer(callbacks=[checkpoint], **QUIET_OPTIONS | limits)
    trainer.fit(ImprovingModel(), datamodule=data, ckpt_path=ckpt_path)
    return trainer


def read_saved_steps(directory):
    return {path.stem: torch.load(path)["global_step"] for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"monitor": "val_loss"}, {"4": 4, "last": 6}),
        ({"monitor": "val_loss", "save_last": "link"}, {"4": 4, "last": 6}),
        ({"monitor": "val_loss", "save_top_k": -1}, {"4": 4, "6": 6}),
        ({"monitor": "val_loss", "save_top_k": 3}, {"4": 4, "6": 6}),
        ({"monitor": "step", "mode": "max"}, {"6": 6}),
        ({"monitor": "step_loss"}, {"6": 6}),
        ({"monitor": "step_loss", "mode": "max"}, {"4": 4, "last": 6}),
    ],
    ids=str,
)
def test_max_steps_saves_final_weights(tmp_path, options, expected):
    directory = tmp_path / "run"
    fit_model(ModelCheckpoint(directory, "{step}", auto_insert_metric_name=False, **options), max_steps=6)
    assert read_saved_steps(directory) == expected


def test_stop_before_first_validation_is_best_only_until_resume(tmp_path):
    directory = tmp_path / "run"
    trainer = fit_model(
        ModelCheckpoint(directory, monitor="val_loss"), max_time={"seconds": 0}, min_steps=2, min_epochs=0
    )
    assert read_saved_steps(directory) == {"last": 2}
    trainer.validate(datamodule=trainer.datamodule, ckpt_path="best", verbose=False)
    assert Path(trainer.ckpt_path).name == "last.ckpt"
    fit_model(resumed := ModelCheckpoint(directory, monitor="val_loss"), trainer.ckpt_path, max_epochs=1)
    assert (
        list(resumed.best_k_models) == [resumed.best_model_path] == [str(directory / "epoch=0-step=4.ckpt")]
    )
