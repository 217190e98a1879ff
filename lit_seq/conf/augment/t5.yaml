# @package data.augment.t5
_target_: lit_seq.augment.CorruptSpans
ratio: 0.15  # a fraction, [low, high] to sample one per example, or a schedule {start: , end: , steps: }
mean_length: 3.0
distribution: geometric  # geometric or poisson
field: null  # the text field; required only if there are several
p: 1.0  # the probability of applying the transform to an example
splits: [train, val, test]
