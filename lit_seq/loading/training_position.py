"""The position of a training loop that has no Trainer, which the DataModule saves in its state."""

from collections.abc import Mapping
from typing import Any

from lit_seq.loading.dataloader import SequenceDataLoader


class TrainingPosition:
    """Reads and restores the position of a DataModule's training dataloaders.

    A loop may create its dataloader before or after it loads a state, and may create others only for their
    length. So all of them are restored, and the one that has read the furthest is saved.
    """

    def __init__(self) -> None:
        self._loaders: list[SequenceDataLoader] = []
        self._loaded_state: Mapping[str, Any] | None = None
        self._should_restart_epoch = False

    def track_loader(self, loader: SequenceDataLoader) -> None:
        """Include a new ``loader``, and move it to the loaded position."""
        self._loaders.append(loader)
        self._restore_loader(loader)

    def get_state(self) -> Mapping[str, Any] | None:
        """Return the position after the last complete step, or None if there is no dataloader or state."""
        states = filter(None, (loader.state_dict() for loader in self._loaders))
        return max(states, key=_get_progress, default=self._loaded_state)

    def load_state(self, state: Mapping[str, Any] | None, restart_epoch: bool) -> None:
        """Resume from a result of `get_state`, or from the start of its epoch if the order has changed."""
        self._loaded_state, self._should_restart_epoch = state, restart_epoch
        for loader in self._loaders:
            self._restore_loader(loader)

    def _restore_loader(self, loader: SequenceDataLoader) -> None:
        if self._loaded_state and self._should_restart_epoch:
            loader.set_epoch(self._loaded_state["epoch"])
        elif self._loaded_state:
            loader.load_state_dict(self._loaded_state)


def _get_progress(state: Mapping[str, Any]) -> tuple[int, int]:
    return state["epoch"], state["step" if "phases" in state else "position"]
