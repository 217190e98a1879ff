"""Measure the first batch after a change of the settings, and loading in a later phase, at 100M examples."""

import shutil
import tempfile
import time
import tracemalloc
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.harness import NOVELS, Metric
from benchmarks.planning import get_lengths, write_random_lines
from lit_seq import Buckets, Mixture, Packing, Phase, SequenceDataModule, Windows
from lit_seq.batching import DistributedConfig
from lit_seq.loading import SequenceDataLoader

WORLD_SIZE = 1024
# A virtual machine may return free memory to its host, which makes the next write to it ten times slower.
_TOUCHED_SIZE = 3 * 10**9


@dataclass(frozen=True)
class Change:
    """The arguments of the DataModule before and after a resume."""

    name: str
    before: dict
    after: dict


def list_changes(large: Path, small: Path, token_count: int) -> list[Change]:
    """Return the changes. The corpus ``large`` has nine times the examples of ``small``."""
    both, corpora = [large, small], {"large": large, "small": small}
    mixtures = [Mixture(corpora, weights) for weights in ([9, 1], [3, 1])]
    token_mixtures = [replace(mixture, unit="tokens") for mixture in mixtures]
    windows = [Windows(length, concatenate=True) for length in (512, 2048)]
    late_phase = Phase(start_tokens=token_count * 3 // 4, batching=Buckets(8192))
    return [
        Change("doubled max_tokens", {"train": both}, {"train": both, "batching": Buckets(8192)}),
        Change("Buckets to Packing", {"train": both}, {"train": both, "batching": Packing(512)}),
        Change("new weights", *({"train": mixture} for mixture in mixtures)),
        Change("new weights, packed", *({"train": each, "batching": Packing(512)} for each in mixtures)),
        Change("new token weights", *({"train": mixture} for mixture in token_mixtures)),
        Change(
            "new token weights, packed",
            *({"train": each, "batching": Packing(512)} for each in token_mixtures),
        ),
        Change("longer windows", *({"train": both, "batching": each} for each in windows)),
        Change("a removed corpus", {"train": mixtures[0]}, {"train": large}),
        Change("an appended file", {"train": large}, {"train": both}),
        Change("longer rows, split examples", *({"train": both, "batching": Packing(n)} for n in (16, 512))),
        Change("a new start_tokens", {"train": both}, {"train": both, "phases": [late_phase]}),
    ]


def save_halfway(settings: dict) -> tuple[dict, dict]:
    """Return the data state and the loader state in the middle of the first epoch."""
    data = SequenceDataModule(**settings)
    loader = data.loader("train", rank=0, ranks=WORLD_SIZE)
    loader.load_state_dict(loader.rank_sampler.get_state(0, len(loader) // 2))
    return data.state_dict(), loader.state_dict()


def create_datamodule(settings: dict) -> SequenceDataModule:
    return SequenceDataModule(**settings, allow_changes=["train", "batching"])


def resume_loader(data: SequenceDataModule, states: tuple[dict, dict], world_size: int) -> SequenceDataLoader:
    data.load_state_dict(states[0])
    loader = data.loader("train", rank=0, ranks=world_size)
    loader.load_state_dict(states[1])
    return loader


def load_first_batch(settings: dict, states: tuple[dict, dict]) -> dict:
    loader = resume_loader(create_datamodule(settings), states, WORLD_SIZE)
    return next(loader.iterate(lambda counts: counts * WORLD_SIZE))  # a stand-in for the all-reduce


def delete_arrays(cache_dir: Path, kept_paths: Collection[Path] = ()) -> None:
    """Delete the indexes and remainders that are cached beside the stores."""
    for path in set(cache_dir.rglob("derived/*")).difference(kept_paths):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def measure_first_batch(settings: dict, states: tuple[dict, dict], cache_dir: Path) -> str:
    """Measure a resume three times, without the arrays that an earlier one has cached."""
    data = create_datamodule(settings)
    data.load_state_dict(states[0])
    data.pipeline.get_stores("train")  # tokenizing is not measured
    cached_paths = set(cache_dir.rglob("derived/*"))
    tracemalloc.start()  # counts NumPy arrays but not memory-mapped files, which the ranks share
    load_first_batch(settings, states)
    peak_size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    seconds = []
    for touched_size in (0, _TOUCHED_SIZE):
        delete_arrays(cache_dir, cached_paths)
        np.ones(touched_size, np.uint8)
        start_time = time.perf_counter()
        load_first_batch(settings, states)
        seconds.append(time.perf_counter() - start_time)
    return "{:.1f} s, or {:.1f} s in recently used memory; at most {:,.0f} MB allocated".format(
        *seconds, peak_size / 1e6
    )


def measure_later_phase(change: Change, states: tuple[dict, dict]) -> str:
    """Compare the CPU time per token after the change with that of a run that starts with its settings."""
    data = create_datamodule(change.after)  # both loaders share its stores, and so their read-ahead state
    later_loader = resume_loader(data, states, 1)
    first_loader = data.pipeline.create_dataloader("train", None, data.seed, DistributedConfig())
    iterators = [first_loader.batches(0), later_loader.batches(*later_loader.rank_sampler.next_start)]
    times = np.zeros((15, 2))
    for index in np.ndindex(times.shape):  # interleaved, so that host load affects both equally
        start_time = time.process_time()
        token_count = sum(next(iterators[index[1]])["meta"]["tokens"] for _ in range(200))
        times[index] = (time.process_time() - start_time) / token_count
    first, later = np.median(times, axis=0)
    return f"{1e-6 / later:.1f}M tokens/s, {later / first - 1:+.0%} CPU time against a first phase"


def measure_changes(directory: Path, lengths: np.ndarray, example_count: int) -> Iterator[Metric]:
    large = write_random_lines(directory / "large.txt", lengths, example_count * 9 // 10)
    small = write_random_lines(directory / "small.txt", lengths[1:], example_count // 10)
    cache = {"cache_dir": directory / "cache"}
    for change in list_changes(large, small, int(lengths.mean() * example_count)):
        change = Change(change.name, change.before | cache, change.after | cache)
        delete_arrays(cache["cache_dir"])  # another change may have cached the index that this one needs
        states, name = save_halfway(change.before), f"{example_count / 1e6:g}M examples, {change.name}"
        yield Metric(f"First batch, {name}", measure_first_batch(change.after, states, cache["cache_dir"]))
        if "phases" not in change.after:
            yield Metric(f"Loading, {name}", measure_later_phase(change, states))


def run_suite(corpora_dir: Path) -> Iterator[Metric]:
    with tempfile.TemporaryDirectory() as directory:
        lengths = get_lengths(SequenceDataModule(corpora_dir / NOVELS, cache_dir=directory))
        yield from measure_changes(Path(directory), lengths // 8 + 1, 10**8)
