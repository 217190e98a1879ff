# @package data.batching
# Several examples per row, without attention between them.
_target_: lit_seq.Packing
length: 512
max_tokens: 4096  # rows x length, per device
attention: auto  # auto (chosen for the model), mask, flex, positions or varlen
causal: null  # default: inferred from the model or the objective
first_position: null  # default: inferred from the model or the tokenizer
