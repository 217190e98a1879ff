import re
import signal
from pathlib import Path

import pytest
import torch
from resume.processes import run_forked_module

SIGKILL_STATUS = -signal.SIGKILL
COMMAND = ["-m", "lit_seq"]
LOG_EVERY_STEP = "trainer.log_every_n_steps=1"


@pytest.fixture
def job_arguments(train_arguments, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    steps = ["trainer.max_steps=14", "checkpoint.every_n_train_steps=4", "trainer.val_check_interval=6"]
    return [*train_arguments, "data.val=0.1", *steps, "+callbacks.kill._target_=fault_injection.KillCallback"]


def load_last_checkpoints(root_dir="runs"):
    return [torch.load(path, weights_only=True) for path in sorted(Path(root_dir).rglob("last.ckpt"))]


def read_start_steps(root_dir="runs"):
    """Return the first logged step of each launch of a job."""
    tables = [path.read_text().splitlines() for path in sorted(Path(root_dir).rglob("metrics.csv"))]
    return [int(rows[1].split(",")[rows[0].split(",").index("step")]) for rows in tables]


def assert_weights_match_uninterrupted_run(**tolerance):
    (resumed,), (uninterrupted,) = load_last_checkpoints(), load_last_checkpoints("uninterrupted")
    assert resumed["global_step"] == uninterrupted["global_step"] == 14
    torch.testing.assert_close(
        resumed["state_dict"], uninterrupted["state_dict"], **{"rtol": 0, "atol": 0} | tolerance
    )


def test_kill_during_save_resumes_from_previous_checkpoint(run_cli, job_arguments):
    status, output = run_forked_module("lit_seq", job_arguments, {"KILL_WHILE_SAVING": "8"})
    assert status == SIGKILL_STATUS, output
    assert [path.stat().st_size for path in Path("runs").rglob("*.partial")] == [20_000]
    assert load_last_checkpoints()[0]["global_step"] == 4
    run_cli(*job_arguments, LOG_EVERY_STEP)
    assert not list(Path("runs").rglob("*.partial"))
    assert read_start_steps()[-1] == 4
    run_cli(*job_arguments, "root_dir=uninterrupted")
    assert_weights_match_uninterrupted_run()


def test_job_killed_on_two_ranks_resumes_on_one(run_python, run_cli, job_arguments):
    run_python(
        *COMMAND, *job_arguments, "trainer.devices=2", expected_status=SIGKILL_STATUS, KILL_AT_STEP="10"
    )
    assert load_last_checkpoints()[0]["lit_seq"]["progress"]["world_size"] == 2
    run_cli(*job_arguments, "trainer.accumulate_grad_batches=2", LOG_EVERY_STEP)
    assert read_start_steps()[-1] == 8
    run_cli(*job_arguments, "trainer.accumulate_grad_batches=2", "root_dir=uninterrupted")
    assert_weights_match_uninterrupted_run(atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2, 3])
def test_job_killed_twice_ends_with_identical_weights(run_python, job_arguments, devices):
    job_arguments = [*COMMAND, *job_arguments, f"trainer.devices={devices}", LOG_EVERY_STEP]
    run_python(*job_arguments, expected_status=SIGKILL_STATUS, KILL_AT_STEP="6")
    run_python(*job_arguments, expected_status=SIGKILL_STATUS, KILL_WHILE_SAVING="12")
    run_python(*job_arguments)
    assert read_start_steps()[-1] == 8
    run_python(*job_arguments, "root_dir=uninterrupted")
    assert_weights_match_uninterrupted_run()


def test_higher_max_steps_extends_finished_run_exactly(run_cli, job_arguments):
    for steps in (7, 7, 14):
        run_cli(*job_arguments, f"trainer.max_steps={steps}", LOG_EVERY_STEP)
    assert read_start_steps()[-1] == 7
    run_cli(*job_arguments, "root_dir=uninterrupted")
    assert_weights_match_uninterrupted_run()


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "model.learning_rate=0.01",
        "data.augment.mask.ratio=0.3",
        "trainer.gradient_clip_val=0.01",
        "augment=[mask,word_dropout]",
    ],
)
def test_changed_setting_starts_new_run(run_cli, train_arguments, change):
    job_arguments = [*train_arguments, "trainer.max_steps=2", "augment=[word_dropout,mask]"]
    run_cli(*job_arguments)
    run_cli(*job_arguments, change, LOG_EVERY_STEP, "trainer.max_steps=3")
    assert sorted(checkpoint["global_step"] for checkpoint in load_last_checkpoints()) == [2, 3]


def test_seed_determines_weights(run_cli, train_arguments):
    for index, seed in enumerate([1, 1, 2]):
        run_cli(*train_arguments, "trainer.max_steps=2", f"seed={seed}", f"run_dir=runs/{index}")
    first, same_seed, other_seed = (checkpoint["state_dict"] for checkpoint in load_last_checkpoints())
    assert all(torch.equal(first[name], same_seed[name]) for name in first)
    assert not any(torch.equal(first[name], other_seed[name]) for name in first)
    assert [checkpoint["lit_seq"]["settings"]["seed"] for checkpoint in load_last_checkpoints()] == [1, 1, 2]


