"""Packed `Frames` beside a `Text`, which keeps a row for each example."""

import numpy as np
import pytest
import torch
from support import load_steps, to_comparable
from torch.nn import functional as F

from lit_seq import Buckets, Frames, Packing, SequenceDataModule, Text, Windows
from lit_seq.augment import CausalLM, DeleteTokens, MaskTime, MaskTokens
from lit_seq.inspection import inspect, replay

RECORDS = [
    {"audio": np.random.default_rng(n).random((1 + n * 5 % 13, 8), np.float32), "text": "abcdef"[: 1 + n % 6]}
    for n in range(30)
]


def create_data(batching, augment=(), **settings):
    fields = {"text": Text(tokenizer="chars", **settings), "audio": Frames()}
    return SequenceDataModule(RECORDS, RECORDS, fields=fields, batching=batching, augment=list(augment))


def read_examples(data):
    """Return the frames, ids and labels of each example after the transforms, by its index."""
    examples = {}
    for batch in data.iterate_batches("train"):
        meta, audio, text = batch["meta"], batch["audio"], batch["text"]
        is_frame = meta["segment_ids"] >= 0 if "segment_ids" in meta else audio["attention_mask"]
        frames = audio["input_features"][is_frame].split(meta["lengths"]["audio"].tolist())
        assert text["attention_mask"].sum(1).tolist() == meta["lengths"]["text"].tolist()
        assert text["input_ids"].numel() <= data.batching.max_tokens
        for row, index in enumerate(batch["index"].tolist()):
            tokens = [
                text[key][row, text["attention_mask"][row]] for key in ("input_ids", "labels") if key in text
            ]
            examples[index] = to_comparable([frames[row], *tokens])
    return examples


@pytest.mark.parametrize("attention", ["mask", "varlen"])
@pytest.mark.parametrize(
    ("augment", "settings"),
    [
        ([], {"max_length": 4, "overflow": "drop"}),
        ([MaskTime(3, max_ratio=1), DeleteTokens(0.3), MaskTokens(0.5)], {}),
        ([CausalLM()], {"pad_left": True, "eos": True, "max_length": 5, "overflow": "truncate"}),
    ],
)
def test_examples_equal_those_of_buckets_within_the_token_budget(attention, augment, settings):
    expected = read_examples(create_data(Buckets(64), augment, **settings))
    assert read_examples(create_data(Packing(16, 64, attention=attention), augment, **settings)) == expected


def compute_ctc_loss(batch):
    """Return the loss for each token of a self-attention layer without weights."""
    audio, text, meta = batch["audio"], batch["text"], batch["meta"]
    frames, mask = audio["input_features"][:, None], audio["attention_mask"]
    is_frame = meta["segment_ids"] >= 0 if "segment_ids" in meta else mask
    states = F.scaled_dot_product_attention(
        frames, frames, frames, mask if mask.ndim == 4 else mask[:, None, None]
    )
    lengths = meta["lengths"]
    logits = torch.nn.utils.rnn.pad_sequence(states[:, 0][is_frame].split(lengths["audio"].tolist()))
    log_probs = logits.repeat(1, 1, 2).log_softmax(-1)
    loss = F.ctc_loss(
        log_probs, text["input_ids"], lengths["audio"], lengths["text"], reduction="sum", zero_infinity=True
    )
    return loss / meta["targets"]


def test_weighted_ctc_loss_of_a_step_equals_that_of_one_padded_batch():
    (batch,) = create_data(Buckets(4096)).iterate_batches("train")
    data = create_data(Packing(32, 64))
    (step,) = load_steps(data, ranks=2, accumulation=3)
    losses = [compute_ctc_loss(data.on_after_batch_transfer(each, 0)) * each["loss_weight"] for each in step]
    torch.testing.assert_close(sum(losses) / len(step), compute_ctc_loss(batch))


def test_reports_show_the_text():
    data = create_data(Packing(16, 16))
    for row in replay(data, 0).batches[0].rows:
        assert "".join(row.texts["text"].tokens) == RECORDS[row.example]["text"]
    assert "abc" in str(inspect(data))


def test_windows_raise_with_the_reason():
    with pytest.raises(ValueError, match="A window cannot select its part of the text"):
        create_data(Windows(4)).setup("fit")
