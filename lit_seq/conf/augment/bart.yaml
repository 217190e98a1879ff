# @package data.augment.bart
_target_: lit_seq.augment.InfillSpans
ratio: 0.3  # a fraction, [low, high] to sample one per example, or a schedule {start: , end: , steps: }
mean_length: 3.0
distribution: poisson  # geometric or poisson
field: null  # the text field; required only if there are several
p: 1.0  # the probability of applying the transform to an example
splits: [train, val, test]
