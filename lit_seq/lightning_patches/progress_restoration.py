"""Restore a Trainer from the `FitProgress` in a checkpoint, on any number of ranks.

Lightning's counters count one rank's batches, so they are invalid for another world size. They are derived
from the sampler state instead.
"""

from lightning import Trainer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_seq.callbacks.distributed import get_data_parallel_rank
from lit_seq.checkpoint.progress import FitProgress
from lit_seq.lightning_patches.epoch_loop import get_epoch_loop
from lit_seq.lightning_patches.metric_checkpoint import restore_logged_metrics
from lit_seq.lightning_patches.sampler_tracker import SamplerTracker
from lit_seq.lightning_patches.stock_callbacks import restore_callback_state


def restore_progress(trainer: Trainer, tracker: SamplerTracker, progress: FitProgress) -> None:
    """Restore the position, the metrics and the callbacks, once ``tracker`` has positioned its sampler."""
    loop = get_epoch_loop(trainer)
    loop.stage = "batch" if progress["stage"] == "update" else progress["stage"]
    loop.epoch, loop.validation_due = progress["epoch"], progress["validation_due"]
    loop.validation_batch_counts = progress.get("validation_batch_counts", {})
    loop.completed_hooks = progress.get("completed_hooks") if loop.is_mid_epoch else None
    tracker.apply_schedule()
    # A scheduler's accumulation at the start of an epoch differs from the saved one in any run.
    is_scheduled = tracker.has_accumulation_schedule
    accumulation = progress["accumulate_grad_batches"] if is_scheduled else trainer.accumulate_grad_batches
    _warn_if_inexact(trainer, progress, accumulation)
    loop.batch_count = _get_next_batch_index(trainer, tracker, progress) if loop.is_mid_epoch else 0
    if tracker.is_epoch_skipped and loop.is_mid_epoch:
        loop.stage = "epoch_start"
    loop.total_batch_count = progress["total_batches"] * accumulation // progress["accumulate_grad_batches"]
    metrics = progress["logged_metrics"]
    loop.model_state.scan_model(trainer)
    loop.model_state.restore_metric_states(trainer, {rank: metrics[rank]["torchmetrics"] for rank in metrics})
    restore_logged_metrics(trainer, metrics, loop.is_mid_epoch)
    set_counters(trainer)
    restore_callback_state(trainer, progress["callback_state"], loop.epoch - (loop.stage == "epoch_start"))
    if loop.stage == "epoch_schedulers":
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        set_counters(trainer)
    if trainer.should_stop and progress["should_stop"]:
        rank_zero_info(
            "The checkpoint's run had set `trainer.should_stop`, so it stays stopped. To continue it, "
            "set `trainer.should_stop = False` in `on_load_checkpoint`."
        )
    # Lightning restores the reason for an early stop, but not `should_stop`.
    trainer.should_stop |= has_stopped_early(trainer)


def set_counters(trainer: Trainer) -> None:
    """Derive Lightning's counters from the position of the epoch loop."""
    loop = get_epoch_loop(trainer)
    epochs = _create_counters(loop.epoch + (loop.stage != "epoch_start"), loop.epoch)
    trainer.fit_loop.epoch_progress.load_state_dict({"total": epochs, "current": epochs})
    loop.batch_progress.load_state_dict(
        {
            "total": _create_counters(loop.total_batch_count, loop.total_batch_count),
            "current": _create_counters(loop.batch_count, loop.batch_count),
            "is_last_batch": loop.batch_count == trainer.fit_loop.max_batches,
        }
    )


def has_stopped_early(trainer: Trainer) -> bool:
    """Return whether an ``EarlyStopping`` callback has stopped the run."""
    callbacks = trainer.early_stopping_callbacks
    return any(callback.stopping_reason != EarlyStoppingReason.NOT_STOPPED for callback in callbacks)


def _get_next_batch_index(trainer: Trainer, tracker: SamplerTracker, progress: FitProgress) -> int:
    if tracker.sampler is None or progress["sampler_state"] is None:
        raise ValueError(
            "The checkpoint is from the middle of an epoch, where only the DataModule's training loader "
            "can resume. Return it from `train_dataloader` unwrapped, resume from the end of an epoch, "
            'or disable exact resume with `callbacks={"resume": False}`.'
        )
    return int(min(tracker.sampler.next_start[1], trainer.fit_loop.max_batches))


def _create_counters(started: int, completed: int) -> dict[str, int]:
    return {"ready": started, "started": started, "processed": completed, "completed": completed}


def _warn_if_inexact(trainer: Trainer, progress: FitProgress, accumulation: int) -> None:
    if progress["stage"] == "update":
        rank_zero_warn(
            "The checkpoint was saved while the optimizer was updating the weights. That step is repeated, "
            "so the run will differ from an uninterrupted one. A periodic checkpoint resumes exactly."
        )
    saved_count = progress["world_size"] * progress["accumulate_grad_batches"]
    current_count = get_data_parallel_rank(trainer)[1] * accumulation
    has_step_scheduler = any(config.interval == "step" for config in trainer.lr_scheduler_configs)
    if saved_count != current_count and has_step_scheduler and trainer.max_steps == -1:
        rank_zero_warn(
            f"An optimizer step had {saved_count} batches and now has {current_count}, so `max_epochs` gives "
            "a different number of steps than the learning-rate schedule expects. Set `max_steps`, or keep "
            f"world size × `accumulate_grad_batches` at {saved_count}."
        )
