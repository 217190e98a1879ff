"""Omit the dataloaders when a Trainer is pickled. They reference mapped files, and are recreated on use."""

from functools import partial
from typing import Any

from lightning import Trainer


def exclude_dataloaders_from_pickle(trainer: Trainer) -> None:
    """Set ``__getstate__`` on each loop of ``trainer``, whose class must not change if `callbacks=False`."""
    val_loop = trainer.fit_loop.epoch_loop.val_loop
    for loop in (trainer.fit_loop, val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        vars(loop)["__getstate__"] = partial(_get_loop_state, loop)


def _get_loop_state(loop: Any) -> dict[str, Any]:
    loop_class: Any = type(loop)
    state: dict[str, Any] = loop_class.__getstate__(loop)
    return state | {"_combined_loader": None, "_data_fetcher": None}
