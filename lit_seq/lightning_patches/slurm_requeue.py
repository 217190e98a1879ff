"""Defer SLURM's requeue signal until all ranks are between two optimizer steps.

Lightning saves inside the signal handler. That may be during a weight update, or while another rank is in a
collective, which hangs the job until it is killed.
"""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from lightning import Trainer
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment


@dataclass
class DeferredRequeueHandler:
    """A signal handler that only records the signal, and calls Lightning's handler later."""

    signal_number: signal.Signals
    original_handler: Callable[[int, FrameType | None], Any]
    is_pending: bool = False

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        self.is_pending = True

    def run_if_pending(self, trainer: Trainer) -> None:
        """Call the original handler on all ranks if any has received the signal. This is a collective."""
        if trainer.strategy.reduce_boolean_decision(self.is_pending, all=False):
            self.is_pending = False
            self.original_handler(self.signal_number, None)


def defer_requeue_signal(trainer: Trainer) -> DeferredRequeueHandler | None:
    """Replace Lightning's requeue handler, if it has one. Lightning restores the handlers at teardown."""
    environment = trainer._accelerator_connector.cluster_environment
    if isinstance(environment, SLURMEnvironment) and environment.auto_requeue and environment.requeue_signal:
        signal_number = environment.requeue_signal
        if callable(original_handler := signal.getsignal(signal_number)):
            signal.signal(signal_number, handler := DeferredRequeueHandler(signal_number, original_handler))
            return handler
    return None
