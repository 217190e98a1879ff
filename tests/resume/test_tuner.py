"""The Tuner finds `max_tokens` and the learning rate, and leaves the run as if they had been configured."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.tuner import Tuner
from resume.runs import Model, RunConfig, assert_tensors_close

from lit_seq import Buckets, Windows

MEMORY = 100
"""The tokens of the largest batch that fits. The longest example has 14."""


class BoundedModel(Model):
    batch_size = 8  # a model's own attribute is not the DataModule's
    memory = MEMORY

    def forward(self, text):
        if text["input_ids"].numel() > self.memory:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(text)


def create_components(directory, batching, *callbacks, **options):
    run = RunConfig(directory, schedule="one_cycle", trainer={"max_epochs": 1}, data={"batching": batching})
    return run.replace(**options).create_components(*callbacks, model=BoundedModel)


def fit_components(trainer, model, data):
    model.events.clear()
    trainer.fit(model, datamodule=data)
    return model.state_dict()


@pytest.mark.parametrize(
    ("batching", "options", "expected"),
    [
        (Buckets(48), {}, Buckets(56)),
        (Buckets(4096), {"batch_arg_name": "max_tokens", "init_val": 400}, Buckets(100)),
        (Buckets(48), {"batch_arg_name": "max_tokens", "max_val": 40}, Buckets(40)),
        (Buckets(None, 1), {"mode": "binsearch", "margin": 0}, Buckets(None, 7)),
        (Windows(10, 10), {"mode": "binsearch"}, Windows(10, 103)),
        (Buckets(48, 2), {}, Buckets(28, 2)),
    ],
    ids=["defaults", "downwards", "max_val", "max_rows", "margin", "bounded by max_rows"],
)
def test_tuned_run_equals_run_with_that_limit(tmp_path, batching, options, expected):
    trainer, model, data = create_components(tmp_path, batching, accumulate_grad_batches=2)
    limit = Tuner(trainer).scale_batch_size(model, datamodule=data, **options)
    assert (limit, data.batching) == (expected.max_tokens or expected.max_rows, expected)
    reference = create_components(tmp_path, expected, accumulate_grad_batches=2)
    assert_tensors_close(fit_components(trainer, model, data), fit_components(*reference))
    assert model.events == reference[1].events
    assert not list(Path().glob(".scale_batch_size*"))


def test_finder_callback_tunes_before_schedule_is_fixed_and_every_batch_fits(tmp_path):
    finder = BatchSizeFinder("binsearch", margin=0)
    weights = fit_components(*create_components(tmp_path, Buckets(16), finder))
    assert MEMORY <= finder.optimal_batch_size < MEMORY + 14
    expected = fit_components(*create_components(tmp_path, Buckets(finder.optimal_batch_size)))
    assert_tensors_close(weights, expected)


def test_evaluation_is_tuned_on_its_own_batches(tmp_path):
    trainer, model, data = create_components(tmp_path, Buckets(16))
    expected = trainer.validate(model, datamodule=data, verbose=False)[0]
    model.memory = 60
    assert 28 <= Tuner(trainer).scale_batch_size(model, datamodule=data, method="validate") <= 60
    assert trainer.validate(model, datamodule=data, verbose=False)[0] == pytest.approx(expected)


def test_longest_example_that_does_not_fit_raises(tmp_path):
    trainer, model, data = create_components(tmp_path, Buckets(48))
    model.memory = 13
    with pytest.raises(RuntimeError, match=r"`max_tokens=14` does not\. Lower the fields' `max_length`"):
        Tuner(trainer).scale_batch_size(model, datamodule=data)
    assert data.batching == Buckets(48)


def test_tuning_with_schedule_raises(tmp_path):
    trainer, model, data = create_components(tmp_path, None, data={"skip_steps": [range(1, 2)]})
    with pytest.raises(ValueError, match="must be tuned without `phases` or `skip_steps`"):
        Tuner(trainer).scale_batch_size(model, datamodule=data)


def test_tuning_after_training_raises(tmp_path):
    trainer, model, data = create_components(tmp_path, Buckets(48), trainer={"max_steps": 2})
    trainer.fit(model, datamodule=data)
    with pytest.raises(ValueError, match="before the first step, got a Trainer at step 2"):
        Tuner(trainer).scale_batch_size(model, datamodule=data)


class TunableModel(Model):
    lr = 0.02

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def test_run_after_both_searches_equals_run_with_their_results(tmp_path):
    run = RunConfig(tmp_path, trainer={"max_steps": 3})
    trainer, model, data = run.create_components(model=TunableModel)
    Tuner(trainer).scale_batch_size(model, datamodule=data, max_val=4)
    finder = Tuner(trainer).lr_find(model, datamodule=data, min_lr=1e-4, max_lr=0.1, num_training=20)
    assert (len(finder.results["loss"]), model.lr) == (20, finder.suggestion())  # more than an epoch
    reference = run.replace(data={"batching": Buckets(56)}).create_components(model=TunableModel)
    reference[1].lr = model.lr
    assert_tensors_close(fit_components(trainer, model, data), fit_components(*reference))
    assert model.events == reference[1].events
