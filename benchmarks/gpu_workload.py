"""The corpus, models and training loop that every pipeline of the GPU suite shares."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness import NOVELS
from lit_seq import Ids, SequenceDataModule, Text

# The mean and standard deviation of the logarithm of the novels' line lengths under BERT's tokenizer.
LOG_LENGTH_MEAN, LOG_LENGTH_STD = 3.76, 1.03
SPECIAL_IDS = {"[PAD]": 0, "[UNK]": 100, "[CLS]": 101, "[SEP]": 102, "[MASK]": 103}


@dataclass(frozen=True)
class Sizes:
    """The sizes of the corpus, the models and the runs."""

    example_count: int = 108_474
    vocab_size: int = 30_522
    max_length: int = 512
    max_tokens: int = 32_768
    layer_count: int = 4
    hidden_size: int = 256
    warmup_steps: int = 10
    timed_steps: int = 50
    """50 steps are one complete cycle of ``group_by_length``, from its longest batch to its shortest."""


TOY_SIZES = Sizes(200, 256, 64, 256, layer_count=1, hidden_size=32, warmup_steps=1, timed_steps=2)


class MicroBatch(NamedTuple):
    """The inputs of one forward pass, on the device, and how many of its tokens are not padding."""

    inputs: dict
    token_count: int
    loss_weight: Tensor | float
    labeled: tuple[Tensor, Tensor] | None = None
    """The indices and labels of the only positions that need logits. None uses the model's own loss."""


class TrainingResult(NamedTuple):
    tokens_per_second: float
    tokens_per_step: float
    peak_bytes: int | None


@dataclass(frozen=True)
class Workload:
    """The same token ids and models for lit_seq and its baselines.

    Attributes:
        corpora_dir: The directory that has the novels. With None, the ids are generated.
    """

    sizes: Sizes
    device: torch.device
    corpora_dir: Path | None
    temp_dir: Path

    @cached_property
    def tokenizer(self) -> transformers.BertTokenizer:
        """A tokenizer with BERT's special ids and T5's sentinels, which needs no download."""
        sentinels = {f"<extra_id_{index}>": index + 1 for index in range(99)}
        tokens = {str(index): index for index in range(SPECIAL_IDS["[MASK]"] + 1, self.sizes.vocab_size)}
        vocab = SPECIAL_IDS | sentinels | tokens
        return transformers.BertTokenizer(vocab, eos_token="[SEP]", extra_special_tokens=list(sentinels))

    @cached_property
    def rows(self) -> pa.ListArray:
        """The ids of each line, split at ``sizes.max_length``."""
        ids, offsets = self._read_novels() if self.corpora_dir else self._generate_ids()
        starts = [np.arange(start, stop, self.sizes.max_length) for start, stop in pairwise(offsets)]
        return pa.ListArray.from_arrays(np.concatenate([*starts, [len(ids)]]), ids.astype(np.int32))

    def create_datamodule(self, batching: object, *transforms: object) -> SequenceDataModule:
        path = self.temp_dir / "rows.parquet"
        if not path.exists():
            pq.write_table(pa.table({"text": self.rows}), path)
        fields, cache_dir = {"text": Ids(tokenizer=self.tokenizer)}, self.temp_dir / "cache"
        return SequenceDataModule(
            path, fields=fields, batching=batching, augment=list(transforms), cache_dir=cache_dir
        )

    def create_model(self, causal: bool) -> nn.Module:
        """Return a Llama if ``causal``, and otherwise a BERT, with the same weights on every call."""
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            "llama" if causal else "bert",
            vocab_size=self.sizes.vocab_size,
            hidden_size=self.sizes.hidden_size,
            intermediate_size=4 * self.sizes.hidden_size,
            num_hidden_layers=self.sizes.layer_count,
            num_attention_heads=4,
            max_position_embeddings=self.sizes.max_length,
            use_cache=False,
        )
        auto_class = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
        return auto_class.from_config(config, attn_implementation="sdpa").to(self.device).train()

    def measure_training(
        self, iterate_steps: Callable[["Workload", nn.Module], Iterator[list[MicroBatch]]], causal: bool
    ) -> TrainingResult:
        """Train a new model under bf16 autocast, on a generator of each optimizer step's micro-batches."""
        is_cuda = self.device.type == "cuda"
        if is_cuda:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        model = self.create_model(causal)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

        def train_step(micro_batches: list[MicroBatch]) -> int:
            for batch in micro_batches:
                with torch.autocast(self.device.type, torch.bfloat16):
                    loss = compute_loss(model, batch)
                (loss * batch.loss_weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            return sum(batch.token_count for batch in micro_batches)

        with closing(iterate_steps(self, model)) as steps:
            for step in islice(steps, self.sizes.warmup_steps):
                train_step(step)
            start_time = self.get_synchronized_time()
            token_counts = list(map(train_step, islice(steps, self.sizes.timed_steps)))
            seconds = self.get_synchronized_time() - start_time
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise FloatingPointError("The weights must be finite after training, got NaN or infinity.")
        peak_bytes = torch.cuda.max_memory_allocated() if is_cuda else None
        return TrainingResult(sum(token_counts) / seconds, np.mean(token_counts), peak_bytes)

    def get_synchronized_time(self) -> float:
        """Return the wall time once the device has finished its queued work."""
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()

    def _read_novels(self) -> tuple[np.ndarray, np.ndarray]:
        fields = {"text": Text(tokenizer="google-bert/bert-base-uncased")}
        data = SequenceDataModule(self.corpora_dir / NOVELS, fields=fields, cache_dir=self.temp_dir / "cache")
        column = data.store("train").columns["text"]
        return column.values % self.sizes.vocab_size, column.offsets  # only a toy vocabulary is smaller

    def _generate_ids(self) -> tuple[np.ndarray, np.ndarray]:
        generator = np.random.default_rng(0)
        lengths = generator.lognormal(LOG_LENGTH_MEAN, LOG_LENGTH_STD, self.sizes.example_count)
        offsets = np.append(0, lengths.round().clip(min=3).astype(np.int64).cumsum())
        ids = generator.integers(SPECIAL_IDS["[MASK]"] + 1, self.sizes.vocab_size, offsets[-1])
        ids[offsets[:-1]], ids[offsets[1:] - 1] = SPECIAL_IDS["[CLS]"], SPECIAL_IDS["[SEP]"]
        return ids, offsets


def compute_loss(model: nn.Module, batch: MicroBatch) -> Tensor:
    if batch.labeled is None:
        return model(**batch.inputs).loss
    indices, labels = batch.labeled
    inputs = {key: value for key, value in batch.inputs.items() if key != "labels"}
    return F.cross_entropy(model.cls(model.bert(**inputs).last_hidden_state.flatten(0, 1)[indices]), labels)
