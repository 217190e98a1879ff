# @package data.augment.shuffle
_target_: lit_seq.augment.ShuffleTokens
distance: 3  # the maximum displacement of a token
field: null  # the text field; required only if there are several
p: 1.0  # the probability of applying the transform to an example
splits: [train]
