_target_: lit_seq.Tags
column: null  # the field's own name
classes: null  # those of the training split
