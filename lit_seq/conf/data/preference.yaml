# Records with a prompt, a chosen and a rejected completion, for augment=causal and a model with a pairwise loss.
defaults:
  - base
  - /field@fields.text: preference
  - _self_

train: ???
loss_unit: example  # what loss_weight counts; or token
