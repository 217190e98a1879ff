"""Measure how closely a mixture follows its token weights, how equal its repeats are, and what that costs."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import VERSE, Metric
from lit_seq import Buckets, Mixture, Packing, SequenceDataModule, Windows

MODES = {
    "Buckets(4096)": Buckets(4096),
    "Packing(512)": Packing(512),
    "Packing(2048, 2048)": Packing(2048, 2048),
    "Windows(512, concatenate=True)": Windows(512, concatenate=True),
    "Windows(512)": Windows(512),
    "Buckets(4096, by_length=False)": Buckets(4096, by_length=False),
    "Buckets(None, 32)": Buckets(None, 32),
}
WEIGHTS = np.array([0.5, 0.3, 0.2])
EPOCH_COUNT = 6


def count_samples(data: SequenceDataModule) -> tuple[np.ndarray, int]:
    """Return the tokens of each batch by corpus, and the largest difference of two counts in a corpus."""
    token_counts, draws = [], [Counter() for _ in WEIGHTS]
    for epoch in range(EPOCH_COUNT):
        for batch in data.train_dataloader().batches(epoch):
            meta = batch["meta"]
            token_counts.append(np.bincount(meta["source"], meta["lengths"]["text"], len(WEIGHTS)))
            for source, counter in enumerate(draws):
                selected = meta["source"] == source
                counter.update((batch["index"][selected] << 32 | meta["start"][selected]).tolist())
    return np.array(token_counts), max(max(each.values()) - min(each.values()) for each in draws)


def measure_throughput(data: SequenceDataModule) -> float:
    """Return the tokens that a CPU second loads."""
    start_time = time.process_time()
    batches = (batch for epoch in range(EPOCH_COUNT) for batch in data.train_dataloader().batches(epoch))
    return sum(batch["meta"]["tokens"] for batch in batches) / (time.process_time() - start_time)


def run_suite(corpora_dir: Path) -> Iterator[Metric]:
    corpora = {
        "wiki": corpora_dir / "wikitext-2/*valid*",
        "verse": corpora_dir / VERSE,
        "novel": corpora_dir / "english-novels/Doyle_Hound_1902.txt.gz",
    }
    with tempfile.TemporaryDirectory() as cache_dir:
        for name, batching in MODES.items():
            for unit in ("segments", "tokens"):
                mixture = Mixture(corpora, WEIGHTS.tolist(), unit=unit)
                data = SequenceDataModule(mixture, batching=batching, cache_dir=cache_dir)
                token_counts, spread = count_samples(data)
                totals = token_counts.cumsum(axis=0)
                windows = totals[100:] - totals[:-100]
                error = np.abs(windows / windows.sum(axis=1, keepdims=True) - WEIGHTS).max()
                yield Metric(
                    f"A mixture of {unit} over {EPOCH_COUNT} epochs, {name}",
                    f"any 100 batches within {100 * error:.1f} points of the token weights; repeats "
                    f"within {spread}; {measure_throughput(data) / 1e6:.0f}M tokens per CPU second",
                )
