"""Convert the state in a checkpoint of an earlier release to the current format.

To change the format, append a function to `_MIGRATIONS`. The rest of the package reads only the current one.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Final

type _State = dict[str, Any]


_VERSION_1_BIDIRECTIONAL_OBJECTIVES: Final = {
    "MaskTokens",
    "MaskWords",
    "MaskSpans",
    "DetectReplaced",
    "SeqToSeq",
    "CorruptSpans",
    "InfillSpans",
}


def _migrate_version_1(state: _State) -> _State:
    """Add ``causal``, name the keys of ``progress`` as Lightning does, and add its new ones."""
    transforms = set(_iterate_class_names(state["settings"]["augment"]))
    has_objective = not transforms.isdisjoint({"CausalLM", *_VERSION_1_BIDIRECTIONAL_OBJECTIVES})
    state = state | {"causal": "CausalLM" in transforms if has_objective else None}
    if "progress" not in state:
        return state
    shared = {"bookmark": "sampler_state", "ranks": "world_size", "accumulation": "accumulate_grad_batches"}
    progress = _rename_keys(state["progress"], shared | {"logged": "logged_metrics", "legs": "fit_intervals"})
    progress["fit_intervals"] = [
        _rename_keys(interval, shared | {"step": "start_step", "batches": "batches_per_epoch"})
        for interval in progress["fit_intervals"]
    ]
    progress["logged_metrics"] = {
        rank: metrics | {"torchmetrics": _extract_torchmetrics(metrics["running"].values())}
        for rank, metrics in progress["logged_metrics"].items()
    }
    return state | {
        "progress": progress | {"should_stop": False, "train_end_due": False, "callback_state": {}}
    }


def _extract_torchmetrics(entries: Iterable[_State]) -> _State:
    return {
        each["torchmetric"]: each["state"] | {"_update_count": 1} for each in entries if each["torchmetric"]
    }


def _migrate_version_2(state: _State) -> _State:
    """Add the settings of a schedule. The ``first_phase`` of such a checkpoint is not known."""
    return state | {"settings": {"phases": [], "skip_steps": []} | state["settings"]}


def normalize_setting(path: str, value: Any) -> Any:
    """Return one value for all values of the setting at the dotted ``path`` that give the same batches.

    The default of `Packing.attention` was "mask" in release 0.1.
    """
    return "auto" if path.endswith("batching.attention") and value in ("mask", "flex", "positions") else value


def is_version_1_description(saved: Any, current: Any) -> bool:
    """Return whether ``saved`` is how version 1 described ``current``: by its type alone, as for a `Path`.

    A migration cannot convert this, because the name of a type looks like any other string setting.
    """
    return isinstance(current, dict) and current.keys() == {"kind", "value"} and saved == current["kind"]


def _iterate_class_names(transforms: Iterable[_State]) -> Iterator[str]:
    for transform in transforms:
        yield transform["kind"]
        yield from _iterate_class_names(transform.get("transforms", ()))


def _rename_keys(mapping: Mapping[str, Any], new_keys: Mapping[str, str]) -> _State:
    return {new_keys.get(key, key): value for key, value in mapping.items()}


_MIGRATIONS: Final[tuple[Callable[[_State], _State], ...]] = (_migrate_version_1, _migrate_version_2)
"""Entry ``i`` converts version ``i + 1`` to version ``i + 2``."""

VERSION: Final = len(_MIGRATIONS) + 1


def migrate_state(state: Mapping[str, Any]) -> _State:
    """Return a copy of a checkpoint's ``lit_seq`` entry in the current format.

    Raises:
        ValueError: A later release wrote ``state``.
    """
    version = state.get("version")
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"The checkpoint's data state must have a format version from 1 to {VERSION}, got version "
            f"{version!r}. Upgrade lit_seq."
        )
    migrated = dict(state)
    for migration in _MIGRATIONS[state["version"] - 1 :]:
        migrated = migration(migrated)
    return migrated | {"version": VERSION}
