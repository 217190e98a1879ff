# The settings of each command that starts from a checkpoint.
defaults:
  - hydra/command
  - _self_

checkpoint: ???  # a file, or the run directory of `lit-seq train`
model: {}  # default: the run's; or module.Class, and +model.NAME=VALUE for an argument
trust_checkpoint: false  # true lets the settings in the checkpoint call any function
