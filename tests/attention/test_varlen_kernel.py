"""The CUDA path of ``"lit_seq_varlen"``, with torch's ``varlen_attn`` over reference operators on the CPU."""

import pytest
import torch
from attention.architectures import create_model, is_decoder
from attention.packed_runs import (
    VOCAB_SIZE,
    assert_close,
    compute_loss_and_gradients,
    compute_unpacked,
    create_data,
)
from attention.test_architectures import flash_attn_varlen_func

from lit_seq import Packing
from lit_seq.attention import varlen

VARLEN = Packing(24, 48, attention="varlen")

pytestmark = pytest.mark.filterwarnings("error:lit_seq_varlen runs one segment")


def attend(*args, causal, scale=None, window_size_left=None, window_size_right=None, **_):
    window = [-1 if size is None else size for size in (window_size_left, window_size_right)]
    return flash_attn_varlen_func(*args, softmax_scale=scale, causal=causal, window_size=window)


@pytest.fixture
def dropout_rates(monkeypatch):
    """Implement the FlashAttention operators on the CPU, and return the dropout rate of each call."""
    rates = []

    def run_forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, _, **options):
        if query.shape[-1] % 8:
            raise RuntimeError("head_size must be a multiple of 8")
        if value.shape != key.shape:
            raise RuntimeError("v must have the shape of k")
        rates.append(dropout)
        output = attend(query, key, value, cu_q, cu_k, max_q, max_k, causal=causal, **options)
        logsumexp = query.new_zeros(query.shape[1], len(query))
        return torch.empty_like(query).copy_(output), logsumexp, *torch.zeros(3, 2).unbind()

    def run_backward(gradient, query, key, value, _output, _logsumexp, *args, **options):
        *boundaries, _dropout, causal, _rng_state, _unused = args
        # The dispatcher has disabled autograd below an operator.
        with (
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
            torch.enable_grad(),
        ):
            inputs = [each.detach().requires_grad_() for each in (query, key, value)]
            return torch.autograd.grad(
                attend(*inputs, *boundaries, causal=causal, **options), inputs, gradient
            )

    monkeypatch.setattr(varlen, "_KERNEL_DEVICE_TYPE", "cpu")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", run_forward, "CPU")
        library.impl("_flash_attention_backward", run_backward, "CPU")
        yield rates


@pytest.mark.parametrize("name", ["mistral", "phi", "modernbert"])
def test_fused_kernel_gives_unpacked_loss_and_gradients(name, dropout_rates):
    model, causal = create_model(name, VOCAB_SIZE, "eager"), is_decoder(name)
    expected = compute_unpacked(model, causal)
    assert_close(compute_loss_and_gradients(model, create_data(VARLEN, causal)), expected)
    assert set(dropout_rates) == {0}


def test_fused_kernel_runs_latent_attention_with_smaller_values(dropout_rates):
    sizes = dict.fromkeys(
        ["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8
    )
    model = create_model("deepseek_v3", VOCAB_SIZE, "eager", num_key_value_heads=4, **sizes)
    expected = compute_unpacked(model)
    assert_close(compute_loss_and_gradients(model, create_data(VARLEN)), expected)
    assert dropout_rates


def test_fused_kernel_receives_the_dropout_rate(dropout_rates):
    model = create_model("mistral", VOCAB_SIZE, "eager", attention_dropout=0.25)
    expected = compute_unpacked(model)  # The reference operators drop nothing.
    assert_close(compute_loss_and_gradients(model.train(), create_data(VARLEN)), expected)
    assert dropout_rates[-1] == 0.25


@pytest.mark.usefixtures("dropout_rates")
def test_unsupported_head_size_warns_after_the_probe():
    model = create_model("llama", VOCAB_SIZE, "eager", head_dim=6)
    expected = compute_unpacked(model)
    with pytest.warns(UserWarning, match="head size 6: RuntimeError: head_size must be a multiple of 8"):
        assert_close(compute_loss_and_gradients(model, create_data(VARLEN)), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("dynamic", "dropout"), [(True, 0.0), (None, 0.25)])
def test_model_with_fused_kernel_compiles_as_one_graph(dropout_rates, dynamic, dropout):
    model = create_model("mistral", VOCAB_SIZE, attention_dropout=dropout).train()
    data = create_data(VARLEN)
    data.configure_for_model(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for batch in data.iterate_batches("train"):
        dropout_rates.clear()
        loss = compiled(**batch["text"]).loss
        assert dropout_rates[-1] == dropout
        assert_close(loss, model(**batch["text"]).loss)
        loss.backward()
