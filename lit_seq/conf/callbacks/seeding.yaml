# @package callbacks.seeding
_target_: lit_seq.callbacks.Seeding
seed: null  # default: the DataModule's seed
per_batch: true  # seed each batch from its position, so that dropout is the same on any number of devices
