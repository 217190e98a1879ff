# The settings that every option of the data group shares.
_target_: lit_seq.SequenceDataModule
_convert_: all
train: null  # a path, a glob, a URL, a list, {column: path}, or a source with a _target_
val: null  # as train, a fraction of train, or {name: files} for several sets
test: null
predict: null
cache_dir: null  # a directory or a URL; default: $LIT_SEQ_CACHE, or else the user's cache directory
local_cache_size: null  # for a URL, the limit on a node's copies, such as 50GB
seed: ${oc.select:seed,null}
split_seed: 0  # determines which records a fraction holds out
callbacks: true  # or false, or {name: false} to disable some of the automatically installed callbacks
phases: []  # changes during the run: [{start_step: 900, weights: {books: 3, web: 1}}]
skip_steps: []  # [start, stop] pairs of steps whose data is left out: [[1200, 1400]]
# What may differ from a checkpoint: train, seed, batching, augment, fields, phases, skip_steps
allow_changes: []
