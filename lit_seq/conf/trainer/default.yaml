_target_: lightning.Trainer
_convert_: all
accelerator: auto
strategy: auto
devices: 1
num_nodes: 1
precision: 32-true
accumulate_grad_batches: 1
gradient_clip_val: 1.0
deterministic: warn  # exact resume on a GPU requires deterministic kernels

max_epochs: null
max_steps: ${lit_seq.calc:'200 if ${.max_epochs} == None else -1'}  # no limit once max_epochs is set

# Every 50 optimizer steps, because Lightning counts this interval in batches.
val_check_interval: ${lit_seq.calc:'50 * ${.accumulate_grad_batches}'}
check_val_every_n_epoch: null
num_sanity_val_steps: 0

default_root_dir: ${oc.select:run_dir,null}
logger:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: ${oc.select:run_dir,.}
  name: logs
log_every_n_steps: 10
enable_progress_bar: true
enable_model_summary: false
