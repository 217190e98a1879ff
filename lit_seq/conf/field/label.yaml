_target_: lit_seq.Label
column: null  # default: the field's name
classes: null  # default: the classes in the training split
multiple: false
