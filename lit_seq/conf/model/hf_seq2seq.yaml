# @package _global_
# A pretrained encoder-decoder, on the columns source and target.
defaults:
  - hf_base
  - _self_
  - override /data: translation
  - override /batching: grouped
  - override /augment: [seq2seq]

model:
  _target_: lit_seq.models.HFSeq2SeqLM

text_defaults:
  overflow: truncate
