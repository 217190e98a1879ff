# @package data.augment.delete
_target_: lit_seq.augment.DeleteTokens
ratio: 0.1  # a fraction, [low, high] to sample one per example, or a schedule {start: , end: , steps: }
field: null  # the text field; required only if there are several
p: 1.0  # the probability of applying the transform to an example
splits: [train]
