import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.pytorch.plugins import HalfPrecision
from support import create_datamodule

from lit_seq import Buckets, Packing, Text
from lit_seq.augment import CausalLM, MaskTokens

LENGTHS = [3, 9, 4, 12, 2, 7, 5, 16, 6]
TINY_CONFIG = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
MODELS = {
    "gpt2": (CausalLM, {"n_embd": 16, "n_layer": 2, "n_head": 2}),
    "llama": (CausalLM, TINY_CONFIG),
    "bert": (MaskTokens, TINY_CONFIG),
    "roberta": (MaskTokens, TINY_CONFIG),
    "distilbert": (MaskTokens, {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32}),
}


def evaluate_model(model, data):
    """Return the logits of each example, and the mean loss over all targets."""
    logits, loss, target_count = {}, 0, 0
    for batch in data.val_dataloader():
        mask = batch["text"]["attention_mask"]
        with torch.no_grad():
            output = model(**data.on_after_batch_transfer(batch, 0)["text"])
        example_logits = output.logits[mask].split(batch["meta"]["lengths"]["text"].tolist())
        logits.update(zip(batch["index"].tolist(), example_logits, strict=True))
        loss, target_count = (
            loss + output.loss * batch["meta"]["targets"],
            target_count + batch["meta"]["targets"],
        )
    return logits, loss / target_count


def check_packed_equals_unpacked(model_type, kernel, packing, fields=None):
    objective, sizes = MODELS[model_type]
    packed, unpacked = (
        create_datamodule(LENGTHS, mode, augment=[objective()], fields=fields)
        for mode in (packing, Buckets())
    )
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(packed.vocab()), initializer_range=0.3, **sizes
    )
    model_class = (
        transformers.AutoModelForCausalLM if objective is CausalLM else transformers.AutoModelForMaskedLM
    )
    torch.manual_seed(0)
    model = model_class.from_config(config, attn_implementation=kernel).eval()
    assert packed.loader("val").rank_sampler.batch_sampler.row_count < len(LENGTHS)
    torch.testing.assert_close(
        evaluate_model(model, packed), evaluate_model(model, unpacked), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", MODELS)
def test_packed_logits_and_loss_equal_unpacked(model_type, kernel):
    check_packed_equals_unpacked(
        model_type, kernel, Packing(20, 40, first_position=2 if model_type == "roberta" else None)
    )


def test_roberta_tokenizer_sets_first_position():
    fields = {"text": Text(tokenizer="FacebookAI/roberta-base")}
    check_packed_equals_unpacked("roberta", "sdpa", Packing(96, 192), fields)


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_position_ids_isolate_examples_in_decoders(model_type):
    check_packed_equals_unpacked(model_type, "sdpa", Packing(20, 40, attention="positions"))


def load_first_batch(packing, lengths=(3, 2), **options):
    data = create_datamodule(lengths, packing, **options)
    return data.on_after_batch_transfer(next(iter(data.val_dataloader())), 0)


def test_packed_row_has_positions_labels_and_block_mask():
    batch = load_first_batch(Packing(6), augment=[CausalLM()])
    assert batch["index"].tolist() == [0, 1]
    assert batch["text"]["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0]]
    assert batch["meta"]["segment_ids"].tolist() == [[0, 0, 0, 1, 1, -1]]
    assert batch["meta"]["cu_seqlens"].tolist() == [0, 3, 5]
    assert (batch["text"]["labels"] != -100).tolist() == [[False, True, True, False, True, False]]
    allowed = [
        "".join("x" if is_allowed else "." for is_allowed in row)
        for row in batch["text"]["attention_mask"][0, 0] == 0
    ]
    assert allowed == ["x.....", "xx....", "xxx...", "...x..", "...xx.", ".....x"]


@pytest.mark.parametrize(
    ("packing", "options", "causal"),
    [
        (Packing(32), {}, True),
        (Packing(32), {"augment": [MaskTokens()]}, False),
        (Packing(32, causal=False), {}, False),
        (Packing(32), {"fields": {"text": Text(tokenizer="distilbert/distilbert-base-uncased")}}, False),
        (Packing(32), {"fields": {"text": Text(tokenizer="distilbert/distilgpt2")}}, True),
    ],
)
def test_mask_causality_follows_setting_objective_and_tokenizer(packing, options, causal):
    mask = load_first_batch(packing, **options)["text"]["attention_mask"]
    assert bool(mask[0, 0, 0, 1] < 0) == causal


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_mask_equals_dense_mask():
    from torch.nn.attention.flex_attention import flex_attention

    dense, flex = (
        load_first_batch(Packing(20, attention=form), LENGTHS)["text"]["attention_mask"]
        for form in ("mask", "flex")
    )
    x = torch.randn(len(dense), 2, 20, 8, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, dense)
    torch.testing.assert_close(flex_attention(x, x, x, block_mask=flex), expected)


def test_mask_dtype_follows_batch_precision():
    data = create_datamodule([3, 2], Packing(6))
    batch = HalfPrecision("bf16-true").convert_input(next(iter(data.val_dataloader())))
    mask = data.on_after_batch_transfer(batch, 0)["text"]["attention_mask"]
    assert (mask.dtype, bool(mask.isfinite().all())) == (torch.bfloat16, True)


def test_rows_are_regrouped_each_epoch():
    loader = create_datamodule(range(11, 21), Packing(20, 40)).train_dataloader()
    first, second = ({frozenset(batch["index"].tolist()) for batch in loader} for _ in range(2))
    assert first != second


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(st.lists(st.integers(1, 16), min_size=1, max_size=80))
def test_row_count_equals_best_fit_decreasing(lengths):
    capacities = []
    for length in sorted(lengths, reverse=True):
        capacity = min((capacity for capacity in capacities if capacity >= length), default=None)
        if capacity is not None:
            capacities.remove(capacity)
        capacities.append((capacity or 16) - length)
    assert create_datamodule(
        lengths, Packing(16)
    ).train_dataloader().rank_sampler.batch_sampler.row_count == len(capacities)
