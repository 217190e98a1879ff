# @package data.batching
# Random batches for a loss with in-batch negatives.
_target_: lit_seq.Buckets
max_rows: 32  # per device
max_tokens: null
by_length: false
unique_by: []  # the fields whose values must not repeat in a batch
by_source: true  # each batch is from one corpus of a mixture
# +data.batching.batches_per_gather=WORLD_SIZE applies both rules across the ranks that all_gather joins.
equal_rows: true  # pad partial batches, as all_gather requires
pad_to_multiple_of: 1
