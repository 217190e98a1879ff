"""The formats of a packed batch, the choice among them for a model, and padding-free attention."""

from lit_seq.attention.cudnn import disable_cudnn_attention
from lit_seq.attention.model_format import ModelFormat, find_text_models, select_model_format
from lit_seq.attention.packed_batch import PackedFormat, build_packed_attention
from lit_seq.attention.varlen import register_varlen_attention

__all__ = [
    "ModelFormat",
    "PackedFormat",
    "build_packed_attention",
    "disable_cudnn_attention",
    "find_text_models",
    "register_varlen_attention",
    "select_model_format",
]
