"""Log the token throughput, the padding and the time that the model waits for data."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from lit_seq.batch import Batch, is_packed
from lit_seq.callbacks.distributed import get_data_parallel_rank
from lit_seq.callbacks.protocols import get_batch_metadata
from lit_seq.callbacks.token_counter import TokenCounter
from lit_seq.core.validation import check_integer
from lit_seq.lightning_patches.fetch_hook import get_fetch_observer
from lit_seq.lightning_patches.patching import find_callbacks


class DataMonitor(Callback):
    """Log four metrics of the training batches since the last report, over all ranks.

    - ``data/tokens_per_second``: real tokens, without padding or dummy batches. Validation is not timed.
    - ``data/padding``: the fraction of positions that are padding, in the fields that have a length.
    - ``data/wait_seconds``: the time from requesting a batch until it is on the device and augmented, per
      optimizer step, on the rank that waited longest.
    - ``data/wait_share``: the same, as a fraction of the elapsed time.

    It also logs the totals of the `TokenCounter` since the start of the run: ``data/tokens`` and
    ``data/passes``. A mixture has ``data/tokens/NAME`` and ``data/passes/NAME`` instead of the latter.

    Args:
        every_n_steps: Optimizer steps between reports. The default is the Trainer's ``log_every_n_steps``.

    Attributes:
        latest: The last report. It is set even without a logger.

    Raises:
        ValueError: ``every_n_steps`` is not a positive integer or None.
    """

    def __init__(self, every_n_steps: int | None = None) -> None:
        check_integer("every_n_steps", every_n_steps, 1, optional=True)
        self.every_n_steps = every_n_steps
        self.latest: dict[str, float] = {}
        self._fetch_start_time = self._validation_start_time = 0.0
        self._global_step = 0
        self._reset_counters()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Timing from `on_train_batch_end` would count the model's hook and checkpoint saves as waiting.
        get_fetch_observer(trainer).register_hook(self._start_fetch_timer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._global_step = trainer.global_step
        self._reset_counters()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._wait_seconds += perf_counter() - self._fetch_start_time
        if meta := get_batch_metadata(batch):
            self._token_count += meta["tokens"] if meta["examples"] else 0
            self._padded_size += sum(_get_padded_size(batch, field) for field in meta["lengths"])

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step == self._global_step:
            return
        self._step_count += 1
        self._global_step = trainer.global_step
        interval = self.every_n_steps or vars(trainer)["log_every_n_steps"]
        if interval and trainer.global_step % interval == 0:
            self._log_metrics(trainer)
            self._reset_counters()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation_start_time = perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_time += perf_counter() - self._validation_start_time

    def _start_fetch_timer(self) -> None:
        self._fetch_start_time = perf_counter()

    def _reset_counters(self) -> None:
        self._start_time, self._wait_seconds = perf_counter(), 0.0
        self._token_count = self._step_count = 0
        self._padded_size: int | Tensor = 0

    def _log_metrics(self, trainer: Trainer) -> None:
        counters = [self._token_count, int(self._padded_size), self._wait_seconds]
        gathered = trainer.strategy.all_gather(torch.tensor(counters, device=trainer.strategy.root_device))
        token_counts, padded_sizes, wait_seconds = gathered.view(-1, 3).cpu().T
        elapsed = perf_counter() - self._start_time  # after the copy, which waits for the accelerator
        # The ranks of a tensor-parallel group count the same tokens.
        token_count = float(token_counts.mean()) * get_data_parallel_rank(trainer)[1]
        self.latest = {
            "data/tokens_per_second": token_count / elapsed,
            "data/padding": float((padded_sizes - token_counts).sum() / padded_sizes.sum().clamp(min=1)),
            "data/wait_seconds": float(wait_seconds.max()) / self._step_count,
            "data/wait_share": float(wait_seconds.max()) / elapsed,
        }
        for counter in find_callbacks(trainer, TokenCounter):
            self.latest |= counter.get_metrics(trainer)
        for logger in trainer.loggers:
            logger.log_metrics(self.latest, step=trainer.global_step - 1)  # Lightning logs steps from 0


def _get_padded_size(batch: Batch, field: str) -> int | Tensor:
    """Return rows × width of ``field``. A tensor result avoids a device synchronization per batch."""
    entry, meta = batch.get(field), batch["meta"]
    if isinstance(entry, Mapping) and "input_ids" in entry:
        return int(entry["input_ids"].numel())
    # A custom field may have any batch entry, so only the metadata is used.
    lengths: Tensor = meta["lengths"][field]
    return int(meta["segment_ids"].numel()) if is_packed(meta, field) else len(lengths) * lengths.max()
