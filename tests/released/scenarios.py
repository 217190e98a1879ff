"""The user programs that both `write_fixtures` and the tests run. Paths are relative to the fixtures.

Only documented names of ``lit_seq`` appear here. Fixtures depend on these settings and on the names of the
transform classes, so add scenarios instead of editing them.
"""

import json
import logging
import random
import runpy
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import lightning as L
import numpy as np
import torch
from omegaconf import OmegaConf
from released.snapshots import take_snapshot

from lit_seq import (
    Buckets,
    Chars,
    Encoder,
    Ids,
    Label,
    Mixture,
    Numbers,
    Packing,
    SequenceDataModule,
    Tags,
    Text,
    Windows,
    augment,
)

CHECKPOINT_STEP = 2
EPOCH_COUNT = 2


@dataclass(frozen=True)
class Transpose(augment.Transform):
    """A user's transform that calls each documented draw of the context."""

    semitones: int = 5

    def apply(self, tokens, context):
        shift = context.integers("shift", -self.semitones, self.semitones + 1) + context.bits("offset") % 2
        tokens = tokens.rewrite(tokens.editable, tokens.clean + tokens.segments.spread(shift))
        selected = context.choose(tokens.segments, tokens.editable, 0.3)
        return tokens.corrupt(selected, context.token_bits("pitch", tokens.segments) % 128)


def make_tagging_fields(**text_options):
    return {
        "text": Text(**text_options),
        "tags": Tags(),
        "chars": Chars(),
        "heads": Numbers(),
        "score": Numbers(per_token=False),
        "label": Label(),
    }


# The arguments of the DataModule. `train` and `val` default to train.jsonl and val.jsonl.
CHECKPOINT_SCENARIOS = {
    "buckets": {
        "batching": Buckets(max_tokens=48),
        "augment": [augment.RandomizeTokens(), augment.MaskTokens(ratio=0.3)],
    },
    "static_shapes": {
        "batching": Buckets(max_tokens=48, num_buckets=3, static_shapes=True),
        "augment": [augment.WordDropout(alpha=8.0), augment.MaskSpans(ratio=0.4)],
    },
    "kmeans_buckets": {
        "fields": {"text": Text(tokenizer="bpe", max_size=270)},
        "batching": Buckets(max_tokens=128, num_buckets=2, boundaries="kmeans", pad_to_multiple_of=4),
        "augment": [augment.MaskWords(ratio=0.3)],
    },
    "fixed_batch_size": {
        "fields": make_tagging_fields(bos=True),
        "batching": Buckets(max_tokens=None, max_rows=6, by_length=False),
        "augment": [augment.WordDropout(ratio=0.2), augment.ShuffleTokens(distance=2)],
    },
    "packing": {
        "fields": {"text": Text(eos=True)},
        "batching": Packing(length=16, max_tokens=48),
        "augment": [augment.DeleteTokens(ratio=0.2), augment.CausalLM()],
    },
    "packing_positions": {
        "batching": Packing(length=8, max_tokens=40, attention="positions"),
        "augment": [augment.MaskTokens(ratio=(0.0, 1.0), mask_share=1)],
    },
    "windows": {
        "batching": Windows(length=6, stride=3, max_tokens=60),
        "augment": [augment.CausalLM()],
    },
    "concatenated_windows": {
        "fields": {"text": Text(eos=True, sentinels=8)},
        "batching": Windows(length=12, concatenate=True, max_tokens=48),
        "augment": [
            augment.OneOf(
                [augment.CorruptSpans(0.15, mean_length=2), augment.CorruptSpans(0.5, mean_length=4)],
                weights=[3, 1],
            ),
            augment.Chain([augment.ShuffleTokens(), augment.DeleteTokens()], p=0.5),
        ],
    },
    "mixture": {
        "train": Mixture({"large": "train.jsonl", "small": "small.txt"}, temperature=2),
        "batching": Buckets(max_tokens=64),
        "augment": [augment.MaskTokens(ratio=augment.Schedule(0.6, 0.2, steps=8))],
    },
    "packed_mixture": {
        "train": Mixture({"large": "train.jsonl", "small": "small.txt"}, weights={"large": 3, "small": 2}),
        "batching": Packing(length=16, max_tokens=64),
        "augment": [augment.RandomizeTokens(ratio=0.2, ids="unigram"), augment.DetectReplaced(ratio=0.3)],
    },
    "accumulation": {
        "batching": Buckets(max_tokens=24),
        "augment": [augment.DeleteTokens(ratio=0.2, p=0.5), augment.MaskTokens(ratio=0.3)],
    },
    "infill_cropped": {
        "fields": {"text": Text(bos=True, eos=True, max_length=9, overflow="crop")},
        "batching": Buckets(max_tokens=48),
        "augment": [augment.InfillSpans(ratio=0.3)],
    },
    "translation": {
        "fields": {"text": Text(pad_left=True), "answer": Text(vocab="text", eos=True)},
        "batching": Buckets(max_tokens=48),
        "augment": [
            augment.SwapField(field="answer", p=0.5),
            augment.SeqToSeq(field="text", target="answer"),
        ],
    },
    "user_transform": {
        "fields": {"notes": Ids(size=128)},
        "batching": Buckets(max_tokens=48),
        "augment": [Transpose(), augment.CausalLM()],
    },
}
ACCUMULATION = {"accumulation": 3}
LOOP_SCENARIOS = ["buckets", "packing", "mixture"]

