# @package data.batching
# Packed batches of a few dozen sentences, for fine-tuning on a small dataset.
defaults:
  - packing@_here_
  - _self_

max_tokens: 1024
