# The primary config of `lit-seq train` and `lit-seq prepare`.
defaults:
  - data: text
  - batching: buckets
  - augment: [mask]
  - trainer: default
  - callbacks: [seeding, rng, monitor]
  - hydra/command
  - _self_
  - model: transformer  # last, so that a pretrained model can change the defaults of the others

seed: 0  # determines the initial weights, the data order, the masks and the dropout
resume: auto  # auto: from this run's last checkpoint, if any; null: from step 0; or a checkpoint's path
root_dir: runs  # contains a directory for each run, named by a hash of its settings
run_dir: null  # an explicit run directory, instead of one under root_dir

checkpoint:
  _target_: lit_seq.cli.checkpoints.LastCheckpoint
  dirpath: ${run_dir}/checkpoints
  every_n_train_steps: 50
  save_top_k: 0  # the number of numbered checkpoints to keep in addition to last.ckpt: 0, 1, or -1 for all