CACHE_SCENARIOS = {
    "json_lines": {"train": "train.jsonl", "val": 0.25, "fields": make_tagging_fields(eos=True)},
    "plain_text": {"train": "train.txt.gz", "val": "small.txt", "fields": {"text": Text(min_count=2)}},
    "bpe": {"train": "train.txt.gz", "val": 0.25, "fields": {"text": Text(tokenizer="bpe", max_size=270)}},
    "csv_pair": {
        "train": "train.csv",
        "val": 0.25,
        "fields": {"text": Text(column=["text", "answer"], eos=True), "label": Label()},
    },
    "parquet_answer": {
        "train": "train.parquet",
        "val": 0.25,
        "fields": {"text": Text(answer="answer", eos=True), "notes": Ids(size=128)},
        "augment": [augment.CausalLM(field="text")],
    },
    "conll": {
        "train": "train.conll",
        "val": 0.25,
        "fields": {"form": Text(lowercase=True), "tag": Tags()},
    },
    "fasta": {"train": "train.fasta", "val": 0.25, "fields": {"sequence": Text(tokenizer="chars")}},
    "parallel": {
        "train": {"source": "small.txt", "target": "small.txt"},
        "val": 0.5,
        "fields": {"source": Text(), "target": Text(tokenizer="bytes")},
    },
}


def make_data(name):
    """Make the DataModule of a checkpoint scenario."""
    defaults = {"train": "train.jsonl", "val": "val.jsonl", "seed": 7, "cache_dir": "scratch_cache"}
    return SequenceDataModule(**defaults | CHECKPOINT_SCENARIOS[name])


def snapshot_batches(data, loader):
    return [take_snapshot(data.on_after_batch_transfer(batch, 0)) for batch in loader]


def snapshot_cached_batches(name):
    """Load one training epoch and the validation split of a cache scenario from ``cache``."""
    data = SequenceDataModule(
        **CACHE_SCENARIOS[name], batching=Buckets(max_tokens=128), seed=3, cache_dir="cache"
    )
    return snapshot_batches(data, data.train_dataloader()) + snapshot_batches(data, data.val_dataloader())


class RecordingModel(L.LightningModule):
    """Records each batch, with one draw from each global generator."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.snapshots = {"train": [], "val": []}

    def record_batch(self, split, batch, batch_idx):
        draws = {"torch": torch.rand(2), "python": random.random(), "numpy": np.random.rand()}  # noqa: NPY002
        step = {"global_step": self.global_step, "epoch": self.current_epoch, "batch_idx": batch_idx}
        self.snapshots[split].append(take_snapshot({"trainer": step, "draws": draws, "batch": batch}))

    def training_step(self, batch, batch_idx):
        self.record_batch("train", batch, batch_idx)
        return (self.weight - 1).square().sum() * batch["loss_weight"]

    def validation_step(self, batch, batch_idx):
        self.record_batch("val", batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def run_training(name, checkpoint=None, callbacks=()):
    """Train a checkpoint scenario for `EPOCH_COUNT` epochs, validate once, and return the snapshots."""
    model = RecordingModel()
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=EPOCH_COUNT,
        check_val_every_n_epoch=EPOCH_COUNT,
        accumulate_grad_batches=ACCUMULATION.get(name, 1),
        num_sanity_val_steps=0,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, datamodule=make_data(name), ckpt_path=checkpoint, weights_only=True)
    return model.snapshots


def snapshot_encoder(name):
    """Encode two records with a checkpoint's fields, and decode them."""
    encoder = Encoder.from_checkpoint(f"checkpoints/{name}.ckpt")
    batch = encoder(
        [
            {"text": "the cat unseen café", "answer": "a dog", "notes": [60, 64, 67]},
            {"text": "Oslo river", "answer": "the mat", "notes": [72]},
        ]
    )
    field = "notes" if "notes" in batch else "text"
    decoded = encoder.decode(batch[field]["input_ids"], field)
    return [
        take_snapshot({"batch": batch, "decoded": decoded, "vocab": list(map(str, encoder.vocab(field)))})
    ]


