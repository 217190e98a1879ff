"""Install the defaults on a Trainer, and reject the settings that would break a guarantee."""

from collections.abc import Callable, Mapping
from functools import partial

from lightning import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lit_seq.callbacks.attention_backend import AttentionBackend
from lit_seq.callbacks.monitor import DataMonitor
from lit_seq.callbacks.rng_checkpoint import RNGCheckpoint
from lit_seq.callbacks.seeding import Seeding
from lit_seq.callbacks.token_budget import TokenBudget
from lit_seq.callbacks.token_counter import TokenCounter
from lit_seq.lightning_patches.atomic_saves import patch_checkpoint_writers
from lit_seq.lightning_patches.checkpoint_connector import patch_checkpoint_connector
from lit_seq.lightning_patches.ddp_buckets import patch_static_graph_wrapping
from lit_seq.lightning_patches.exception_saves import ExceptionSaveCoordinator
from lit_seq.lightning_patches.fit_loop import patch_fit_loop
from lit_seq.lightning_patches.float_targets import protect_float_targets
from lit_seq.lightning_patches.iterator_steps import adapt_iterator_steps
from lit_seq.lightning_patches.logged_metrics import patch_logged_metrics
from lit_seq.lightning_patches.loop_pickling import exclude_dataloaders_from_pickle
from lit_seq.lightning_patches.patching import add_callback, find_callbacks
from lit_seq.lightning_patches.progress_bars import patch_progress_bar


def _install_resume(trainer: Trainer) -> None:
    patch_fit_loop(trainer)
    patch_static_graph_wrapping(trainer)
    add_callback(trainer, ExceptionSaveCoordinator)


def _install_token_counter(trainer: Trainer) -> None:
    add_callback(trainer, TokenCounter)
    if trainer.max_epochs is None and find_callbacks(trainer, TokenBudget):
        trainer.fit_loop.max_epochs = -1  # otherwise Lightning warns, and stops after 1,000 epochs


_INSTALLERS: dict[str, Callable[[Trainer], None]] = {
    "seeding": partial(add_callback, callback_type=Seeding),
    "rng": partial(add_callback, callback_type=RNGCheckpoint),
    "monitor": partial(add_callback, callback_type=DataMonitor),
    "tokens": _install_token_counter,
    "progress_bar": patch_progress_bar,
    "metrics": patch_logged_metrics,
    "float_targets": protect_float_targets,
    "resume": _install_resume,
    "attention_backend": partial(add_callback, callback_type=AttentionBackend),
    "atomic_save": patch_checkpoint_writers,
}


def select_defaults(callbacks: bool | Mapping[str, bool]) -> tuple[str, ...]:
    """Return the names of the enabled defaults: all, none, or all that the mapping does not disable.

    >>> select_defaults({"monitor": False, "rng": False, "tokens": False, "progress_bar": False})
    ('seeding', 'metrics', 'float_targets', 'resume', 'attention_backend', 'atomic_save')

    Raises:
        TypeError: ``callbacks`` is neither a bool nor a mapping to bools.
        ValueError: ``callbacks`` has an unknown key.
    """
    if isinstance(callbacks, bool):
        return tuple(_INSTALLERS) if callbacks else ()
    if not isinstance(callbacks, Mapping) or not all(isinstance(flag, bool) for flag in callbacks.values()):
        raise TypeError(
            f'`callbacks` must be True, False or a mapping such as {{"monitor": False}}, got '
            f"{callbacks!r}. Pass callback objects to the Trainer, where they replace the defaults."
        )
    if unknown := sorted(callbacks.keys() - _INSTALLERS.keys()):
        raise ValueError(
            f"`callbacks` must have only the keys {', '.join(_INSTALLERS)}, got {', '.join(unknown)}."
        )
    return tuple(name for name in _INSTALLERS if callbacks.get(name, True))


def install_defaults(trainer: Trainer, names: tuple[str, ...]) -> None:
    """Install the defaults in ``names``, except those whose type ``trainer`` has. This is idempotent."""
    # Not optional: without it, the weights of a checkpoint could silently be used with another vocabulary.
    patch_checkpoint_connector(trainer)
    exclude_dataloaders_from_pickle(trainer)
    adapt_iterator_steps(trainer)
    for name in names:
        _INSTALLERS[name](trainer)


def check_trainer_package(trainer: object) -> None:
    """Raise `TypeError` if ``trainer`` is from ``pytorch_lightning``, which has separate classes."""
    if any(base.__module__.startswith("pytorch_lightning.") for base in type(trainer).__mro__):
        raise TypeError(
            "The Trainer must be from the `lightning` package, got one from `pytorch_lightning`. "
            "Replace `import pytorch_lightning as pl` with `import lightning.pytorch as pl`, for the model "
            "and the callbacks too."
        )


def check_trainer_settings(trainer: Trainer) -> None:
    """Raise `ValueError` if a callback of ``trainer`` would silently break a guarantee."""
    is_first_run = trainer.global_step == 0  # otherwise the scheduler has set the value
    if (
        find_callbacks(trainer, GradientAccumulationScheduler)
        and is_first_run
        and trainer.accumulate_grad_batches != 1
    ):
        raise ValueError(
            "`accumulate_grad_batches` must be 1 with a GradientAccumulationScheduler, which replaces it, "
            f"got {trainer.accumulate_grad_batches}."
        )
