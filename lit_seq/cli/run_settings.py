"""The settings that identify a run, compared so that an upgrade of lit_seq is not a difference."""

import hashlib
import inspect
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from hydra.utils import get_object
from omegaconf import OmegaConf

from lit_seq.checkpoint.migrations import normalize_setting
from lit_seq.cli.config import load_packaged_config
from lit_seq.sources import redact

type RunSettings = dict[str, Any]
"""The scalar values of a config by dotted key, without credentials."""

# Where, for how long and how verbosely a run executes. The names of saved run directories depend on this
# table, so a later release may add only keys that it introduces.
_IGNORED_KEYS = {
    "": "resume root_dir run_dir checkpoint",
    "data": "test predict cache_dir local_cache_size callbacks allow_changes",
    "callbacks": "monitor best token_budget",
    "trainer": "accelerator strategy devices num_nodes accumulate_grad_batches "
    "plugins deterministic benchmark "
    "max_steps max_epochs max_time min_steps min_epochs "
    "val_check_interval check_val_every_n_epoch num_sanity_val_steps limit_val_batches limit_test_batches "
    "default_root_dir logger log_every_n_steps enable_progress_bar enable_model_summary profiler",
}
_ORDERED_MAPPINGS = ("data.augment", "data.fields", "data.train.corpora")


def flatten_settings(node: Any, path: str = "") -> RunSettings:
    """Return the settings that identify a run, from a config of plain containers located at ``path``."""
    return dict(_iterate_leaves(node, path))


def hash_settings(settings: RunSettings, sweep: Sequence[str]) -> str:
    """Return the directory name for a new run with ``settings`` at the position ``sweep`` of a sweep."""
    identity = json.dumps([sorted(settings.items()), [redact(part) for part in sweep]])
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def collect_defaults(settings: RunSettings) -> RunSettings:
    """Return the defaults of the top-level keys and of the arguments of each ``_target_`` in ``settings``."""
    defaults = flatten_settings(OmegaConf.to_container(load_packaged_config("lit_seq")))
    for key, target in settings.items():
        path, _, name = key.rpartition(".")
        if name == "_target_":
            with suppress(TypeError, ValueError):  # a built-in may have no signature
                parameters = inspect.signature(get_object(target)).parameters
                defaults |= flatten_settings({key: each.default for key, each in parameters.items()}, path)
    return defaults


def find_changed_keys(saved: RunSettings, current: RunSettings, defaults: RunSettings) -> list[str]:
    """Return the sorted keys whose values make ``saved`` and ``current`` different runs.

    An absent argument has its value in ``defaults``, and a class of lit_seq is identified by its name alone.
    A release can therefore add an argument or move a class and still find the runs of earlier releases.
    """
    old, new = (_normalize_settings(settings, defaults) for settings in (saved, current))
    return sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))


def _normalize_settings(settings: RunSettings, defaults: RunSettings) -> dict[str, str]:
    # A list is one argument: `splits: [train]` is not completed from the default `[train, val, test]`.
    provided = {key[: match.start()] for key in settings for match in re.finditer(r"\.|$", key)}
    absent = {key: value for key, value in defaults.items() if re.sub(r"\.\d+$", "", key) not in provided}
    return {
        # `repr` keeps the type: `limit_train_batches=1` is one batch, and `1.0` is all of them.
        key: re.sub(r"^lit_seq\.(\w+\.)*", "lit_seq.", value)
        if key.endswith("_target_")
        else repr(normalize_setting(key, value))
        for key, value in (absent | settings).items()
    }


def _iterate_leaves(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, list | tuple):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        yield path, redact(node) if isinstance(node, str) else node
        return
    if path in _ORDERED_MAPPINGS:
        yield path, list(node)
    for name, child in node.items():
        if name not in _IGNORED_KEYS.get(path, "").split():
            yield from _iterate_leaves(child, f"{path}.{name}".removeprefix("."))
