"""Seed, capture and restore the global random generators."""

import operator
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

type Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


def set_seed(seed: int, device: torch.device | None = None) -> None:
    """Seed Python, NumPy and torch from one integer in ``[0, 2**32)``.

    >>> set_seed(7); first = random.random(), torch.rand(1)
    >>> set_seed(7); (random.random(), torch.rand(1)) == first
    True

    Args:
        seed: The seed of every generator.
        device: The only accelerator to seed, which is many times faster. The default is all of them.

    Raises:
        TypeError: ``seed`` is not an integer.
        ValueError: ``seed`` is out of range.
    """
    seed = check_seed(seed)
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if device is None:
        torch.manual_seed(seed)
        return
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def check_seed(seed: int) -> int:
    """Return ``seed`` as a Python integer. Raise `TypeError` or `ValueError` as `set_seed` does."""
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise TypeError(f"`seed` must be an integer, got {seed!r}.")
    if not 0 <= seed < 2**32:
        raise ValueError(f"`seed` must be from 0 to 2**32 - 1 (the range of NumPy), got {seed}.")
    return operator.index(seed)


def get_rng_state(device: torch.device | None = None) -> dict[str, Any]:
    """Return the state of the generators of Python, NumPy, torch and this process's accelerator.

    >>> state = get_rng_state(); first = torch.rand(1)
    >>> set_rng_state(state); bool(torch.rand(1) == first)
    True

    Args:
        device: The device to read, so that no other is initialized. The default is the current accelerator.

    Returns:
        The argument for `set_rng_state`. It loads with ``weights_only=True``.
    """
    state = {
        "python": random.getstate(),
        "numpy": _convert_arrays_to_lists(np.random.get_state(legacy=False)),  # noqa: NPY002
        "cpu": torch.get_rng_state(),
    }
    device = device or torch.accelerator.current_accelerator(check_available=True)
    if device and device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_rng_state(state: Mapping[str, Any]) -> None:
    """Restore a ``state`` from `get_rng_state`. An accelerator that it or this host lacks is skipped."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])  # noqa: NPY002
    torch.set_rng_state(state["cpu"])
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and accelerator.type in state:
        torch.get_device_module(accelerator).set_rng_state(state[accelerator.type])


def get_generator_state(generator: Generator) -> Any:
    """Return the state of ``generator``, in a form that loads with ``weights_only=True``.

    Raises:
        TypeError: ``generator`` is not one of torch, NumPy or Python.
    """
    match generator:
        case torch.Generator():
            return generator.get_state()
        case np.random.Generator():
            return _convert_arrays_to_lists(generator.bit_generator.state)
        case np.random.RandomState():
            return _convert_arrays_to_lists(generator.get_state(legacy=False))
        case random.Random():
            return generator.getstate()
    raise TypeError(
        "`generator` must be a torch.Generator, a numpy.random.Generator or RandomState, or a random.Random, "
        f"got {generator!r}."
    )


def set_generator_state(generator: Generator, state: Any) -> None:
    """Restore ``generator`` to a ``state`` from `get_generator_state`."""
    match generator:
        case np.random.Generator():
            generator.bit_generator.state = state
        case random.Random():
            generator.setstate(state)
        case _:
            generator.set_state(state)


def _convert_arrays_to_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _convert_arrays_to_lists(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
