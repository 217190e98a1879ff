_target_: lit_seq.Numbers
column: null  # default: the field's name
per_token: true  # false for one number per example
size: null  # if set, each value is a vector of this many numbers
