"""Run a DataModule without a Trainer, on simulated ranks, with kills and changes of its settings."""

import json
from collections import Counter
from itertools import chain
from pathlib import Path

import numpy as np
from support import create_tagged_lines, decode_segments

from lit_seq import SequenceDataModule, Text


def write_corpora(sizes, max_length=12, seed=0):
    """Write a file of tagged lines for each name in ``sizes``, and return the paths by name."""
    rng, paths = np.random.default_rng(seed), {name: Path(f"{name}.txt") for name in sizes}
    for name, size in sizes.items():
        lines = create_tagged_lines(rng.integers(1, max_length + 1, size).tolist(), name)
        paths[name].write_text("".join(f"{line}\n" for line in lines))
    return paths


def read_tokens(*paths):
    return [token for path in paths for token in Path(path).read_text().split()]


def create_fields(paths, **options):
    """Return a text field whose vocabulary has the tokens of ``paths``, whichever of them a run trains on."""
    return {"text": Text(vocab=SequenceDataModule(list(paths)).vocab(), **options)}


class SimulatedRun:
    """All ranks of a run in one process. It resumes from ``checkpoint``, a result of `save`."""

    def __init__(self, data, ranks=1, accumulation=1, checkpoint=None):
        self.data, self._accumulation = data, accumulation
        if checkpoint:
            data.load_state_dict(checkpoint["data"])
        self.loaders = [
            data.loader("train", rank=rank, ranks=ranks, accumulation=accumulation) for rank in range(ranks)
        ]
        for loader in self.loaders:
            loader.load_state_dict(json.loads(checkpoint["loader"]) if checkpoint else {})
        self._batches = [
            chain.from_iterable(iter(lambda each=loader: iter(each), None)) for loader in self.loaders
        ]

    def train(self, step_count):
        """Return the batches of the next steps, with the rank varying fastest."""
        return [
            [next(batches) for _ in range(self._accumulation) for batches in self._batches]
            for _ in range(step_count)
        ]

    def finish_epoch(self):
        """Return the remaining steps of the current epoch."""
        epoch, steps = self.epoch, []
        while self.epoch == epoch:
            steps += self.train(1)
        return steps

    @property
    def epoch(self):
        return self.loaders[0].state_dict()["epoch"]

    def save(self):
        return {"data": self.data.state_dict(), "loader": json.dumps(self.loaders[-1].state_dict())}

    def count_tokens(self, steps):
        """Return how often ``steps`` contain each tagged token."""
        return Counter(chain.from_iterable(map(self.list_tokens, steps)))

    def list_tokens(self, step):
        segments = chain.from_iterable(decode_segments(self.data, batch) for batch in step)
        return [token for segment in segments for token in segment if "." in token]
