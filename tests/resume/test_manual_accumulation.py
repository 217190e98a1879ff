"""Gradients that a model accumulates under manual optimization are part of a checkpoint."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from resume.processes import values_of
from resume.runs import Model, RunConfig, assert_tensors_close

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")
OPTIONS = {"max_epochs": 2, "limit_train_batches": 5, "limit_val_batches": 0}


class AccumulatingModel(Model):
    """The output layer steps after each batch, and the others after every third, also across epochs."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer, period in zip(self.optimizers(), (1, 3), strict=True):
            if (5 * self.current_epoch + batch_idx + 1) % period == 0:
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        groups = self.out.parameters(), [*self.embed.parameters(), *self.mix.parameters()]
        return [torch.optim.SGD(group, lr=0.2) for group in groups]


class UnsynchronizedModel(Model):
    """The ranks reduce their gradients only in every third batch."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        is_last = batch_idx % 3 == 2
        with self.optimizers().toggle_model(sync_grad=is_last):
            self.manual_backward(super().training_step(batch, batch_idx))
        if is_last:
            self.optimizers().step()
            self.optimizers().zero_grad()


class StaleGradientModel(Model):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


def fit(run, model, callback=None, ckpt_path=None):
    trainer, model, data = run.create_components(callback or LambdaCallback(), model=model)
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path, weights_only=True)
    return model.state_dict()


def fit_and_resume(run, model):
    """Return the weights of a run that saves before each batch, and of a resume from each checkpoint."""
    paths = []

    def save_checkpoint(trainer, *_):
        paths.append(run.directory / f"{len(paths)}.ckpt")
        trainer.save_checkpoint(paths[-1])

    expected = fit(run, model, LambdaCallback(on_train_batch_start=save_checkpoint))
    return expected, [fit(run, model, ckpt_path=path) for path in paths[1:7]]


@pytest.mark.parametrize(
    ("world_size", "model"),
    [
        (1, AccumulatingModel),
        (2, UnsynchronizedModel),
        pytest.param(3, AccumulatingModel, marks=pytest.mark.slow),
    ],
)
def test_resume_between_optimizer_steps_is_exact(tmp_path, world_size, model):
    run = RunConfig(tmp_path, world_size=world_size, trainer=OPTIONS)
    expected, resumed = values_of(world_size, fit_and_resume, run, model)[0]
    assert_tensors_close(resumed, [expected] * 6)


def test_exception_after_backward_saves_the_gradients_of_earlier_batches(tmp_path):
    def fail(trainer, _):
        if trainer.fit_loop.epoch_loop.batch_idx == 1:
            raise OSError("injected")

    run, checkpoint = RunConfig(tmp_path, trainer=OPTIONS), ModelCheckpoint("run", save_on_exception=True)
    callback = LambdaCallback(on_after_backward=fail)
    trainer, model, data = run.create_components(callback, checkpoint, model=AccumulatingModel)
    with pytest.raises(OSError, match="injected"):
        trainer.fit(model, datamodule=data)
    (path,) = tmp_path.glob("run/*.ckpt")
    assert_tensors_close(fit(run, AccumulatingModel, ckpt_path=path), fit(run, AccumulatingModel))


def test_applied_gradients_are_not_saved(tmp_path):
    run = RunConfig(tmp_path, trainer=OPTIONS)
    callback = LambdaCallback(on_train_end=lambda trainer, _: trainer.save_checkpoint("last.ckpt"))
    fit(run, StaleGradientModel, callback)
    assert torch.load("last.ckpt")["lit_seq"]["progress"]["pending_gradients"] == {0: {}}


def test_second_fit_keeps_the_gradients_of_the_first(tmp_path):
    run = RunConfig(tmp_path, trainer=OPTIONS)
    trainer, model, data = run.create_components(LambdaCallback(), model=AccumulatingModel)
    for max_steps in (2, -1):  # the first stop is after two of three batches
        trainer.fit_loop.epoch_loop.max_steps = max_steps
        trainer.fit(model, datamodule=data)
    assert_tensors_close(model.state_dict(), fit(run, AccumulatingModel))


def get_gradients(model):
    return {name: each.grad.clone() for name, each in model.named_parameters()}


def save_unreduced_gradients(run):
    """Save a checkpoint before the third batch, and return this rank's gradients at that point."""
    gradients = {}

    def save_checkpoint(trainer, model, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (0, 2):
            gradients.update(get_gradients(model))
            trainer.save_checkpoint(run.directory / "a.ckpt")

    fit(run, UnsynchronizedModel, LambdaCallback(on_train_batch_start=save_checkpoint))
    return gradients


def test_another_world_size_gets_the_mean_of_unreduced_gradients(tmp_path):
    first, second = values_of(2, save_unreduced_gradients, RunConfig(tmp_path, world_size=2, trainer=OPTIONS))
    assert not torch.equal(first["out.weight"], second["out.weight"])
    seen = []
    callback = LambdaCallback(
        on_train_batch_start=lambda _, model, *__: seen or seen.append(get_gradients(model))
    )
    fit(RunConfig(tmp_path, trainer=OPTIONS), UnsynchronizedModel, callback, tmp_path / "a.ckpt")
    assert_tensors_close(seen[0], {name: (first[name] + second[name]) / 2 for name in first})
