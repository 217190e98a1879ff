"""A checkpoint that is saved on an exception resumes to the uninterrupted run."""

from datetime import timedelta

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from resume.processes import run_on_ranks, values_of
from resume.runs import Model, RunConfig, assert_tensors_close

from lit_seq.lightning_patches import exception_saves, model_state

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")


class CountingCallback(L.Callback):
    """Changes a weight and logs a value in `hook`, so that a lost or repeated call shows."""

    def __init__(self, hook, name, fail_step=None):
        self.hook, self.name, self.fail_step = hook, name, fail_step
        setattr(self, hook, self.count_call)

    def count_call(self, trainer, model):
        if trainer.global_step == self.fail_step:
            raise OSError("injected")
        if not trainer.sanity_checking:
            model.average += torch.rand(()) if self.name == "last" else 1
            if self.hook == "on_train_epoch_end":
                model.log(self.name, float(trainer.global_step))


def create_exception_checkpoint():
    return ModelCheckpoint("run", save_last=True, save_on_exception=True, every_n_train_steps=1000)


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_validation_end"])
@pytest.mark.parametrize("fail_step", [3, 6], ids=["first epoch", "last step"])
def test_resume_calls_only_failed_hook_and_later_ones(tmp_path, hook, fail_step):
    options = {"limit_train_batches": 3, "max_steps": 6}
    run = RunConfig(tmp_path, schedule="epoch:val_loss", trainer=options)

    def fit(fail_step=None, ckpt_path=None):
        callbacks = [CountingCallback(hook, "first"), CountingCallback(hook, "failing", fail_step)]
        trainer, model, data = run.create_components(
            *callbacks, CountingCallback(hook, "last"), create_exception_checkpoint()
        )
        trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
        return model.state_dict(), trainer.callback_metrics, trainer.optimizers[0].param_groups[0]["lr"]

    with pytest.raises(OSError, match="injected"):
        fit(fail_step=fail_step)
    assert_tensors_close(fit(ckpt_path="run/last.ckpt"), fit())


def fit_with_failing_rank(run, failing_rank):
    exception_saves._ARRIVAL_TIMEOUT = timedelta(seconds=0.2)

    def fail(trainer, *_):
        if (trainer.global_rank, trainer.global_step) == (failing_rank, 2):
            raise MemoryError

    callbacks = LambdaCallback(on_before_backward=fail), create_exception_checkpoint()
    trainer, model, data = run.create_components(*callbacks)
    trainer.fit(model, datamodule=data, ckpt_path="last")
    return model.events[0][2], model.state_dict()


@pytest.mark.parametrize("failing_rank", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_only_failed_rank_saves_without_waiting_for_other(tmp_path, failing_rank):
    run = RunConfig(tmp_path, world_size=2, trainer={"max_steps": 4})
    results = run_on_ranks(2, fit_with_failing_rank, run, failing_rank, timeout=60)
    assert results[failing_rank].error.endswith("MemoryError\n")
    first_step, weights = values_of(2, fit_with_failing_rank, run, None)[0]
    assert first_step == 2
    assert_tensors_close(weights, run.replace(name="uninterrupted").run_to_completion())


class BufferModel(Model):
    def training_step(self, batch, batch_idx):
        self.average += 1
        if batch_idx == 2 and not self.trainer.ckpt_path:
            self.trainer.save_checkpoint("inside.ckpt")
        return super().training_step(batch, batch_idx)


def test_save_inside_step_has_buffers_of_last_complete_step(tmp_path):
    def fit(ckpt_path):
        trainer, model, data = RunConfig(tmp_path, trainer={"max_steps": 4}).create_components(
            model=BufferModel
        )
        trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
        return model.state_dict()

    assert_tensors_close(fit(None), fit("inside.ckpt"))


@pytest.mark.parametrize(("saves_on_exception", "expected"), [(False, 3), (True, 2)])
def test_buffer_above_copy_budget_is_copied_only_for_exception_saves(
    tmp_path, monkeypatch, saves_on_exception, expected
):
    class QuantizedModel(BufferModel):
        def training_step(self, batch, batch_idx):
            self.codes += 1
            self.call_count += 1
            return super().training_step(batch, batch_idx)

    monkeypatch.setattr(model_state, "_MIN_COPY_BUDGET_BYTES", 0)
    callbacks = [create_exception_checkpoint()] if saves_on_exception else []
    run = RunConfig(tmp_path, trainer={"max_steps": 3})
    trainer, model, data = run.create_components(*callbacks, model=QuantizedModel)
    model.register_buffer("call_count", torch.zeros(()))
    model.register_buffer("codes", torch.zeros(100_000, dtype=torch.uint8))  # larger than the parameters
    trainer.fit(model, datamodule=data)
    saved = torch.load("inside.ckpt")["state_dict"]
    assert saved["codes"][0] == expected
    assert saved["call_count"] == 2  # a smaller buffer is always copied
