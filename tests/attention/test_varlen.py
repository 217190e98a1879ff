"""Flat batches, the ``"lit_seq_varlen"`` attention function, and logits at the labeled positions."""

import numpy as np
import pytest
import torch
import transformers
from attention.architectures import create_model, is_decoder
from attention.packed_runs import (
    VOCAB_SIZE,
    assert_close,
    compute_loss_and_gradients,
    compute_unpacked,
    create_data,
)
from torch.nn import functional as F

from lit_seq import Buckets, Ids, Label, Packing, SequenceDataModule, Tags, Text
from lit_seq.attention import register_varlen_attention
from lit_seq.augment import CausalLM, DeleteTokens, MaskTokens
from lit_seq.labels import select_labels

VARLEN = Packing(24, 48, attention="varlen")


def test_batch_is_one_row_without_padding_or_mask():
    records = {
        "text": ["a b c", "d e f g", "h i"],
        "tags": ["X Y X", "Y Y Y X", "X X"],
        "label": ["p", "q", "p"],
    }
    fields = {"text": Text(), "tags": Tags(), "label": Label()}
    data = SequenceDataModule(records, records, fields=fields, batching=Packing(5, 10, attention="varlen"))
    (batch,) = data.iterate_batches("val")
    text, order = batch["text"], batch["index"].tolist()
    lengths = [len(records["text"][index].split()) for index in order]
    assert data.decode(text["input_ids"]) == [" ".join(records["text"][index] for index in order)]
    assert data.decode(batch["tags"], "tags") == [" ".join(records["tags"][index] for index in order).split()]
    assert text["position_ids"].tolist() == [[position for length in lengths for position in range(length)]]
    assert (
        text["cu_seq_lens_q"].tolist() == text["cu_seq_lens_k"].tolist() == np.cumsum([0, *lengths]).tolist()
    )
    assert (text["cu_seq_lens_q"].dtype, text["max_length_q"], text["max_length_k"]) == (torch.int32, 4, 4)
    assert "attention_mask" not in text
    assert batch["label"].shape == (3,)


def test_boundaries_follow_a_transform_that_deletes_tokens():
    data = create_data(VARLEN, augment=[DeleteTokens(0.5), CausalLM()])
    for batch in data.iterate_batches("train"):
        text = batch["text"]
        assert text["input_ids"].shape == (1, text["cu_seq_lens_q"][-1])
        assert text["input_ids"].numel() < batch["meta"]["tokens"]
        assert text["max_length_q"] == text["cu_seq_lens_q"].diff().max()
        assert (text["input_ids"] > 2).all()


@pytest.mark.parametrize("split", ["train", "val"])
def test_dummy_batch_is_flattened(split):
    data = create_data(VARLEN)
    (batch,) = data.loader(split, rank=7, ranks=8)
    text = data.on_after_batch_transfer(batch, 0)["text"]
    assert (batch["meta"]["examples"], text["input_ids"].shape[1]) == (0, text["cu_seq_lens_q"][-1])


@pytest.mark.parametrize("objective", [CausalLM(), MaskTokens()])
def test_flattening_and_label_selection_read_nothing_from_the_device(objective):
    data = create_data(VARLEN, augment=[objective])
    batch = next(data.iterate_batches("train", device="meta"))  # any read of a meta tensor raises
    assert batch["text"]["input_ids"].shape == (1, batch["meta"]["tokens"])
    assert select_labels(batch).indices.shape == (batch["meta"]["targets"],)


@pytest.mark.parametrize("batching", [VARLEN, Packing(24, 48), Buckets(48)])
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_loss_at_selected_positions_equals_the_model_loss(name, batching):
    model, data = create_model(name, VOCAB_SIZE), create_data(batching, is_decoder(name))
    data.configure_for_model(model)
    for batch in data.iterate_batches("train"):
        output = model(**batch["text"])
        indices, labels = select_labels(batch, shift=is_decoder(name))
        assert len(indices) == (batch["text"]["labels"] != -100).sum()
        assert_close(F.cross_entropy(output.logits.flatten(0, 1)[indices], labels), output.loss)


