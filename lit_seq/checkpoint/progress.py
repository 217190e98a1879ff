"""The stored position of a training run. Changing a key here needs a new version in `migrations`."""

from typing import Any, Literal, NotRequired, TypedDict

type Stage = Literal[
    "epoch_start",  # the hooks that open the epoch
    "batch",  # the next optimizer step's batches, or the hooks that close the epoch if none is left
    "update",  # the optimizer or a scheduler is running, so the weights are inconsistent
    "validation",  # a validation, if one is due
    "step_schedulers",  # plateau schedulers that run after each step
    "epoch_schedulers",  # plateau schedulers that run after each epoch
]
"""The part of the fit loop that runs next."""


class FitInterval(TypedDict):
    """The start and the parallel configuration of one call of ``fit``, from which its steps are replayed."""

    start_step: int
    sampler_state: dict[str, Any]
    world_size: int
    accumulate_grad_batches: int
    batches_per_epoch: int
    """Per rank, after ``limit_train_batches``."""
    overfit: bool
    accumulation_schedule: NotRequired[list[list[int]]]
    """Pairs of an epoch and its ``accumulate_grad_batches``, from a `GradientAccumulationScheduler`."""
    limit_train_batches: NotRequired[int | float]
    """Replaces ``batches_per_epoch`` if the epochs differ in length."""


class FitProgress(TypedDict):
    """The state of the fit loop after its last complete optimizer step."""

    step: int
    epoch: int
    stage: Stage
    sampler_state: dict[str, Any] | None
    """None if the training dataloader is not the DataModule's."""
    validation_due: bool
    total_batches: int
    """The batches that one rank has trained on, in all epochs."""
    world_size: int
    accumulate_grad_batches: int
    logged_metrics: dict[int, dict[str, Any]]
    """The state of ``self.log`` and of the training torchmetrics, by global rank."""
    fit_intervals: list[FitInterval]
    should_stop: bool
    """Whether ``trainer.should_stop`` was set, other than by ``max_time`` or ``EarlyStopping``."""
    train_end_due: bool
    """Whether ``on_train_start`` has run, and ``on_train_end`` has not."""
    callback_state: dict[str, Any]
    """What Lightning's callbacks omit from their own state."""
    validation_batch_counts: NotRequired[dict[int, int]]
    """The batches of each validation set in all complete validations."""
    completed_hooks: NotRequired[list[str] | None]
    """After an exception in the hooks that end a validation or an epoch, the calls that had returned."""
    pending_gradients: NotRequired[dict[int, dict[str, Any]]]
    """What manual optimization has accumulated, by rank and parameter name. Equal ranks share an entry."""
