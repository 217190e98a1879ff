"""Ordinary uses of a Trainer under which Lightning alone would break a guarantee."""

import io
import os
import pickle
import re
import signal
import sys
import types
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    LambdaCallback,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from lightning.pytorch.utilities.exceptions import SIGTERMException
from resume.processes import values_of
from resume.runs import (
    EXAMPLE_COUNT,
    Model,
    RunConfig,
    assert_tensors_close,
    create_datamodule,
)
from resume.trainer_features import FeatureModel, UnfreezeBackbone
from torchmetrics import CatMetric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryPrecision, BinaryRecall

from lit_seq import SequenceDataModule
from lit_seq.augment import Transform

slow = pytest.mark.slow


def fit_model(run, *callbacks, model=Model, ckpt_path=None, **limits):
    trainer, model, data = run.replace(trainer=limits).create_components(*callbacks, model=model)
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
    return trainer, model


@pytest.fixture
def run(tmp_path):
    return RunConfig(tmp_path)


def test_max_steps_mid_epoch_saves_and_reports_partial_mean_without_ending_epoch(run):
    trainer, model = fit_model(run, ModelCheckpoint("run"), max_steps=3)
    assert [event[0] for event in model.events] == ["epoch_start", "batch", "batch", "batch"]
    assert Path(trainer.checkpoint_callback.best_model_path).name == "epoch=0-step=3.ckpt"
    assert trainer.callback_metrics["train_loss"] > 0


def test_checkpoint_saved_after_max_steps_has_running_means(run):
    fit_model(run, max_steps=3)[0].save_checkpoint("3.ckpt")
    resumed, expected = (fit_model(run, ckpt_path=path, max_epochs=1)[1] for path in ("3.ckpt", None))
    assert resumed.events[-1] == expected.events[-1]


def test_stopped_run_continues_only_if_should_stop_is_cleared(run):
    stop = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", trainer.global_step == 2)
    )
    fit_model(run, stop, run.create_checkpoint_callback(), max_steps=4)
    assert fit_model(run, ckpt_path=run.last_checkpoint, max_steps=4)[0].global_step == 2
    clear = LambdaCallback(on_load_checkpoint=lambda trainer, *_: setattr(trainer, "should_stop", False))
    assert fit_model(run, clear, ckpt_path=run.last_checkpoint, max_steps=4)[0].global_step == 4


def test_resume_after_last_step_runs_on_train_end(run):
    def fit_with_average(ckpt_path):
        callbacks = EMAWeightAveraging(decay=0.5), run.create_checkpoint_callback()
        return fit_model(run, *callbacks, ckpt_path=ckpt_path, max_epochs=1, limit_train_batches=3)[
            1
        ].state_dict()

    run = run.replace(save="epoch")
    expected, saved = fit_with_average(None), run.last_checkpoint.read_bytes()
    assert_tensors_close(fit_with_average(run.last_checkpoint), expected)
    assert run.last_checkpoint.read_bytes() == saved


