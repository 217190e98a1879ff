"""A mid-epoch checkpoint of a release continues as that release's uninterrupted run did."""

import pytest
from released import scenarios
from released.snapshots import assert_snapshots_match, read_expected, take_snapshot

from lit_seq.inspection import replay

pytestmark = pytest.mark.parametrize("name", scenarios.CHECKPOINT_SCENARIOS)


@pytest.fixture
def expected(copy_fixtures, name):
    copy_fixtures()
    return read_expected(f"checkpoint_{name}")


def test_resume_gives_the_recorded_batches_and_draws(name, expected):
    snapshots = scenarios.run_training(name, checkpoint=f"checkpoints/{name}.ckpt")
    consumed_count = scenarios.CHECKPOINT_STEP * scenarios.ACCUMULATION.get(name, 1)
    assert_snapshots_match(snapshots["train"], expected["train"][consumed_count:])
    assert_snapshots_match(snapshots["val"], expected["val"])


def test_encoder_loads_from_the_checkpoint(name, expected):
    assert_snapshots_match(scenarios.snapshot_encoder(name), expected["encoder"])


def test_datamodule_loads_from_the_checkpoint(name, expected):
    assert_snapshots_match(scenarios.snapshot_restored_data(name), expected["restored"])


def test_replay_gives_the_recorded_batches(name, expected):
    data = scenarios.make_data(name)
    last_step = int(expected["train"][-1]["trainer.global_step"])
    for step in (0, scenarios.CHECKPOINT_STEP, last_step):
        report = replay(data, step, checkpoint=f"checkpoints/{name}.ckpt")
        expected_batches = [
            {key: value for key, value in snapshot.items() if key.startswith("batch.")}
            for snapshot in expected["train"]
            if snapshot["trainer.global_step"] == str(step)
        ]
        snapshots = [take_snapshot({"batch": batch.tensors()}) for batch in report.batches]
        assert_snapshots_match(snapshots, expected_batches)
        assert (report.assumption is None) == (step < scenarios.CHECKPOINT_STEP)
