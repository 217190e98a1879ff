import pytest
import torch
from torch.nn import functional as F

from lit_seq import Buckets, Label, Numbers, Packing, SequenceDataModule, Tags, Text
from lit_seq.augment import CausalLM, CorruptSpans, DetectReplaced, InfillSpans, MaskTokens
from lit_seq.models import ReferenceModel
from lit_seq.models.transformer import AdaptiveSoftmax

TASKS = {
    "masked": ([MaskTokens(ratio=0.3)], {}),
    "causal": ([CausalLM()], {}),
    "replaced": ([DetectReplaced()], {}),
    "tags": ([], {"tags": Tags()}),
    "label": ([], {"label": Label()}),
    "t5": ([CorruptSpans()], {"text": Text(sentinels=8)}),
    "bart": ([InfillSpans()], {}),
}


def compute_predictions(corpus, task, batching, **text_options):
    """Return each example's log-probabilities at its targets, and the mean loss."""
    augment, fields = TASKS[task]
    records = [{"text": line, "tags": line.upper(), "label": line[:2]} for line in corpus[:30]]
    data = SequenceDataModule(
        records, records, fields={"text": Text(**text_options), **fields}, batching=batching, augment=augment
    )
    torch.manual_seed(0)
    model = ReferenceModel(width=16).eval().requires_grad_(False)
    model.configure_task(data)
    log_probs, loss_sum, num_targets = {}, 0, 0
    for host_batch in data.val_dataloader():
        batch = data.on_after_batch_transfer(host_batch, 0)
        states, targets = model.compute_target_states(batch)
        assert len(targets) == batch["meta"]["targets"]
        loss_sum += model.output.compute_loss(states, targets) * len(targets)
        num_targets += len(targets)
        is_target = (batch[task] if task in batch else batch["text"]["labels"]) >= 0
        if task == "label" or "segment_ids" not in batch["meta"]:
            segments = is_target.nonzero()[:, 0]
        else:
            segments = batch["meta"]["segment_ids"][is_target]
        for segment, example in enumerate(batch["index"].tolist()):
            log_probs[example] = model.output(states[segments == segment])
    return log_probs, loss_sum / num_targets


ONE_EXAMPLE_PER_BATCH = Buckets(max_rows=1)


@pytest.mark.parametrize("attention", ["mask", "positions"])
@pytest.mark.parametrize("task", ["masked", "causal", "replaced", "tags", "label"])
def test_packed_logits_and_loss_equal_unbatched(corpus, task, attention):
    packed = compute_predictions(corpus, task, Packing(length=40, max_tokens=120, attention=attention))
    torch.testing.assert_close(packed, compute_predictions(corpus, task, ONE_EXAMPLE_PER_BATCH))


@pytest.mark.parametrize("pad_left", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_padded_logits_and_loss_equal_unbatched(corpus, task, pad_left):
    padded = compute_predictions(corpus, task, Buckets(by_length=False), pad_left=pad_left)
    torch.testing.assert_close(padded, compute_predictions(corpus, task, ONE_EXAMPLE_PER_BATCH))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (Numbers(per_token=False), 0.5, "one class per target, got numbers in 'extra'"),
        (Label(multiple=True), ["a", "b"], "one class per target, got numbers in 'extra'"),
        (Label(), {"a": 0.25, "b": 0.75}, "one class per target, got numbers in 'extra'"),
        (Label(target=False), "a", "has no training target"),
    ],
)
def test_unsupported_target_field_is_rejected(field, value, message):
    data = SequenceDataModule([{"text": "a b", "extra": value}], fields={"text": Text(), "extra": field})
    with pytest.raises(ValueError, match=message):
        ReferenceModel().configure_task(data)


def create_model(kind):
    task = {"kind": kind, "text": "text", "target": "text", "inputs": 9, "outputs": 9}
    return ReferenceModel(width=16, task=task).eval()


@pytest.mark.parametrize(
    ("kind", "expected_unchanged"), [("next", [True, True, False]), ("token", [False] * 3)]
)
def test_only_causal_model_ignores_later_tokens(kind, expected_unchanged):
    ids = torch.tensor([[3, 4, 5], [3, 4, 6]])
    first, second = create_model(kind).encode_padded(ids, ids > 0)
    assert torch.isclose(first, second).all(-1).tolist() == expected_unchanged


def test_decoder_state_is_independent_of_predicted_token():
    ids = torch.tensor([[3, 4], [3, 4]])
    first, second = create_model("sequence").compute_decoder_states(
        ids, ids > 0, torch.tensor([[5, 6], [5, 7]])
    )
    assert torch.isclose(first, second).all(-1).tolist() == [True, True, False]


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_training_loss_is_multiplied_by_loss_weight():
    ids = torch.tensor([[3, 4, 5]])
    batch = {"text": {"input_ids": ids, "attention_mask": ids > 0, "labels": ids}, "meta": {}}
    model = create_model("token")
    full_loss, quarter_loss = (
        model.training_step(batch | {"loss_weight": weight}, 0) for weight in (1, 0.25)
    )
    assert full_loss > 0
    assert quarter_loss == full_loss / 4


@pytest.mark.parametrize("num_classes", [2, 4_000, 40_000])
def test_adaptive_softmax_is_normalized_and_loss_equals_cross_entropy(num_classes):
    layer, states = AdaptiveSoftmax(8, num_classes), torch.randn(6, 8)
    targets = torch.tensor([0, 1_999, 2_000, 19_999, 20_000, num_classes - 1]).clamp(max=num_classes - 1)
    log_probs = layer(states)
    assert log_probs.shape == (6, num_classes)
    torch.testing.assert_close(log_probs.exp().sum(1), torch.ones(6))
    torch.testing.assert_close(layer.compute_loss(states, targets), F.nll_loss(log_probs, targets))


def test_batch_without_targets_gives_every_parameter_zero_gradient():
    layer = AdaptiveSoftmax(8, 40_000)
    layer.compute_loss(torch.zeros(0, 8), torch.zeros(0, dtype=torch.int64)).backward()
    assert not any(parameter.grad.any() for parameter in layer.parameters())
