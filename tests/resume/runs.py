"""A small masked language model with dropout, and a run of it that can be killed at any hook."""

import json
import os
import random
import signal
from dataclasses import dataclass, field, replace
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint
from resume.processes import run_on_ranks, values_of
from torch import nn
from torch.nn import functional as F

from lit_seq import Buckets, SequenceDataModule
from lit_seq.augment import MaskTokens

EXAMPLE_COUNT = 60
QUIET_OPTIONS = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def write_corpus(path, line_count=EXAMPLE_COUNT, seed=0):
    rng = random.Random(seed)
    words = [f"w{number}" for number in range(30)]
    path.write_text(
        "".join(" ".join(rng.choices(words, k=rng.randint(2, 14))) + "\n" for _ in range(line_count))
    )
    return path


def create_datamodule(directory, **options):
    """Create a DataModule with about 13 batches per epoch, and write its files if they are missing."""
    directory.mkdir(exist_ok=True)
    for name, line_count in (("train", EXAMPLE_COUNT), ("val", 11)):
        if not (directory / f"{name}.txt").exists():
            write_corpus(directory / f"{name}.txt", line_count, seed=line_count)
    defaults = {
        "train": directory / "train.txt",
        "val": directory / "val.txt",
        "batching": Buckets(max_tokens=48),
        "augment": [MaskTokens(ratio=0.3)],
        "cache_dir": directory / "cache",
        "seed": 3,
    }
    return SequenceDataModule(**defaults | options)


class Model(L.LightningModule):
    """Records each hook in `events`, and keeps a moving average that a lost or repeated hook would change."""

    def __init__(self, vocab_size, schedule=None, optimizer="adam"):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(vocab_size, 16)
        self.mix, self.out = nn.Linear(16, 16), nn.Linear(16, vocab_size)
        self.register_buffer("average", torch.zeros(vocab_size))
        self.schedule, self.optimizer, self.events = schedule, optimizer, []

    def record_event(self, hook, *details):
        if not self.trainer.sanity_checking:
            self.events.append([hook, self.current_epoch, self.global_step, *details])

    def forward(self, text):
        hidden = F.dropout(self.embed(text["input_ids"]), 0.2, self.training)
        mask = text["attention_mask"][..., None]
        context = (hidden * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        return self.out(self.mix(hidden + context).tanh())

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch["text"]).flatten(0, 1), batch["text"]["labels"].flatten())

    def training_step(self, batch, batch_idx):
        self.record_event("batch", batch["index"].tolist(), batch["text"]["input_ids"].tolist())
        loss = self.compute_loss(batch)
        self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss * batch["loss_weight"]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0:
            self.average.lerp_(self.out.bias.detach(), 0.1)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.compute_loss(batch), sync_dist=True)

    test_step = validation_step

    def on_validation_epoch_end(self):
        self.record_event("validation", float(self.trainer.callback_metrics["val_loss"]))

    def on_train_epoch_start(self):
        self.record_event("epoch_start")

    def on_train_epoch_end(self):
        self.record_event("epoch_end", float(self.trainer.callback_metrics["train_loss"]))

    def configure_optimizers(self):
        if self.optimizer == "sgd":
            optimizer = torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.5)
        else:
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        if self.schedule is None:
            return optimizer
        if self.schedule == "one_cycle":
            steps = self.trainer.estimated_stepping_batches
            schedule = {
                "scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, steps),
                "interval": "step",
            }
        elif self.schedule == "each_epoch":
            schedule = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}
        else:
            interval, monitor = self.schedule.split(":")
            # Every update but the first lowers the rate, so a lost or repeated one changes the weights.
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.8, 0, threshold=0.9)
            schedule = {"scheduler": plateau, "interval": interval, "monitor": monitor, "strict": False}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


class ManualOptimizationModel(Model):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()
        self.optimizers().zero_grad()


class ShardedModel(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self, mesh=self.device_mesh["data_parallel"])

    def on_train_batch_end(self, *_):
        self.record_event("sample", torch.rand(1).item())


