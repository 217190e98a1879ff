# Proteins or genomes, with one token per character.
defaults:
  - base
  - /field@fields.text: text
  - _self_

train: ???
fields:
  text:
    column: sequence
    tokenizer: chars
