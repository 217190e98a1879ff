import csv

import lightning as L
import pytest
from lightning.pytorch.loggers import CSVLogger
from resume.processes import values_of
from resume.runs import Model, RunConfig

from lit_seq import Packing
from lit_seq.callbacks import DataMonitor, monitor


class FakeClockModel(Model):
    """Advances a clock by 1 s per fetch (2 s on rank 1), 4 s per batch in total and 100 s per validation."""

    now = 0.0
    token_count = padded_size = 0

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.now += 1 + self.global_rank
        return batch

    def training_step(self, batch, batch_idx):
        self.now += 3 - self.global_rank
        self.token_count += int(batch["text"]["attention_mask"].sum())
        self.padded_size += batch["text"]["attention_mask"].numel()
        return super().training_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        self.now += 100


def fit_with_monitor(run):
    trainer, model, data = run.create_components(
        callback := DataMonitor(every_n_steps=3), model=FakeClockModel
    )
    monitor.perf_counter = lambda: model.now
    trainer.fit(model, datamodule=data)
    return callback.latest, model.token_count, model.padded_size


@pytest.mark.parametrize(("world_size", "accumulate_grad_batches"), [(1, 2), (2, 1)])
def test_metrics_cover_all_ranks_and_exclude_validation(tmp_path, world_size, accumulate_grad_batches):
    run = RunConfig(
        tmp_path,
        world_size=world_size,
        accumulate_grad_batches=accumulate_grad_batches,
        trainer={"max_steps": 3, "val_check_interval": 2},
    )
    reports, token_count, padded_size = zip(*values_of(world_size, fit_with_monitor, run), strict=True)
    assert sum(token_count) < sum(padded_size)
    assert reports[0].pop("data/passes") > 0
    assert reports[0] == pytest.approx(
        {
            "data/tokens": sum(token_count),
            "data/tokens_per_second": sum(token_count) / (3 * accumulate_grad_batches * 4),
            "data/padding": 1 - sum(token_count) / sum(padded_size),
            "data/wait_seconds": 2,
            "data/wait_share": world_size / 4,
        }
    )


class SlowBatchEndModel(FakeClockModel):
    def on_train_batch_end(self, *_):
        self.now += 50


def test_time_in_batch_end_hook_is_not_counted_as_waiting(tmp_path, monkeypatch):
    """The reason for `FetchObserver`: a callback's `on_train_batch_end` precedes the model's."""
    callback = DataMonitor(every_n_steps=3)
    trainer, model, data = RunConfig(tmp_path, trainer={"max_steps": 3}).create_components(
        callback, model=SlowBatchEndModel
    )
    monkeypatch.setattr(monitor, "perf_counter", lambda: model.now)
    trainer.fit(model, datamodule=data)
    assert callback.latest["data/wait_seconds"] == 1


class MaskRecordingModel(Model):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.mask = batch["text"]["attention_mask"]
        return batch

    def training_step(self, batch, batch_idx):
        return self.out.bias.sum()

    on_train_epoch_end = L.LightningModule.on_train_epoch_end


@pytest.mark.parametrize(
    "options", [{}, {"batching": Packing(length=15, max_tokens=1500)}], ids=["padded", "packed"]
)
def test_padding_is_measured_for_field_without_input_ids(tmp_path, options):
    run = RunConfig(
        tmp_path, trainer={"max_steps": 1, "limit_val_batches": 0}, data=options | {"augment": None}
    )
    trainer, model, data = run.create_components(
        callback := DataMonitor(every_n_steps=1), model=MaskRecordingModel
    )
    data.on_after_batch_transfer = lambda batch, _: batch | {"text": object()}
    trainer.fit(model, datamodule=data)
    assert not model.mask.all()
    assert callback.latest["data/padding"] == pytest.approx(1 - model.mask.float().mean().item())


def test_default_interval_is_log_every_n_steps(tmp_path):
    logger = CSVLogger(tmp_path)
    trainer, model, data = RunConfig(
        tmp_path, trainer={"max_steps": 5, "logger": logger, "log_every_n_steps": 2}
    ).create_components()
    trainer.fit(model, datamodule=data)
    with (tmp_path / logger.log_dir / "metrics.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file) if row["data/tokens_per_second"]] == ["1", "3"]


def test_interval_below_one_raises():
    with pytest.raises(ValueError, match="`every_n_steps` must be an integer of at least 1 or None, got 0"):
        DataMonitor(0)
