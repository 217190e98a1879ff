# A model option, such as hf_causal, may set text_defaults.
_target_: lit_seq.Text
column: null  # default: the field's name; or [first, second] for a pair
tokenizer: ${oc.select:text_defaults.tokenizer,null}  # default: words; or chars, bytes, bpe, or a Hugging Face name or file
vocab: null  # default: built from train; or a file, or another field's name
min_count: 1
max_size: null
lowercase: false
normalize: null  # a Unicode form, such as NFKC
bos: false
eos: ${oc.select:text_defaults.eos,false}
sentinels: 0  # the number of sentinel tokens, which augment=t5 requires
answer: null  # a column that is appended to the text; only its tokens contribute to the loss
chat: false  # the preset chat.yaml has further settings
template: null  # a format string of columns, instead of column
add_special_tokens: true  # false for text that already contains the special tokens of the tokenizer
max_length: null
overflow: ${oc.select:text_defaults.overflow,null}  # split, truncate, crop, drop or error
pad_left: false
text_target: null  # whether to encode in the target language; default: only the second of two Text fields
