"""Each Trainer feature, crossed with how a run ends and where, resumes to the uninterrupted run."""

import inspect
import itertools
import os
import random
import signal
from collections import namedtuple
from contextlib import chdir, suppress
from functools import cache
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException
from resume.processes import run_on_ranks
from resume.runs import QUIET_OPTIONS, assert_tensors_close, create_datamodule
from resume.trainer_features import EXCLUDED, FeatureModel, IteratorStepModel, create_features

from lit_seq import Buckets

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FEATURES = create_features()
ENDINGS = ["kill", "sigterm", "exception", "max_steps", "max_time", "should_stop"]
POSITIONS = {
    "mid-epoch": lambda event: event.hook == "on_train_batch_start" and event.batch_idx >= 2,
    "epoch end": lambda event: event.hook == "on_train_epoch_end",
    "validation": lambda event: event.hook == "on_validation_batch_end",
}
LOOP_HOOKS = [
    *(
        f"on_{loop}_{unit}_{edge}"
        for loop in ("train", "validation")
        for unit in ("epoch", "batch")
        for edge in ("start", "end")
    ),
    *("on_before_backward", "on_before_optimizer_step", "on_validation_start", "on_validation_end"),
]
CELLS = [
    *itertools.product(FEATURES, ENDINGS, POSITIONS),
    *itertools.product(FEATURES, ["save_in_step"], ["mid-epoch"]),
]
REPORTED_CELLS = [
    ("EarlyStopping", "max_steps", "mid-epoch"),
    ("EarlyStopping", "max_time", "mid-epoch"),
    ("max_epochs", "should_stop", "mid-epoch"),
    ("BaseFinetuning", "max_steps", "epoch end"),
    ("StochasticWeightAveraging", "kill", "mid-epoch"),
    ("StochasticWeightAveraging: BatchNorm epoch", "sigterm", "mid-epoch"),
    ("OnExceptionCheckpoint", "exception", "mid-epoch"),
    ("devices", "sigterm", "mid-epoch"),
    ("devices", "exception", "epoch end"),
    ("model: dataloader_iter, accumulation", "exception", "mid-epoch"),
    ("model: large buffer", "save_in_step", "mid-epoch"),
    ("strategy: static_graph", "max_steps", "mid-epoch"),
]
DEFAULT_CELLS = {*REPORTED_CELLS, *random.Random(0).sample(CELLS, 12)}

Event = namedtuple("Event", "hook epoch step batch_idx")
Record = namedtuple("Record", "events logged_values weights")


class InjectedError(Exception):
    pass


class RecordingLogger(DummyLogger):
    def __init__(self):
        super().__init__()
        self.values = []

    def log_metrics(self, metrics, step):
        names = (
            "train_loss",
            "val_loss",
            "torchmetric",
            "row_count",
            "lr-",
        )  # the others measure the machine
        self.values += [
            (name, step, metrics.get("epoch"), value)
            for name, value in sorted(metrics.items())
            if name.startswith(names)
        ]


class Recorder(L.Callback):
    """Records the hooks of the loop, and ends the run at the one whose index is `end_index`."""

    def __init__(self, ending, end_index):
        self.ending, self.end_index, self.events = ending, end_index, []
        for hook in LOOP_HOOKS:
            setattr(self, hook, lambda trainer, *_, hook=hook: self.record_event(trainer, hook))

    def record_event(self, trainer, hook):
        if trainer.sanity_checking:
            return
        batch_idx = None if "epoch" in hook else trainer.fit_loop.batch_idx
        self.events.append(Event(hook, trainer.current_epoch, trainer.global_step, batch_idx))
        if len(self.events) - 1 == self.end_index:
            self.end_run(trainer)

    def end_run(self, trainer):
        match self.ending:
            case "kill":
                self.save_record(trainer)
                if isinstance(writer := trainer.strategy.checkpoint_io, AsyncCheckpointIO):
                    writer.teardown()  # waits for the pending saves, so the last complete step is known
                trainer.strategy.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            case "sigterm":
                signal.raise_signal(signal.SIGTERM)
            case "exception" | "save_in_step":
                self.raise_after_forward(trainer)
            case "max_time":
                timer = next(each for each in trainer.callbacks if isinstance(each, stock.Timer))
                timer.load_state_dict({"time_elapsed": {"train": 7 * 24 * 3600}})
            case "should_stop":
                trainer.should_stop = True

    def raise_after_forward(self, trainer):
        """Fail after the batch has changed the buffers and the metrics."""
        model = trainer.lightning_module
        training_step = model.training_step

        def fail_training_step(batch, batch_idx):
            training_step(batch, batch_idx)
            if self.ending == "save_in_step":
                trainer.save_checkpoint("run/last.ckpt")
            raise InjectedError

        if self.events[-1].hook != "on_train_batch_start":
            raise InjectedError
        model.training_step = fail_training_step

    def save_record(self, trainer):
        if trainer.is_global_zero:
            events = [tuple(event) for event in self.events]
            torch.save([events, trainer.logger.values, trainer.lightning_module.state_dict()], "record.pt")


