"""Defer SIGTERM during ``fit`` until all ranks are between two optimizer steps, then save and exit.

Lightning's handler starts a broadcast inside the signal handler. The other ranks are in another collective at
that time, so the job hangs until it is killed.
"""

from types import FrameType

from lightning import Trainer
from lightning.pytorch.trainer.connectors.signal_connector import _SIGNUM, _SignalConnector
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_seq.lightning_patches.patching import patch_class
from lit_seq.lightning_patches.stop_checkpoints import save_at_sigterm


class _DeferringSignalConnector(_SignalConnector):
    is_sigterm_pending = False

    def register_signal_handlers(self) -> None:
        self.is_sigterm_pending = False
        super().register_signal_handlers()

    def _sigterm_notifier_fn(self, signum: _SIGNUM, _: FrameType) -> None:
        if self.trainer.state.fn == TrainerFn.FITTING:
            self.is_sigterm_pending = True
        elif not self.received_sigterm:
            self.received_sigterm = True  # there is nothing to save, so each rank exits after its batch
            if launcher := self.trainer.strategy.launcher:
                launcher.kill(signum)


def defer_sigterm(trainer: Trainer) -> _DeferringSignalConnector:
    """Make ``trainer`` only record SIGTERM during ``fit``, and return its connector. This is idempotent."""
    return patch_class(trainer._signal_connector, _DeferringSignalConnector)


def exit_if_sigterm_pending(trainer: Trainer) -> None:
    """Save and raise `SIGTERMException` if any rank has received SIGTERM. This is a collective."""
    connector = defer_sigterm(trainer)
    if trainer.strategy.reduce_boolean_decision(connector.is_sigterm_pending, all=False):
        rank_zero_info(f"Received SIGTERM: exiting after step {trainer.global_step}.")
        connector.received_sigterm = True
        save_at_sigterm(trainer)
        raise SIGTERMException
