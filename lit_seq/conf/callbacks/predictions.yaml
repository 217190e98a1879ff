# @package callbacks.predictions
_target_: lit_seq.callbacks.PredictionWriter
path: predictions.txt  # a *.jsonl file contains JSON lines
per_token: null  # the text field whose tokens the outputs are aligned to