def fit_feature(directory, data_directory, feature, ending, end_index, limits):
    """Fit from the last checkpoint in `directory`, if there is one."""
    with chdir(directory):
        options = create_features()[feature]
        model_class = options.pop("model", FeatureModel)
        trigger = {"every_n_train_steps": 1} if ending == "kill" else {"save_on_train_epoch_end": True}
        checkpoint = stock.ModelCheckpoint(
            "run", save_last=True, save_on_exception=ending == "exception", **trigger
        )
        callbacks = [recorder := Recorder(ending, end_index), *options.pop("callbacks", []), checkpoint]
        defaults = {"max_epochs": 3, "log_every_n_steps": 1, "logger": RecordingLogger(), "devices": 1}
        if feature == "Timer" and "max_time" in limits:
            callbacks[1], limits = stock.Timer(limits["max_time"], interval="epoch"), {}
        trainer = L.Trainer(callbacks=callbacks, **QUIET_OPTIONS | defaults | options | limits)
        batches_per_iteration = trainer.num_devices * (2 if model_class is IteratorStepModel else 1)
        data = create_datamodule(data_directory, batching=Buckets(max_tokens=160 // batches_per_iteration))
        ckpt_path = "last" if Path("run").exists() else None
        with suppress(InjectedError, SIGTERMException):
            trainer.fit(model_class(len(data.vocab("text"))), datamodule=data, ckpt_path=ckpt_path)
        recorder.save_record(trainer)


def record_run(directory, data_directory, feature, ending=None, end_index=None, **limits):
    arguments = (directory, data_directory, feature, ending, end_index, limits)
    world_size = FEATURES[feature].get("devices", 1)
    if world_size > 1 or (ending in ("kill", "sigterm") and end_index is not None):
        for result in run_on_ranks(world_size, fit_feature, *arguments, timeout=60):
            assert not result.error, result.error
    else:
        fit_feature(*arguments)
    events, logged_values, weights = torch.load(directory / "record.pt")
    (directory / "record.pt").unlink()
    return Record([Event(*event) for event in events], logged_values, weights)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def record_uninterrupted(tmp_path_factory, data_directory):
    return cache(
        lambda feature: record_run(tmp_path_factory.mktemp("uninterrupted"), data_directory, feature)
    )


@pytest.mark.parametrize(
    ("feature", "ending", "position"),
    [pytest.param(*cell, marks=() if cell in DEFAULT_CELLS else pytest.mark.slow) for cell in CELLS],
)
def test_resumed_run_matches_uninterrupted_run(
    tmp_path, data_directory, record_uninterrupted, feature, ending, position
):
    expected = record_uninterrupted(feature)
    end_index, event = next(
        (index, event)
        for index, event in enumerate(expected.events)
        if event.epoch >= 1 and POSITIONS[position](event)
    )
    first_limits = {
        "max_steps": {"max_steps": event.step + (position == "mid-epoch")},
        "max_time": {"max_time": {"weeks": 1}},
    }
    first = record_run(tmp_path, data_directory, feature, ending, end_index, **first_limits.get(ending, {}))
    second = record_run(
        tmp_path,
        data_directory,
        feature,
        ending,
        **({"max_time": {"weeks": 2}} if ending == "max_time" else {}),
    )

    assert first.events[: end_index + 1] == expected.events[: end_index + 1]
    if ending == "should_stop":
        assert len(first.events) < len(expected.events) or event.epoch == expected.events[-1].epoch
        assert (second.events, second.logged_values) == ([], [])
        assert_tensors_close(second.weights, first.weights)
        return
    if ending in ("kill", "exception", "save_in_step"):  # the work since the last complete step is repeated
        repeat_start = len(expected.events) - len(second.events)
        assert second.events == expected.events[repeat_start:]
        assert repeat_start <= end_index
        assert expected.events[repeat_start].step >= event.step
        logged_values = list(dict.fromkeys(first.logged_values + second.logged_values))
        assert logged_values == list(dict.fromkeys(expected.logged_values))
    else:
        assert second.events or event.epoch == expected.events[-1].epoch or feature == "min_epochs"
        assert first.events + second.events == expected.events
        assert first.logged_values + second.logged_values == expected.logged_values
    assert_tensors_close(second.weights, expected.weights)


def test_every_stock_callback_and_trainer_argument_is_classified():
    callbacks = {
        name
        for name, value in vars(stock).items()
        if inspect.isclass(value) and issubclass(value, L.Callback)
    }
    tested = {feature.partition(":")[0] for feature in FEATURES} - {"model"}
    assert tested | EXCLUDED == callbacks | inspect.signature(L.Trainer).parameters.keys()
    assert not tested & EXCLUDED
