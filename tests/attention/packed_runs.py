"""Compare a model's loss and gradients on packed batches with those on each example alone."""

import random

import torch

from lit_seq import Buckets, Ids, SequenceDataModule
from lit_seq.augment import CausalLM, MaskTokens

LENGTHS = [3, 9, 4, 12, 2, 7, 5, 20, 6]
VOCAB_SIZE = 40


def create_data(batching, causal=True, **options):
    generator = random.Random(0)
    records = {"text": [generator.choices(range(3, VOCAB_SIZE), k=length) for length in LENGTHS]}
    defaults = {
        "fields": {"text": Ids(size=VOCAB_SIZE, pad=1, mask=2, special_ids=[0])},
        "augment": [CausalLM() if causal else MaskTokens(0.4)],
    }
    return SequenceDataModule(records, records, batching=batching, **defaults | options)


def compute_loss_and_gradients(model, data):
    """Return the mean loss over all validation targets, and its gradient for each parameter."""
    data.configure_for_model(model)
    total_loss = target_count = 0
    for batch in data.iterate_batches("val", device=model.device):
        total_loss = total_loss + model(**batch["text"]).loss * batch["meta"]["targets"]
        target_count += batch["meta"]["targets"]
    loss = total_loss / target_count
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return loss.detach(), torch.autograd.grad(loss, parameters, materialize_grads=True)


def compute_unpacked(model, causal=True):
    return compute_loss_and_gradients(model, create_data(Buckets(None, 1), causal))


def assert_close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def assert_unpacked_logits(model, packing):
    """Check the logits of each example, with labels so that the model computes its loss too."""
    rows = [batch["text"]["input_ids"] for batch in create_data(Buckets(None, 1)).val_dataloader()]
    expected = {ids.numel(): model(input_ids=ids).logits[0] for ids in rows}  # the lengths are distinct
    data = create_data(packing, augment=[])
    data.configure_for_model(model)
    for batch in data.iterate_batches("val"):
        text, meta = batch["text"], batch["meta"]
        logits = model(**text, labels=text["input_ids"] % 2).logits[meta["segment_ids"] >= 0]
        for actual in logits.split(meta["lengths"]["text"].tolist()):
            assert_close(actual, expected[len(actual)])
