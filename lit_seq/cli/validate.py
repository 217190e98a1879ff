"""``lit-seq validate``: print the metrics of a checkpoint on ``data.val``."""

from functools import partial

from lit_seq.cli.evaluate import evaluate_checkpoint

run_command = partial(evaluate_checkpoint, split="val")
