"""The Hugging Face pipelines of the GPU suite, with as many real tokens in a step as lit_seq has.

Each imports its optional packages when it starts, so that the suite runs without them.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import numpy as np
import pyarrow as pa
import transformers
from lightning.fabric.utilities import move_data_to_device
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.gpu_workload import SPECIAL_IDS, MicroBatch, Workload
from lit_seq.attention import disable_cudnn_attention

MAX_WORKER_COUNT = 8
# A step with more than this many times `max_tokens` padded positions is split into micro-batches. Otherwise
# the logits of one step with a row of 512 tokens take about 80 GiB.
MAX_PADDED_RATIO = 4


def iterate_mlm_steps(
    workload: Workload, model: nn.Module, *, group_by_length: bool, labeled_only: bool = False
) -> Iterator[list[MicroBatch]]:
    """Yield the steps of ``datasets`` with the stock collator, with cuDNN attention off as under lit_seq."""
    import datasets
    from transformers.trainer_pt_utils import LengthGroupedSampler

    rows, max_tokens = workload.rows, workload.sizes.max_tokens
    # The collator is faster with a precomputed mask of the special tokens.
    is_special = np.isin(rows.values.to_numpy(), list(SPECIAL_IDS.values())).astype(np.int8)
    columns = {"input_ids": rows, "special_tokens_mask": pa.ListArray.from_arrays(rows.offsets, is_special)}
    collator = transformers.DataCollatorForLanguageModeling(workload.tokenizer)
    collate = partial(collate_mlm_step, collator, MAX_PADDED_RATIO * max_tokens, labeled_only)
    batch_size = round(max_tokens * len(rows) / len(rows.values))
    lengths = rows.value_lengths().to_pylist()
    sampler = LengthGroupedSampler(batch_size, lengths=lengths) if group_by_length else None
    with disable_cudnn_attention():
        yield from load_steps(workload, datasets.Dataset(pa.table(columns)), batch_size, collate, sampler)


def iterate_trl_steps(workload: Workload, model: nn.Module, *, cudnn: bool) -> Iterator[list[MicroBatch]]:
    """Yield the steps of ``SFTTrainer`` with ``packing=True``. SDPA builds its mask from the position ids."""
    import datasets
    from trl.data_utils import pack_dataset
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    datasets.disable_progress_bars()
    sizes = workload.sizes
    dataset = pack_dataset(datasets.Dataset(pa.table({"input_ids": workload.rows})), sizes.max_length, "bfd")
    collate = partial(collate_trl_step, DataCollatorForLanguageModeling(SPECIAL_IDS["[PAD]"]))
    with nullcontext() if cudnn else disable_cudnn_attention():
        yield from load_steps(workload, dataset, sizes.max_tokens // sizes.max_length, collate)


def collate_mlm_step(
    collator: Callable, max_positions: int, labeled_only: bool, examples: list[dict]
) -> list[MicroBatch]:
    position_count = len(examples) * max(len(example["input_ids"]) for example in examples)
    row_count = -(-len(examples) // -(-position_count // max_positions))
    micro_batches = []
    for start in range(0, len(examples), row_count):
        inputs = dict(collator(examples[start : start + row_count]))
        labels, labeled = inputs["labels"].flatten(), None
        if labeled_only:  # selected in the worker, so that the training loop does not synchronize
            indices = (labels != -100).nonzero()[:, 0]
            labeled = indices, labels[indices]
        weight = len(inputs["labels"]) / len(examples)
        micro_batches.append(MicroBatch(inputs, int(inputs["attention_mask"].sum()), weight, labeled))
    return micro_batches


def collate_trl_step(collator: Callable, examples: list[dict]) -> list[MicroBatch]:
    return [MicroBatch(collator(examples), sum(len(example["input_ids"]) for example in examples), 1.0)]


def load_steps(
    workload: Workload, dataset: object, batch_size: int, collate: Callable, sampler: object = None
) -> Iterator[list[MicroBatch]]:
    """Collate in worker processes and transfer from pinned memory. Without ``sampler``, shuffle."""
    is_cuda = workload.device.type == "cuda"
    loader = DataLoader(
        dataset,
        batch_size,
        shuffle=sampler is None,
        sampler=sampler,
        collate_fn=collate,
        pin_memory=is_cuda,
        num_workers=min(MAX_WORKER_COUNT, os.cpu_count()) if is_cuda else 0,
    )
    for step in loader:
        yield move_data_to_device(step, workload.device)
