"""World size and gradient accumulation are interchangeable, and a resume may change the world size."""

import lightning as L
import pytest
import torch
from resume.processes import values_of
from resume.runs import EXAMPLE_COUNT, QUIET_OPTIONS, Model, RunConfig, assert_tensors_close
from torch.nn import functional as F

from lit_seq import Buckets, SequenceDataModule
from lit_seq.augment import MaskTokens

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def single_rank_reference(tmp_path_factory):
    run = RunConfig(
        tmp_path_factory.mktemp("parallel_configs"),
        "1x4",
        accumulate_grad_batches=4,
        optimizer="sgd",
        trainer={"max_steps": 10},
    )
    return run, run.run_to_completion()


def set_world_size(run, world_size):
    return run.replace(world_size=world_size, accumulate_grad_batches=4 // world_size)


@pytest.mark.parametrize("world_size", [2, pytest.param(4, marks=slow)])
def test_configs_with_equal_batches_per_step_give_same_weights(single_rank_reference, world_size):
    reference, expected = single_rank_reference
    run = set_world_size(reference, world_size).replace(name=f"fresh{world_size}")
    assert_tensors_close(run.run_to_completion(), expected, 1e-6)
    assert sorted(run.read_events("batch")) == sorted(reference.read_events("batch"))


@pytest.mark.parametrize(
    "order",
    [(2, 4, 1), *(pytest.param(order, marks=slow) for order in [(1, 2, 4), (4, 2, 1), (2, 1, 4), (1, 4, 2)])],
    ids=str,
)
def test_resume_across_configs_with_equal_batches_per_step_gives_same_weights(single_rank_reference, order):
    reference, expected = single_rank_reference
    run = reference.replace(name=f"moved{order}")
    set_world_size(run, order[0]).run_until_killed("on_train_batch_start", 2)
    set_world_size(run, order[1]).run_until_killed("on_train_batch_start", 7)
    assert_tensors_close(set_world_size(run, order[2]).run_to_completion(), expected, 1e-6)
    assert sorted(run.read_events("batch")) == sorted(reference.read_events("batch"))


def test_resume_on_other_world_sizes_yields_each_example_once(tmp_path):
    run = RunConfig(tmp_path)
    run.replace(world_size=2).run_until_killed("on_train_batch_start", 2)
    run.replace(world_size=3).run_until_killed("on_train_batch_start", 4)
    run.run_to_completion()
    for epoch in (0, 1):
        indices = [
            index
            for event_epoch, _, rows, _ in run.read_events("batch")
            if event_epoch == epoch
            for index in rows
            if index >= 0
        ]
        assert sorted(indices) == list(range(EXAMPLE_COUNT))
    assert [epoch for epoch, *_ in run.read_events("validation")] == [0, 1]


@pytest.mark.parametrize(("before", "after"), [(1, 5), (5, 1), (3, 2), (2, 7)])
def test_resume_from_any_step_with_other_batches_per_step_yields_each_example_once(tmp_path, before, after):
    run = RunConfig(tmp_path, accumulate_grad_batches=before, trainer={"max_epochs": 1})
    checkpoint_callback = L.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1
    )
    trainer, first, data = run.create_components(checkpoint_callback)
    trainer.fit(first, datamodule=data)
    for step in range(1, trainer.global_step + 1):
        trainer, second, data = run.replace(accumulate_grad_batches=after).create_components()
        trainer.fit(second, datamodule=data, ckpt_path=tmp_path / f"step={step}.ckpt")
        events = [event for event in first.events if event[2] < step] + second.events
        indices = [index for event in events if event[0] == "batch" for index in event[3] if index >= 0]
        assert sorted(indices) == list(range(EXAMPLE_COUNT))
        assert [event[0] for event in second.events if event[0] != "batch"] == ["validation", "epoch_end"]


def test_other_batches_per_step_under_max_epochs_warns_about_schedule(tmp_path):
    run = RunConfig(tmp_path, schedule="one_cycle")
    run.run_until_killed("on_train_batch_start", 2)
    trainer, model, data = run.replace(accumulate_grad_batches=2).create_components()
    with pytest.warns(UserWarning, match="had 1 batches and now has 2.*max_steps"):
        trainer.fit(model, datamodule=data, ckpt_path=run.last_checkpoint)


class GradientRecordingModel(Model):
    def on_train_start(self):
        self.eval()
        self.batches = []

    def training_step(self, batch, batch_idx):
        self.batches.append(batch["text"])
        return super().training_step(batch, batch_idx)

    def on_before_optimizer_step(self, optimizer):
        self.gradients = [parameter.grad.clone() for parameter in self.parameters()]


def compute_step_gradients(directory, world_size):
    augment = [MaskTokens(ratio=1.0)]
    data = SequenceDataModule(
        directory / "two.txt", batching=Buckets(18), augment=augment, cache_dir=directory
    )
    model = GradientRecordingModel(len(data.vocab("text")))
    options = {
        "devices": world_size,
        "accumulate_grad_batches": 2 // world_size,
        "enable_checkpointing": False,
    }
    L.Trainer(max_steps=1, **QUIET_OPTIONS, **options).fit(model, datamodule=data)
    return model.gradients, model.batches


@pytest.mark.parametrize("world_size", [1, 2])
def test_batches_of_2_and_18_targets_give_gradient_of_mean_over_20(tmp_path, world_size):
    (tmp_path / "two.txt").write_text("a b\n" + " ".join("cdefghijklmnopqrst") + "\n")
    results = values_of(world_size, compute_step_gradients, tmp_path, world_size)
    texts = [text for _, batches in results for text in batches]
    assert sorted(int((text["labels"] >= 0).sum()) for text in texts) == [2, 18]

    model = Model(len(results[0][0][0])).eval()
    logits = torch.cat([model(text).flatten(0, 1) for text in texts])
    F.cross_entropy(logits, torch.cat([text["labels"].flatten() for text in texts])).backward()
    assert_tensors_close(results[0][0], [parameter.grad for parameter in model.parameters()], 1e-7)
