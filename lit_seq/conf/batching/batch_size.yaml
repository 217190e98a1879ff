# @package data.batching
# A fixed number of rows, regardless of their lengths.
_target_: lit_seq.Buckets
max_rows: 32  # per device
max_tokens: null
by_length: false  # true groups examples of similar length
pad_to_multiple_of: 1