def snapshot_restored_data(name):
    """Load the validation split with the fields, seed and batching of a checkpoint."""
    data = SequenceDataModule.from_checkpoint(
        f"checkpoints/{name}.ckpt",
        val="val.jsonl",
        augment=CHECKPOINT_SCENARIOS[name]["augment"],
        cache_dir="scratch_cache",
    )
    return snapshot_batches(data, data.val_dataloader())


def make_records():
    """Make one value of each type that a record file supports."""
    array_types = ["u1", "u2", "i2", "i4", "i8", "f2", "f4", "f8", "?", "c8"]
    tensor_types = [
        torch.uint8,
        torch.int16,
        torch.int32,
        torch.int64,
        torch.bfloat16,
        torch.float32,
        torch.bool,
    ]
    return {
        "scalars": [None, True, -3, 2**70, 1.5, float("inf"), "", "café 東京", b"", b"\x00\xff"],
        "lists": [[], [1, 255], [256, 65535], [-1, 2**20], [2**40], [2**70], [0.5, 1], ["a", None]],
        "arrays": [np.arange(3).astype(dtype) for dtype in array_types] + [np.eye(2), np.zeros(0)],
        "tensors": [torch.arange(3).to(dtype) for dtype in tensor_types] + [torch.eye(2), torch.tensor(2)],
        "nested": [(1, "a"), {"a": [(b"x", {2: torch.ones(2)})], 3: np.arange(4).reshape(2, 2)}],
    }


def make_object():
    return {"weights": torch.arange(6.0).reshape(2, 3), "steps": [1, 2], "pair": ("a", None)}


CLI_OVERRIDES = [
    "data.train=corpus.txt",
    "data.val=small.txt",
    "model.width=16",
    "model.layers=1",
    "data.batching.max_tokens=64",
    "trainer.accelerator=cpu",
    "trainer.enable_progress_bar=false",
]
CLI_SCENARIOS = {
    "plain": CLI_OVERRIDES,
    "causal_packing": [*CLI_OVERRIDES, "augment=causal", "batching=packing", "data.batching.length=16"],
    "sweep": ["--multirun", *CLI_OVERRIDES, "seed=1,2"],
}
CLI_SAVED_STEP = 3
CLI_FINAL_STEP = 10


@contextmanager
def preserve_global_state():
    """Run on one thread, and restore the logging and torch settings that a Hydra app changes."""
    loggers = [(log, log.level, log.handlers[:]) for log in map(logging.getLogger, ("", "lit_seq"))]
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
        torch.use_deterministic_algorithms(False)
        for logger, level, handlers in loggers:
            logger.setLevel(level)
            logger.handlers = handlers


def run_command(*arguments):
    """Run ``python -m lit_seq`` in this process."""
    with preserve_global_state(), patch.object(sys, "argv", ["lit-seq", *map(str, arguments)]):
        runpy.run_module("lit_seq", run_name="__main__")


def read_last_checkpoint(run_directory):
    return torch.load(run_directory / "checkpoints/last.ckpt", weights_only=True)


def run_predict(run_name):
    """Return the lines that ``lit-seq predict`` writes for a run."""
    Path("input.txt").write_text("the _ sat on\n\na dog _\n", "utf-8")
    overrides = ["input=input.txt", "output=output.txt", "max_new_tokens=4", "trainer.accelerator=cpu"]
    run_command("predict", f"checkpoint=runs/{run_name}", *overrides)
    return Path("output.txt").read_text("utf-8").splitlines()


def run_replay(name, run_name):
    """Return the JSON report of ``lit-seq replay`` for the last step before a run's checkpoint."""
    overrides = CLI_SCENARIOS[name]
    if name == "sweep":  # the directory of a job depends on its index in the sweep, so pass the checkpoint
        seed = OmegaConf.load(f"runs/{run_name}/config.yaml").seed
        overrides = [*CLI_OVERRIDES, f"seed={seed}", f"resume=runs/{run_name}/checkpoints/last.ckpt"]
    run_command("replay", *overrides, f"step={CLI_SAVED_STEP - 1}", "output=replay.json")
    report = json.loads(Path("replay.json").read_text("utf-8"))
    Path("replay.json").unlink()
    return report
