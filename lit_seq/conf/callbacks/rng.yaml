# @package callbacks.rng
_target_: lit_seq.callbacks.RNGCheckpoint
