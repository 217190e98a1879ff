"""Measure the padding of each batching mode, and the latency of the first batch after a resume."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.fairseq_baseline import call_in_fairseq
from benchmarks.harness import NOVELS, Comparison, Metric, time_functions
from lit_seq import Buckets, Packing, SequenceDataModule, Text
from lit_seq.augment import MaskTokens


def compute_padding_fraction(batches: Iterable[dict]) -> float:
    counts = [
        (batch["meta"]["tokens"], sum(batch[name]["input_ids"].numel() for name in batch["meta"]["lengths"]))
        for batch in batches
    ]
    token_count, padded_count = np.sum(counts, axis=0)
    return 1 - token_count / padded_count


def get_lengths(data: SequenceDataModule, field: str = "text") -> np.ndarray:
    return np.diff(data.store("train").columns[field].offsets)


def write_random_lines(path: Path, lengths: np.ndarray, line_count: int) -> Path:
    """Write ``line_count`` lines of one-letter words, with word counts sampled from ``lengths``."""
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, line_count, 10**6):
            line_ends = rng.choice(lengths, min(10**6, line_count - start)).cumsum()
            text = np.full((line_ends[-1], 2), ord(" "), np.uint8)
            text[:, 0] = rng.integers(ord("a"), ord("z"), len(text), np.uint8)
            text[line_ends - 1, 1] = ord("\n")
            file.write(text)
    return path


def load_resumed_batch(path: Path, cache_dir: str, world_size: int = 8) -> dict:
    """Create a DataModule, resume it in the middle of the fourth epoch, and return one masked batch."""
    data = SequenceDataModule(path, augment=[MaskTokens()], cache_dir=cache_dir)
    loader = data.loader("train", ranks=world_size)
    loader.load_state_dict(loader.rank_sampler.get_state(3, len(loader) // 2))
    return data.on_after_batch_transfer(next(iter(loader)), 0)


def measure_single_field_padding(corpora_dir: Path, cache_dir: str) -> Iterator[Metric]:
    for name, batching, max_length in (
        ("Buckets(4096)", Buckets(4096), None),
        ("Buckets(16384)", Buckets(16_384), None),
        ("Buckets(4096, num_buckets=32), split at 510", Buckets(4096, num_buckets=32), 510),
        ("Packing(512)", Packing(512), None),
    ):
        fields = {"text": Text(max_length=max_length)}
        data = SequenceDataModule(corpora_dir / NOVELS, fields=fields, batching=batching, cache_dir=cache_dir)
        fraction = compute_padding_fraction(data.train_dataloader())
        yield Metric(f"Padding in training, novels, {name}", f"{fraction:.2%}")


def measure_two_field_padding(corpora_dir: Path, cache_dir: str) -> Iterator[Metric]:
    prefix = corpora_dir / "ntrex/newstest2019"
    for name, files, columns in (
        ("ntrex", {"en": f"{prefix}-src.eng.txt", "de": f"{prefix}-ref.deu.txt"}, ("en", "de")),
        ("gsm8k", corpora_dir / "gsm8k/train.jsonl.gz", ("question", "answer")),
    ):
        for max_tokens in (1024, 4096):
            fields, batching = {column: Text() for column in columns}, Buckets(max_tokens)
            data = SequenceDataModule(files, files, fields=fields, batching=batching, cache_dir=cache_dir)
            source, target = (get_lengths(data, column) for column in columns)
            baseline = call_in_fairseq(
                "measure_pair_padding", source=source, target=target, max_tokens=max_tokens
            )
            yield Metric(
                f"Padding of two fields, {name}, {max_tokens:,} tokens",
                f"{compute_padding_fraction(data.val_dataloader()):.1%} in evaluation, "
                f"{compute_padding_fraction(data.train_dataloader()):.1%} in training; "
                f"fairseq {'not run' if baseline is None else f'{baseline:.1%}'}",
            )


def compare_resume_latency(corpora_dir: Path, cache_dir: str) -> Comparison:
    novel_lengths = get_lengths(SequenceDataModule(corpora_dir / NOVELS, cache_dir=cache_dir))
    path = write_random_lines(Path(cache_dir, "lines.txt"), novel_lengths // 4 + 1, 10**7)
    lengths = get_lengths(SequenceDataModule(path, cache_dir=cache_dir)).astype(np.int32)
    (seconds,) = time_functions(lambda: load_resumed_batch(path, cache_dir))
    baseline_seconds = call_in_fairseq("time_batching", lengths=lengths, max_tokens=4096)
    workload, baseline = "First batch of a resume, 10M examples", "fairseq sort + batch_by_size"
    return Comparison(workload, baseline, "examples", len(lengths), seconds, baseline_seconds, 10)


def run_suite(corpora_dir: Path) -> Iterator[Comparison | Metric]:
    with tempfile.TemporaryDirectory() as cache_dir:
        yield from measure_single_field_padding(corpora_dir, cache_dir)
        yield from measure_two_field_padding(corpora_dir, cache_dir)
        yield compare_resume_latency(corpora_dir, cache_dir)
