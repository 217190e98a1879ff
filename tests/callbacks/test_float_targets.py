"""Floating-point targets keep their value, and padding rows stay out of the loss."""

import copy
from functools import partial

import lightning as L
import pytest
import torch
from resume.runs import QUIET_OPTIONS
from torch.utils.checkpoint import checkpoint

from lit_seq import Buckets, Numbers, SequenceDataModule, Text


class Regressor(L.LightningModule):
    def __init__(self, compute_loss):
        super().__init__()
        self.prediction, self.compute_loss = torch.nn.Parameter(torch.zeros(())), compute_loss

    def training_step(self, batch):
        self.batch = batch
        return self.compute_loss(self.prediction, batch["score"], batch["index"] >= 0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def compute_plain_mean(prediction, targets, is_real):
    return (prediction - targets).square().mean()


def fit_regressor(compute_loss, batching=None, **options):
    records = [{"text": "a b", "score": 1039.5, "feature": 1039.5}] * 3
    fields = {
        "text": Text(),
        "score": Numbers(per_token=False),
        "feature": Numbers(per_token=False, target=False),
    }
    trainer = L.Trainer(max_steps=1, enable_checkpointing=False, **QUIET_OPTIONS | options)
    trainer.fit(
        model := Regressor(compute_loss),
        datamodule=SequenceDataModule(records, fields=fields, batching=batching),
    )
    return model


@pytest.mark.parametrize(
    ("precision", "target_dtype", "input_dtype"),
    [("bf16-true", torch.float32, torch.bfloat16), ("64-true", torch.float64, torch.float64)],
)
def test_true_precision_casts_inputs_and_never_rounds_targets(precision, target_dtype, input_dtype):
    batch = fit_regressor(compute_plain_mean, precision=precision).batch
    assert batch["score"].tolist() == [1039.5] * 3
    assert [batch[key].dtype for key in ("score", "loss_weight", "feature")] == [
        target_dtype,
        target_dtype,
        input_dtype,
    ]


STATIC_SHAPES = Buckets(16, num_buckets=1, static_shapes=True)


def test_plain_mean_over_padding_rows_raises():
    with pytest.raises(ValueError, match=r'exclude the padding rows .* `batch\["score"\]`'):
        fit_regressor(compute_plain_mean, STATIC_SHAPES)


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda prediction, targets, is_real: (prediction - targets[is_real]).square().mean(),
        lambda prediction, targets, is_real: (
            ((prediction - targets).square() * is_real).sum() / is_real.sum()
        ),
    ],
    ids=["indexed", "multiplied"],
)
def test_masked_loss_with_padding_rows_trains(compute_loss):
    model = fit_regressor(compute_loss, STATIC_SHAPES)
    assert len(model.batch["index"]) > 3
    assert model.prediction.item() == pytest.approx(1039.5)


def compute_masked_mean(prediction, targets, is_real):
    return ((prediction - targets).square() * is_real).sum() / is_real.sum()


@pytest.mark.parametrize("use_targets", [lambda targets: targets.cpu().numpy(), copy.deepcopy])
def test_padding_row_check_allows_operations_that_reject_gradients(use_targets):
    def compute_loss(prediction, targets, is_real):
        use_targets(targets)
        return compute_masked_mean(prediction, targets, is_real)

    assert fit_regressor(compute_loss, STATIC_SHAPES).prediction.item() == pytest.approx(1039.5)


@pytest.mark.parametrize(
    "wrap_loss",
    [
        lambda function: partial(checkpoint, function, use_reentrant=False),
        pytest.param(partial(torch.compile, backend="eager", fullgraph=True), marks=pytest.mark.slow),
    ],
    ids=["checkpointed", "compiled"],
)
def test_padding_row_check_allows_wrapped_loss(wrap_loss):
    assert fit_regressor(wrap_loss(compute_masked_mean), STATIC_SHAPES).prediction.item() == pytest.approx(
        1039.5
    )


def test_loss_function_over_cast_padding_rows_raises():
    def compute_loss(prediction, targets, is_real):
        return torch.nn.functional.mse_loss(prediction.double().expand(len(targets)), targets.double())

    with pytest.raises(ValueError, match="exclude the padding rows"):
        fit_regressor(compute_loss, STATIC_SHAPES)
