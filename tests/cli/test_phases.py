"""`lit-seq train` with a schedule, and with settings that change when it resumes."""

from pathlib import Path

import pytest
import torch


@pytest.fixture
def mixture_arguments(train_arguments, corpus):
    Path("other.txt").write_text("\n".join(corpus[::-3]) + "\n")
    corpora = "data.train.corpora={a: corpus.txt, b: other.txt}"
    return ["train", "data=mixture", corpora, "data.train.weights=[1,1]", *train_arguments[2:]]


def load_sampler_state():
    (path,) = Path("runs").rglob("last.ckpt")
    return torch.load(path, weights_only=True)["lit_seq"]["progress"]["sampler_state"]


def test_overrides_change_a_run_in_its_directory(run_cli, mixture_arguments):
    run_cli(*mixture_arguments, "trainer.max_steps=2")
    changes = ["data.train.weights=[1,3]", "data.batching.max_tokens=64"]
    run_cli(*mixture_arguments, *changes, "data.allow_changes=[train,batching]", "trainer.max_steps=4")
    changes.append("data.skip_steps=[[5,8]]")
    run_cli(*mixture_arguments, *changes, "trainer.max_steps=6")
    packing = "{_target_: lit_seq.Packing, length: 32, max_tokens: 64}"
    changes.append(f"data.phases=[{{start_step: 7, weights: {{a: 1, b: 0}}, batching: {packing}}}]")
    run_cli(*mixture_arguments, *changes, "data.allow_changes=[phases]", "trainer.max_steps=8")
    run_cli(*mixture_arguments, *changes, "trainer.max_steps=9")  # the job is restarted

    state = load_sampler_state()
    assert (state["step"], len(state["omitted"])) == (9, 1)
    assert [
        (phase["start_step"], phase["settings"]["batching"]["kind"], len(phase["settings"]["corpora"]))
        for phase in state["phases"]
    ] == [(0, "Buckets", 2), (2, "Buckets", 2), (7, "Packing", 1)]


@pytest.mark.slow
def test_change_that_fits_several_runs_needs_run_dir(run_cli, get_cli_error, mixture_arguments):
    arguments = [*mixture_arguments, "trainer.max_steps=1"]
    run_cli(*arguments)
    run_cli(*arguments, "data.train.weights=[1,2]")  # another run, since the change is not allowed
    message = get_cli_error(*arguments, "data.train.weights=[1,3]", "data.allow_changes=[train]")
    assert "`run_dir` must name the run to continue" in message
    assert all(path.name in message for path in Path("runs").iterdir())


@pytest.mark.slow
def test_run_with_max_passes_takes_appended_records_and_ends(
    run_cli, get_cli_error, mixture_arguments, corpus
):
    Path("more.txt").write_text("\n".join(corpus[::4]) + "\n")
    _, *settings = mixture_arguments
    settings += [
        "data.train.corpora.a=[corpus.txt,more.txt]",
        "+data.train.unit=tokens",
        "+data.train.max_passes=2",
        "data.phases=[{start_tokens: 200, weights: [3, 1]}]",
    ]
    run_cli("train", *settings, "trainer.max_steps=4")
    expected = [run_cli("replay", *settings, f"step={step}") for step in (0, 3)]
    with Path("corpus.txt").open("a") as file:
        file.write("\n".join(corpus[:9]) + "\n")
    assert "allow_changes=['train']" in get_cli_error("train", *settings, "trainer.max_steps=6")
    run_cli("train", *settings, "data.allow_changes=[train]", "trainer.max_steps=6")
    run_cli("train", *settings, "trainer.max_steps=900")

    state = load_sampler_state()
    assert len(state["phases"]) == 3
    assert state["step"] < 900
    assert [run_cli("replay", *settings, f"step={step}") for step in (0, 3)] == expected
    assert f"`step` must be below {state['step']}" in get_cli_error("replay", *settings, "step=899")
    assert "Tokens by corpus over the run" in run_cli("inspect", *settings, "trainer.max_steps=900")
