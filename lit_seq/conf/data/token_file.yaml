# Token ids in .npy files or raw binary files.
defaults:
  - base
  - /field@fields.text: ids
  - _self_

train:
  _target_: lit_seq.sources.TokenFile
  path: ???
  dtype: null  # the type of a raw file, such as uint16
  separator: null  # the id that ends each record of a flat array
  length: null  # or the number of ids in each record
  pad: null
  header_bytes: 0
