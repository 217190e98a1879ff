"""Save single objects atomically, and load them without executing code."""

import os
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from lit_seq.core.atomic_file import open_atomic
from lit_seq.store.arrays import DamagedError


def save_object(value: object, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Save ``value`` atomically in torch's format, after verifying that `load_object` can load it.

    Args:
        value: Tensors and plain Python values, in any nesting of containers.
        path: The destination.
        overwrite: Whether an existing file may be replaced.

    Raises:
        FileExistsError: ``path`` exists and ``overwrite`` is false.
        TypeError: ``value`` contains an object that cannot be loaded with ``weights_only=True``.

    >>> from tempfile import TemporaryDirectory
    >>> directory = TemporaryDirectory()
    >>> path = Path(directory.name, "stats.pt")
    >>> save_object({"a": 1}, path)
    >>> load_object(path)
    {'a': 1}
    >>> directory.cleanup()
    """
    with open_atomic(Path(path), overwrite=overwrite) as file:
        torch.save(value, file)
        file.flush()
        try:
            torch.load(file.name, "cpu", weights_only=True, mmap=True)
        except UnpicklingError as error:
            raise TypeError(
                f"`value` must contain only tensors and plain containers, so that {path} loads safely. "
                "Convert NumPy arrays to tensors and other objects to dicts."
            ) from error


def load_object(path: str | os.PathLike[str], *, device: torch.device | str | None = None) -> Any:
    """Load a file that `save_object` wrote, without executing code from it.

    Args:
        path: The file.
        device: The device for the tensors. By default, the one from which each was saved.

    Raises:
        DamagedError: The file is corrupt, or contains objects other than tensors and plain containers.
        ValueError: ``device`` is None and a tensor's device is unavailable.
    """
    with Path(path).open("rb") as file:
        try:
            return torch.load(file, device, weights_only=True)
        except (UnpicklingError, EOFError, OSError, RuntimeError) as error:
            if "deserialize object on" in str(error):
                raise ValueError(f"{path} was saved on an unavailable device. Pass device='cpu'.") from error
            raise DamagedError(f"{path} is corrupt or contains unsupported objects.") from error
