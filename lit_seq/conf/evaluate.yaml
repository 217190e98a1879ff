# The primary config of `lit-seq validate` and `lit-seq test`. The other settings come from the checkpoint.
defaults:
  - saved_run
  - augment: []  # default: the run's
  - _self_

data:
  val: null  # default: the run's
  test: null  # default: the run's
  cache_dir: null

trainer:
  _target_: lightning.Trainer
  _convert_: all
  accelerator: auto
  devices: 1
  precision: null  # default: the run's
  logger: false
  enable_progress_bar: true
