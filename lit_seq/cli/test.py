"""``lit-seq test``: print the metrics of a checkpoint on ``data.test``."""

from functools import partial

from lit_seq.cli.evaluate import evaluate_checkpoint

run_command = partial(evaluate_checkpoint, split="test")
