"""Show the steps and the tokens of a run in Lightning's progress bars.

Without ``max_epochs``, the stock bars restart in every epoch with a total that ignores accumulation, and the
rich one reads "Epoch 0/-2". A user's subclass of a bar is left unchanged.
"""

import math
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar, TQDMProgressBar
from tqdm import tqdm

from lit_seq.callbacks.token_budget import TokenBudget
from lit_seq.callbacks.token_counter import TokenCounter
from lit_seq.lightning_patches.patching import find_callbacks, override_attributes


def patch_progress_bar(trainer: Trainer) -> None:
    """Replace the class of the stock progress bar of ``trainer``, if it has one."""
    classes = {TQDMProgressBar: _TQDMStepBar, RichProgressBar: _RichStepBar}
    if (bar := trainer.progress_bar_callback) and type(bar) in classes:
        bar.__class__ = classes[type(bar)]


class _StepBar(ProgressBar):
    """Adds the tokens to the metrics. Without ``max_epochs``, one bar counts the steps of the whole run."""

    _has_started = False

    @property
    def _counts_steps(self) -> bool:
        return self.trainer.max_epochs == -1

    @property
    def total_train_batches(self) -> float:
        trainer = self.trainer
        if not self._counts_steps:
            return super().total_train_batches
        limits = [budget.extrapolate_step_count(trainer) for budget in find_callbacks(trainer, TokenBudget)]
        return min([math.inf if trainer.max_steps == -1 else trainer.max_steps, *limits])

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        if trainer.state.fn == "fit":
            for counter in find_callbacks(trainer, TokenCounter):
                if token_count := counter.count_tokens(trainer):
                    metrics["tokens"] = (
                        tqdm.format_sizeof(token_count) if token_count >= 1000 else str(token_count)
                    )
            if self._counts_steps:
                metrics["epoch"] = str(trainer.current_epoch)
        metrics |= super().get_metrics(trainer, pl_module)
        if "v_num" in metrics:
            metrics["v_num"] = str(metrics["v_num"])  # the rich bar would show "0.000"
        return metrics

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_started = False
        super().on_train_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._counts_steps and self._has_started:
            return
        super().on_train_epoch_start(trainer, pl_module)
        self._has_started = True
        if self._counts_steps:
            self._start_at_step(trainer.global_step)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._counts_steps:
            self._set_total(self.total_train_batches)
            batch_idx = trainer.global_step - 1
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def _start_at_step(self, step: int) -> None:
        raise NotImplementedError

    def _set_total(self, total: float) -> None:
        raise NotImplementedError


class _TQDMStepBar(_StepBar, TQDMProgressBar):
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with override_attributes(self, _leave=self._leave and not self._counts_steps):  # keeps the bar open
            super().on_train_epoch_end(trainer, pl_module)

    def _start_at_step(self, step: int) -> None:
        self.train_progress_bar.n = self.train_progress_bar.initial = step
        self.train_progress_bar.set_description("Step")

    def _set_total(self, total: float) -> None:
        self.train_progress_bar.total = None if total == math.inf else total


class _RichStepBar(_StepBar, RichProgressBar):
    def _get_train_description(self, current_epoch: int) -> str:
        if self._counts_steps:
            return "Step".ljust(len(self.validation_description))
        return super()._get_train_description(current_epoch)

    def _start_at_step(self, step: int) -> None:
        if self.progress is not None and self.train_progress_bar_id is not None:
            self.progress.reset(self.train_progress_bar_id, completed=step)

    def _set_total(self, total: float) -> None:
        if self.progress is not None and self.train_progress_bar_id is not None:
            # `update` would discard the samples of the speed.
            self.progress._tasks[self.train_progress_bar_id].total = total
