"""Time the standalone operations, the record file and the vocabulary, against their usual alternatives."""

import importlib.util
import pickle
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness import Comparison, Metric, read_decompressed, time_functions
from lit_seq.ops import kmeans, pad
from lit_seq.store import RecordFile, write_records
from lit_seq.vocab import Vocabulary, VocabularyBuilder


def run_suite(corpora_dir: Path) -> Iterator[Comparison | Metric]:
    text = read_decompressed(corpora_dir / "wikitext-2/valid.txt.gz").decode()
    lines = [words for line in text.split("\n") if (words := line.split())]
    ids = VocabularyBuilder().add(lines).build().encode(lines)
    yield from compare_padding(lines, ids)
    yield from compare_kmeans()
    yield from compare_record_reads(ids)
    yield compare_vocabulary_loading()


def pad_recursively(items: list) -> torch.Tensor:
    shape, level = [len(items)], [items]
    while isinstance(level[0][0], list):
        level = list(chain.from_iterable(level))
        shape.append(max(map(len, level)))

    def pad_item(item: list, depth: int) -> list:
        missing_count = shape[depth] - len(item)
        if depth == len(shape) - 1:
            return item + [0] * missing_count
        return [pad_item(child, depth + 1) for child in item + [[]] * missing_count]

    return torch.tensor(pad_item(items, 0), dtype=torch.int64)


def time_over_items(items: list, *functions: Callable) -> list[float]:
    """Return the seconds that each function takes when it is called once per item."""

    def call_per_item(function: Callable) -> None:
        for item in items:
            function(item)

    return time_functions(*(partial(call_per_item, function) for function in functions))


def compare_padding(lines: list[list[str]], ids: list[list[int]]) -> Iterator[Comparison]:
    chars = [[list(word.encode()) for word in line] for line in lines[:320]]
    tensors = list(map(torch.tensor, ids))
    frames = [torch.ones(len(line) * 8, 80) for line in lines[:320]]
    list_baseline = "recursive pad + torch.tensor", pad_recursively
    tensor_baseline = "pad_sequence", partial(pad_sequence, batch_first=True)
    for workload, rows, batch_size, (baseline, baseline_pad), target in [
        ("Pad lists [64, words]", ids, 64, list_baseline, 3),
        ("Pad lists [8, words]", ids, 8, list_baseline, None),
        ("Pad lists [32, words, chars]", chars, 32, list_baseline, 3),
        ("Pad tensors [64, words]", tensors, 64, tensor_baseline, None),
        ("Pad tensors [32, frames, 80]", frames, 32, tensor_baseline, None),
    ]:
        batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
        torch.testing.assert_close(pad(batches[0]), baseline_pad(batches[0]))
        times = time_over_items(batches, pad, baseline_pad)
        yield Comparison(workload, baseline, "rows", len(rows), *times, target)


def import_supar_kmeans() -> Callable | None:
    """Load supar's ``kmeans`` from its file, because importing the package requires all its dependencies."""
    package = importlib.util.find_spec("supar")
    if package is None:
        return None
    spec = importlib.util.spec_from_file_location("supar_fn", Path(package.origin).parent / "utils" / "fn.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.kmeans


def compare_kmeans() -> Iterator[Comparison | Metric]:
    lengths = np.random.default_rng(0).lognormal(4, 0.9, 200_000).astype(int) + 1
    length_list, supar_kmeans, workload = lengths.tolist(), import_supar_kmeans(), "kmeans, k=32"
    run_kmeans = partial(kmeans, length_list, 32)
    if supar_kmeans is None:
        yield Comparison(workload, "supar", "lengths", len(lengths), *time_functions(run_kmeans), None, 5)
        return
    torch.manual_seed(0)
    supar_results = []
    times = time_functions(run_kmeans, lambda: supar_results.append(supar_kmeans(length_list, 32)), repeats=3)
    yield Comparison(workload, "supar", "lengths", len(lengths), *times, 5)

    def compute_mse(clusters: list[list[int]]) -> float:
        return sum(lengths[cluster].var() * len(cluster) for cluster in clusters) / len(lengths)

    mse, supar_mse = compute_mse(run_kmeans()[1]), min(compute_mse(clusters) for _, clusters in supar_results)
    yield Metric("kmeans mean squared error", f"{mse:.1f}, against {supar_mse:.1f} for supar's best of 3")


def compare_record_reads(ids: list[list[int]]) -> Iterator[Comparison]:
    indices = np.random.default_rng(0).integers(0, len(ids), 5000).tolist()
    for name, constructor in [("tensors", torch.tensor), ("arrays", np.array), ("lists", list)]:
        with tempfile.TemporaryDirectory() as temp_dir:
            records = list(map(constructor, ids))
            record_list = RecordFile(write_records(Path(temp_dir, "records"), {"x": records}).path)["x"]
            read_pickle = create_pickle_reader(Path(temp_dir, "pickles"), records)
            np.testing.assert_array_equal(record_list[indices[0]], read_pickle(indices[0]))
            times = time_over_items(indices, record_list.__getitem__, read_pickle)
        yield Comparison(f"Random reads of {name}", "reopen + unpickle", "records", len(indices), *times, 10)


def create_pickle_reader(path: Path, records: list) -> Callable[[int], object]:
    """Pickle ``records`` into one file, and return a function that reads the record at an index."""
    offsets = []
    with path.open("wb") as file:
        for record in records:
            offsets.append(file.tell())
            pickle.dump(record, file)

    def read_record(index: int) -> object:
        with path.open("rb") as file:
            file.seek(offsets[index])
            return pickle.load(file)

    return read_record


def compare_vocabulary_loading() -> Comparison:
    counts = {f"token{rank}": 10**6 // rank for rank in range(1, 10**6 + 1)}
    with tempfile.TemporaryDirectory() as temp_dir:
        json_path, pickle_path = Path(temp_dir, "vocab.json"), Path(temp_dir, "vocab.pkl")
        Vocabulary(list(counts), list(counts.values())).save(json_path)
        pickle_path.write_bytes(pickle.dumps((list(counts), list(counts.values()))))
        times = time_functions(
            lambda: Vocabulary.load(json_path), lambda: pickle.loads(pickle_path.read_bytes()), repeats=3
        )
    return Comparison("Open a vocabulary", "unpickling two lists", "tokens", len(counts), *times)
