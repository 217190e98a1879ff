# @package data.batching
# Examples of similar length, up to a token budget.
_target_: lit_seq.Buckets
max_tokens: 4096  # rows x padded width, per device
max_rows: null
pad_to_multiple_of: 1
