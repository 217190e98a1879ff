# @package _global_
# The settings that the hf_* options share.
defaults:
  - override /trainer: finetune

model:
  _target_: ???
  _convert_: all
  name: ???  # a Hub name or a directory
  learning_rate: null  # the peak; default: 5e-5, or 3e-4 with LoRA
  warmup_ratio: 0.1  # then the learning rate falls linearly to 0
  weight_decay: 0.01
  lora:
    rank: null  # default: train all weights
    alpha: null  # default: 2 x rank
    dropout: 0.0
    target_modules: all-linear
  dtype: float32  # of the weights; or bfloat16
  attention: null  # default: padding-free where possible; or sdpa, eager, flash_attention_2, ...
  gradient_checkpointing: false
  max_new_tokens: 64

text_defaults:  # for every text field
  tokenizer: ${model.name}

# The duration determines the learning rate of every step, so it identifies the run.
schedule:
  max_steps: ${trainer.max_steps}
  max_epochs: ${trainer.max_epochs}
  max_tokens: ${oc.select:callbacks.token_budget.max_tokens,null}

checkpoint:
  every_n_train_steps: 500
