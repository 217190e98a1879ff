"""Packing gives the unpacked loss and gradients with any model, or raises before the first step."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from attention.architectures import (
    CONVOLUTIONAL_ENCODERS,
    DECODERS,
    ENCODERS,
    RECURRENT_DECODERS,
    create_model,
    is_decoder,
)
from attention.packed_runs import (
    VOCAB_SIZE,
    assert_close,
    assert_unpacked_logits,
    compute_loss_and_gradients,
    compute_unpacked,
    create_data,
)
from torch.nn import functional as F

from lit_seq import Buckets, Packing

OWN_ATTENTION = {"bloom", "mpt", "gpt_neo", "mpnet", "deberta", "deberta-v2", "trocr", "openai-gpt"}
OWN_ATTENTION |= {"xlm", "roformer", "layoutlm", "longformer", "big_bird"}
EAGER_ONLY = OWN_ATTENTION | {"gptj", "gpt_oss", "gemma2"}
WITHOUT_VARLEN = OWN_ATTENTION | {"llama4_text", "bart", "marian", "deepseek_v32"}
WITHOUT_MASK = {"deepseek_v32", "ultrabert"}


@pytest.mark.parametrize("name", DECODERS | ENCODERS)
def test_packed_loss_and_gradients_equal_unpacked(name):
    causal = is_decoder(name)
    expected = compute_unpacked(create_model(name, VOCAB_SIZE, "eager"), causal)
    cases = [("eager", "auto")] + [("eager", "mask")] * (name not in WITHOUT_MASK)
    cases += [("sdpa", "auto")] * (name not in EAGER_ONLY) + [("eager", "varlen")] * (
        name not in WITHOUT_VARLEN
    )
    for implementation, attention in cases:
        model = create_model(name, VOCAB_SIZE, implementation)
        data = create_data(Packing(24, 48, attention=attention), causal)
        actual = compute_loss_and_gradients(model, data)
        torch.testing.assert_close(
            actual, expected, atol=2e-4, rtol=2e-4, msg=f"{implementation}, {attention}: {{}}".format
        )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("biogpt", {}),  # its loss reads `attention_mask` as a padding mask
        ("markuplm", {}),
        ("xlnet", {"d_head": 8, "d_inner": 32, "max_position_embeddings": None}),
    ],
)
def test_token_classifier_gives_unpacked_logits(name, settings):
    model = create_model(name, VOCAB_SIZE, "eager", transformers.AutoModelForTokenClassification, **settings)
    assert_unpacked_logits(model, Packing(24, 48))


def test_load_balancing_loss_ignores_padding():
    model = create_model("mixtral", VOCAB_SIZE, output_router_logits=True, router_aux_loss_coef=1.0)
    expected = compute_loss_and_gradients(model, create_data(Buckets(None, 9)))
    assert_close(compute_loss_and_gradients(model, create_data(Packing(24, 96))), expected)


def test_model_with_a_window_for_each_layer_gives_unpacked_loss():
    settings = {
        "head_dim": 16,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "per_layer_config": {0: {"sliding_window": 3}, 1: {"sliding_window": 5}, 2: {"sliding_window": None}},
    }
    model = create_model("neomme", VOCAB_SIZE, "eager", transformers.AutoModelForMaskedLM, **settings)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)  # some are initialized to zero
    expected = compute_unpacked(model, causal=False)
    assert_close(compute_loss_and_gradients(model, create_data(Packing(24, 48), causal=False)), expected)


@pytest.mark.parametrize("name", ["longformer", "layoutlm"])
def test_adapted_model_gives_unpacked_gradients_with_activation_checkpointing(name):
    model = create_model(name, VOCAB_SIZE, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0).train()
    expected = compute_unpacked(model, causal=False)
    model.activation_checkpointing_enable()
    assert_close(compute_loss_and_gradients(model, create_data(Packing(24, 48), causal=False)), expected)
    assert_close(compute_unpacked(model, causal=False), expected)


@pytest.mark.parametrize("name", sorted(WITHOUT_VARLEN))
def test_varlen_raises_for_model_that_ignores_boundaries(name):
    data = create_data(Packing(24, 48, attention="varlen"), is_decoder(name))
    model, ids = create_model(name, VOCAB_SIZE, "eager"), torch.tensor([[3, 4, 5]])
    expected = model(ids).logits
    with pytest.raises(ValueError, match=r"(?s)attention='varlen'.*leave `attention`"):
        data.configure_for_model(model)
    assert model.config._attn_implementation == "eager"
    assert model(ids).logits.equal(expected)


@pytest.mark.parametrize("name", RECURRENT_DECODERS | CONVOLUTIONAL_ENCODERS)
def test_model_that_leaks_state_raises_and_recommends_buckets(name):
    model = create_model(name, VOCAB_SIZE)
    with pytest.raises(ValueError, match=rf"(?s){type(model).__name__}.*Use `Buckets`"):
        create_data(Packing(24, 48), is_decoder(name)).configure_for_model(model)


def test_recurrent_model_raises_even_if_its_weights_pass_no_state_yet():
    model = create_model("rwkv", VOCAB_SIZE)
    for block in model.rwkv.blocks:
        block.attention.output.weight.data.zero_()
        block.feed_forward.value.weight.data.zero_()
    with pytest.raises(ValueError, match="examples affect each other"):
        create_data(Packing(24, 48)).configure_for_model(model)
    assert not model.rwkv.blocks[0].attention.output.weight.any()


def test_untrained_recurrent_mixture_of_experts_raises_in_bfloat16():
    model = create_model("jamba", VOCAB_SIZE, initializer_range=0.02).bfloat16()
    with pytest.raises(ValueError, match="examples affect each other"):
        create_data(Packing(24, 48)).configure_for_model(model)


def convolve_segments(hidden_states, weight, bias=None, activation=None, seq_idx=None, **_):
    """A reference for the `causal_conv1d` kernel, which needs a GPU."""
    output = 0
    for distance in range(weight.shape[-1]):
        shifted = F.pad(hidden_states, (distance, -distance))
        if seq_idx is not None:
            shifted = shifted * (F.pad(seq_idx, (distance, -distance), value=-2) == seq_idx)[:, None]
        output = output + shifted * weight[:, -1 - distance, None]
    return output if bias is None else output + bias[:, None]


def test_convolutional_model_that_takes_seq_idx_gives_unpacked_loss(monkeypatch):
    model = create_model("lfm2", VOCAB_SIZE)
    expected = compute_unpacked(model)
    monkeypatch.setattr("transformers.models.lfm2.modeling_lfm2.causal_conv1d_fn", convolve_segments)
    assert_close(compute_loss_and_gradients(model, create_data(Packing(24, 48))), expected)


@pytest.mark.parametrize("name", ["llama", "mistral", "bert", "bloom"])
def test_bfloat16_model_gives_unpacked_loss_under_eager(name):
    model, causal = create_model(name, VOCAB_SIZE, "eager").bfloat16(), is_decoder(name)
    loss, _ = compute_loss_and_gradients(model, create_data(Packing(24, 48), causal))
    assert_close(loss, compute_unpacked(model, causal)[0], tolerance=0.02)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("name", ["llama", "mistral", "bert"])
def test_flex_attention_gives_unpacked_loss(name):
    causal = is_decoder(name)
    expected, _ = compute_unpacked(create_model(name, VOCAB_SIZE, "eager"), causal)
    model = create_model(name, VOCAB_SIZE, "flex_attention")
    data = create_data(Packing(24, 96), causal)
    data.configure_for_model(model)
    (batch,) = data.iterate_batches("val")
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # it has no backward pass on the CPU
        assert_close(model(**batch["text"]).loss, expected)


def flash_attn_func(query, key, value, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    distances = torch.arange(query.shape[1])[:, None] - torch.arange(key.shape[1])
    left, right = (size if size >= 0 else key.shape[1] for size in window_size)
    mask = (distances <= left) & (-distances <= (0 if causal else right))
    states = (each.transpose(1, 2) for each in (query, key, value))
    return F.scaled_dot_product_attention(*states, mask, scale=softmax_scale, enable_gqa=True).transpose(1, 2)


def flash_attn_varlen_func(
    query,
    key,
    value,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
):
    lengths = cu_seqlens_q.diff().tolist()
    assert (cu_seqlens_q.dtype, max_seqlen_q) == (torch.int32, max(lengths))
    segments = zip(*(each[None].split(lengths, 1) for each in (query, key, value)), strict=True)
    return torch.cat(
        [flash_attn_func(*each, 0.0, softmax_scale, causal, window_size)[0] for each in segments]
    )


@pytest.fixture
def create_flash_model(monkeypatch):
    """Run the FlashAttention dispatch of ``transformers`` over reference kernels."""
    flash = transformers.modeling_flash_attention_utils
    kernels = SimpleNamespace(flash_attn_func=flash_attn_func, flash_attn_varlen_func=flash_attn_varlen_func)
    monkeypatch.setattr(
        "transformers.integrations.hub_kernels.load_and_register_attn_kernel", lambda *_, **__: kernels
    )
    monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *_: None)
    monkeypatch.setattr(flash, "_loaded_implementation", None)

    def create(name):
        model = create_model(name, VOCAB_SIZE, "eager")
        model.config._attn_implementation = "flash_attention_2"
        return model

    return create


@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "mistral", "gemma3_text", "bert", "roberta", "modernbert", "esm"]
)
def test_flash_attention_with_several_rows_gives_unpacked_loss(create_flash_model, name):
    causal = is_decoder(name)
    actual = compute_loss_and_gradients(create_flash_model(name), create_data(Packing(24, 48), causal))
    assert_close(actual, compute_unpacked(create_model(name, VOCAB_SIZE, "eager"), causal))


def test_flash_attention_accepts_positions_only_for_one_row(create_flash_model):
    model = create_flash_model("llama")
    actual = compute_loss_and_gradients(model, create_data(Packing(24, 24, attention="positions")))
    assert_close(actual, compute_unpacked(model))
    with pytest.raises(ValueError, match="examples affect each other"):
        create_data(Packing(24, 48, attention="positions")).configure_for_model(model)


@pytest.mark.parametrize("name", ["mistral", "gemma3_text", "modernbert"])
@pytest.mark.parametrize("attention", ["auto", "mask", "varlen"])
def test_window_longer_than_the_probe_is_kept(name, attention):
    window = {"local_attention": 36} if name == "modernbert" else {"sliding_window": 18}
    model, causal = create_model(name, VOCAB_SIZE, **window), is_decoder(name)
    expected = compute_unpacked(model, causal)
    assert_close(
        compute_loss_and_gradients(model, create_data(Packing(24, 48, attention=attention), causal)), expected
    )


@pytest.mark.parametrize("batching", [Buckets(None, 1), Packing(24, 48)])
@pytest.mark.parametrize("name", ["bart", "marian", "gpt2"])
def test_causal_loss_predicts_the_next_token(name, batching):
    model = create_model(name, VOCAB_SIZE)
    rows = [batch["text"]["input_ids"][0] for batch in create_data(Buckets(None, 1)).val_dataloader()]
    logits = torch.cat([model(input_ids=ids[None]).logits[0, :-1] for ids in rows])
    expected = F.cross_entropy(logits, torch.cat([ids[1:] for ids in rows]))
    assert_close(compute_loss_and_gradients(model, create_data(batching))[0], expected.detach())
