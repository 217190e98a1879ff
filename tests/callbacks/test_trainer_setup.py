"""What the DataModule installs on a stock Trainer, what it rejects, and what keeps working."""

import copy
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
    TQDMProgressBar,
)
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel
from lightning.pytorch.plugins import TorchCheckpointIO
from resume.runs import (
    EXAMPLE_COUNT,
    QUIET_OPTIONS,
    ManualOptimizationModel,
    Model,
    RunConfig,
    assert_tensors_close,
    create_datamodule,
)
from torch.utils.data import DataLoader

from lit_seq.callbacks import AtomicCheckpointIO, DataMonitor, RNGCheckpoint, Seeding

DEFAULTS = (Seeding, RNGCheckpoint, DataMonitor)


def fit_run(run, *callbacks, model=Model, **options):
    trainer, model, data = run.create_components(*callbacks, model=model)
    trainer.fit(model, datamodule=data, **options)
    return trainer, model, data


def get_batch_indices(model):
    return [event[3] for event in model.events if event[0] == "batch"]


def count_defaults(trainer):
    return [sum(isinstance(callback, subclass) for callback in trainer.callbacks) for subclass in DEFAULTS]


@pytest.fixture
def run(tmp_path):
    return RunConfig(tmp_path, trainer={"max_steps": 2})


def test_each_default_is_installed_once(run):
    trainer, model, data = fit_run(run)
    trainer.validate(model, datamodule=data, verbose=False)
    assert count_defaults(trainer) == [1, 1, 1]
    assert isinstance(trainer.strategy.checkpoint_io, AtomicCheckpointIO)


def test_user_instances_replace_defaults(run):
    writer = type("CustomIO", (TorchCheckpointIO,), {})()
    trainer, *_ = fit_run(run.replace(trainer={"max_steps": 1, "plugins": [writer]}), seeding := Seeding(1))
    assert count_defaults(trainer) == [1, 1, 1]
    assert seeding in trainer.callbacks
    assert trainer.strategy.checkpoint_io is writer


@pytest.mark.parametrize(("callbacks", "expected"), [(False, [0, 0, 0]), ({"monitor": False}, [1, 1, 0])])
def test_disabled_defaults_are_not_installed_and_batches_are_unchanged(run, callbacks, expected):
    run = run.replace(trainer={"max_epochs": 2})
    trainer, model, _ = fit_run(run.replace(data={"callbacks": callbacks}))
    assert count_defaults(trainer) == expected
    assert get_batch_indices(model) == get_batch_indices(fit_run(run)[1])


def test_invalid_callbacks_argument_raises(tmp_path):
    with pytest.raises(ValueError, match=r"must have only the keys seeding, .* got moniter"):
        create_datamodule(tmp_path, callbacks={"moniter": False})
    with pytest.raises(TypeError, match="Pass callback objects to the Trainer"):
        create_datamodule(tmp_path, callbacks=[Seeding()])


def test_settings_that_break_a_guarantee_raise(run):
    with pytest.raises(ValueError, match="`accumulate_grad_batches` must be 1 with a GradientAcc"):
        fit_run(run.replace(accumulate_grad_batches=2), GradientAccumulationScheduler({1: 2}))


def test_wrapped_loader_trains_but_raises_on_mid_epoch_resume(run):
    def fit_wrapped(steps, **options):
        trainer, model, data = run.replace(trainer={"max_steps": steps}).create_components(
            run.create_checkpoint_callback()
        )
        data.train_dataloader = lambda: DataLoader(list(data.loader("train").batches(0)), batch_size=None)
        trainer.fit(model, datamodule=data, **options)

    fit_wrapped(2)
    with pytest.raises(ValueError, match="only the DataModule's training loader"):
        fit_wrapped(4, ckpt_path=run.last_checkpoint)


def test_pytorch_lightning_trainer_raises_with_correct_import(tmp_path):
    pl = pytest.importorskip("pytorch_lightning")
    with pytest.raises(TypeError, match=r"import lightning\.pytorch as pl"):
        pl.Trainer(**QUIET_OPTIONS).fit(pl.LightningModule(), datamodule=create_datamodule(tmp_path))


def test_val_dataloader_warning_is_suppressed_only_without_val_split(run, recwarn):
    model = type("NoValidationModel", (Model,), {"validation_step": None})
    *_, data = fit_run(run.replace(data={"val": None}), model=model)
    assert not [warning for warning in recwarn if "val_dataloader" in str(warning.message)]
    assert data.val_dataloader() == []
    with pytest.warns(UserWarning, match="You passed in a `val_dataloader`"):
        fit_run(run, model=model)


