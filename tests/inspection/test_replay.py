"""Compare `replay` with the batches that `training_step` receives from a real Trainer."""

import random
from collections import defaultdict
from pathlib import Path

import lightning as L
import pytest
import torch
from resume.processes import values_of
from support import create_tagged_lines, to_comparable, write_corpus

from lit_seq import Buckets, Packing, SequenceDataModule
from lit_seq.augment import MaskTokens, Schedule
from lit_seq.inspection import replay

pytestmark = pytest.mark.filterwarnings("ignore")

# The ratio depends on the step, so the correct rows at an incorrect step have different masks.
MASKS = [MaskTokens(ratio=Schedule(0.1, 0.9, steps=30))]


class BatchRecorder(L.LightningModule):
    def __init__(self, end_epoch_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.batches_by_step, self.end_epoch_at = defaultdict(list), end_epoch_at

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, batch_idx) == self.end_epoch_at else None

    def training_step(self, batch, batch_idx):
        self.batches_by_step[self.global_step].append((self.global_rank, batch_idx, to_comparable(batch)))
        return self.weight * batch["loss_weight"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def settings(tmp_path):
    """The arguments of a DataModule with about 14 batches per epoch."""
    train = write_corpus(create_tagged_lines(random.Random(0).choices(range(1, 12), k=40)))
    return {"train": train, "batching": Buckets(28), "augment": MASKS, "seed": 5, "cache_dir": tmp_path}


def run_fit(settings, save_path, resume_path=None, model=None, **options):
    """Train, save a checkpoint, and return this rank's batches by step."""
    model = model or BatchRecorder()
    disabled_options = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    trainer = L.Trainer(accelerator="cpu", **dict.fromkeys(disabled_options, False), **options)
    trainer.fit(model, datamodule=SequenceDataModule(**settings), ckpt_path=resume_path)
    trainer.save_checkpoint(save_path)
    return dict(model.batches_by_step)


def fit_on_two_ranks(settings, save_path, resume_path, steps):
    return run_fit(
        settings,
        save_path,
        resume_path,
        devices=2,
        strategy="ddp",
        accumulate_grad_batches=2,
        max_steps=steps,
    )


def assert_replay_matches(expected, settings, **arguments):
    data, reports = SequenceDataModule(**settings), []
    for step, batches in expected.items():
        reports.append(replay(data, step, **arguments))
        assert [
            (each.rank, each.batch_idx, to_comparable(each.tensors())) for each in reports[-1].batches
        ] == batches
        assert [[row.example for row in each.rows] for each in reports[-1].batches] == [
            [index for index in batch["index"][1] if index >= 0] for *_, batch in batches
        ]
    return reports


@pytest.mark.parametrize(
    ("accumulation", "limit", "batching"),
    [(1, None, Buckets(28)), (3, None, Packing(16, 32)), (2, 5, Buckets(28)), (2, 0.6, Buckets(28))],
)
def test_replay_matches_every_step_of_uninterrupted_run(settings, accumulation, limit, batching):
    settings["batching"] = batching
    expected = run_fit(
        settings, "a.ckpt", max_steps=18, accumulate_grad_batches=accumulation, limit_train_batches=limit
    )
    reports = assert_replay_matches(expected, settings, accumulation=accumulation, limit_train_batches=limit)
    assert all("no checkpoint" in report.assumption for report in reports)
    assert reports[-1].epoch > 0
    assert all(
        report.assumption is None for report in assert_replay_matches(expected, settings, checkpoint="a.ckpt")
    )


@pytest.mark.slow
def test_replay_matches_every_step_after_world_size_changes(settings):
    first, second, third = (Path(f"{name}.ckpt").resolve() for name in "abc")
    expected = run_fit(settings, first, max_steps=2)
    by_rank = values_of(2, fit_on_two_ranks, settings, second, first, 6)
    expected |= {step: by_rank[0][step] + by_rank[1][step] for step in by_rank[0]}
    expected |= run_fit(settings, third, second, accumulate_grad_batches=3, max_steps=13)
    reports = assert_replay_matches(expected, settings, checkpoint=third)
    configs = [(report.ranks, report.accumulation) for report in reports]
    assert configs == [(1, 1)] * 2 + [(2, 2)] * 4 + [(1, 3)] * 7
    assert all(report.assumption is None for report in reports)


@pytest.mark.parametrize("options", [{"limit_train_batches": 7}, {"overfit_batches": 6}, {}], ids=str)
@pytest.mark.parametrize("stops", [(3, 5, 12), (4, 4, 9)])
def test_replay_matches_run_resumed_in_limited_epochs(settings, options, stops):
    expected, resume_path = {}, None
    for accumulation, stop in zip((2, 3, 1), stops, strict=True):
        expected |= run_fit(
            settings, "a.ckpt", resume_path, accumulate_grad_batches=accumulation, max_steps=stop, **options
        )
        resume_path = "a.ckpt"
    assert len(assert_replay_matches(expected, settings, checkpoint=resume_path)) == stops[-1]


def test_steps_after_checkpoint_state_an_assumption(settings):
    run_fit(settings, "a.ckpt", max_steps=3)
    run_fit(settings, "b.ckpt", "a.ckpt", max_steps=4, accumulate_grad_batches=2)
    expected = run_fit(settings, "c.ckpt", "b.ckpt", max_steps=12, accumulate_grad_batches=2)
    assert all(
        "unchanged parallelism" in each.assumption
        for each in assert_replay_matches(expected, settings, checkpoint="b.ckpt")
    )
    assert replay(SequenceDataModule(**settings), checkpoint="b.ckpt").step == 4


def test_corpus_change_keeps_vocabulary_and_earlier_steps_raise(settings):
    run_fit(settings, "a.ckpt", max_steps=3)
    settings["train"] = write_corpus(reversed(create_tagged_lines([6] * 20)))
    expected = run_fit(settings | {"allow_changes": ["train"]}, "b.ckpt", "a.ckpt", max_steps=9)
    assert len(assert_replay_matches(expected, settings, checkpoint="b.ckpt")) == 6
    with pytest.raises(ValueError, match="`train` must contain the corpus 'train' as it was at step 0"):
        replay(SequenceDataModule(**settings), 2, checkpoint="b.ckpt")


def test_epoch_ended_by_hook_raises(settings):
    run_fit(settings, "a.ckpt", model=BatchRecorder(end_epoch_at=(0, 2)), max_steps=6)
    with pytest.raises(ValueError, match="step 4 cannot be determined: from step 0 to 6"):
        replay(SequenceDataModule(**settings), 4, checkpoint="a.ckpt")


def test_changed_settings_conflicting_arguments_and_weights_only_checkpoint_raise(settings):
    run_fit(settings, "a.ckpt", max_steps=1)
    with pytest.raises(ValueError, match="seed: 5 in the checkpoint, 6 now"):
        replay(SequenceDataModule(**settings | {"seed": 6}, allow_changes=["seed"]), checkpoint="a.ckpt")
    with pytest.raises(ValueError, match="must be None when `checkpoint` is set, got ranks=2"):
        replay(SequenceDataModule(**settings), checkpoint="a.ckpt", ranks=2)
    checkpoint = torch.load("a.ckpt")
    del checkpoint["lit_seq"]["progress"]
    with pytest.raises(ValueError, match="got one with only weights"):
        replay(SequenceDataModule(**settings), checkpoint=checkpoint)


def test_distant_step_seeks_without_moving_train_dataloader(settings):
    data = SequenceDataModule(**settings)
    loader = data.train_dataloader()
    loader.set_epoch(3)
    assert replay(data, 10**12).epoch == 10**12 // len(loader)
    assert next(iter(loader))["meta"]["epoch"] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "`step` must be set"),
        ({"step": -1}, "`step` must be an integer of at least 0"),
        ({"step": 0, "limit_train_batches": 0.01}, "must keep at least 1 batch"),
    ],
)
def test_invalid_argument_raises_with_its_name(settings, arguments, message):
    with pytest.raises(ValueError, match=message):
        replay(SequenceDataModule(**settings), **arguments)
