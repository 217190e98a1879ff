# Every GPU of the machine, in mixed precision.
defaults:
  - default
  - _self_

accelerator: gpu
devices: auto
precision: bf16-mixed
