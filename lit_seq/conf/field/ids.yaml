_target_: lit_seq.Ids
column: null  # default: the field's name
# One of these three sets the range of the ids, unless the data includes a dictionary file.
size: null
vocab: null
tokenizer: ${oc.select:text_defaults.tokenizer,null}
max_length: null
overflow: null  # split, truncate, crop, drop or error
attention_mask: null  # the column that is 0 at padding; default: attention_mask, if it exists
labels: null  # a column with -100 at the positions that take no loss
loss_mask: null  # or one with 0 there