class UnloggedMetricModel(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.row_count, self.indices, self.val_row_count = SumMetric(), CatMetric(), SumMetric()
        self.collection = MetricCollection({"precision": BinaryPrecision(), "recall": BinaryRecall()})

    def training_step(self, batch, batch_idx):
        self.row_count.update(len(batch["index"]))
        self.indices.update(batch["index"])
        self.collection.update(batch["index"] % 2, (batch["index"] < 15).long())
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.val_row_count.update(len(batch["index"]))
        self.log("val_rows", self.val_row_count)
        super().validation_step(batch, batch_idx)


def compute_unlogged_metrics(run, **limits):
    ckpt_path = run.last_checkpoint if run.last_checkpoint.exists() else None
    checkpoint = run.create_checkpoint_callback()
    trainer, model = fit_model(
        run, checkpoint, model=UnloggedMetricModel, ckpt_path=ckpt_path, val_check_interval=2, **limits
    )
    values = {name: float(value) for name, value in model.collection.compute().items()}
    values |= {"rows": model.row_count.compute(), "val_rows": trainer.callback_metrics["val_rows"]}
    return values, sorted(model.indices.compute().tolist())


@pytest.mark.parametrize(
    "world_sizes", [(1, 1), pytest.param((2, 1), marks=slow), pytest.param((1, 2), marks=slow)]
)
def test_unlogged_torchmetrics_cover_complete_epoch_after_resume(run, world_sizes):
    first, second = (run.replace(world_size=size, save="validation") for size in world_sizes)
    values_of(first.world_size, partial(compute_unlogged_metrics, max_steps=2), first)
    values, indices = values_of(second.world_size, partial(compute_unlogged_metrics, max_epochs=1), second)[0]
    assert values == pytest.approx(
        {"precision": 7 / 30, "recall": 7 / 15, "rows": EXAMPLE_COUNT, "val_rows": 11}
    )
    assert indices == list(range(EXAMPLE_COUNT))


def test_iterating_train_dataloader_in_hook_yields_complete_epoch_and_keeps_training(run):
    indices = []

    def read_epoch(trainer, model, batch, batch_idx):
        if batch_idx == 4:
            indices.extend(
                index for each in trainer.datamodule.train_dataloader() for index in each["index"].tolist()
            )

    model = fit_model(run, LambdaCallback(on_train_batch_start=read_epoch), max_epochs=1)[1]
    assert sorted(indices) == list(range(EXAMPLE_COUNT))
    assert model.events == fit_model(run, max_epochs=1)[1].events


@pytest.mark.parametrize("callbacks", [True, False])
def test_trainer_can_be_pickled_after_fit(run, callbacks):
    run = run.replace(data={"callbacks": callbacks})
    trainer, model = fit_model(run, max_steps=2)
    expected = trainer.validate(model, datamodule=trainer.datamodule, verbose=False)
    copy = pickle.loads(pickle.dumps(trainer))
    assert copy.validate(copy.lightning_module, datamodule=copy.datamodule, verbose=False) == expected


def test_unpickled_trainer_continues_its_epoch(run):
    trainer = pickle.loads(pickle.dumps(fit_model(run, max_steps=2)[0]))
    trainer.fit_loop.epoch_loop.max_steps = 4
    trainer.fit(trainer.lightning_module, datamodule=trainer.datamodule)
    assert trainer.lightning_module.events == fit_model(run, max_steps=4)[1].events


def fit_until_sigterm(run, ranks):
    def send_sigterm(trainer, *_):
        if trainer.global_step == 1 and trainer.global_rank in ranks:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SIGTERMException):
        fit_model(run, LambdaCallback(on_before_backward=send_sigterm), ModelCheckpoint("run"), max_epochs=1)


@pytest.mark.parametrize("ranks", [(0, 1), pytest.param((1,), marks=slow)])
def test_sigterm_saves_one_checkpoint_at_next_step_boundary(run, ranks):
    values_of(2, fit_until_sigterm, run.replace(world_size=2, accumulate_grad_batches=2), ranks, timeout=60)
    assert [path.name for path in Path("run").iterdir()] == ["last.ckpt"]
    assert torch.load("run/last.ckpt")["global_step"] == 2


def fit_with_finetuning(run):
    model = fit_model(run, UnfreezeBackbone(), model=lambda size, *_: FeatureModel(size), max_epochs=2)[1]
    return dict(model.named_parameters())


@slow
def test_unfrozen_parameters_stay_equal_on_all_ranks(run):
    assert_tensors_close(*values_of(2, fit_with_finetuning, run.replace(world_size=2)))


@pytest.mark.parametrize("is_file_object", [False, True])
def test_lightning_load_from_checkpoint_restores_vocabulary(run, is_file_object):
    trainer, _ = fit_model(run, max_steps=1)
    trainer.save_checkpoint("last.ckpt")
    source = io.BytesIO(Path("last.ckpt").read_bytes()) if is_file_object else "last.ckpt"
    data = SequenceDataModule.load_from_checkpoint(source, train=[{"text": "w7 w3"}])
    (batch,) = data.train_dataloader()
    assert batch["text"]["input_ids"].tolist() == [trainer.datamodule.vocab().encode(["w7", "w3"])]


def fit_in_spawned_ranks(run, strategy, *callbacks, ckpt_path=None):
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    return fit_model(
        run.replace(world_size=2), *callbacks, ckpt_path=ckpt_path, strategy=strategy, max_steps=4
    )[0]


