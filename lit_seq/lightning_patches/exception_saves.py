"""Save a checkpoint after an exception on some or all of several ranks.

Lightning's save runs collectives. If only some ranks have raised, the others are in another collective, so
the job hangs until the process group's timeout. The failed ranks therefore register in the group's key-value
store. If all arrive, they save together, and otherwise one of them saves without any collective.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, Final
from uuid import uuid4

import torch.distributed as dist
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from lit_seq.callbacks.distributed import ALL_RANKS_FAILED
from lit_seq.lightning_patches.patching import override_attributes
from lit_seq.lightning_patches.stop_checkpoints import find_exception_checkpoints

_ARRIVAL_TIMEOUT = timedelta(seconds=10)
_ALL_RANKS: Final = "all"


class ExceptionSaveCoordinator(Callback):
    """Wraps ``on_exception`` of the stock callbacks that save in it."""

    _run_id = ""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if callbacks := find_exception_checkpoints(trainer):
            self._run_id = trainer.strategy.broadcast(uuid4().hex)  # the store outlives a call of `fit`
            for callback in callbacks:
                vars(callback)["on_exception"] = partial(self._save_checkpoint, callback)

    def _save_checkpoint(self, callback: Callback, trainer: Trainer, *arguments: Any) -> None:
        save = partial(type(callback).on_exception, callback, trainer, *arguments)
        if trainer.received_sigterm or trainer.world_size == 1:
            save()
        elif (writer := self._elect_writer(trainer)) == _ALL_RANKS:
            with override_attributes(trainer, **{ALL_RANKS_FAILED: True}):
                save()
        elif writer == str(trainer.global_rank) and _has_complete_state(trainer):
            with _disable_collectives(trainer):
                save()

    def _elect_writer(self, trainer: Trainer) -> str | None:
        """Return "all" if every rank fails at this step, or else the rank that timed out first.

        Every call returns the same value on every rank, or None if the store's host has exited.
        """
        keys = [f"{rank}/{trainer.global_step}" for rank in range(trainer.world_size)]
        with suppress(dist.DistError):
            default_store = dist.distributed_c10d._get_default_store()
            store = dist.PrefixStore(self._run_id, default_store)  # type: ignore[attr-defined]
            store.set(keys[trainer.global_rank], "")
            candidate = str(trainer.global_rank)
            if not store.check(["writer"]):
                with suppress(RuntimeError):  # the timeout, whose class depends on the store
                    store.wait(keys, _ARRIVAL_TIMEOUT)
                    candidate = _ALL_RANKS
            return store.compare_set("writer", "", candidate).decode()
        return None


def _has_complete_state(trainer: Trainer) -> bool:
    """Return whether this rank has all the weights and all the optimizer state."""
    strategy = trainer.strategy
    return (
        isinstance(strategy, DDPStrategy)
        and isinstance(strategy.model, DistributedDataParallel)
        and not any(hasattr(optimizer, "consolidate_state_dict") for optimizer in trainer.optimizers)
    )


@contextmanager
def _disable_collectives(trainer: Trainer) -> Iterator[None]:
    """Make this rank write checkpoints, as if it were the only one."""
    writer = trainer.strategy.checkpoint_io
    with (
        override_attributes(
            trainer.strategy,
            barrier=lambda *_, **__: None,
            broadcast=lambda value, src=0: value,
            reduce_boolean_decision=lambda decision, all=True: decision,
            save_checkpoint=writer.save_checkpoint,
            remove_checkpoint=writer.remove_checkpoint,
        ),
        # At the end of an epoch, reading `callback_metrics` would reduce them over the ranks.
        override_attributes(trainer._logger_connector, _first_loop_iter=False),
    ):
        yield
