# The primary config of `lit-seq export`.
defaults:
  - saved_run
  - _self_

output_dir: ???  # a new or empty directory
