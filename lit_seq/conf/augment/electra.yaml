# @package data.augment.electra
_target_: lit_seq.augment.DetectReplaced
ratio: 0.15  # a fraction, [low, high] to sample one per example, or a schedule {start: , end: , steps: }
ids: uniform  # uniform, unigram or [low, high]
field: null  # the text field; required only if there are several
p: 1.0  # the probability of applying the transform to an example
splits: [train, val, test]
