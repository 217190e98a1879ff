"""Each example counts once, for any world size and `max_tokens`."""

import math
from functools import partial

import lightning as L
import pytest
import torch
from resume.processes import run_on_ranks, values_of
from resume.runs import QUIET_OPTIONS, Model, RunConfig, create_datamodule, fit_run
from torchmetrics import CatMetric, MeanAbsoluteError, MeanMetric, MeanSquaredError, MetricCollection
from torchmetrics.classification import BinaryAUROC, MulticlassAccuracy

from lit_seq import Buckets, Label, Numbers, SequenceDataModule, Tags, Text


class Classifier(L.LightningModule):
    """Predicts correctly exactly the examples of one word."""

    def __init__(self):
        super().__init__()
        self.metric = MulticlassAccuracy(2, average="micro", ignore_index=-100)

    def validation_step(self, batch, batch_idx):
        lengths, labels = batch["text"]["attention_mask"].sum(1), batch["label"]
        prediction = torch.where(lengths == 1, labels, 1 - labels).clamp(0, 1)
        self.metric.update(prediction, labels)
        self.log("metric", self.metric)
        self.log("mean", (prediction == labels).float().mean(), sync_dist=True)
        self.log("one", 1.0, sync_dist=True, batch_size=len(labels))
        self.log("rows", float(len(labels)), sync_dist=True, reduce_fx="sum")
        self.log("min", float(batch["index"].min()), sync_dist=True, reduce_fx="min")


def validate_classifier(directory, world_size):
    records = [
        {"text": text, "label": label}
        for text, label in zip(["a", "b", "c d", "e", "f"], "xyxyx", strict=True)
    ]
    fields = {"text": Text(), "label": Label()}
    results = []
    for max_rows in (1, 3):
        data = SequenceDataModule(
            records, records, fields=fields, batching=Buckets(8, max_rows), cache_dir=directory
        )
        results += L.Trainer(devices=world_size, **QUIET_OPTIONS).validate(
            Classifier(), datamodule=data, verbose=False
        )
    return results


@pytest.mark.parametrize(
    "world_size", [1, 3, *(pytest.param(size, marks=pytest.mark.slow) for size in (2, 4))]
)
def test_logged_reductions_are_exact_on_any_world_size(tmp_path, world_size):
    expected = {"metric": 0.8, "mean": 0.8, "one": 1.0, "rows": 5, "min": 0}
    assert (
        values_of(world_size, validate_classifier, tmp_path, world_size)[0] == [pytest.approx(expected)] * 2
    )


class Regressor(L.LightningModule):
    """Predicts 0, and has metrics with sum states and metrics with list states."""

    def __init__(self):
        super().__init__()
        self.prediction = torch.nn.Parameter(torch.zeros(()))
        self.train_metrics = MetricCollection({"square": MeanSquaredError(), "absolute": MeanAbsoluteError()})
        self.val_metrics, self.indices, self.auroc = (
            self.train_metrics.clone("val_"),
            CatMetric(),
            BinaryAUROC(),
        )

    def training_step(self, batch, batch_idx):
        self.train_metrics(self.prediction.expand_as(batch["score"]), batch["score"])
        self.log_dict(self.train_metrics, on_step=False, on_epoch=True)
        return self.prediction * 0

    def validation_step(self, batch, batch_idx):
        self.val_metrics.update(self.prediction.expand_as(batch["score"]), batch["score"])
        self.indices.update(batch["index"])
        self.auroc.update(batch["score"].sigmoid(), (batch["index"] != 0).long())
        self.log_dict({**self.val_metrics, "auroc": self.auroc})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit_regressor(directory, world_size):
    records = [{"text": "a", "score": score} for score in (1.0, 2.0, 6.0)]
    fields = {"text": Text(), "score": Numbers()}
    data = SequenceDataModule(records, records, fields=fields, batching=Buckets(8, 1), cache_dir=directory)
    trainer = L.Trainer(devices=world_size, max_epochs=1, num_sanity_val_steps=0, **QUIET_OPTIONS)
    trainer.fit(model := Regressor(), datamodule=data)
    return {name: float(value) for name, value in trainer.callback_metrics.items()}, model.indices.compute()


