"""Steps that take `dataloader_iter` train, evaluate and resume like steps that take a batch."""

from itertools import islice
from pathlib import Path

import pytest
from resume.processes import values_of
from resume.runs import Model, RunConfig, assert_tensors_close, write_corpus

from lit_seq.callbacks import PredictionWriter, TokenCounter

pytestmark = pytest.mark.filterwarnings("ignore:You are using the `dataloader_iter`")


class BatchModel(Model):
    def on_train_batch_end(self, *_):
        """Keep no moving average, which would count the calls."""

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        super().validation_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        self.record_event("validation")

    def predict_step(self, batch):
        return batch["index"]

    test_step = validation_step


class IteratorModel(BatchModel):
    fetch_count = 1

    def training_step(self, dataloader_iter):
        items = islice(dataloader_iter, self.fetch_count)
        return sum(BatchModel.training_step(self, *item[:2]) for item in items)

    def validation_step(self, dataloader_iter):
        for item in islice(dataloader_iter, self.fetch_count):
            super().validation_step(*item)

    def test_step(self, dataloader_iter):
        self.validation_step(dataloader_iter)

    def predict_step(self, dataloader_iter):
        return [index for item in islice(dataloader_iter, 3) for index in item[0]["index"].tolist()]


def fit_model(run, model_class, fetch_count=1, ckpt_path=None):
    trainer, model, data = run.create_components(counter := TokenCounter(), model=model_class)
    model.fetch_count = fetch_count
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
    trainer.save_checkpoint(run.last_checkpoint)
    assert "training_step" not in vars(model)
    return model.events, dict(counter.tokens), model.state_dict()


@pytest.mark.parametrize("callbacks", [True, {"resume": False}])
def test_one_batch_per_call_trains_like_step_that_takes_batch(tmp_path, callbacks):
    run = RunConfig(tmp_path, accumulate_grad_batches=2, data={"callbacks": callbacks})
    *expected, expected_weights = fit_model(run, BatchModel)
    *actual, weights = fit_model(run, IteratorModel)
    assert actual == expected
    assert_tensors_close(weights, expected_weights)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_three_batches_per_call_are_all_trained_on_counted_and_resumed(tmp_path, accumulation):
    def list_batches(events):
        return [(epoch, *details) for hook, epoch, _, *details in events if hook == "batch"]

    run = RunConfig(tmp_path, accumulate_grad_batches=accumulation)
    reference_events, expected_tokens, _ = fit_model(run, BatchModel)
    events, tokens, expected_weights = fit_model(run, IteratorModel, 3)
    assert (list_batches(events), tokens) == (list_batches(reference_events), expected_tokens)
    assert [epoch for hook, epoch, *_ in events if hook == "validation"] == [0, 1]

    first_events, *_ = fit_model(run.replace(trainer={"max_steps": 2}), IteratorModel, 3)
    later_events, tokens, weights = fit_model(run, IteratorModel, 3, run.last_checkpoint)
    assert (first_events + later_events, tokens) == (events, expected_tokens)
    assert_tensors_close(weights, expected_weights)


def test_validation_follows_step_that_contains_multiple_of_interval(tmp_path):
    run = RunConfig(tmp_path, trainer={"max_steps": 4, "val_check_interval": 4})
    events, *_ = fit_model(run, IteratorModel, 3)
    assert [step for hook, _, step, *_ in events if hook == "validation"] == [2, 3, 4]


def evaluate_model(run, model_class):
    trainer, model, data = run.create_components(model=model_class)
    model.fetch_count = 2
    return trainer.test(model, datamodule=data, verbose=False)


@pytest.mark.parametrize("world_size", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_two_batches_per_call_give_exact_mean_of_each_set(tmp_path, world_size):
    sets = {name: write_corpus(tmp_path / f"{name}.txt", count) for name, count in (("a", 13), ("b", 2))}
    run = RunConfig(tmp_path, data={"test": sets})
    expected = evaluate_model(run, BatchModel)
    actual = values_of(world_size, evaluate_model, run.replace(world_size=world_size), IteratorModel)[0]
    assert actual == [pytest.approx(means) for means in expected]


def test_prediction_writer_gets_every_example(tmp_path):
    run = RunConfig(tmp_path, data={"predict": tmp_path / "val.txt"})
    trainer, model, data = run.create_components(PredictionWriter("out.txt"), model=IteratorModel)
    trainer.predict(model, datamodule=data)
    assert Path("out.txt").read_text().split() == list(map(str, range(11)))


@pytest.mark.parametrize(
    ("fetch_counts", "message"),
    [
        ([0], "`training_step` must fetch a batch from `dataloader_iter`, got none"),
        ([99], r"must handle the end of `dataloader_iter`, got StopIteration after \d+ batches"),
        ([1, 2], "must fetch a multiple of `accumulate_grad_batches` batches .* which is 2, got 3"),
    ],
)
def test_step_that_would_drop_batch_or_lose_position_raises(tmp_path, fetch_counts, message):
    class FixedCountModel(BatchModel):
        def training_step(self, dataloader_iter):
            batches = [next(dataloader_iter)[0] for _ in range(next(counts))]
            return sum(map(self.compute_loss, batches))

    counts = iter(fetch_counts)
    trainer, model, data = RunConfig(tmp_path, accumulate_grad_batches=2).create_components(
        model=FixedCountModel
    )
    with pytest.raises(ValueError, match=message):
        trainer.fit(model, datamodule=data)
    assert "training_step" not in vars(model)
