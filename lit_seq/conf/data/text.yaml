# One text per record: a line of a text file, or the column named text.
defaults:
  - base
  - /field@fields.text: text
  - _self_
