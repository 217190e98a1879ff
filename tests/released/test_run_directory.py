"""The same command finds the run directory of an earlier release, and no other command does."""

import json
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

from lit_seq.cli.run_directory import RunDirectory


def find_directory(overrides, sweep=()):
    with initialize_config_module("lit_seq.conf", version_base="1.3"):
        return RunDirectory(compose("lit_seq", overrides), sweep).path


def write_run(run):
    directory = Path("runs", run["name"])
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.yaml").write_text(run["config"])
    return directory


@pytest.fixture
def released_runs(release_directory):
    return json.loads((release_directory / "run_configs.json").read_bytes())


def test_every_config_option_finds_its_released_directory(released_runs):
    for run in released_runs:
        expected = write_run(run)
        assert find_directory(run["overrides"]) == expected, run["overrides"]
        expected.rename(f"checked-{len(list(Path().iterdir()))}")


# What a later release would do to the shipped config, expressed as an override.
UPGRADES = {
    "added-argument": "+data.executor=threads",
    "removed-argument": "~data.batching.pad_to_multiple_of",
    "moved-class": "data.batching._target_=lit_seq.batching.Buckets",
}


@pytest.mark.parametrize("upgrade", UPGRADES.values(), ids=UPGRADES)
def test_equivalent_config_finds_released_directory(released_runs, upgrade):
    expected = write_run(released_runs[0])
    assert find_directory([upgrade]) == expected


@pytest.mark.parametrize(
    "change",
    [
        "+data.batching.by_length=false",
        "data.augment.mask.splits=[train]",
        "data.augment.mask._target_=lit_seq.augment.MaskWords",
        "+trainer.limit_train_batches=1",
        "seed=1",
        "~trainer.gradient_clip_val",
    ],
)
def test_changed_setting_gets_new_directory(released_runs, change):
    write_run(released_runs[0])
    assert not find_directory([change]).exists()


def test_sweep_job_does_not_take_directory_of_single_run(released_runs):
    write_run(released_runs[0])
    assert not find_directory([UPGRADES["moved-class"]], sweep=["0"]).exists()


def test_unreadable_config_of_other_run_is_skipped(released_runs):
    write_run({"name": "0" * 12, "config": "a: [unclosed"})
    write_run({"name": "1" * 12, "config": OmegaConf.to_yaml({"a": "${missing}"})})
    assert write_run(released_runs[0]) == find_directory([UPGRADES["moved-class"]])
