# Token ids, such as binarized fairseq or Megatron data.
defaults:
  - base
  - /field@fields.text: ids
  - _self_

train: ???
