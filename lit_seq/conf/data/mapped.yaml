# Text, with the columns that a function adds or replaces.
defaults:
  - text
  - _self_

train:
  _target_: lit_seq.sources.Mapped
  source: ???
  function:
    _target_: hydra.utils.get_method
    path: ???  # module.function
  version: ???  # change it with the function
  batched: false
