_target_: lit_seq.TextList
column: null  # default: the field's name
max_texts: 1  # a longer list keeps its first texts, and a shorter one is padded
tokenizer: ${oc.select:text_defaults.tokenizer,null}  # default: words; or chars, bytes, bpe, or a Hugging Face name or file
vocab: null  # default: built from train; or a file, or another field's name
lowercase: false
normalize: null  # a Unicode form, such as NFKC
bos: false
eos: false
max_length: null  # of each text
overflow: null  # truncate or error
