"""Create corpora in which each token identifies its origin, and decode the batches of a loader."""

import tempfile
from pathlib import Path

import torch

from lit_seq import SequenceDataModule


def create_tagged_lines(lengths, name="e"):
    """Return lines with ``lengths`` tokens. The token ``e3.5`` is at position 5 of line 3."""
    return [" ".join(f"{name}{line}.{i}" for i in range(length)) for line, length in enumerate(lengths)]


def write_corpus(lines):
    """Write ``lines`` to a new file in the test's working directory, and return its path."""
    path = Path(tempfile.mkdtemp(dir=".")) / "corpus.txt"
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path.resolve()


def create_datamodule(lengths, batching=None, **options):
    """Return a DataModule that trains and validates on `create_tagged_lines` lines."""
    path = write_corpus(create_tagged_lines(lengths))
    return SequenceDataModule(path, path, batching=batching, **options)


def decode_segments(data, batch, field="text"):
    """Return the tokens of each real segment of ``batch``, as tuples of strings."""
    text, meta = batch[field], batch["meta"]
    mask = meta["segment_ids"] >= 0 if "segment_ids" in meta else text["attention_mask"]
    segment_tokens = text["input_ids"][mask].split(meta["lengths"][field].tolist())
    return [
        tuple(map(str, data.vocab(field).decode(ids)))
        for ids, index in zip(segment_tokens, batch["index"], strict=True)
        if index >= 0
    ]


def load_steps(data, split="train", epoch=0, ranks=1, accumulation=1, first=0):
    """Return the batches of all ranks for each optimizer step. The keywords are those of ``data.loader``."""
    loaders = [data.loader(split, rank=rank, ranks=ranks, accumulation=accumulation) for rank in range(ranks)]
    return group_by_step([list(loader.batches(epoch, first)) for loader in loaders], accumulation)


def group_by_step(batches_by_rank, accumulate_grad_batches):
    """Return the batches of each optimizer step, with the rank varying fastest."""
    batches = [batch for iteration in zip(*batches_by_rank, strict=True) for batch in iteration]
    batches_per_step = len(batches_by_rank) * accumulate_grad_batches
    return [batches[start : start + batches_per_step] for start in range(0, len(batches), batches_per_step)]


def to_comparable(value):
    """Convert the tensors in a nested ``value`` to lists, so that ``==`` can compare it."""
    if isinstance(value, dict):
        return {key: to_comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_comparable(item) for item in value]
    return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value


def measure_padding(loader, field="text"):
    """Return the fraction of an epoch's positions that are padding."""
    counts = [(batch["meta"]["lengths"][field].sum(), batch[field]["input_ids"].numel()) for batch in loader]
    return 1 - sum(int(token_count) for token_count, _ in counts) / sum(total for _, total in counts)
