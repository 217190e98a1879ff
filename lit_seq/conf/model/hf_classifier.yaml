# @package _global_
# A pretrained model with a new head, on the columns text and label.
defaults:
  - hf_base
  - _self_
  - override /data: classification
  - override /batching: grouped
  - override /augment: []

model:
  _target_: lit_seq.models.HFClassifier

text_defaults:
  overflow: truncate