class KilledDuringSaveModel(Model):
    """A rank is killed when it writes Lightning's keys of the third checkpoint."""

    def on_save_checkpoint(self, checkpoint):
        if self.global_step == 3:
            checkpoint["kill"] = KillWhenPickled()


class KillWhenPickled:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class RunConfig:
    """The settings of a training run. Runs with the same `directory` and `name` share their checkpoints."""

    directory: Path
    name: str = "run"
    world_size: int = 1
    accumulate_grad_batches: int = 1
    schedule: str | None = None
    optimizer: str = "adam"
    patience: int | None = None
    save: str = "step"
    """When the stock ModelCheckpoint saves: after each "step", "validation" or "epoch"."""
    kill: tuple[str, int] | None = None
    """The hook and the step at which rank 0 gets SIGKILL."""
    trainer: dict = field(default_factory=lambda: {"max_epochs": 2})
    data: dict = field(default_factory=dict)

    @property
    def last_checkpoint(self):
        return self.directory / self.name / "last.ckpt"

    def replace(self, **changes):
        return replace(self, **changes)

    def create_components(self, *callbacks, model=Model):
        data = create_datamodule(self.directory, **self.data)
        if self.patience:
            callbacks = (EarlyStopping("val_loss", min_delta=10, patience=self.patience), *callbacks)
        options = {
            "devices": self.world_size,
            "accumulate_grad_batches": self.accumulate_grad_batches,
            "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        }
        trainer = L.Trainer(callbacks=list(callbacks), **QUIET_OPTIONS | options | self.trainer)
        return trainer, model(len(data.vocab("text")), self.schedule, self.optimizer), data

    def create_checkpoint_callback(self):
        trigger = (
            {"every_n_train_steps": 1}
            if self.save == "step"
            else {"save_on_train_epoch_end": self.save == "epoch"}
        )
        return ModelCheckpoint(
            self.last_checkpoint.parent, save_last=True, save_top_k=0, enable_version_counter=False, **trigger
        )

    def run_to_completion(self):
        """Run in new processes, from the last checkpoint if there is one, and return rank 0's weights."""
        return values_of(self.world_size, fit_run, self.replace(save="epoch"))[0]

    def run_until_killed(self, hook, step):
        results = run_on_ranks(self.world_size, fit_run, self.replace(kill=(hook, step)))
        assert results[0].killed, results[0].error or f"the run never reached {hook} at step {step}"

    def read_events(self, hook):
        """Return the events of `hook` that every rank recorded, in all processes of this run."""
        lines = (
            line
            for path in sorted(self.last_checkpoint.parent.glob("*.jsonl"))
            for line in path.read_text().splitlines()
        )
        return [event[1:] for event in map(json.loads, lines) if event[0] == hook]


def fit_run(run, model=Model):
    """Fit from the last checkpoint, if there is one. The run named "uninterrupted" saves none."""
    checkpoints = [] if run.name == "uninterrupted" else [run.create_checkpoint_callback()]
    trainer, model, data = run.create_components(KillAtHook(run), *checkpoints, model=model)
    ckpt_path = run.last_checkpoint if run.last_checkpoint.exists() else None
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path, weights_only=True)
    write_events(run, model)
    return model.state_dict()


def write_events(run, model):
    run.last_checkpoint.parent.mkdir(exist_ok=True)
    with (run.last_checkpoint.parent / f"{model.global_rank}.jsonl").open("a") as file:
        file.writelines(json.dumps(event) + "\n" for event in model.events)


class KillAtHook(L.Callback):
    def __init__(self, run):
        if run.kill:
            self.run = run
            setattr(self, run.kill[0], self.kill_ranks)

    def kill_ranks(self, trainer, model, *_):
        if trainer.global_step == self.run.kill[1] and not trainer.sanity_checking:
            write_events(self.run, model)
            trainer.strategy.barrier()
            if trainer.is_global_zero:
                os.kill(os.getpid(), signal.SIGKILL)
            signal.pause()


def assert_tensors_close(weights, expected, tolerance=0):
    torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)
