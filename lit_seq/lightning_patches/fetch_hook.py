"""Run hooks before a batch is fetched and before it is transferred, and report whether a fetch is running.

The first public hook of a batch, ``on_train_batch_start``, runs after the fetch and the transfer hooks. The
last one of the previous batch is followed by the model's hook, the loggers and checkpoint saves.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning import Trainer


class FetchObserver:
    """Wraps the two calls that the training loop makes around each fetch. Use `get_fetch_observer`."""

    def __init__(self, trainer: Trainer) -> None:
        loop: Any = trainer.fit_loop.epoch_loop
        self._hooks = [loop._on_before_fetch]
        self._on_after_fetch = loop._on_after_fetch
        self._thread_id: int | None = None
        loop._on_before_fetch, loop._on_after_fetch, loop.fetch_observer = self._begin, self._end, self

    @property
    def is_fetching(self) -> bool:
        """Whether the training loop is waiting for a batch on the calling thread."""
        return self._thread_id == threading.get_ident()

    def register_hook(self, hook: Callable[[], None]) -> None:
        """Call ``hook`` before each fetch. This is idempotent."""
        if hook not in self._hooks:
            self._hooks.append(hook)

    def _begin(self) -> None:
        for hook in self._hooks:
            hook()
        self._thread_id = threading.get_ident()

    def _end(self) -> None:
        self._thread_id = None
        self._on_after_fetch()


def get_fetch_observer(trainer: Trainer) -> FetchObserver:
    """Return the observer of ``trainer``, which is installed on first use."""
    return vars(trainer.fit_loop.epoch_loop).get("fetch_observer") or FetchObserver(trainer)


def register_transfer_hook(trainer: Trainer, hook: Callable[[Any], None]) -> None:
    """Call ``hook`` with each batch before the transfer hooks. It replaces the previously registered one."""
    convert = trainer.precision_plugin.convert_input  # every loop calls this first
    original = convert.original if isinstance(convert, _HookedConversion) else convert
    vars(trainer.precision_plugin)["convert_input"] = _HookedConversion(hook, original)


@dataclass(frozen=True)
class _HookedConversion:
    hook: Callable[[Any], None]
    original: Callable[[Any], Any]

    def __call__(self, batch: Any) -> Any:
        self.hook(batch)
        return self.original(batch)