@pytest.mark.parametrize("world_size", [2, 4], ids=["after a real batch", "on a rank without a real batch"])
def test_dummy_batch_does_not_change_torchmetrics(tmp_path, world_size):
    metrics, indices = values_of(world_size, fit_regressor, tmp_path, world_size)[0]
    expected = {"square": 41 / 3, "absolute": 3, "val_square": 41 / 3, "val_absolute": 3, "auroc": 1}
    assert metrics == pytest.approx(expected)
    assert sorted(indices.tolist()) == [0, 1, 2]


def compute_validation_loss(directory, world_size, max_tokens):
    data = create_datamodule(directory, batching=Buckets(max_tokens))
    trainer = L.Trainer(devices=world_size, **QUIET_OPTIONS)
    return trainer.validate(Model(len(data.vocab("text"))), datamodule=data, verbose=False)[0]["val_loss"]


def test_token_loss_is_independent_of_world_size_and_max_tokens(tmp_path):
    expected = compute_validation_loss(tmp_path, 1, 4096)
    assert compute_validation_loss(tmp_path, 1, 16) == pytest.approx(expected, rel=1e-6)
    assert values_of(3, compute_validation_loss, tmp_path, 3, 48) == pytest.approx([expected] * 3, rel=1e-6)


class StepLoggingModel(Model):
    def validation_step(self, batch, batch_idx):
        self.log("both", self.compute_loss(batch), on_step=True, sync_dist=True, batch_size=1)
        super().validation_step(batch, batch_idx)


def fit_and_report(run):
    trainer, model, data = run.create_components(model=StepLoggingModel)
    trainer.fit(model, datamodule=data)
    return trainer.logged_metrics, model.state_dict()


def test_one_example_on_two_ranks_gives_no_nan(tmp_path):
    for name in ("train", "val"):
        (tmp_path / f"{name}.txt").write_text("a b c d\n")
    for metrics, weights in values_of(2, fit_and_report, RunConfig(tmp_path, world_size=2)):
        assert metrics.keys() == {"train_loss", "val_loss", "both_step", "both_epoch"}
        assert all(value.isfinite().all() for value in (metrics | weights).values())
        assert metrics["both_epoch"] == metrics["val_loss"] > 0


def test_nan_from_real_batch_is_logged(tmp_path):
    data = create_datamodule(tmp_path)
    model = Model(len(data.vocab("text")))
    model.mix.bias.data[0] = math.nan
    assert math.isnan(
        L.Trainer(**QUIET_OPTIONS).validate(model, datamodule=data, verbose=False)[0]["val_loss"]
    )


