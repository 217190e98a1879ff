defaults:
  # These groups come with the installed package. Groups in this directory can extend or override them.
  - data: text
  - batching: buckets
  - augment: [mask]
  - trainer: default
  - _self_

hydra:
  searchpath: [pkg://lit_seq.conf]

seed: 0
width: 32
run_dir: ${hydra:runtime.output_dir}

data:
  train: ???
  val: 0.1
  batching:
    max_tokens: ${lit_seq.calc:'2 ** 15 // ${width}'}
