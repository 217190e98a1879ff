# @package data.augment.seq2seq
_target_: lit_seq.augment.SeqToSeq
target: null  # the text field to generate; default: the other text field
field: null  # the source; default: the first of two text fields
p: 1.0  # the probability of applying the transform to an example
splits: [train, val, test]
