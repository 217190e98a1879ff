# @package data.augment.word_dropout
_target_: lit_seq.augment.WordDropout
ratio: null  # default: 0.1, unless alpha is set
alpha: null  # drop a token that occurs n times with probability alpha / (alpha + n)
field: null  # the text field; required only if there are several
p: 1.0  # the probability of applying the transform to an example
splits: [train]
