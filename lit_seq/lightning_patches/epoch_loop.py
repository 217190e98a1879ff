"""A training epoch loop that records which stage runs next.

Lightning infers from its counters what a checkpoint interrupted. Depending on the hook that saved it, a
resume then loses a validation, a plateau scheduler's update or the rest of an epoch. This loop records the
next stage instead. It also defers saves, validations and stops to the end of an optimizer step, because the
accumulated gradients are not in a checkpoint.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

from lit_seq.checkpoint.progress import Stage
from lit_seq.lightning_patches.interrupted_hooks import track_hook_calls
from lit_seq.lightning_patches.metric_checkpoint import MetricStates, get_running_states
from lit_seq.lightning_patches.model_state import Buffers, ModelStateTracker, TorchmetricStates
from lit_seq.lightning_patches.patching import find_callbacks, override_attributes
from lit_seq.lightning_patches.pending_gradients import Gradients, copy_pending_gradients
from lit_seq.lightning_patches.sigterm import exit_if_sigterm_pending
from lit_seq.lightning_patches.slurm_requeue import DeferredRequeueHandler


class StepSnapshot(NamedTuple):
    """The state that a step's batches change before its optimizer step."""

    logged_values: MetricStates
    torchmetrics: TorchmetricStates
    buffers: Buffers
    gradients: Gradients


class ResumableEpochLoop(_TrainingEpochLoop):
    """Tracks the position of the run after its last complete optimizer step.

    Attributes:
        stage: The stage that runs next.
        epoch: Unlike Lightning's counter, it does not advance when ``should_stop`` ends the epoch early.
        batch_count: This rank's batches in the complete steps of the epoch.
        total_batch_count: The same, over all epochs.
        validation_due: Whether a validation follows the current step.
        requeue_handler: Set under SLURM.
        step_start: During a step, the state at its start. Otherwise None.
        is_time_up: Whether ``max_time`` has been reached.
        is_validating: Whether a validation is between its ``epoch_start`` and ``epoch_end`` hooks.
        validation_batch_counts: The batches of each set in all complete validations. They are the logger's
            steps for ``on_step`` values.
        completed_hooks: After an exception in the hooks that end a validation or an epoch, the calls that had
            returned. Otherwise None.
        stepped_optimizers: Those that have stepped since the last backward pass.
    """

    stage: Stage = "epoch_start"
    epoch = batch_count = total_batch_count = 0
    validation_due = is_time_up = is_validating = False
    requeue_handler: DeferredRequeueHandler | None = None
    step_start: StepSnapshot | None = None
    validation_batch_counts: Mapping[int, int] = {}
    completed_hooks: list[str] | None = None
    stepped_optimizers: tuple[Any, ...] = ()

    @cached_property
    def model_state(self) -> ModelStateTracker:
        """The tracker of the model's buffers and torchmetrics."""
        return ModelStateTracker()

    @property
    def is_mid_epoch(self) -> bool:
        """Whether the epoch's ``on_train_epoch_start`` has run, and its ``on_train_epoch_end`` has not."""
        return self.stage not in ("epoch_start", "epoch_schedulers")

    @property
    def should_stop_for_time(self) -> bool:
        """Whether ``max_time`` has been reached, and ``min_epochs`` and ``min_steps`` too."""
        return self.is_time_up and self.trainer.fit_loop._can_stop_early

    @property
    def is_step_end_pending(self) -> bool:
        """Whether the optimizer has stepped, and the validation or plateau schedulers have yet to run."""
        return self.stage in ("validation", "step_schedulers")

    @property
    def done(self) -> bool:
        is_accumulating = self.batch_progress.current.ready > self.batch_count
        return (
            not self.is_step_end_pending
            and not is_accumulating
            and (self.should_stop_for_time or super().done)
        )

    def create_snapshot(self) -> StepSnapshot:
        """Return a copy of the current state."""
        tracker = self.model_state
        return StepSnapshot(
            get_running_states(self.trainer),
            tracker.copy_metric_states(),
            tracker.copy_buffers(),
            copy_pending_gradients(self.trainer, self.stepped_optimizers),
        )

    @contextmanager
    def track_end_hooks(self, hook_name: str) -> Iterator[None]:
        """Make the current stage resumable if the block, which calls ``hook_name``, raises an exception."""
        stage, epoch, batch_counts = self.stage, self.epoch, self.validation_batch_counts
        completed_calls, self.completed_hooks = list(self.completed_hooks or ()), None
        try:
            with track_hook_calls(self.trainer, hook_name, completed_calls):
                yield
        except BaseException:
            if self.epoch == epoch:  # otherwise the epoch has ended
                self.stage, self.validation_batch_counts = stage, batch_counts
                self.completed_hooks = completed_calls
            raise

    def reset(self) -> None:
        self.step_start = None
        self.model_state.scan_model(self.trainer)
        if self.stage == "epoch_start":
            super().reset()
            self.stage = "batch"

    def on_run_start(self, data_fetcher: _DataFetcher) -> None:
        super().on_run_start(data_fetcher)
        # Not `max_batches`, to which `StochasticWeightAveraging` adds a batch that does not exist.
        sampler = cast(Any, self.trainer.fit_loop).sampler_tracker.sampler
        if sampler and sampler.has_schedule:
            data_fetcher.length = max(sampler.get_batch_count(self.epoch), 1)

    def advance(self, data_fetcher: _DataFetcher) -> None:
        if self.is_step_end_pending:
            return  # the run was just resumed, and `on_advance_end` runs the pending stages
        if self.step_start is None:  # a step begins
            if self.requeue_handler:
                self.requeue_handler.run_if_pending(self.trainer)
            exit_if_sigterm_pending(self.trainer)
            self.step_start = self.create_snapshot()
        with (
            _defer_checkpoint_hooks(self.trainer, "on_train_batch_end") as deferred_calls,
            self.model_state.detect_metric_updates(),
        ):
            super().advance(data_fetcher)
        if self.is_step_end_pending:
            for call in deferred_calls:
                call()

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        with override_attributes(self.val_loop, run=partial(self._run_validation, self.val_loop.run)):
            super().on_advance_end(data_fetcher)

    def _run_validation(self, run_loop: Callable[[], object]) -> None:
        with self.track_end_hooks("on_validation_end"):
            with _defer_checkpoint_hooks(self.trainer, "on_validation_end") as deferred_calls:
                run_loop()
            for call in deferred_calls:
                call()

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        """Update the schedulers, and advance `stage`: Lightning calls this between any two stages."""
        super().update_lr_schedulers(interval, update_plateau_schedulers)
        if update_plateau_schedulers and interval == "step":
            if self.is_step_end_pending:
                self.stage, self.validation_due = "batch", False
        elif update_plateau_schedulers:
            self.stage, self.validation_due = "epoch_start", False
            self.epoch, self.batch_count = self.epoch + 1, 0
        elif interval == "epoch" or not self._num_ready_batches_reached():
            self._count_batch()

    def _broadcast_sigterm_tensor(self) -> None:
        """Do nothing: `advance` has the ranks agree on SIGTERM once per step instead."""

    def record_due_validation(self) -> None:
        """Make a validation follow the optimizer step, if the current batch index calls for one."""
        fetcher = self.trainer.fit_loop._data_fetcher
        self.validation_due |= fetcher is not None and super()._should_check_val_fx(fetcher)

    def _count_batch(self) -> None:
        self.record_due_validation()
        if not self._should_accumulate():
            self.stage, self.step_start = "validation", None
            self.batch_count = self.batch_progress.current.ready
            self.total_batch_count = self.batch_progress.total.ready

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        return self.stage == "validation" and (
            self.validation_due or (self.trainer.should_stop and super()._should_check_val_fx(data_fetcher))
        )


