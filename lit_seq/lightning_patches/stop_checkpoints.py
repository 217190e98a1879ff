"""Save a checkpoint when a run is suspended by a limit or by SIGTERM.

``ModelCheckpoint`` has no public method that saves, and the hooks in which it does so belong to the end of an
epoch or of a validation, which a suspended run has not reached.
"""

from pathlib import Path

from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, OnExceptionCheckpoint

from lit_seq.lightning_patches.patching import find_callbacks, override_attributes


def find_exception_checkpoints(trainer: Trainer) -> list[Checkpoint]:
    """Return the stock callbacks of ``trainer`` that save a checkpoint after an exception."""
    return [
        callback
        for callback in trainer.checkpoint_callbacks
        if isinstance(callback, OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False)
    ]


def save_at_limit(trainer: Trainer) -> None:
    """Save the final weights, after ``max_steps`` or ``max_time`` was reached mid-epoch."""
    for callback in trainer.checkpoint_callbacks:
        if not isinstance(callback, ModelCheckpoint):
            callback.on_train_epoch_end(trainer, trainer.lightning_module)
        elif not callback._should_skip_saving_checkpoint(trainer):
            metrics, interval = callback._monitor_candidates(trainer), callback.every_n_epochs
            can_rank = callback.monitor is None or (
                callback.monitor in metrics
                and (_has_free_slot(callback) or _is_current(trainer, callback.monitor))
            )
            if can_rank and interval and (trainer.current_epoch + 1) % interval == 0:
                callback._save_topk_checkpoint(trainer, metrics)
            callback._save_last_checkpoint(trainer, metrics)
    callbacks = find_callbacks(trainer, ModelCheckpoint)
    paths = [
        each._last_checkpoint_saved
        for each in callbacks
        if each._last_global_step_saved == trainer.global_step
    ]
    final_path = paths[0] if paths else _force_last_checkpoint(trainer)
    for callback in callbacks:
        if callback.monitor and callback.save_top_k:
            # This enables `ckpt_path="best"`. The path has no score, so it does not affect later ranking.
            callback.best_model_path = callback.best_model_path or final_path


def save_at_sigterm(trainer: Trainer) -> None:
    """Save ``last.ckpt``, unless a callback will save on the exception that follows."""
    if not find_exception_checkpoints(trainer):
        _force_last_checkpoint(trainer)


def _has_free_slot(callback: ModelCheckpoint) -> bool:
    return callback.save_top_k == -1 or len(callback.best_k_models) < callback.save_top_k


def _is_current(trainer: Trainer, monitor: str) -> bool:
    """Return whether ``monitor`` is from the last step. A stale value must not displace a checkpoint."""
    logged = (each.meta for each in trainer.fit_loop.epoch_loop._results.result_metrics)
    return monitor in ("step", "epoch", *(meta.forked_name(on_step=True) for meta in logged if meta.on_step))


def _force_last_checkpoint(trainer: Trainer) -> str:
    """Save one complete ``last.ckpt`` and return its path, or "" if checkpointing is disabled."""
    callbacks = find_callbacks(trainer, ModelCheckpoint)
    if not callbacks or vars(trainer)["fast_dev_run"]:
        return ""
    callback = max(callbacks, key=lambda each: (not each.save_weights_only, bool(each.save_last)))
    if trainer.is_global_zero and (link := Path(callback.last_model_path)).is_symlink():
        link.unlink()  # with `save_last="link"`, the save would overwrite the link's target
    with override_attributes(callback, save_last=True, save_weights_only=False):
        callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))
    return callback.last_model_path
