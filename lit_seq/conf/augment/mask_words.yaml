# @package data.augment.mask_words
_target_: lit_seq.augment.MaskWords
ratio: 0.15  # a fraction, [low, high] to sample one per example, or a schedule {start: , end: , steps: }
mask_share: 0.8
random_share: null  # default: (1 - mask_share) / 2
field: null  # the text field; required only if there are several
p: 1.0  # the probability of applying the transform to an example
splits: [train, val, test]
