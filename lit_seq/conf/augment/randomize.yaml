# @package data.augment.randomize
_target_: lit_seq.augment.RandomizeTokens
ratio: [0.1, 1.0]  # a share, [low, high] to draw one for each example, or {start: , end: , steps: }
ids: uniform  # uniform, unigram or [low, high]
field: null  # the text field; needed only when there are several
p: 1.0  # the chance that it applies to an example
splits: [train]
