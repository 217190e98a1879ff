# A weighted mixture of corpora: 'data.train.corpora={books: books.txt, web: web.txt}'
defaults:
  - base
  - /field@fields.text: text
  - _self_

train:
  _target_: lit_seq.Mixture
  corpora: ???
  weights: null  # {name: weight}; default: proportional to size
  temperature: null  # instead of weights: proportional to size ** (1 / temperature)
  # Also: +data.train.unit=tokens to count tokens instead of segments, and +data.train.max_passes=4.
