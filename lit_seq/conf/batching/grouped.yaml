# @package data.batching
# A fixed number of examples of similar length, for fine-tuning on a small dataset.
_target_: lit_seq.Buckets
max_rows: 32  # per device
max_tokens: 16384  # rows x padded width, per device
pad_to_multiple_of: 1
