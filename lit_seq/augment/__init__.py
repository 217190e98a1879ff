"""Noise transforms and training objectives that run on the batch's device, seeded per segment."""

from lit_seq.augment.base import Objective, Transform
from lit_seq.augment.composition import Chain, OneOf, Transforms
from lit_seq.augment.denoising import CorruptSpans, InfillSpans
from lit_seq.augment.field_info import TextFieldInfo
from lit_seq.augment.frame_masking import MaskFeatures, MaskTime
from lit_seq.augment.lookahead import Lookahead
from lit_seq.augment.masking import MaskSpans, MaskTokens, MaskWords
from lit_seq.augment.noise import RandomizeTokens, WordDropout
from lit_seq.augment.objectives import CausalLM, DetectReplaced, SeqToSeq
from lit_seq.augment.pipeline import TransformPipeline
from lit_seq.augment.random_context import Context
from lit_seq.augment.ratios import Schedule
from lit_seq.augment.reordering import DeleteTokens, ShuffleTokens, SwapField
from lit_seq.augment.token_batch import Tokens

__all__ = [
    "CausalLM",
    "Chain",
    "Context",
    "CorruptSpans",
    "DeleteTokens",
    "DetectReplaced",
    "InfillSpans",
    "Lookahead",
    "MaskFeatures",
    "MaskSpans",
    "MaskTime",
    "MaskTokens",
    "MaskWords",
    "Objective",
    "OneOf",
    "RandomizeTokens",
    "Schedule",
    "SeqToSeq",
    "ShuffleTokens",
    "SwapField",
    "TextFieldInfo",
    "Tokens",
    "Transform",
    "TransformPipeline",
    "Transforms",
    "WordDropout",
]
