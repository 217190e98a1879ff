"""Record which hooks had returned when one raised at the end of an epoch or of a validation.

A checkpoint saved on that exception has their effects. The resumed run must call the failed hook and the
later ones, and no other. Lightning reports each call only to its profiler, so the calls are recorded there.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_seq.lightning_patches.patching import override_attributes


@contextmanager
def track_hook_calls(trainer: Trainer, hook_name: str, completed_calls: list[str]) -> Iterator[None]:
    """Skip the calls of ``hook_name`` in ``completed_calls``, and append each other one when it returns."""
    profiler = vars(trainer)["profiler"]
    profile = profiler.profile
    hooks, remaining_counts = _list_hooks(trainer, hook_name), Counter(completed_calls)

    @contextmanager
    def record_call(action: str) -> Iterator[None]:
        with profile(action):
            yield
        if any(action == name for name, _ in hooks):
            completed_calls.append(action)

    with ExitStack() as stack:
        stack.enter_context(override_attributes(profiler, profile=record_call))
        for name, owner in hooks:
            if remaining_counts[name]:
                remaining_counts[name] -= 1
                stack.enter_context(override_attributes(owner, **{hook_name: None}))
        if completed_calls:
            trainer._logger_connector._current_fx = hook_name  # keeps the values that those calls logged
        yield


def _list_hooks(trainer: Trainer, hook_name: str) -> list[tuple[str, object]]:
    """Return the profiler's name and the owner of each hook that must not run twice."""
    model = trainer.lightning_module
    return [(f"[LightningModule]{type(model).__name__}.{hook_name}", model)] + [
        (f"[Callback]{callback.state_key}.{hook_name}", callback)
        for callback in vars(trainer)["callbacks"]
        # This package's callbacks restore the run's state in their hooks.
        if not isinstance(callback, Checkpoint) and not type(callback).__module__.startswith("lit_seq.")
    ]
