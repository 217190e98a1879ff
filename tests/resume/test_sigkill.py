"""SIGKILL and resume, in real processes, from the `last.ckpt` of a stock ModelCheckpoint."""

import itertools
import os
import random
import signal
import threading

import pytest
from resume.processes import run_on_ranks
from resume.runs import Model, RunConfig, assert_tensors_close, create_datamodule, fit_run

slow = pytest.mark.slow


def count_steps_per_epoch(run):
    loader = create_datamodule(run.directory).loader(
        "train", ranks=run.world_size, accumulation=run.accumulate_grad_batches
    )
    return len(loader) // run.accumulate_grad_batches


def assert_resumes_exactly(run, kill_points):
    uninterrupted = run.replace(name="uninterrupted")
    expected = uninterrupted.run_to_completion()
    for hook, step, save in kill_points:
        run.replace(save=save).run_until_killed(hook, step)
        assert run.last_checkpoint.exists()
    assert_tensors_close(run.run_to_completion(), expected)
    # Work after a checkpoint is repeated identically, and none is lost.
    for hook in ("batch", "validation", "epoch_start", "epoch_end"):
        assert set(map(str, run.read_events(hook))) == set(map(str, uninterrupted.read_events(hook)))


def list_kill_points(epoch_steps):
    """Return the hook, the step and the save trigger of each kill in a run of three epochs."""
    return [
        ("on_train_batch_start", 1, "step"),  # mid-epoch
        (
            "on_train_batch_end",
            epoch_steps,
            "step",
        ),  # on the last batch, and for the second time in this epoch
        (
            "on_validation_batch_end",
            epoch_steps,
            "step",
        ),  # in validation, so from the last batch's checkpoint
        ("on_train_epoch_end", epoch_steps, "validation"),  # after validation
        ("on_train_batch_start", epoch_steps + 1, "epoch"),  # from the epoch's end
        ("on_train_epoch_start", 2 * epoch_steps, "epoch"),
    ]


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=slow), pytest.param(3, marks=slow)])
def test_run_killed_six_times_ends_with_same_weights(tmp_path, world_size):
    run = RunConfig(
        tmp_path,
        world_size=world_size,
        accumulate_grad_batches=2,
        schedule="epoch:val_loss",
        trainer={"max_epochs": 3},
    )
    assert_resumes_exactly(run, list_kill_points(count_steps_per_epoch(run)))


@slow
@pytest.mark.parametrize(
    ("world_size", "accumulate_grad_batches", "limit", "schedule"),
    list(
        itertools.product(
            [1, 2, 3], [1, 2], ["max_epochs", "max_steps"], ["one_cycle", "epoch:val_loss", "stop"]
        )
    ),
)
def test_kills_resume_exactly_for_each_limit_and_schedule(
    tmp_path, world_size, accumulate_grad_batches, limit, schedule
):
    run = RunConfig(tmp_path, world_size=world_size, accumulate_grad_batches=accumulate_grad_batches)
    epoch_steps = count_steps_per_epoch(run)
    run = run.replace(trainer={limit: 4 if limit == "max_epochs" else 4 * epoch_steps - 1})
    run = run.replace(patience=2) if schedule == "stop" else run.replace(schedule=schedule)
    last_step = 3 * epoch_steps if schedule == "stop" else 4 * epoch_steps - (limit == "max_steps")
    last_hook = "on_train_batch_end" if last_step % epoch_steps else "on_train_epoch_end"
    assert_resumes_exactly(
        run,
        [
            *list_kill_points(epoch_steps),
            (last_hook, last_step, "step"),
            ("on_train_end", last_step, "epoch"),
        ],
    )


@slow
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_kills_around_mid_epoch_validation_resume_exactly(tmp_path, world_size):
    trainer = {"max_steps": 8, "val_check_interval": 2}
    run = RunConfig(tmp_path, world_size=world_size, schedule="step:val_loss", trainer=trainer)
    kill_points = [("on_validation_batch_end", 2, "step"), ("on_train_batch_start", 2, "validation")]
    assert_resumes_exactly(
        run, [*kill_points, ("on_train_batch_end", 4, "step"), ("on_train_end", 8, "step")]
    )


@pytest.mark.parametrize("world_size", [pytest.param(2, marks=slow), 3])
def test_rng_state_of_each_rank_resumes_without_seeding(tmp_path, world_size):
    """On three ranks, the weights also depend on the layout of DDP's buckets in the first resumed step."""
    run = RunConfig(tmp_path, world_size=world_size, data={"callbacks": {"seeding": False}})
    assert_resumes_exactly(run, [("on_train_batch_end", 3, "step")])


class RandomKillModel(Model):
    """Rank 0 is killed at a random time, such as during a save or an all-reduce."""

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_rank == 0 and sum(event[0] == "batch" for event in self.events) == 3:
            delay = random.Random(self.global_step).uniform(0, 0.1)
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()


@slow
@pytest.mark.parametrize("world_size", [1, 3])
def test_kills_at_random_times_resume_exactly(tmp_path, world_size):
    run = RunConfig(
        tmp_path,
        world_size=world_size,
        accumulate_grad_batches=2,
        schedule="epoch:val_loss",
        trainer={"max_steps": 150},
    )
    for _ in range(8):
        assert run_on_ranks(world_size, fit_run, run, RandomKillModel)[0].killed
    assert_tensors_close(run.run_to_completion(), run.replace(name="uninterrupted").run_to_completion())
