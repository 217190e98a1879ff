# The size of BERT-base, for a GPU.
defaults:
  - transformer
  - _self_

width: 768
layers: 12
heads: 12
learning_rate: 0.0003
warmup_steps: 2000
