"""The commands resume and open the run directories of a release."""

from pathlib import Path

import pytest
import torch
from released import scenarios
from released.snapshots import assert_snapshots_match, read_expected, take_snapshot
from torch.optim.optimizer import register_optimizer_step_post_hook

pytestmark = pytest.mark.parametrize("name", scenarios.CLI_SCENARIOS)


@pytest.fixture
def expected_outputs(copy_fixtures, monkeypatch, name):
    """Change to the scenario's directory, and return the recorded outputs by run name."""
    copy_fixtures("cli")
    outputs = read_expected(f"cli_{name}")
    assert len(outputs) == (2 if name == "sweep" else 1)
    monkeypatch.chdir(Path("cli", name))
    return outputs


def test_train_resumes_in_the_same_directory(name, expected_outputs, tmp_path):
    paths_before = set(Path("runs").iterdir())
    optimizer_steps = []
    hook = register_optimizer_step_post_hook(lambda *_: optimizer_steps.append(None))
    with hook:
        scenarios.run_command(
            "train", *scenarios.CLI_SCENARIOS[name], f"trainer.max_steps={scenarios.CLI_FINAL_STEP}"
        )
    assert set(Path("runs").iterdir()) == paths_before
    # A restart from step 0 would give the same weights, but take more steps.
    remaining_count = scenarios.CLI_FINAL_STEP - scenarios.CLI_SAVED_STEP
    assert len(optimizer_steps) == remaining_count * len(expected_outputs)
    expected_weights = torch.load(tmp_path / f"expected/cli_{name}.pt", weights_only=True)
    for run_name in expected_outputs:
        checkpoint = scenarios.read_last_checkpoint(Path("runs", run_name))
        assert checkpoint["global_step"] == scenarios.CLI_FINAL_STEP
        torch.testing.assert_close(checkpoint["state_dict"], expected_weights[run_name], rtol=0, atol=1e-5)


def test_predict_writes_the_recorded_lines(name, expected_outputs):
    for run_name, expected in expected_outputs.items():
        assert scenarios.run_predict(run_name) == expected["predictions"]


def test_replay_writes_the_recorded_report(name, expected_outputs):
    for run_name, expected in expected_outputs.items():
        report = scenarios.run_replay(name, run_name)
        assert report["assumption"] is None  # only a checkpoint makes the replay exact
        assert_snapshots_match([take_snapshot(report)], [take_snapshot(expected["replay"])])
