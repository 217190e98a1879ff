"""Give each epoch of a run with a schedule its own number of batches.

Lightning reads the dataloader's length once, and multiplies it by ``max_epochs`` to estimate the steps.
"""

import math
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lit_seq.callbacks.protocols import ResumableSampler, get_datamodule
from lit_seq.callbacks.token_budget import TokenBudget
from lit_seq.lightning_patches.patching import find_callbacks

_ESTIMATE: Any = vars(Trainer)["estimated_stepping_batches"]


def get_accumulation_schedule(trainer: Trainer) -> tuple[tuple[int, int], ...]:
    """Return the ascending pairs of an epoch and its accumulation from a `GradientAccumulationScheduler`."""
    schedulers = find_callbacks(trainer, GradientAccumulationScheduler)
    return tuple(sorted(schedulers[-1].scheduling.items())) if schedulers else ()


def set_epoch_length(trainer: Trainer, sampler: ResumableSampler, epoch: int) -> None:
    """Set the Trainer's batch count, accumulation and fractional validation interval for ``epoch``."""
    trainer.fit_loop.max_batches = batch_count = max(sampler.get_batch_count(epoch), 1)
    if sampler.config.accumulation_schedule:
        trainer.accumulate_grad_batches = sampler.config.for_epoch(epoch).accumulate_grad_batches
    if isinstance(interval := trainer.val_check_interval, float) and trainer.val_check_batch is not None:
        trainer.val_check_batch = max(int(batch_count * interval), 1)


def patch_step_estimate() -> None:
    """Make ``estimated_stepping_batches`` follow a schedule or a budget. It is unchanged for any other run.

    An instance cannot override a property, so the class is patched. This is idempotent.
    """
    Trainer.estimated_stepping_batches = property(_estimate_steps, doc=_ESTIMATE.__doc__)  # type: ignore[method-assign, assignment]


def _estimate_steps(trainer: Trainer) -> int | float:
    estimate: int | float = _ESTIMATE.fget(trainer)
    tracker = getattr(trainer.fit_loop, "sampler_tracker", None)
    budgets, data = find_callbacks(trainer, TokenBudget), get_datamodule(trainer)
    mixture = data.pipeline.mixture if data else None
    may_end_early = budgets or (mixture and mixture.has_pass_limit and trainer.max_steps != -1)
    if tracker is None or (trainer.max_epochs == -1 and not may_end_early):
        return estimate
    if may_end_early:
        trainer.fit_loop.setup_data()
    sampler: ResumableSampler | None = tracker.position_sampler()
    if sampler is None or not (sampler.has_schedule or budgets):
        return estimate
    max_steps = math.inf if trainer.max_steps == -1 else trainer.max_steps
    epoch_count = math.inf if trainer.max_epochs == -1 else max(trainer.max_epochs or 0, 1)
    if not budgets:
        return sampler.count_steps(epoch_count, max_steps)
    budget = min(budgets, key=lambda each: each.max_tokens)
    if budget.step_count is None:  # the search takes time in proportion to the corpus
        state, token_count = tracker.get_start_state(), budget.count_remaining_tokens(trainer)
        budget.step_count = sampler.find_token_step(state, token_count, epoch_count, max_steps)
    return budget.step_count
