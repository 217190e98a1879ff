_target_: lit_seq.Chars
max_chars: null
