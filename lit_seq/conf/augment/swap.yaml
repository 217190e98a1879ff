# @package data.augment.swap
_target_: lit_seq.augment.SwapField
field: null  # the text field; required only if there are several
p: 1.0  # the probability of applying the transform to an example
splits: [train]