class MultiMetricModel(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.mean = MeanMetric()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.mean.update(loss)
        self.log("torchmetric", self.mean, on_step=False, on_epoch=True)
        for reduction in ("sum", "max"):
            self.log(reduction, loss, on_epoch=True, sync_dist=True, reduce_fx=reduction)
        return loss

    def on_train_epoch_end(self):
        self.record_event(
            "epoch_end", {name: value.item() for name, value in self.trainer.callback_metrics.items()}
        )


def test_epoch_metrics_cover_complete_epoch_after_kill(tmp_path):
    run = RunConfig(tmp_path, world_size=2)
    uninterrupted = run.replace(name="uninterrupted")
    values_of(2, fit_run, uninterrupted, MultiMetricModel)
    last_step = uninterrupted.read_events("epoch_end")[0][1]
    for kill in (("on_train_batch_start", 2), ("on_validation_start", last_step)):
        assert run_on_ranks(2, fit_run, run.replace(kill=kill), MultiMetricModel)[0].killed
    values_of(2, fit_run, run.replace(save="epoch"), MultiMetricModel)
    assert run.read_events("epoch_end") == uninterrupted.read_events("epoch_end")


def test_epoch_mean_is_preserved_when_world_size_changes(tmp_path):
    run = RunConfig(tmp_path, world_size=2, optimizer="sgd", trainer={"max_epochs": 1})
    uninterrupted = run.replace(name="uninterrupted")
    uninterrupted.run_to_completion()
    run.run_until_killed("on_train_batch_start", 4)
    run.replace(world_size=1, accumulate_grad_batches=2).run_to_completion()
    assert run.read_events("epoch_end")[0] == pytest.approx(
        uninterrupted.read_events("epoch_end")[0], rel=1e-6
    )


class ResettingRegressor(Regressor):
    def training_step(self, batch, batch_idx):
        self.indices.update(batch["index"])
        if self.trainer.is_last_batch:
            self.indices.reset()
        return self.prediction * 0


def test_metric_reset_during_dummy_batch_is_kept(tmp_path):
    records = [{"text": "a"}] * 3
    data = SequenceDataModule(records, batching=Buckets(8, 1), cache_dir=tmp_path)
    trainer = L.Trainer(max_epochs=1, accumulate_grad_batches=2, limit_val_batches=0, **QUIET_OPTIONS)
    trainer.fit(model := ResettingRegressor(), datamodule=data)
    assert model.indices.value == []


class UnsynchronizedClassifier(L.LightningModule):
    def validation_step(self, batch, batch_idx):
        index = batch["index"].float()
        self.log("mean", index.mean())
        self.log("max", index.max(), reduce_fx="max")
        self.log("rank_zero", float(self.global_rank), rank_zero_only=True)
        if 4 in index:
            self.log("one_rank", 7.0)
            self.log("one_rank_synchronized", 8.0, sync_dist=True)

    test_step = validation_step


def evaluate_without_sync_dist(directory):
    records = [{"text": "a", "label": "x"}] * 5
    fields = {"text": Text(), "label": Label()}
    data = SequenceDataModule(*[records] * 3, fields=fields, batching=Buckets(8, 2), cache_dir=directory)
    trainer, model = L.Trainer(devices=2, **QUIET_OPTIONS), UnsynchronizedClassifier()
    return [
        evaluate(model, datamodule=data, verbose=False)[0]
        for evaluate in (trainer.validate, trainer.validate, trainer.test)
    ]


def test_evaluation_without_sync_dist_covers_all_ranks_and_any_keys(tmp_path):
    expected = {"mean": 2, "max": 4, "one_rank": 7, "one_rank_synchronized": 8}
    for rank, results in enumerate(values_of(2, evaluate_without_sync_dist, tmp_path, timeout=60)):
        assert results == [expected | {"rank_zero": rank}] * 3


class JointModel(L.LightningModule):
    """Classifies the long one of two examples correctly."""

    def __init__(self, name, pass_batch_size):
        super().__init__()
        self.name, self.pass_batch_size = name, pass_batch_size

    def validation_step(self, batch, batch_idx):
        batch_size = batch["meta"]["examples"] if self.pass_batch_size else None
        self.log(self.name, (batch["index"] == 0).float().mean(), batch_size=batch_size)


def test_mean_of_unknown_unit_raises_if_tokens_and_examples_have_targets():
    records = [{"text": " ".join("a" * size), "tags": " ".join("x" * size), "label": "y"} for size in (15, 1)]
    fields = {"text": Text(), "tags": Tags(), "label": Label()}
    data = SequenceDataModule(records, records, fields=fields, batching=Buckets(16, 1))
    validate = partial(L.Trainer(**QUIET_OPTIONS).validate, datamodule=data, verbose=False)
    assert validate(JointModel("accuracy", pass_batch_size=True)) == [{"accuracy": 0.5}]
    for name in ("accuracy", "intent_loss"):
        with pytest.raises(ValueError, match=rf"self.log\('{name}', ...\)` must have a `batch_size`"):
            validate(JointModel(name, pass_batch_size=False))


class RowCountModel(L.LightningModule):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("rows", float(len(batch["index"])), reduce_fx="sum")


def test_metrics_of_named_sets_carry_their_names():
    records = [{"text": "a"}] * 3
    data = SequenceDataModule(records, {"news": records[:1], "web": records})
    trainer = L.Trainer(**QUIET_OPTIONS)
    assert trainer.validate(RowCountModel(), datamodule=data) == [{"rows/news": 1}, {"rows/web": 3}]
    assert trainer.callback_metrics["rows/web"] == trainer.callback_metrics["rows/dataloader_idx_1"] == 3
