"""Time loading batches from a cached store, against baselines that read the same token ids."""

import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks.fairseq_baseline import call_in_fairseq
from benchmarks.harness import NOVELS, SPEECHES, VERSE, Comparison, time_functions
from lit_seq import Buckets, Packing, SequenceDataModule, Text, Windows
from lit_seq.augment import MaskTokens
from lit_seq.batching import DistributedConfig
from lit_seq.loading.prefetch import MIN_STEP_SECONDS

MAX_LENGTH = 510


def create_datamodule(files: Path, cache_dir: str, batching: object, **options: object) -> SequenceDataModule:
    fields = {"text": Text(max_length=MAX_LENGTH)}
    return SequenceDataModule(files, fields=fields, batching=batching, cache_dir=cache_dir, **options)


def consume_batches(batches: Iterable[object]) -> None:
    deque(batches, maxlen=0)


def consume_with_prefetch(batches: Iterable[object]) -> None:
    """Start the prefetch thread with one slow step, as training does. The time includes that step."""
    batches = iter(batches)
    next(batches)
    time.sleep(MIN_STEP_SECONDS)
    consume_batches(batches)


def get_rows(data: SequenceDataModule) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and offsets of the rows that ``data`` loads: segments of at most `MAX_LENGTH` tokens."""
    column = data.store("train").columns["text"]
    starts = [np.arange(start, stop, MAX_LENGTH) for start, stop in pairwise(column.offsets)]
    return np.asarray(column.values, np.int32), np.append(np.concatenate(starts), column.offsets[-1])


def create_dataset(ids: np.ndarray, offsets: np.ndarray) -> datasets.Dataset:
    return datasets.Dataset(pa.table({"input_ids": pa.ListArray.from_arrays(offsets, ids)}))


def create_mapped_dataset(ids: np.ndarray, offsets: np.ndarray, temp_dir: str) -> datasets.Dataset:
    """Return a memory-mapped dataset, like the result of ``datasets.map``."""
    dataset_dir = tempfile.mkdtemp(dir=temp_dir)
    create_dataset(ids, offsets).save_to_disk(dataset_dir)
    return datasets.load_from_disk(dataset_dir)


def get_batch_indices(data: SequenceDataModule, offsets: np.ndarray) -> list[list[int]]:
    """Return each batch's row indices for the baselines. Only lit_seq's time includes the sampling."""
    example_offsets = data.store("train").columns["text"].offsets
    return [
        np.searchsorted(offsets, example_offsets[batch["index"]] + batch["meta"]["start"].numpy()).tolist()
        for batch in data.train_dataloader()
    ]


def load_padded_batches(dataset: datasets.Dataset, batches: list[list[int]]) -> None:
    dataset = dataset.with_format("numpy")  # faster than the torch and Python formats
    for batch in batches:
        rows = [torch.from_numpy(row) for row in dataset[batch]["input_ids"]]
        pad_sequence(rows, batch_first=True, padding_value=1)


def create_mlm_loader(
    dataset: datasets.Dataset, batches: list[list[int]], vocab_size: int
) -> Iterable[object]:
    tokens = ["[UNK]", "[PAD]", "[MASK]", "[CLS]", "[SEP]", *map(str, range(vocab_size - 5))]
    tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    return torch.utils.data.DataLoader(dataset, batch_sampler=batches, collate_fn=collator)


def compare_padded_batches(corpora_dir: Path, temp_dir: str) -> Iterator[Comparison]:
    for name, pattern in {"novels": NOVELS, "verse": VERSE, "speeches": SPEECHES}.items():
        for max_tokens, target, fairseq_target in ((16_384, 25, 15), (1_024, 4, 4)):
            data = create_datamodule(corpora_dir / pattern, temp_dir, Buckets(max_tokens))
            ids, offsets = get_rows(data)
            dataset, batches = create_mapped_dataset(ids, offsets, temp_dir), get_batch_indices(data, offsets)
            times = time_functions(
                partial(consume_batches, data.train_dataloader()),
                partial(load_padded_batches, dataset, batches),
            )
            workload = f"Padded batches, {max_tokens:,} tokens, {name}"
            yield Comparison(workload, "datasets + pad_sequence", "tokens", len(ids), *times, target)
            rows, bounds = np.concatenate(batches), np.cumsum(list(map(len, batches)))
            seconds = call_in_fairseq("time_padded_epoch", ids=ids, offsets=offsets, rows=rows, bounds=bounds)
            yield Comparison(workload, "fairseq", "tokens", len(ids), times[0], seconds, fairseq_target)
            if name == "novels":
                times = time_functions(partial(consume_with_prefetch, data.train_dataloader()))
                yield Comparison(f"{workload}, prefetched", "fairseq", "tokens", len(ids), *times, seconds)


def compare_masked_batches(corpora_dir: Path, temp_dir: str) -> Comparison:
    data = create_datamodule(corpora_dir / NOVELS, temp_dir, Buckets(16_384), augment=[MaskTokens()])
    ids, offsets = get_rows(data)
    dataset, batches = create_mapped_dataset(ids, offsets, temp_dir), get_batch_indices(data, offsets)
    times = time_functions(
        lambda: consume_batches(data.on_after_batch_transfer(batch, 0) for batch in data.train_dataloader()),
        partial(consume_batches, create_mlm_loader(dataset, batches, len(data.vocab()))),
        repeats=3,
    )
    workload = "Loading and masking, 16,384 tokens, novels"
    return Comparison(workload, "datasets + DataCollatorForLanguageModeling", "tokens", len(ids), *times, 15)


def compare_windows(corpora_dir: Path, temp_dir: str) -> Comparison:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    batching = Windows(512, 32 * 512, concatenate=True)
    data = SequenceDataModule(corpora_dir / NOVELS, batching=batching, cache_dir=temp_dir)
    ids = np.asarray(data.store("train").columns["text"].values, np.int32)
    dataset_dir = tempfile.mkdtemp(dir=temp_dir)
    cache = Cache(dataset_dir, chunk_bytes="64MB", item_loader=TokensLoader())
    for index, chunk in enumerate(np.array_split(ids, 64)):
        cache[index] = torch.from_numpy(chunk)
    cache.done()
    cache.merge()
    dataset = StreamingDataset(dataset_dir, item_loader=TokensLoader(512), shuffle=True)
    loaders = data.train_dataloader(), StreamingDataLoader(dataset, batch_size=32)
    times = time_functions(*(partial(consume_batches, loader) for loader in loaders))
    return Comparison("Windows, 32 × 512, novels", "litdata TokensLoader", "tokens", len(ids), *times, 4)


def compare_packing(corpora_dir: Path, temp_dir: str) -> Comparison:
    from trl.data_utils import pack_dataset

    def load_first_batch() -> None:
        pipeline = replace(data.pipeline, restored_encoders=data.pipeline.encoders)  # shares the open store
        next(pipeline.create_dataloader("train", None, 0, DistributedConfig()).batches(0))

    data = create_datamodule(corpora_dir / NOVELS, temp_dir, Packing(512))
    dataset = create_dataset(*get_rows(data))
    times = time_functions(load_first_batch, partial(pack_dataset, dataset, 512, "bfd"), repeats=3)
    return Comparison("Packing rows of 512, novels", "TRL pack_dataset", "examples", len(dataset), *times, 10)


def run_suite(corpora_dir: Path) -> Iterator[Comparison]:
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as temp_dir:
        yield from compare_padded_batches(corpora_dir, temp_dir)
        for benchmark in (compare_masked_batches, compare_windows, compare_packing):
            yield benchmark(corpora_dir, temp_dir)
