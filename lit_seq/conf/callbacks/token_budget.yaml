# @package _global_
# Stop after a number of tokens: +callbacks=token_budget callbacks.token_budget.max_tokens=2e9
callbacks:
  token_budget:
    _target_: lit_seq.callbacks.TokenBudget
    max_tokens: ???

trainer:
  max_steps: -1
  max_epochs: null
