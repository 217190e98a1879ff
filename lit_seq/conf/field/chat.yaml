_target_: lit_seq.Text
column: messages
tokenizer: ${oc.select:text_defaults.tokenizer,HuggingFaceTB/SmolLM2-135M-Instruct}
answer: null  # a column of further messages; the loss then covers only those
chat:
  template: null  # default: the tokenizer's; or Jinja source, or a .jinja file
  template_kwargs: {}  # further variables of the template, such as enable_thinking
  tools: tools  # a column, a list of JSON schemas, or null
  loss_on: assistant  # or last, or all
bos: false
eos: false
max_length: null
overflow: null  # truncate, drop or error
pad_left: false
