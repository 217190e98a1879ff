# @package data.augment.mask_time
_target_: lit_seq.augment.MaskTime
max_width: 70  # in frames
count: 2
max_ratio: 0.2  # the maximum width as a fraction of the frames
value: 0.0
field: null  # the Frames field; required only if there are several
p: 1.0  # the probability of applying the transform to an example
splits: [train]
