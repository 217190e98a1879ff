"""The verification finds errors anywhere in a batch, accepts rounding errors, and is safe to run on CUDA."""

import pytest
import transformers
from attention.architectures import create_model
from attention.packed_runs import VOCAB_SIZE, create_data
from torch.utils._python_dispatch import TorchDispatchMode

from lit_seq import Packing


@pytest.mark.parametrize(
    ("packing", "settings"),
    [
        (Packing(48, 48), {"floor_scale": 20}),
        (Packing(24, 96, attention="varlen"), {"floor_scale": 60, "attention_chunk_size": 64}),
    ],
)
def test_error_that_shows_only_in_later_columns_raises(packing, settings):
    model = create_model("llama4_text", VOCAB_SIZE, no_rope_layers=[1, 0], attn_scale=1.0, **settings)
    with pytest.raises(ValueError, match=f"in rows of {packing.length} tokens"):
        create_data(packing).configure_for_model(model)


def test_limit_that_only_the_longest_example_exceeds_raises():
    model = create_model("llama4_text", VOCAB_SIZE, attention_chunk_size=22)
    with pytest.raises(ValueError, match="does not support chunked attention"):
        create_data(Packing(24, 48, attention="varlen")).configure_for_model(model)


def test_overridden_causality_keeps_the_first_position_of_the_model():
    data = create_data(Packing(24, 48, causal=True))
    data.configure_for_model(create_model("roberta", VOCAB_SIZE))
    assert next(data.iterate_batches("val"))["text"]["position_ids"][0, 0] == 2


def test_model_without_a_vocabulary_is_verified():
    model = create_model("canine", VOCAB_SIZE, auto=transformers.AutoModel, downsampling_rate=1)
    with pytest.raises(ValueError, match=r"(?s)CanineModel.*Use `Buckets`"):
        create_data(Packing(24, 48, attention="varlen"), augment=[]).configure_for_model(model)


def test_model_that_amplifies_rounding_errors_is_accepted_in_bfloat16():
    model = create_model("bert", VOCAB_SIZE, num_hidden_layers=16, initializer_range=0.4).bfloat16()
    data = create_data(Packing(24, 48), causal=False)
    data.configure_for_model(model)
    assert next(data.iterate_batches("val"))["text"]["attention_mask"].ndim == 4


def test_block_sparse_attention_is_not_replaced_by_dense_attention():
    sparse = {"index_block_size": 2, "index_topk_blocks": 2, "index_n_heads": 2, "index_head_dim": 8}
    settings = {"layer_types": ["indexed_attention"] * 2, "mlp_layer_types": ["dense"] * 2, "rotary_dim": 4}
    model = create_model("minimax_m3_vl_text", VOCAB_SIZE, dense_intermediate_size=32, **sparse | settings)
    with pytest.raises(ValueError, match="does not support `block_indices`"):
        create_data(Packing(24, 48, attention="varlen")).configure_for_model(model)


def test_long_flat_row_is_verified_in_part(monkeypatch):
    """The unpacked reference has a dense mask, for which a flat batch need not leave enough memory."""
    monkeypatch.setattr("lit_seq.attention.probe._MAX_FLAT_WIDTH", 32)
    model, widths = create_model("llama", VOCAB_SIZE), set()
    model.model.norm.register_forward_hook(lambda module, args, states: widths.add(states.shape[1]))
    create_data(Packing(48, 48, attention="varlen")).configure_for_model(model)
    assert max(widths) == 32


def test_logits_of_a_full_row_are_not_computed():
    model, widths = create_model("llama", VOCAB_SIZE), set()
    model.lm_head.register_forward_hook(lambda module, args, logits: widths.add(logits.shape[1]))
    create_data(Packing(48, 48)).configure_for_model(model)
    assert max(widths) <= 16


class IndexErrorRecorder(TorchDispatchMode):
    """Record the operators that index out of bounds, which on CUDA makes every later operator fail."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        try:
            return operator(*args, **kwargs or {})
        except (IndexError, RuntimeError) as error:
            if "out of" in str(error):
                self.operators.append(operator)
            raise


def test_sparse_attention_is_not_indexed_out_of_bounds():
    model = create_model("deepseek_v32", VOCAB_SIZE)
    with IndexErrorRecorder() as recorder:
        create_data(Packing(24, 48)).configure_for_model(model)
    assert not recorder.operators


def test_large_pad_id_is_not_tried_as_a_position():
    model = create_model("gpt2", 100, pad_token_id=99)
    data = create_data(Packing(24, 48, attention="flex"))
    with IndexErrorRecorder() as recorder, pytest.raises(ValueError, match="Use `Buckets`"):
        data.configure_for_model(model)
    assert not recorder.operators
