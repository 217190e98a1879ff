"""Measure the non-padding tokens per second at which a small model trains with each data pipeline."""

import logging
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.trainer_pt_utils import LengthGroupedSampler

from benchmarks.harness import NOVELS, Comparison
from benchmarks.loading import MAX_LENGTH, get_rows
from lit_seq import Buckets, SequenceDataModule, Text

# 50 steps are one complete cycle of group_by_length, from its longest batch to its shortest.
MAX_TOKENS, STEP_COUNT, VOCAB_SIZE = 2048, 50, 8000


class Model(L.LightningModule):
    """A Transformer whose loss skips padding, so that padding costs the baselines time only in the layers."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(vocab_size, 128)
        layer = torch.nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
        self.layers = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.token_count, self.start_time = 0, 0.0

    def on_train_start(self) -> None:
        self.start_time = time.perf_counter()

    def training_step(self, batch: dict) -> torch.Tensor:
        ids, mask = batch["text"]["input_ids"], batch["text"]["attention_mask"]
        self.token_count += int(mask.sum())
        hidden = self.layers(self.embedding(ids), src_key_padding_mask=~mask)[mask][::7]
        return torch.nn.functional.cross_entropy(hidden @ self.embedding.weight.T, ids[mask][::7])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4)


@contextmanager
def silence_lightning() -> Iterator[None]:
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


@silence_lightning()
def measure_seconds_per_token(vocab_size: int, **fit_arguments: object) -> float:
    model = Model(vocab_size)
    L.Trainer(max_steps=STEP_COUNT, barebones=True, devices=1).fit(model, **fit_arguments)
    return (time.perf_counter() - model.start_time) / model.token_count


def collate_rows(rows: list[torch.Tensor]) -> dict:
    ids = pad_sequence(rows, batch_first=True, padding_value=1)
    return {"text": {"input_ids": ids, "attention_mask": ids != 1}}


def run_suite(corpora_dir: Path) -> Iterator[Comparison]:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as cache_dir:
        fields, batching = {"text": Text(max_length=MAX_LENGTH, max_size=VOCAB_SIZE)}, Buckets(MAX_TOKENS)
        data = SequenceDataModule(corpora_dir / NOVELS, fields=fields, batching=batching, cache_dir=cache_dir)
        ids, offsets = get_rows(data)
        lengths = np.diff(offsets).tolist()
        rows = torch.from_numpy(ids).long().split(lengths)
        batch_size = MAX_TOKENS * len(rows) // len(ids)  # as many non-padding tokens per step as lit_seq
        seconds = measure_seconds_per_token(len(data.vocab()), datamodule=data)
        workload = "Training a 2-layer Transformer, novels"
        for baseline, options, target in (
            ("shuffled DataLoader", {"shuffle": True}, 3),
            ("group_by_length", {"sampler": LengthGroupedSampler(batch_size, lengths=lengths)}, None),
        ):
            loader = torch.utils.data.DataLoader(rows, batch_size, collate_fn=collate_rows, **options)
            baseline_seconds = measure_seconds_per_token(len(data.vocab()), train_dataloaders=loader)
            yield Comparison(workload, baseline, "tokens", 1, seconds, baseline_seconds, target)