@pytest.mark.filterwarnings("error:Total length of", "error:.*val_dataloader")
def test_model_with_validation_step_trains_without_val_split_and_without_warning(run):
    trainer, model, _ = fit_run(run.replace(data={"val": None}))
    assert "batch" in (hooks := {event[0] for event in model.events})
    assert ("validation" in hooks, trainer.val_dataloaders) == (False, [])
    assert pickle.loads(pickle.dumps(trainer)).global_step == 2


def test_stock_lightning_warns_about_empty_val_dataloader():
    """The reason for `suppress_val_loader_warning`."""
    model, data = BoringModel(), type("NoValidation", (BoringDataModule,), {"val_dataloader": lambda _: []})()
    model.validation_step = None
    with pytest.warns(UserWarning, match="You passed in a `val_dataloader`"):
        L.Trainer(max_steps=1, **QUIET_OPTIONS).fit(model, datamodule=data)


def test_weights_only_checkpoint_skips_callback_hook_but_has_data_state(run):
    """The reason for patching `dump_checkpoint`."""
    callback = LambdaCallback(on_save_checkpoint=lambda *arguments: arguments[-1].update(public_hook=True))
    trainer, *_ = fit_run(run, callback)
    for weights_only in (False, True):
        trainer.save_checkpoint(run.last_checkpoint, weights_only=weights_only)
        checkpoint = torch.load(run.last_checkpoint, weights_only=True)
        assert ("lit_seq" in checkpoint, "public_hook" in checkpoint) == (True, not weights_only)


def test_callbacks_false_keeps_stock_loops_and_still_checks_data_state(run):
    run = run.replace(data={"callbacks": False})
    trainer, model, data = fit_run(run, run.create_checkpoint_callback())
    stock = L.Trainer(**QUIET_OPTIONS)
    assert type(trainer.fit_loop) is type(stock.fit_loop)
    assert type(trainer.fit_loop.epoch_loop) is type(stock.fit_loop.epoch_loop)
    assert type(trainer.strategy.checkpoint_io) is TorchCheckpointIO
    assert [type(callback) for callback in trainer.callbacks] == [ModelCheckpoint]

    (run.directory / "train.txt").write_text("other words\n")
    with pytest.raises(ValueError, match=r"allow_changes=\['train'\]"):
        fit_run(run, ckpt_path=run.last_checkpoint)
    other = create_datamodule(run.directory, callbacks=False)
    stock.validate(model, datamodule=other, ckpt_path=run.last_checkpoint, verbose=False)
    assert other.vocab().fingerprint == data.vocab().fingerprint


def test_overridden_setup_keeps_defaults(run):
    trainer, model, data = run.create_components()
    data.setup = data.prepare_data = lambda stage=None: None
    trainer.fit(model, datamodule=data)
    assert count_defaults(trainer) == [1, 1, 1]


def test_second_fit_resumes_where_max_steps_stopped(run):
    trainer, model, data = fit_run(run)
    trainer.fit_loop.epoch_loop.max_steps = 5
    trainer.fit(model, datamodule=data)
    assert get_batch_indices(model) == get_batch_indices(fit_run(run.replace(trainer={"max_steps": 5}))[1])


def test_run_stopped_by_max_steps_resumes_under_max_epochs(run):
    trainer, *_ = fit_run(run)
    trainer.save_checkpoint(run.last_checkpoint)
    longer = run.replace(trainer={"max_epochs": 2})
    assert_tensors_close(
        fit_run(longer, ckpt_path=run.last_checkpoint)[1].state_dict(), fit_run(longer)[1].state_dict()
    )


