# A tag for each word of a CoNLL-U file, for augment=[]. In a CoNLL file, the column is named tag.
defaults:
  - base
  - /field@fields.text: text
  - /field@fields.tags: tags
  - _self_

train: ???
fields:
  text:
    column: form
  tags:
    column: upos
