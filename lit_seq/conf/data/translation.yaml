# Parallel files, for augment=seq2seq: 'data.train={source: train.de, target: train.en}'
defaults:
  - base
  - /field@fields.source: text
  - /field@fields.target: text
  - _self_

train: ???
fields:
  target:
    eos: true
