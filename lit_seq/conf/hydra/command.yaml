# @package hydra
# Hydra's settings for the `lit-seq` commands. Hydra creates no output directory, because `train` manages
# one that a restarted job can find.
defaults:
  - override job_logging: stdout
  - override hydra_logging: none  # Hydra would log the overrides, including any credentials in their URLs
  - _self_

run:
  dir: .
sweep:
  dir: ${lit_seq.local_dir:${oc.select:root_dir,.}}  # Hydra cannot write to a URL
  subdir: .
output_subdir: null

job_logging:
  root:
    level: WARNING
    handlers: []  # Lightning has a handler already, so its messages would appear twice
  loggers:
    lit_seq:
      level: INFO
      handlers: [console]

help:
  template: |
    usage: lit-seq COMMAND [GROUP=OPTION ...] [KEY=VALUE ...] [--multirun] [--cfg job]

    == Groups ==
    $APP_CONFIG_GROUPS
    == Keys ==
    $CONFIG
    Put + before a key that is not listed. --hydra-help shows every flag.
