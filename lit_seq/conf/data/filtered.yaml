# Text, with the records for which a function is true.
defaults:
  - text
  - _self_

train:
  _target_: lit_seq.sources.Filtered
  source: ???
  function:
    _target_: hydra.utils.get_method
    path: ???  # module.function
  version: ???  # change it with the function
  batched: false