class LoopStageTracker(Callback):
    """Sets the state of a `ResumableEpochLoop` that changes inside other loops and callbacks."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        loop = get_epoch_loop(trainer)
        loop.is_time_up = loop.is_validating = False
        for timer in find_callbacks(trainer, Timer):
            vars(timer)["_check_time_remaining"] = partial(_check_time_limit, timer)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop = get_epoch_loop(trainer)
        loop.is_validating = True
        loop.val_loop._seen_batches_per_dataloader = defaultdict(int, loop.validation_batch_counts)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        get_epoch_loop(trainer).is_validating = False

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        get_epoch_loop(trainer).stepped_optimizers = ()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        get_epoch_loop(trainer).stepped_optimizers += (optimizer,)
        _advance_stage(trainer, "batch", "update")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            loop = get_epoch_loop(trainer)
            loop.validation_batch_counts = dict(loop.val_loop._seen_batches_per_dataloader)
            _advance_stage(trainer, "validation", "step_schedulers")


def get_epoch_loop(trainer: Trainer) -> ResumableEpochLoop:
    """Return the epoch loop of a Trainer whose fit loop is patched."""
    return cast(ResumableEpochLoop, trainer.fit_loop.epoch_loop)


def _check_time_limit(timer: Timer, trainer: Trainer) -> None:
    """Keep ``max_time`` out of ``should_stop``, which adds a validation and ends the run permanently."""
    loop = get_epoch_loop(trainer)
    with override_attributes(trainer, should_stop=False):
        type(timer)._check_time_remaining(timer, trainer)
        loop.is_time_up |= trainer.should_stop


def _advance_stage(trainer: Trainer, current_stage: Stage, next_stage: Stage) -> None:
    loop = get_epoch_loop(trainer)
    if loop.stage == current_stage:
        loop.stage = next_stage


@contextmanager
def _defer_checkpoint_hooks(trainer: Trainer, hook_name: str) -> Iterator[list[Callable[[], None]]]:
    """Collect the calls of one hook of the checkpoint callbacks instead of running them.

    Lightning runs them before the model's hook, so a moving average updated there would miss one update.
    """
    calls: list[Callable[[], None]] = []

    def defer_call(hook: Callable[..., None], *arguments: Any) -> None:
        calls.append(partial(hook, *arguments))

    with ExitStack() as stack:
        for callback in trainer.checkpoint_callbacks:
            hook = partial(defer_call, getattr(callback, hook_name))
            stack.enter_context(override_attributes(callback, **{hook_name: hook}))
        yield calls
