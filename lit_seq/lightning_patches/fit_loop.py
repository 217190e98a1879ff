"""A fit loop that reports its progress, and runs from a saved one.

At ``max_steps`` or ``max_time``, Lightning ends the current epoch, so a resumed run would end it twice. This
loop suspends the epoch instead.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.utilities import rank_zero_info

from lit_seq.callbacks.distributed import all_gather_by_rank, get_data_parallel_rank
from lit_seq.checkpoint.progress import FitInterval, FitProgress
from lit_seq.lightning_patches.ddp_buckets import check_ddp_attributes, initialize_ddp_buckets, rebuild_ddp
from lit_seq.lightning_patches.epoch_length import patch_step_estimate
from lit_seq.lightning_patches.epoch_loop import LoopStageTracker, ResumableEpochLoop, StepSnapshot
from lit_seq.lightning_patches.metric_checkpoint import dump_logged_metrics
from lit_seq.lightning_patches.patching import add_callback, find_callbacks, override_attributes, patch_class
from lit_seq.lightning_patches.pending_gradients import Gradients, gather_gradients, restore_gradients
from lit_seq.lightning_patches.progress_restoration import has_stopped_early, restore_progress, set_counters
from lit_seq.lightning_patches.sampler_tracker import SamplerTracker
from lit_seq.lightning_patches.sigterm import defer_sigterm, exit_if_sigterm_pending
from lit_seq.lightning_patches.slurm_requeue import defer_requeue_signal
from lit_seq.lightning_patches.stock_callbacks import dump_callback_state
from lit_seq.lightning_patches.stop_checkpoints import save_at_limit


def patch_fit_loop(trainer: Trainer) -> None:
    """Make the fit loop of ``trainer`` save its position, and resume from it exactly."""
    patch_class(trainer.fit_loop, ResumableFitLoop)
    patch_class(trainer.fit_loop.epoch_loop, ResumableEpochLoop)
    patch_step_estimate()
    defer_sigterm(trainer)
    add_callback(trainer, LoopStageTracker)


class ResumableFitLoop(_FitLoop):
    """A fit loop that resumes from a `FitProgress`, without Lightning's restart logic.

    Attributes:
        loaded_progress: The progress in the checkpoint, from when it is loaded until the loop runs.
    """

    epoch_loop: ResumableEpochLoop
    loaded_progress: FitProgress | None = None
    _fit_intervals: Sequence[FitInterval] = ()
    _train_end_due = False
    _suspended_metrics: dict[str, Any] | None = None
    _suspended_gradients: Gradients | None = None
    _resumed_gradients: Mapping[int, Gradients] = {}
    _trainable_flags: Sequence[bool] = ()

    @cached_property
    def sampler_tracker(self) -> SamplerTracker:
        """The link between the position of this loop and that of the training sampler."""
        return SamplerTracker(self)

    def get_progress(self) -> FitProgress:
        """Return the state after the last complete optimizer step. Every rank must call this."""
        trainer, loop = self.trainer, self.epoch_loop
        if self.loaded_progress:
            return self.loaded_progress
        snapshot = loop.step_start or loop.create_snapshot()
        metrics = self._suspended_metrics or self._dump_metrics(snapshot)
        return FitProgress(
            step=trainer.global_step,
            epoch=loop.epoch,
            stage=loop.stage,
            sampler_state=self.sampler_tracker.get_state(),
            validation_due=loop.validation_due,
            total_batches=loop.total_batch_count,
            world_size=get_data_parallel_rank(trainer)[1],
            accumulate_grad_batches=trainer.accumulate_grad_batches,
            logged_metrics=all_gather_by_rank(trainer, metrics),
            fit_intervals=list(self._fit_intervals),
            should_stop=bool(trainer.should_stop) and not has_stopped_early(trainer),
            train_end_due=self._train_end_due,
            callback_state=dump_callback_state(trainer),
            validation_batch_counts=dict(loop.validation_batch_counts),
            completed_hooks=loop.completed_hooks,
            pending_gradients=gather_gradients(trainer, self._suspended_gradients or snapshot.gradients),
        )

    @property
    def done(self) -> bool:
        # The validation of the last step must run even though `max_steps` has been reached.
        loop = self.epoch_loop
        is_pending = loop.is_step_end_pending or loop.completed_hooks is not None
        return not is_pending and (loop.should_stop_for_time or super().done)

    @property
    def skip(self) -> bool:
        # A run that was killed after its last step still needs `on_train_end`, which may average the weights.
        return self.trainer.limit_train_batches == 0 if self._train_end_due else super().skip

    def run(self) -> None:
        trainer, loop = self.trainer, self.epoch_loop
        check_ddp_attributes(trainer.strategy.model)
        self.setup_data()
        tracker = self.sampler_tracker
        sampler, is_same_run = tracker.position_sampler(), tracker.is_same_run
        is_resuming = self.loaded_progress or (is_same_run and loop.stage != "epoch_start")
        progress = self.get_progress() if is_resuming else None
        intervals = progress["fit_intervals"] if progress else self._fit_intervals if is_same_run else ()
        self.loaded_progress, self._fit_intervals = None, intervals
        tracker.begin_run(sampler)
        self._train_end_due, self._suspended_metrics = bool(progress and progress["train_end_due"]), None
        self._resumed_gradients = progress.get("pending_gradients", {}) if progress else {}
        self._suspended_gradients, loop.stepped_optimizers = None, ()
        self._trainable_flags = _get_trainable_flags(trainer)
        for restarted_loop in (self, loop, loop.val_loop):
            _Loop.on_iteration_done(restarted_loop)  # clears Lightning's restart flags
        if progress:
            restore_progress(trainer, tracker, progress)
        else:
            loop.stage, loop.epoch, loop.batch_count = "epoch_start", trainer.current_epoch, 0
            loop.completed_hooks = None
            tracker.apply_schedule()
        if sampler is not None:
            self._fit_intervals = [*intervals, tracker.create_fit_interval(sampler)]
        super().run()

    def on_run_start(self) -> None:
        self._train_end_due = True
        # The scheduler rejects any other value, as a conflict with the Trainer's argument.
        is_scheduled = self.sampler_tracker.has_accumulation_schedule
        with override_attributes(self.trainer, **({"accumulate_grad_batches": 1} if is_scheduled else {})):
            super().on_run_start()
        initialize_ddp_buckets(self.trainer)
        restore_gradients(self.trainer, self._resumed_gradients)
        self._resumed_gradients = {}
        self.epoch_loop.requeue_handler = defer_requeue_signal(self.trainer)

    def on_advance_start(self) -> None:
        trainer, loop, tracker = self.trainer, self.epoch_loop, self.sampler_tracker
        if loop.stage == "epoch_start":
            loop.epoch, loop.batch_count = trainer.current_epoch, 0
            while tracker.is_epoch_skipped:
                if tracker.sampler and tracker.sampler.is_exhausted(loop.epoch):
                    rank_zero_info("`Trainer.fit` stopped: every corpus has reached `Mixture.max_passes`.")
                    raise StopIteration
                loop.epoch += 1
                set_counters(trainer)
                if self.done:
                    raise StopIteration
            self.setup_data()  # a reloaded dataloader would reset the length
            tracker.apply_schedule()
            super().on_advance_start()
        elif progress_bar := trainer.progress_bar_callback:
            progress_bar.on_train_epoch_start(trainer, trainer.lightning_module)  # sets its total
        if (flags := _get_trainable_flags(trainer)) != self._trainable_flags:
            self._trainable_flags = flags
            rebuild_ddp(trainer)

    def on_advance_end(self) -> None:
        loop = self.epoch_loop
        is_complete, is_stopped = loop._num_ready_batches_reached(), self.trainer.should_stop
        if not is_complete and loop.done and not (is_stopped and self._can_stop_early):
            self._suspend_epoch()
            return
        with loop.track_end_hooks("on_train_epoch_end"):
            if is_complete:
                loop.stage = "epoch_schedulers"
            elif not loop.done:  # the dataloader yielded fewer batches than its length
                loop.stage, loop.epoch, loop.batch_count = "epoch_start", loop.epoch + 1, 0
            super().on_advance_end()

    def on_run_end(self) -> None:
        trainer = self.trainer
        exit_if_sigterm_pending(trainer)
        self._train_end_due = False
        if (
            trainer.ckpt_path
            and self._fit_intervals
            and self._fit_intervals[-1]["start_step"] == trainer.global_step
        ):
            # Otherwise `on_train_end` replaces `last.ckpt`, after other callbacks have finalized the weights.
            for callback in find_callbacks(trainer, ModelCheckpoint):
                callback._last_checkpoint_saved = callback._last_checkpoint_saved or callback.last_model_path
        super().on_run_end()

    def teardown(self) -> None:
        self.sampler_tracker.forget_position()
        super().teardown()

    def _suspend_epoch(self) -> None:
        """Save the run without ending its epoch. ``callback_metrics`` gets the means of the epoch so far."""
        connector = self.trainer._logger_connector
        snapshot = self.epoch_loop.step_start or self.epoch_loop.create_snapshot()
        # Another `fit` would otherwise find the metrics reset, and the gradients zeroed.
        self._suspended_metrics, self._suspended_gradients = self._dump_metrics(snapshot), snapshot.gradients
        connector.epoch_end_reached()
        connector.on_epoch_end()
        save_at_limit(self.trainer)
        connector.reset_results()

    def _dump_metrics(self, snapshot: StepSnapshot) -> dict[str, Any]:
        is_mid_epoch = self.epoch_loop.is_mid_epoch
        return dump_logged_metrics(self.trainer, snapshot.logged_values, snapshot.torchmetrics, is_mid_epoch)


def _get_trainable_flags(trainer: Trainer) -> list[bool]:
    """Return each parameter's ``requires_grad``, if a finetuning callback may change it."""
    parameters = trainer.lightning_module.parameters() if find_callbacks(trainer, BaseFinetuning) else ()
    return [parameter.requires_grad for parameter in parameters]
