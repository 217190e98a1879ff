# The primary config of `lit-seq inspect`, which extends that of `lit-seq train`.
defaults:
  - lit_seq
  - _self_

output: null  # also save the report: a path that ends in .html or .json, or a list of paths
examples: 3  # the number of rows to decode from each split
