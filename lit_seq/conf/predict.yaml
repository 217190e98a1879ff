# The primary config of `lit-seq predict`. The fields and the model come from the checkpoint.
defaults:
  - saved_run
  - _self_

input: ???  # any value that data.train accepts; target columns are optional
output: predictions.txt  # line N is for record N; a *.jsonl file contains JSON strings
max_new_tokens: null  # the generation limit; default: the run's model.max_new_tokens, or 64
max_tokens: 4096  # rows x padded width, per device
per_token: null  # the text field to whose tokens the outputs of your own model are aligned
cache_dir: null

trainer:
  _target_: lightning.Trainer
  _convert_: all
  accelerator: auto
  devices: 1
  precision: 32-true
  logger: false
  enable_progress_bar: true

hydra:
  job_logging:
    handlers:
      console:
        stream: ext://sys.stderr  # `output` may be /dev/stdout
