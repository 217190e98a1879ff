# The primary config of `lit-seq replay`, which extends that of `lit-seq train`.
# `resume` (auto, null or a path) selects the checkpoint that provides the run's parallel configuration.
defaults:
  - lit_seq
  - _self_

step: null  # zero-based, as in the logs; default: the step at which the checkpoint resumes
output: null  # also save the report: a path that ends in .html or .json, or a list of paths
