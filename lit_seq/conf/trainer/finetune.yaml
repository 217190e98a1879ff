# A few epochs of a pretrained model.
defaults:
  - default
  - _self_

precision: null  # default: bf16-mixed on a GPU that supports it, and else 32-true
deterministic: true  # with `warn`, the fused attention kernels stay nondeterministic

max_steps: -1
max_epochs: ${lit_seq.calc:'3 if ${.max_steps} == -1 else None'}
val_check_interval: ${lit_seq.calc:'500 * ${.accumulate_grad_batches}'}
