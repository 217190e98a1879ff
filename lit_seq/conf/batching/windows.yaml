# @package data.batching
# Fixed-length sliding windows over the texts.
_target_: lit_seq.Windows
length: 512
max_tokens: 4096  # rows x length, per device
stride: null  # default: length, so that windows do not overlap
concatenate: false  # true slides over the concatenation of all texts
static_shapes: false