def save_in_main_process(run, strategy):
    fit_in_spawned_ranks(run, strategy, ckpt_path="first.ckpt").save_checkpoint("second.ckpt")


@pytest.mark.parametrize("strategy", [pytest.param("ddp_spawn", marks=slow), "ddp_fork"])
def test_checkpoint_saved_in_main_process_has_vocabulary_and_resumes(run, strategy):
    trainer, _ = fit_model(run, max_steps=1)
    trainer.save_checkpoint("first.ckpt")
    # These words have other ids than in the checkpoint, which only the spawned processes load.
    records = [{"text": f"w{number} w{number} w0"} for number in range(30)] * 5
    run = run.replace(data={"train": records, "allow_changes": ["train"]})
    values_of(1, save_in_main_process, run, strategy)
    vocab = SequenceDataModule.from_checkpoint("second.ckpt").vocab()
    assert vocab.fingerprint == trainer.datamodule.vocab().fingerprint
    run = run.replace(accumulate_grad_batches=2)
    resumed, expected = (
        fit_model(run, ckpt_path=path, max_steps=6)[1] for path in ("second.ckpt", "first.ckpt")
    )
    assert resumed.events[0][2] == 4
    assert_tensors_close(resumed.state_dict(), expected.state_dict(), 1e-5)


def fail_in_spawned_ranks(run):
    def fail(trainer, *_):
        if trainer.global_step == 2:
            raise OSError("injected")

    callbacks = LambdaCallback(on_train_batch_start=fail), OnExceptionCheckpoint(".")
    with pytest.raises(Exception, match="injected"):
        fit_in_spawned_ranks(run, "ddp_fork", *callbacks)


def test_exception_in_spawned_ranks_saves_their_state(run):
    values_of(1, fail_in_spawned_ranks, run)
    progress = torch.load("on_exception.ckpt")["lit_seq"]["progress"]
    assert (progress["step"], list(progress["logged_metrics"])) == (2, [0, 1])


class Color(Enum):
    RED, BLUE = 1, 2


@dataclass(frozen=True, kw_only=True)
class CustomTransform(Transform):
    setting: object = None

    def apply(self, tokens, context):
        return tokens


@pytest.mark.parametrize(
    ("saved", "changed", "version_1_description"),
    [
        (Path("a"), Path("b"), "PosixPath"),
        (Color.RED, Color.BLUE, "Color"),
        (range(3), range(4), "range"),
        (partial(round, ndigits=1), partial(round, ndigits=2), "partial"),
        (re.compile("a"), re.compile("b"), "Pattern"),
        (torch.float16, torch.bfloat16, "dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_changed_transform_setting_is_named_unless_version_1_omitted_it(
    tmp_path, saved, changed, version_1_description
):
    def create_data(setting):
        return create_datamodule(tmp_path, augment=[CustomTransform(setting=setting)])

    state = create_data(saved).state_dict()
    create_data(saved).load_state_dict(state)
    with pytest.raises(ValueError, match=r"augment\.0\.setting\.value"):
        create_data(changed).load_state_dict(state)
    state["settings"]["augment"][0]["setting"] = version_1_description
    create_data(saved).load_state_dict(state | {"version": 1})
    with pytest.raises(ValueError, match=r"augment\.0\.setting"):
        create_data(b"another type").load_state_dict(state | {"version": 1})


@pytest.mark.parametrize(
    "file_name", ["mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt"]
)
def test_from_checkpoint_reads_deepspeed_layout(tmp_path, monkeypatch, file_name):
    data, path = create_datamodule(tmp_path), tmp_path / "last.ckpt" / "checkpoint" / file_name
    path.parent.mkdir(parents=True)
    with monkeypatch.context() as patch:
        module = types.ModuleType("deepspeed.loss_scaler")
        module.LossScaler = type("LossScaler", (), {"__module__": module.__name__})
        for name in ("deepspeed", module.__name__):
            patch.setitem(sys.modules, name, module)
        scaler = module.LossScaler()
        scaler.scale = 2.0
        torch.save({"module": {}, "optimizer": {"loss_scaler": scaler}, "lit_seq": data.state_dict()}, path)
    assert SequenceDataModule.from_checkpoint(path.parents[1]).vocab().fingerprint == data.vocab().fingerprint