def test_explicit_run_dir_rejects_other_settings_but_accepts_moved_files(
    run_cli, get_cli_error, train_arguments
):
    job_arguments = [*train_arguments, "run_dir=runs/explicit", LOG_EVERY_STEP]
    run_cli(*job_arguments, "trainer.max_steps=2")
    message = get_cli_error(*job_arguments, "model.dropout=0.2")
    assert "model.dropout was 0.1 and is 0.2" in message
    assert "resume=runs/explicit/checkpoints/last.ckpt" in message
    resume_override = message.split()[-1].removesuffix(".")
    assert "seed" in get_cli_error(*job_arguments, "seed=1")
    assert "`heads` must be 2 as in the checkpoint, got 4" in get_cli_error(
        *job_arguments, "model.heads=4", resume_override
    )
    Path("corpus.txt").rename("moved.txt")
    run_cli(*job_arguments, "data.train=moved.txt", "trainer.max_steps=3")
    run_cli(
        *job_arguments, "data.train=moved.txt", "trainer.max_steps=4", "model.dropout=0.2", resume_override
    )
    run_cli(*job_arguments, "data.train=moved.txt", "trainer.max_steps=1", "resume=null")
    assert read_start_steps() == [0, 2, 3, 0]


def test_edited_corpus_is_rejected_without_allow_changes(run_cli, get_cli_error, train_arguments):
    run_cli(*train_arguments, "trainer.max_steps=2")
    Path("corpus.txt").write_text("w1 w2 w3\n")
    assert re.search("allow_changes.*resume=null", get_cli_error(*train_arguments), re.DOTALL)
    run_cli(*train_arguments, "trainer.max_steps=3", "data.allow_changes=[train]")
    (checkpoint,) = load_last_checkpoints()
    assert (checkpoint["global_step"], checkpoint["hyper_parameters"]["task"]["inputs"]) == (3, 23)


def test_sweep_jobs_resume_only_their_own_checkpoints(run_cli, train_arguments):
    sweep = [*train_arguments, "--multirun", "trainer.accumulate_grad_batches=1,1,2", LOG_EVERY_STEP]
    run_cli(*sweep, "trainer.max_steps=2")
    run_cli(*sweep, "trainer.max_steps=3", "trainer.enable_model_summary=false")
    assert read_start_steps() == [0, 2] * 3


@pytest.mark.slow
def test_sweep_over_devices_runs_each_world_size(run_python, train_arguments):
    sweep = ["-m", "trainer.devices=2,1", "trainer.max_steps=2", "run_dir=runs/sweep", LOG_EVERY_STEP]
    run_python(*COMMAND, *train_arguments, *sweep)
    assert read_start_steps() == [0, 0]
    assert sorted(
        checkpoint["lit_seq"]["progress"]["world_size"] for checkpoint in load_last_checkpoints()
    ) == [1, 2]


@pytest.mark.slow
def test_killed_sweep_on_two_ranks_resumes_each_job(run_python, job_arguments):
    sweep = [*COMMAND, *job_arguments, "--multirun", "trainer.devices=2", "seed=1,2", LOG_EVERY_STEP]
    run_python(*sweep, expected_status=SIGKILL_STATUS, KILL_AT_STEP="6")
    run_python(*sweep)
    run_python(*sweep, "root_dir=uninterrupted")
    for resumed, uninterrupted in zip(
        load_last_checkpoints(), load_last_checkpoints("uninterrupted"), strict=True
    ):
        torch.testing.assert_close(resumed["state_dict"], uninterrupted["state_dict"], rtol=0, atol=0)
    seeds = [checkpoint["lit_seq"]["settings"]["seed"] for checkpoint in load_last_checkpoints()]
    assert sorted(seeds) == [1, 2]


@pytest.mark.parametrize("sweep", [[], ["--multirun", "seed=1,2"]], ids=["single", "sweep"])
def test_run_resumes_after_each_of_two_upgrades(run_cli, train_arguments, sweep):
    job_arguments = [*train_arguments, *sweep, LOG_EVERY_STEP]
    run_cli(*job_arguments, "trainer.max_steps=2")
    for path in Path("runs").glob("*/initial_settings.json"):
        path.unlink()  # release 0.1 did not write this file
    job_arguments += ["+data.batching.by_length=true"]
    run_cli(*job_arguments, "trainer.max_steps=3")
    job_arguments += [
        "+data.executor=threads",
        "callbacks.seeding._target_=lit_seq.callbacks.seeding.Seeding",
    ]
    run_cli(*job_arguments, "trainer.max_steps=4")
    assert read_start_steps() == [0, 2, 3] * (2 if sweep else 1)
