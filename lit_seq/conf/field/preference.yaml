_target_: lit_seq.Preference
column: prompt
chosen: chosen
rejected: rejected
# +data.fields.text.implicit_prompt=true reads the prompt as the common prefix of chosen and rejected.
tokenizer: ${oc.select:text_defaults.tokenizer,null}  # default: words; or chars, bytes, bpe, or a Hugging Face name or file
bos: false
eos: false
separator: "\n"  # between a prompt and a completion that are text
chat: false  # whether the three columns contain messages
max_length: null  # of each sequence
overflow: null  # truncate, drop or error
