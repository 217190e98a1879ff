# @package data.batching
# A few fixed shapes, for torch.compile and CUDA graphs.
_target_: lit_seq.Buckets
max_tokens: 4096  # rows x padded width, per device
max_rows: null
num_buckets: 16
boundaries: padding  # padding: the widths that minimize padding; or kmeans
static_shapes: true  # add padding rows to short batches, so that each width has one shape
pad_to_multiple_of: 8
