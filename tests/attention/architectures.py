"""Tiny random models of many ``transformers`` architectures."""

import torch
import transformers

WINDOW = 5
_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 32,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_MIXED_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_BART = {
    "d_model": 32,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 32,
    "init_std": 0.2,
}
_SPARSE_LATENT_ATTENTION = {
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
    "num_key_value_heads": 4,
    "index_topk": WINDOW,
    "index_head_dim": 16,
}
_ESM = {"mask_token_id": 2, "token_dropout": True}

DECODERS = {
    "gpt2": {},
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "olmo2": {},
    "granite": {},
    "gemma": {},
    "phi": {},
    "gpt_neox": {},
    "gpt_bigcode": {},
    "gptj": {"rotary_dim": 4},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.2},
    "falcon": {"head_dim": None},
    "bloom": {},
    "mpt": {},
    "stablelm": {},
    "mistral": {"sliding_window": WINDOW},
    "phi3": {"sliding_window": WINDOW},
    "starcoder2": {"sliding_window": WINDOW},
    "gemma2": _MIXED_WINDOWS,
    "gemma3_text": _MIXED_WINDOWS,
    "cohere2": _MIXED_WINDOWS,
    "gpt_oss": _MIXED_WINDOWS | _EXPERTS,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
    "mixtral": _EXPERTS,
    "phimoe": _EXPERTS | {"sliding_window": WINDOW},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "llama4_text": {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 32, "num_local_experts": 2},
    "bart": _BART,
    "marian": _BART | {"decoder_start_token_id": 0},
    "trocr": _BART,
    "openai-gpt": {},
    "deepseek_v32": _SPARSE_LATENT_ATTENTION,
}
ENCODERS = {
    "bert": {},
    "roberta": {},
    "xlm-roberta": {},
    "electra": {"embedding_size": 32},
    "albert": {"embedding_size": 32},
    "distilbert": {"hidden_dim": 32},
    "mpnet": {},
    "xlm": {"pad_index": 1},
    "roformer": {},
    "layoutlm": {},
    "ultrabert": _MIXED_WINDOWS,
    "longformer": {"attention_window": 2 * WINDOW},
    "big_bird": {"attention_type": "original_full"},
    "modernbert": {"local_attention": 2 * WINDOW, "global_attn_every_n_layers": 2},
    "esm": _ESM | {"position_embedding_type": "rotary"},
    "esm/absolute": _ESM | {"emb_layer_norm_before": True},
    "deberta": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    "deberta-v2": {
        "relative_attention": True,
        "pos_att_type": ["c2p", "p2c"],
        "position_biased_input": False,
    },
}
# State passes between positions outside attention.
RECURRENT_DECODERS = {
    "mamba": {"state_size": 4},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8},
    "rwkv": {"attention_hidden_size": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}
CONVOLUTIONAL_ENCODERS = {"convbert": {"embedding_size": 32, "head_dim": None}, "fnet": {}}
_ALL_ENCODERS = ENCODERS | CONVOLUTIONAL_ENCODERS


def is_decoder(name):
    return name not in _ALL_ENCODERS


def create_model(name, vocab_size, implementation=None, auto=None, **overrides):
    """Return a model in evaluation mode. ``auto`` is its class, by default a language model."""
    settings = _SIZES | (DECODERS | RECURRENT_DECODERS | _ALL_ENCODERS).get(name, {}) | overrides
    settings = {key: value for key, value in settings.items() if value is not None}
    config = transformers.AutoConfig.for_model(name.partition("/")[0], vocab_size=vocab_size, **settings)
    if auto is None:
        auto = transformers.AutoModelForCausalLM if is_decoder(name) else transformers.AutoModelForMaskedLM
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation=implementation).eval()
