"""Pure comparisons of the settings of two runs, or of the ranks of one."""

import dataclasses
import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from typing import Any, Final, NamedTuple

import numpy as np

from lit_seq.checkpoint.migrations import is_version_1_description, normalize_setting
from lit_seq.core.lazy_imports import is_tensor

_CHECKED_SETTINGS: Final = ("train", "seed", "batching", "augment", "fields", "phases", "skip_steps")
"""The arguments of the DataModule that a resumed run must share with its checkpoint."""

type Difference = tuple[str, Any, Any]
"""A dotted path, and the two values there."""


class ResumeChanges(NamedTuple):
    """The consequences of the settings that differ from a checkpoint's."""

    restarts_epoch: bool = False
    keeps_history: bool = True
    """Whether the earlier steps can still be replayed."""
    saved_phase: Mapping[str, Any] | None = None
    """The checkpoint's `DataState.first_phase`, if the run continues with other corpora or batching."""

    def annotate_position(self, state: dict[str, Any] | None) -> dict[str, Any] | None:
        """Return the checkpoint's sampler ``state`` with the settings that it refers to, if they changed.

        A save before the next step stores ``state`` again, beside the new settings.
        """
        if not state or "phases" in state or self.saved_phase is None:
            return state
        return {"saved_phase": self.saved_phase} | state


def parse_allowed_changes(allow_changes: Collection[str]) -> frozenset[str]:
    """Return the DataModule's ``allow_changes`` as a set.

    Raises:
        ValueError: It contains a name that is not a checked setting.
    """
    names = [allow_changes] if isinstance(allow_changes, str) else allow_changes
    if not isinstance(names, Iterable) or not set(names) <= set(_CHECKED_SETTINGS):
        raise ValueError(
            f"`allow_changes` must contain only {', '.join(_CHECKED_SETTINGS)}, got {allow_changes!r}."
        )
    return frozenset(names)


def check_compatibility(
    saved: Mapping[str, Any], current: Mapping[str, Any], allowed: Collection[str]
) -> set[str]:
    """Return the names of the settings in ``current`` that differ from ``saved``.

    Args:
        saved: The checkpoint's `DataState.settings`.
        current: The settings to check, in the same form.
        allowed: The names that may differ.

    Raises:
        ValueError: A setting outside ``allowed`` differs. The message lists each difference.
    """
    differences = {
        name: list(find_differences(saved[name], current[name], name))
        for name in _CHECKED_SETTINGS
        if name in current
    }
    changed = {name for name in differences if differences[name]}
    if rejected := [each for name in differences if name not in allowed for each in differences[name]]:
        names = [name for name in _CHECKED_SETTINGS if name in changed or name in allowed]
        raise ValueError(
            f"The checkpoint was saved with other data or settings:{format_differences(rejected)}\n"
            f"Restore them, or continue deliberately with allow_changes={names} on the DataModule. "
            "`SequenceDataModule.from_checkpoint` creates one with the checkpoint's vocabularies."
        )
    return changed


def check_ranks_agree(settings_by_rank: Mapping[int, Any]) -> None:
    """Raise `ValueError` if two ranks have different settings, and so would shard the epoch differently."""
    first_rank = min(settings_by_rank)
    for rank, settings in settings_by_rank.items():
        for path, expected, actual in find_differences(settings_by_rank[first_rank], settings):
            raise ValueError(
                f"Every rank must have the same data, vocabularies and settings, but {path} is {expected!r} "
                f"on rank {first_rank} and {actual!r} on rank {rank}. Give all ranks one seed and the same "
                "files."
            )


def format_differences(differences: Iterable[Difference]) -> str:
    """Format differences between a checkpoint and the current run, each after a line break."""
    return "".join(f"\n  {path}: {old!r} in the checkpoint, {new!r} now" for path, old, new in differences)


def describe_settings(value: Any) -> Any:
    """Convert ``value`` to plain values that are equal in any process and need no unpickling."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        settings = {
            each.name: describe_settings(getattr(value, each.name)) for each in dataclasses.fields(value)
        }
        return settings | {"kind": type(value).__name__}
    if isinstance(value, Mapping):
        return {str(key): describe_settings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe_settings(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if is_tensor(value) or isinstance(value, np.ndarray):
        return hashlib.sha256(repr(value.tolist()).encode()).hexdigest()
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, str):
        return str(value)
    kind = getattr(value, "__qualname__", type(value).__qualname__)
    match value:
        case Enum():
            content = [value.name, value.value]
        case partial():
            content = [value.func, value.args, value.keywords]
        case re.Pattern():
            content = [value.pattern, value.flags]
        case PurePath() | range() | slice() | Number() | date() | time() | timedelta():
            return {"kind": kind, "value": str(value)}
        case _ if (type(value).__module__, type(value).__name__) == ("torch", "dtype"):
            return {"kind": kind, "value": str(value)}
        case bytes():
            return {"kind": kind, "value": value.hex()}
        case _:
            return kind  # the attributes of an arbitrary object may change during a run
    return {"kind": kind, "value": describe_settings(content)}


def find_differences(first: Any, second: Any, path: str = "") -> Iterator[Difference]:
    """Yield each difference between two results of `describe_settings`, located below ``path``.

    >>> list(find_differences({"a": [1, {"b": 2}], "c": 0}, {"a": [1, {"b": 3}], "c": 0}))
    [('a.1.b', 2, 3)]
    """
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        first, second = dict(enumerate(first)), dict(enumerate(second))
    if isinstance(first, dict) and isinstance(second, dict) and first.get("kind") == second.get("kind"):
        for key in first | second:
            # A setting that `first` lacks is from a later release, and has no effect while it is disabled.
            if key in first or second[key] or "kind" not in first:
                yield from find_differences(
                    first.get(key), second.get(key), f"{path}.{key}" if path else str(key)
                )
    elif normalize_setting(path, first) != normalize_setting(path, second) and not is_version_1_description(
        first, second
    ):
        yield path, first, second
