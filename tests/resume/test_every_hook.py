"""A resume from any hook has the hooks, batches, metrics and weights of the uninterrupted run."""

import pytest
import torch
from lightning.pytorch.callbacks import Checkpoint
from resume.runs import RunConfig, assert_tensors_close

HOOKS = [
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_batch_start",
    "on_validation_end",
    "on_train_epoch_end",
]


class SaveAtEveryHook(Checkpoint):
    """Saves at each hook, and records how many of the model's events precede the resume point."""

    def __init__(self, directory):
        self.directory, self.saved, self.first_by_situation = directory, [], {}
        for hook in HOOKS:
            setattr(
                self,
                hook,
                lambda trainer, model, *arguments, hook=hook: self.save_checkpoint(
                    trainer, model, hook, arguments
                ),
            )

    def save_checkpoint(self, trainer, model, hook, arguments):
        if trainer.sanity_checking or (hook == "on_validation_batch_start" and arguments[1] != 1):
            return
        event_count = len(model.events)
        if hook == "on_train_batch_start":
            event_count -= arguments[1] % trainer.accumulate_grad_batches  # an incomplete step is repeated
        path = self.directory / f"{len(self.saved)}-{hook}.ckpt"
        trainer.save_checkpoint(path, weights_only=False)
        self.saved.append((path, event_count))
        situation = hook, trainer.is_last_batch, event_count < len(model.events), trainer.should_stop
        self.first_by_situation.setdefault(situation, self.saved[-1])


SHORT_RUN = {"limit_train_batches": 3, "max_epochs": 2}
CASES = {
    "plateau each epoch": {"schedule": "epoch:val_loss", "trainer": SHORT_RUN | {"max_epochs": 3}},
    "plateau each step, max_steps": {
        "schedule": "step:val_loss",
        "trainer": {"limit_train_batches": 3, "val_check_interval": 2, "max_steps": 5},
    },
    "plateau on a training mean": {"schedule": "epoch:train_loss", "trainer": SHORT_RUN},
    "validation due inside a step": {
        "accumulate_grad_batches": 2,
        "patience": 3,
        "trainer": {"limit_train_batches": 6, "val_check_interval": 3, "max_epochs": 4},
    },
    "early stopping at an epoch's end": {"patience": 1, "trainer": SHORT_RUN | {"max_epochs": 5}},
    "one cycle, complete epochs": {"schedule": "one_cycle", "accumulate_grad_batches": 4},
    "no validation": {"schedule": "each_epoch", "trainer": SHORT_RUN | {"limit_val_batches": 0}},
    "validation across epochs": {
        "trainer": {
            "limit_train_batches": 3,
            "val_check_interval": 2,
            "check_val_every_n_epoch": None,
            "max_steps": 6,
        }
    },
    "saved generators, not seeding": {
        "data": {"callbacks": {"seeding": False}},
        "accumulate_grad_batches": 2,
        "trainer": SHORT_RUN,
    },
    "reloaded loaders": {"trainer": SHORT_RUN | {"reload_dataloaders_every_n_epochs": 1}},
}


@pytest.mark.parametrize("calls", ["distinct", pytest.param("all", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_resume_from_each_hook_matches_uninterrupted_run(tmp_path, case, calls):
    run, checkpoint_callback = RunConfig(tmp_path, **CASES[case]), SaveAtEveryHook(tmp_path)
    trainer, uninterrupted, data = run.create_components(checkpoint_callback)
    trainer.fit(uninterrupted, datamodule=data)
    learning_rates = [group["lr"] for group in trainer.optimizers[0].param_groups]
    assert len(checkpoint_callback.saved) > 12

    saved = checkpoint_callback.saved
    distinct = dict([*checkpoint_callback.first_by_situation.values(), *saved[-2:]])
    for path, event_count in saved if calls == "all" else distinct.items():
        trainer, model, data = run.create_components()
        torch.seed()
        trainer.fit(model, datamodule=data, ckpt_path=path, weights_only=True)
        assert model.events == uninterrupted.events[event_count:], path.name
        assert_tensors_close(model.state_dict(), uninterrupted.state_dict())
        assert [group["lr"] for group in trainer.optimizers[0].param_groups] == learning_rates, path.name