def test_selection_pads_with_ignored_labels():
    batch = {"text": {"labels": torch.tensor([[-100, 7, 9]])}, "meta": {"targets": 3}}
    assert select_labels(batch).labels.tolist() == [7, 9, -100]


def test_batches_have_similar_attention_cost_and_cover_the_epoch():
    lengths = np.random.default_rng(0).choice([4, 8, 16, 128], 2000, p=[0.5, 0.3, 0.15, 0.05])
    records = {"text": [[1] * length for length in lengths]}

    def measure_spread(attention):
        batching = Packing(128, 1024, attention=attention)
        batches = list(
            SequenceDataModule(records, fields={"text": Ids(size=2)}, batching=batching).loader("train")
        )
        assert sorted(torch.cat([batch["index"] for batch in batches]).tolist()) == list(range(len(lengths)))
        costs = sorted(float(batch["meta"]["lengths"]["text"].square().sum()) for batch in batches)[1:]
        return np.std(costs) / np.mean(costs)  # without the cheapest, which may be the epoch's short batch

    assert measure_spread("varlen") < measure_spread("auto") / 2


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("prompts", [[[3, 4, 5, 6, 7, 8, 9]], [[3, 4, 5, 6, 7, 8, 9], [1, 1, 1, 1, 6, 5, 4]]])
def test_generation_equals_eager_attention(name, prompts):
    register_varlen_attention()
    ids = torch.tensor(prompts)
    options = {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    actual, expected = (
        create_model(name, VOCAB_SIZE, implementation)
        .generate(ids, attention_mask=ids != 1, **options)
        .logits
        for implementation in ("lit_seq_varlen", "eager")
    )
    assert_close(actual, expected)


def test_generation_with_static_cache_equals_eager_attention():
    register_varlen_attention()
    ids = torch.tensor([[3, 4, 5, 6, 7, 8, 9]])
    actual, expected = (
        create_model("mistral", VOCAB_SIZE, implementation).generate(
            ids, max_new_tokens=4, cache_implementation="static"
        )
        for implementation in ("lit_seq_varlen", "eager")
    )
    assert actual.equal(expected)


def test_model_that_was_switched_in_another_process_is_configured(monkeypatch):
    model = create_model("llama", VOCAB_SIZE)
    expected = compute_unpacked(model)
    create_data(VARLEN).configure_for_model(model)
    for interface in (transformers.AttentionInterface, transformers.AttentionMaskInterface):
        monkeypatch.delitem(interface._global_mapping, "lit_seq_varlen")
    assert_close(compute_loss_and_gradients(model, create_data(VARLEN)), expected)


def test_softcapping_is_applied():
    model = create_model("gemma2", VOCAB_SIZE, "eager", attn_logit_softcapping=0.1, query_pre_attn_scalar=1)
    expected = compute_unpacked(model)
    assert_close(compute_loss_and_gradients(model, create_data(VARLEN)), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.filterwarnings("error:lit_seq_varlen runs one segment")
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention_dropout_is_applied(device, dropout):
    model = create_model("llama", VOCAB_SIZE, attention_dropout=dropout).to(device, torch.bfloat16).train()
    data = create_data(VARLEN)
    data.configure_for_model(model)
    text = next(data.iterate_batches("train", device=device))["text"]
    assert model(**text).logits.equal(model(**text).logits) == (dropout == 0)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text", "bert", "modernbert"])
def test_fused_kernel_gives_unpacked_loss_and_gradients(name, monkeypatch):
    model, causal = create_model(name, VOCAB_SIZE, "eager").cuda(), is_decoder(name)
    expected = compute_unpacked(model, causal)
    data = create_data(VARLEN, causal)
    with torch.autocast("cuda", torch.float16):
        compute_loss_and_gradients(model, data)  # the first use compares the kernel with the fallback
        monkeypatch.delattr("lit_seq.attention.varlen._attend_each_segment")
        assert_close(compute_loss_and_gradients(model, data), expected, tolerance=0.02)
