# @package _global_
# A pretrained encoder, on masked texts.
defaults:
  - hf_base
  - _self_
  - override /batching: packing

model:
  _target_: lit_seq.models.HFMaskedLM
