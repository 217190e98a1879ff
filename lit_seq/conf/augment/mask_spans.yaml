# @package data.augment.mask_spans
_target_: lit_seq.augment.MaskSpans
ratio: 0.15  # a fraction, [low, high] to sample one per example, or a schedule {start: , end: , steps: }
mask_share: 0.8
random_share: null  # default: (1 - mask_share) / 2
mean_length: 3.0
distribution: geometric  # geometric or poisson
field: null  # the text field; required only if there are several
p: 1.0  # the probability of applying the transform to an example
splits: [train, val, test]
