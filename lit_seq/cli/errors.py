"""Report invalid input as a short message instead of a traceback."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import InstantiationException
from omegaconf.errors import OmegaConfBaseException

from lit_seq.core.escaping import escape_unprintable

_STEP_METHODS = {"training_step", "validation_step", "test_step", "predict_step"}


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Exit with the message of an error caused by a setting or a file, unless ``HYDRA_FULL_ERROR=1``."""
    try:
        yield
    except Exception as error:
        message = _format_input_error(error)
        if message is None or _is_raised_in_model_step(error) or os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        sys.exit("\n".join(map(escape_unprintable, f"lit-seq: error: {message}".split("\n"))))


def _is_raised_in_model_step(error: Exception) -> bool:
    """Return whether ``error`` comes from the model's code, where the user needs the traceback."""
    return any(frame.f_code.co_name in _STEP_METHODS for frame, _ in traceback.walk_tb(error.__traceback__))


def _format_input_error(error: Exception) -> str | None:
    """Return the message with its config key, or None if the type of ``error`` indicates a bug."""
    match error:
        case InstantiationException(__cause__=Exception() as cause):
            _, separator, key = str(error).rpartition("\nfull_key: ")
            return f"{key}: {cause}" if separator else str(cause)
        case OmegaConfBaseException():
            reason = str(error).partition("\n")[0]
            return f"{error.full_key}: {reason}" if error.full_key else reason
        case ValueError() | TypeError() | OSError() | ImportError() | InstantiationException():
            return str(error)
    # Compared by name, because importing Lightning takes seconds.
    return str(error) if type(error).__name__ == "MisconfigurationException" else None
