"""Time every field type, batching mode and command, without a baseline."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.harness import NOVELS, SPEECHES, Metric, read_decompressed, time_functions
from lit_seq import (
    Buckets,
    Chars,
    Frames,
    Ids,
    Label,
    Mixture,
    Numbers,
    Packing,
    Preference,
    SequenceDataModule,
    Tags,
    Text,
    Windows,
)
from lit_seq.sources import TokenFile

MAX_TOKENS = 16_384
VOCAB_SIZE = 50_000


def create_utterances(count: int = 200, feature_count: int = 40) -> pa.Table:
    """Return random frames, with a transcript of one character for each 7 frames."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(200, 1200, count)
    frames = pa.FixedSizeListArray.from_arrays(
        rng.random(lengths.sum() * feature_count, np.float32), feature_count
    )
    audio = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), frames)
    return pa.table({"audio": audio, "text": ["a" * (length // 7) for length in lengths]})


def create_padded_ids(row_count: int = 20_000, width: int = 256) -> pa.Table:
    """Return random ids as a collator stores them, with padding, an attention mask and labels."""
    rng = np.random.default_rng(0)
    mask = np.arange(width) < rng.integers(16, width, (row_count, 1))
    ids = rng.integers(1, VOCAB_SIZE, mask.shape) * mask
    columns = {"input_ids": ids, "attention_mask": mask.astype(np.int8), "labels": np.where(mask, ids, -100)}
    return pa.table(
        {name: pa.FixedSizeListArray.from_arrays(rows.ravel(), width) for name, rows in columns.items()}
    )


def create_cases(corpora_dir: Path, temp_dir: Path) -> dict[str, dict]:
    """Return the `SequenceDataModule` arguments of each case."""
    novels, speeches = corpora_dir / NOVELS, corpora_dir / SPEECHES
    treebank = [corpora_dir / "ud-english-ewt/*.conllu.gz"] * 20
    gsm8k = [corpora_dir / "gsm8k/train.jsonl.gz"] * 5
    bert, gpt2 = "google-bert/bert-base-uncased", "openai-community/gpt2"
    problems = list(map(json.loads, read_decompressed(gsm8k[0]).splitlines()))
    pairs = pa.Table.from_pylist(
        [
            {"prompt": a["question"], "chosen": a["answer"], "rejected": b["answer"]}
            for a, b in pairwise(problems)
        ]
    )
    implicit_pairs = pa.table(
        {
            key: pc.binary_join_element_wise(pairs["prompt"], pairs[key], "\n")
            for key in ("chosen", "rejected")
        }
    )
    pq.write_table(create_utterances(), temp_dir / "utterances.parquet")
    pq.write_table(create_padded_ids(), temp_dir / "ids.parquet")
    # One id in a thousand is the separator.
    np.random.default_rng(0).integers(1000, size=20_000_000, dtype=np.uint16).tofile(temp_dir / "ids.bin")
    parser_fields = {"form": Text(), "upos": Tags(), "head": Numbers()}
    return {
        "Buckets": {"train": novels},
        "32 static shapes": {
            "train": novels,
            "batching": Buckets(MAX_TOKENS, num_buckets=32, static_shapes=True),
        },
        "Packing": {"train": novels, "batching": Packing(512, MAX_TOKENS)},
        "Windows, stride 128": {"train": speeches, "batching": Windows(512, MAX_TOKENS, stride=128)},
        "Mixture": {"train": Mixture({"novels": novels, "speeches": speeches}, temperature=1.5)},
        "Characters": {"train": novels, "fields": {"text": Text(tokenizer="chars")}},
        "BERT's subwords, split at 512": {"train": novels, "fields": {"text": Text(tokenizer=bert)}},
        "Prompts and answers": {
            "train": gsm8k,
            "fields": {"question": Text(tokenizer=gpt2, answer="answer", eos=True)},
        },
        "A template of two columns": {
            "train": gsm8k,
            "fields": {"text": Text(tokenizer=gpt2, template="Question: {question}\nAnswer: {answer}")},
        },
        "BERT's subwords, without special tokens": {
            "train": novels,
            "fields": {"text": Text(tokenizer=bert, add_special_tokens=False)},
        },
        "Preference pairs": {"train": pairs, "fields": {"text": Preference(tokenizer=gpt2)}},
        "Preference pairs, implicit prompts": {
            "train": implicit_pairs,
            "fields": {"text": Preference(tokenizer=gpt2, implicit_prompt=True)},
        },
        "Distinct labels across two ranks": {
            "train": corpora_dir / "banking77/train.csv",
            "fields": {"text": Text(), "category": Label()},
            "batching": Buckets(None, 16, unique_by="category", equal_rows=True, batches_per_gather=2),
        },
        "Frames": {"train": temp_dir / "utterances.parquet", "fields": {"audio": Frames()}},
        "Padded ids with labels, from Parquet": {
            "train": temp_dir / "ids.parquet",
            "fields": {"input_ids": Ids(size=VOCAB_SIZE, labels="labels")},
        },
        "A raw file of ids": {
            "train": TokenFile(temp_dir / "ids.bin", dtype="uint16", separator=0),
            "fields": {"text": Ids(size=VOCAB_SIZE)},
        },
        "Packed frames and transcripts": {
            "train": temp_dir / "utterances.parquet",
            "fields": {"audio": Frames(), "text": Text(tokenizer="chars")},
            "batching": Packing(2048, MAX_TOKENS),
        },
        "Two texts": {"train": gsm8k, "fields": {"question": Text(), "answer": Text()}},
        "Words, tags and heads": {"train": treebank, "fields": parser_fields},
        "Words, tags, heads and characters": {
            "train": treebank,
            "fields": parser_fields | {"chars": Chars()},
        },
        "Text and label": {
            "train": [corpora_dir / "banking77/train.csv"] * 10,
            "fields": {"text": Text(), "category": Label()},
        },
    }


def measure_datamodule(arguments: dict) -> str:
    def build_stores() -> None:
        with tempfile.TemporaryDirectory() as empty_cache_dir:
            SequenceDataModule(**arguments, cache_dir=empty_cache_dir).prepare_data()

    def load_epoch() -> int:
        return sum(batch["meta"]["tokens"] for batch in data.train_dataloader())

    with tempfile.TemporaryDirectory() as cache_dir:
        data = SequenceDataModule(**arguments, cache_dir=cache_dir)
        loaded_count, stores = load_epoch(), data.pipeline.get_stores("train").values()
        names = [name for name, field in data.fields.items() if field.has_length]
        built_count = sum(store.info["fields"][name]["tokens"] for store in stores for name in names)
        build_seconds, load_seconds = time_functions(build_stores, load_epoch, repeats=3)
    build_rate, load_rate = built_count / build_seconds / 1e6, loaded_count / load_seconds / 1e6
    return f"builds {build_rate:.1f}M tokens/s, loads {load_rate:.0f}M"


def run_command(*arguments: str) -> None:
    with tempfile.TemporaryDirectory() as temp_dir:
        overrides = [] if arguments == ("--help",) else [f"data.cache_dir={temp_dir}"]
        command = [sys.executable, "-m", "lit_seq", *arguments, *overrides]
        subprocess.run(command, cwd=temp_dir, capture_output=True, check=True)


def run_suite(corpora_dir: Path) -> Iterator[Metric]:
    with tempfile.TemporaryDirectory() as temp_dir:
        for name, arguments in create_cases(corpora_dir, Path(temp_dir)).items():
            yield Metric(name, measure_datamodule({"batching": Buckets(MAX_TOKENS)} | arguments))
    train_override = f"data.train='{corpora_dir / NOVELS}'"
    for name, arguments in (
        ("`lit-seq --help`", ["--help"]),
        ("`lit-seq prepare`, the novels, cold cache", ["prepare", train_override]),
        ("`lit-seq inspect`, the novels, cold cache", ["inspect", train_override, "output=report.json"]),
        ("`lit-seq train`", ["train"]),
        ("`lit-seq train trainer.devices=2`", ["train", "trainer.devices=2"]),
    ):
        yield Metric(name, f"{time_functions(partial(run_command, *arguments), repeats=1)[0]:.1f} s")
