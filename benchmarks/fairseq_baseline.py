"""The fairseq baselines of the loading and planning suites.

fairseq requires an older Python, so this file runs as a script under ``LIT_SEQ_FAIRSEQ_PYTHON``.
"""

import json
import os
import subprocess
import sys
import tempfile
import timeit

import numpy as np


def call_in_fairseq(function_name: str, **arrays: object) -> float | None:
    """Call a function of this file under fairseq's interpreter. Return None if no interpreter is set."""
    if not (python := os.environ.get("LIT_SEQ_FAIRSEQ_PYTHON")):
        return None
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, **arrays)
        process = subprocess.run(
            [python, __file__, function_name, file.name], capture_output=True, check=True
        )
    return json.loads(process.stdout.splitlines()[-1])


def time_padded_epoch(ids: np.ndarray, offsets: np.ndarray, rows: np.ndarray, bounds: np.ndarray) -> float:
    """Return the seconds to load an epoch of precomputed batches from fairseq's memory-mapped format."""
    import torch
    from fairseq.data import data_utils, indexed_dataset

    with tempfile.TemporaryDirectory() as temp_dir:
        builder = indexed_dataset.make_builder(f"{temp_dir}/train.bin", "mmap", int(ids.max()) + 1)
        for row in np.split(ids, offsets[1:-1]):
            builder.add_item(torch.from_numpy(row))
        builder.finalize(f"{temp_dir}/train.idx")
        dataset = indexed_dataset.MMapIndexedDataset(f"{temp_dir}/train")
        batches = [batch.tolist() for batch in np.split(rows, bounds[:-1])]

        def load_epoch() -> None:
            for batch in batches:
                data_utils.collate_tokens([dataset[row] for row in batch], pad_idx=1)

        return min(timeit.repeat(load_epoch, number=1, repeat=3))


def create_batches(field_lengths: list[np.ndarray], max_tokens: np.ndarray) -> list[np.ndarray]:
    """Batch as fairseq does: shuffle, sort by each field from the last, and split by ``max_tokens``."""
    from fairseq.data import data_utils

    order = np.random.default_rng(0).permutation(len(field_lengths[0]))
    for lengths in reversed(field_lengths):
        order = order[np.argsort(lengths[order], kind="mergesort")]
    max_lengths = np.maximum.reduce(field_lengths)[order].astype(np.int64)
    return data_utils.batch_by_size(order, None, num_tokens_vec=max_lengths, max_tokens=int(max_tokens))


def time_batching(lengths: np.ndarray, max_tokens: np.ndarray) -> float:
    return min(timeit.repeat(lambda: create_batches([lengths], max_tokens), number=1, repeat=3))


def measure_pair_padding(source: np.ndarray, target: np.ndarray, max_tokens: np.ndarray) -> float:
    batches = create_batches([source, target], max_tokens)
    padded_count = sum(len(batch) * int(source[batch].max() + target[batch].max()) for batch in batches)
    return 1 - int(source.sum() + target.sum()) / padded_count


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**np.load(sys.argv[2]))))
