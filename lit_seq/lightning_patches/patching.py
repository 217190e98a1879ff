"""Modify a Trainer that is already constructed."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning import Callback, Trainer


def patch_class[T](component: object, subclass: type[T]) -> T:
    """Change the class of a Trainer's ``component`` to ``subclass`` in place, and return the component.

    The Trainer creates its loops and connectors and shares references to them, so they cannot be replaced.

    Raises:
        TypeError: ``component`` already has a custom class.
    """
    if type(component) is subclass.__base__:
        component.__class__ = subclass
    if not isinstance(component, subclass):
        raise TypeError(
            f"The Trainer must have Lightning's loops and connectors, got a {type(component).__name__}. "
            "A custom loop needs `callbacks=False` on the DataModule; a custom connector is not supported."
        )
    return component


@contextmanager
def override_attributes(instance: object, /, **values: object) -> Iterator[None]:
    """Set attributes of ``instance``, or shadow its methods, for the duration of the block."""
    attributes = vars(instance)
    previous = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(previous)


def find_callbacks[T](trainer: Trainer, callback_type: type[T]) -> list[T]:
    """Return the instances of ``callback_type`` among the callbacks of ``trainer``."""
    return [callback for callback in vars(trainer)["callbacks"] if isinstance(callback, callback_type)]


def add_callback(trainer: Trainer, callback_type: type[Callback]) -> None:
    """Prepend a ``callback_type`` unless ``trainer`` has one. A DataModule has no `configure_callbacks`."""
    if not find_callbacks(trainer, callback_type):
        vars(trainer)["callbacks"].insert(0, callback_type())


def set_max_steps(trainer: Trainer, max_steps: int) -> None:
    """Change ``trainer.max_steps``, which has no setter."""
    trainer.fit_loop.epoch_loop.max_steps = max_steps
