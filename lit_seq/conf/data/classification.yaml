# A table with one label per text, for augment=[].
defaults:
  - base
  - /field@fields.text: text
  - /field@fields.label: label
  - _self_

train: ???
