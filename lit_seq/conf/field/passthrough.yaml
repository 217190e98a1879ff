_target_: lit_seq.Passthrough
column: null  # default: the field's name
