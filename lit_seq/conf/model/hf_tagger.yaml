# @package _global_
# A pretrained model with a new head, on words and their tags.
defaults:
  - hf_base
  - _self_
  - override /data: tagging
  - override /batching: small_packing
  - override /augment: []

model:
  _target_: lit_seq.models.HFTagger

text_defaults:
  overflow: split
