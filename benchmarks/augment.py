"""Time masking against the collator of transformers, and every other transform without a baseline."""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from benchmarks.harness import VERSE, Comparison, Metric, time_functions
from lit_seq import Buckets, Packing, SequenceDataModule, Text, Windows
from lit_seq import augment as A

TOKENIZER = "google-bert/bert-base-uncased"
BATCH_COUNT = 128

OTHER_TRANSFORMS = [
    A.MaskWords(),
    A.MaskSpans(),
    A.RandomizeTokens(),
    A.RandomizeTokens(ids="unigram"),
    A.WordDropout(),
    A.DeleteTokens(),
    A.ShuffleTokens(),
    A.SwapField(),
    A.CausalLM(),
    A.DetectReplaced(),
    A.CorruptSpans(),
    A.InfillSpans(),
]


def run_suite(corpora_dir: Path) -> Iterator[Comparison | Metric]:
    collator = DataCollatorForLanguageModeling(AutoTokenizer.from_pretrained(TOKENIZER))
    with tempfile.TemporaryDirectory() as cache_dir:
        create_datamodule = partial(SequenceDataModule, cache_dir=cache_dir)
        speeches, verse = corpora_dir / "state-of-the-union/19*.txt.gz", corpora_dir / VERSE
        fields = {"text": Text(tokenizer=TOKENIZER)}
        for workload, files, batching, target in [
            ("Masking, 64 × 256", speeches, Windows(256, 16_384, concatenate=True), 3),
            ("Masking, 16,384 tokens of short lines", verse, Buckets(16_384), 2),
            ("Masking, 64 × 256 packed", verse, Packing(256, 16_384), None),
            ("Masking, 4 × 256", speeches, Windows(256, 1024, concatenate=True), 1.5),
        ]:
            data = create_datamodule(files, fields=fields, batching=batching, augment=[A.MaskTokens()])
            yield compare_masking(workload, data, collator, target)

        fields, batching = {"text": Text(eos=True, sentinels=100)}, Windows(256, 16_384, concatenate=True)
        for transform in OTHER_TRANSFORMS:
            data = create_datamodule(speeches, fields=fields, batching=batching, augment=[transform])
            batches = list(islice(data.train_dataloader(), BATCH_COUNT))
            (seconds,) = time_functions(partial(transform_batches, data, batches))
            name = type(transform).__name__ + ", unigram" * (getattr(transform, "ids", None) == "unigram")
            yield Metric(f"{name}, 64 × 256", f"{seconds / len(batches) * 1e6:,.0f} µs")


def transform_batches(data: SequenceDataModule, batches: list[dict]) -> None:
    lookahead = A.Lookahead(data.pipeline.transforms)
    for batch in lookahead.track_batches(iter(batches), "train"):
        lookahead.apply_transforms(batch)


def compare_masking(
    workload: str, data: SequenceDataModule, collator: DataCollatorForLanguageModeling, target: float | None
) -> Comparison:
    batches = list(islice(data.train_dataloader(), BATCH_COUNT))
    input_ids = [batch["text"]["input_ids"] for batch in batches]
    special_masks = [torch.isin(ids, torch.tensor(collator.tokenizer.all_special_ids)) for ids in input_ids]
    repeats = 15
    # The baseline modifies its input, so each repeat gets copies that are made before the timing.
    copies = [[ids.clone() for ids in input_ids] for _ in range(repeats)]

    def run_baseline() -> None:
        for ids, mask in zip(copies.pop(), special_masks, strict=True):
            collator.torch_mask_tokens(ids, special_tokens_mask=mask)

    times = time_functions(partial(transform_batches, data, batches), run_baseline, repeats=repeats)
    token_count = sum(batch["meta"]["tokens"] for batch in batches)
    return Comparison(workload, "transformers torch_mask_tokens", "tokens", token_count, *times, target)
