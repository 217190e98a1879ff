# @package callbacks.monitor
_target_: lit_seq.callbacks.DataMonitor
every_n_steps: null  # default: the Trainer's log_every_n_steps