def test_stop_during_accumulation_is_deferred_to_step_end(run):
    class RequestStop(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True

    trainer, model, _ = fit_run(run.replace(accumulate_grad_batches=3), RequestStop())
    assert (trainer.global_step, len(get_batch_indices(model))) == (1, 3)


def test_resume_does_not_save_during_accumulation(run):
    run = run.replace(accumulate_grad_batches=2)
    fit_run(run.replace(trainer={"max_steps": 1}), run.create_checkpoint_callback())
    saved_steps = []

    class RecordingCheckpoint(ModelCheckpoint):
        def on_save_checkpoint(self, trainer, model, checkpoint):
            saved_steps.append(trainer.global_step)

    fit_run(
        run,
        RecordingCheckpoint(run.last_checkpoint.parent, every_n_train_steps=1),
        ckpt_path=run.last_checkpoint,
    )
    assert saved_steps == [2]


def test_checkpoint_saved_during_update_warns_on_resume(run):
    class SaveDuringUpdateModel(Model):
        def on_before_optimizer_step(self, optimizer):
            self.trainer.save_checkpoint(run.last_checkpoint)

    fit_run(run, model=SaveDuringUpdateModel)
    with pytest.warns(UserWarning, match="while the optimizer was updating"):
        fit_run(run, ckpt_path=run.last_checkpoint)


def test_resume_skips_sanity_check(run):
    checks = []
    counter = LambdaCallback(on_sanity_check_start=lambda *_: checks.append(1))
    run = run.replace(save="epoch", trainer={"max_epochs": 1, "limit_train_batches": 2})
    fit_run(run, counter, run.create_checkpoint_callback())
    fit_run(
        run.replace(trainer={"max_epochs": 2, "limit_train_batches": 2}),
        counter,
        ckpt_path=run.last_checkpoint,
    )
    assert checks == [1]


def test_resumed_progress_bar_has_total(run):
    fit_run(run, run.create_checkpoint_callback())
    bar = TQDMProgressBar()
    trainer, *_ = fit_run(
        run.replace(trainer={"max_epochs": 1, "enable_progress_bar": True}),
        bar,
        ckpt_path=run.last_checkpoint,
    )
    assert bar.train_progress_bar.total == trainer.num_training_batches


def test_overfit_batches_repeats_same_batches(run):
    indices = get_batch_indices(fit_run(run.replace(trainer={"max_epochs": 2, "overfit_batches": 2}))[1])
    assert indices[:2] == indices[2:]


def test_epoch_skipped_by_model_is_followed_by_complete_epoch(run):
    class SkipEpochModel(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if (self.current_epoch, batch_idx) == (0, 3) else None

    run = run.replace(accumulate_grad_batches=2, save="epoch", trainer={"max_epochs": 1})
    fit_run(run, run.create_checkpoint_callback(), model=SkipEpochModel)
    _, model, _ = fit_run(
        run.replace(trainer={"max_epochs": 2}), model=SkipEpochModel, ckpt_path=run.last_checkpoint
    )
    assert sorted(index for row in get_batch_indices(model) for index in row) == list(range(EXAMPLE_COUNT))


def test_manual_optimization_resumes_exactly(run):
    longer = run.replace(trainer={"max_epochs": 2})
    fit_run(run, run.create_checkpoint_callback(), model=ManualOptimizationModel)
    assert_tensors_close(
        fit_run(longer, model=ManualOptimizationModel, ckpt_path=run.last_checkpoint)[1].state_dict(),
        fit_run(longer)[1].state_dict(),
    )


def test_patched_trainer_fits_other_datamodule(run):
    trainer, *_ = fit_run(run)
    trainer.fit_loop.epoch_loop.max_steps = 5
    trainer.fit(BoringModel(), datamodule=BoringDataModule())
    assert trainer.global_step == 5
    trainer.save_checkpoint(run.last_checkpoint)
    assert "lit_seq" not in torch.load(run.last_checkpoint, weights_only=True)


def test_datamodule_can_be_iterated_and_copied_after_fit(run):
    _, _, data = fit_run(run.replace(trainer={"max_epochs": 1}))
    for datamodule in (data, copy.deepcopy(data), pickle.loads(pickle.dumps(data))):
        assert sum(batch["meta"]["examples"] for batch in datamodule.train_dataloader()) == EXAMPLE_COUNT


@pytest.mark.parametrize("limit", [{"max_steps": 2}, {"max_epochs": 1, "limit_train_batches": 2}])
def test_stop_reason_is_logged_once(run, monkeypatch, limit):
    messages = []
    monkeypatch.setattr("lightning.pytorch.loops.fit_loop.rank_zero_info", messages.append)
    fit_run(run.replace(trainer=limit))
    assert len(messages) == 1


def test_epoch_ended_by_stop_iteration_is_not_repeated_on_resume(run):
    class StopIterationModel(Model):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                raise StopIteration

    run = run.replace(save="epoch", trainer={"max_epochs": 1})
    fit_run(run, run.create_checkpoint_callback(), model=StopIterationModel)
    _, model, _ = fit_run(
        run.replace(trainer={"max_epochs": 2}), model=StopIterationModel, ckpt_path=run.last_checkpoint
    )
    assert [event[1] for event in model.events if event[0] == "batch"] == [1, 1]
