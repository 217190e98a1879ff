# @package _global_
# A pretrained decoder, on texts, prompts with answers, or chats.
defaults:
  - hf_base
  - _self_
  - override /batching: packing
  - override /augment: [causal]

model:
  _target_: lit_seq.models.HFCausalLM

text_defaults:
  eos: true
