"""Save small, randomly initialized models with tokenizers for the words ``w0`` to ``w19``."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerFast,
)

_SPECIAL_TOKENS = {"pad": "[PAD]", "eos": "[SEP]", "unk": "[UNK]", "bos": "[CLS]", "mask": "[MASK]"}
_PIECES = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), "'", ":"]
TOKENS = [*_SPECIAL_TOKENS.values(), *(f"w{index}" for index in range(20)), *_PIECES]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32}
_ARCHITECTURES = {
    "bert": (
        AutoModelForMaskedLM,
        "[CLS] $A [SEP]",
        _SIZES | {"intermediate_size": 32, "initializer_range": 0.1},
    ),
    "gpt2": (AutoModelForCausalLM, "$A", _SIZES),
    "t5": (
        AutoModelForSeq2SeqLM,
        "$A [SEP]",
        {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 2, "num_layers": 1, "decoder_start_token_id": 0},
    ),
}


def save_tiny_model(model_type, directory):
    """Save a ``"bert"``, ``"gpt2"`` or ``"t5"`` in ``directory``, and return that as a string."""
    auto_class, template, sizes = _ARCHITECTURES[model_type]
    backend = Tokenizer(
        models.WordPiece({token: index for index, token in enumerate(TOKENS)}, unk_token="[UNK]")
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    backend.post_processor = processors.TemplateProcessing(
        template, f"{template} $B:1", special_tokens=[("[CLS]", 3), ("[SEP]", 1)]
    )
    roles = _SPECIAL_TOKENS if model_type == "bert" else ["pad", "eos", "unk", "bos"]
    tokens = {f"{role}_token": _SPECIAL_TOKENS[role] for role in roles}
    PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=32, **tokens).save_pretrained(
        directory
    )
    token_ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, vocab_size=len(TOKENS), **token_ids, **sizes)
    auto_class.from_config(config).save_pretrained(directory)
    return str(directory)
