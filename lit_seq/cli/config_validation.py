"""Reject unknown config keys. Hydra detects only those that are passed without a ``+``."""

import difflib
import inspect
import re
from collections.abc import Collection
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from lit_seq.cli.config import load_packaged_config
from lit_seq.cli.user_modules import make_importable

_DATA_SUBKEYS = ("augment", "batching", "fields")
_MODEL_KEYS = ("text_defaults", "schedule")
"""The top-level keys that an option of the model group may add."""
_OBJECT_MAPPINGS = ("data.fields", "data.augment", "callbacks")
_HYDRA_KEYS = ("_target_", "_args_", "_convert_", "_partial_", "_recursive_")


def validate_config(config: DictConfig, config_name: str, paths: Collection[str] = ("",)) -> None:
    """Check that each key is read by the command, by the ``_target_`` of its node or by an interpolation.

    Args:
        config: The composed config.
        config_name: Its primary config, which defines the valid top-level keys.
        paths: The nodes whose classes are imported and checked. The default is the root.

    Raises:
        ValueError: A key is unknown, or a mandatory value is missing.
        TypeError: A number or a bool is set to a string.
        ImportError: A ``_target_`` cannot be imported.
    """
    valid_keys = get_top_level_keys(config_name) - {"defaults", *_DATA_SUBKEYS}
    interpolated_keys = re.findall(r"\$\{(?:oc\.select:)?\.*(\w+)", OmegaConf.to_yaml(config))
    for key in map(str, config):
        if key not in (*valid_keys, *interpolated_keys, *_MODEL_KEYS):
            is_data_subkey = key in _DATA_SUBKEYS and "data" in valid_keys
            hint = f"Set it under `data.{key}`." if is_data_subkey else _suggest_key(key, valid_keys)
            raise ValueError(f"There is no option `{key}`. {hint}")
    for path in paths:
        if OmegaConf.is_config(node := OmegaConf.select(config, path, throw_on_missing=True)):
            _validate_node(OmegaConf.to_container(node, resolve=True, throw_on_missing=True), path)


def get_top_level_keys(config_name: str) -> set[str]:
    """Return the keys and groups of a packaged config and of the primary configs that it extends."""
    config = load_packaged_config(config_name)
    keys = set(map(str, config))
    for entry in config.defaults:
        if not isinstance(entry, str):
            keys.update(entry)
        elif entry != "_self_" and "/" not in entry:
            keys |= get_top_level_keys(entry)
    return keys


def _validate_node(node: Any, path: str) -> None:
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        return
    if "_target_" in node:
        _validate_arguments(node, path)
    for name, child in node.items():
        key = f"{path}.{name}".removeprefix(".")
        if path in _OBJECT_MAPPINGS and isinstance(child, dict) and "_target_" not in child:
            sibling_names = [str(other) for other in node if other != name]
            raise ValueError(
                f"`{key}` has settings, but is not among the selected `{path}`. "
                f"{_suggest_key(str(name), sibling_names)} To add it, select it or set its `_target_`."
            )
        _validate_node(child, key)


def _validate_arguments(node: dict[str, Any], path: str) -> None:
    make_importable(str(node["_target_"]))
    if str(node["_target_"]).startswith("hydra.utils.get_"):
        make_importable(str(node.get("path")))
    try:
        target = instantiate({"_target_": node["_target_"], "_partial_": True})
    except InstantiationException as error:
        raise ImportError(f"{path}._target_: {error.__cause__ or error}") from error
    try:
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):
        return  # a built-in may have no signature
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for name, value in node.items():
        if name in parameters:
            _validate_scalar(f"{path}.{name}", value, parameters[name].annotation)
        elif name not in _HYDRA_KEYS:
            raise ValueError(
                f"There is no option `{path}.{name}`: {node['_target_']} has no such parameter. "
                f"{_suggest_key(str(name), parameters)}"
            )


def _validate_scalar(key: str, value: Any, annotation: Any) -> None:
    """Reject a string for a numeric or bool parameter, where ``"no"`` would be truthy."""
    types = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    if isinstance(value, str) and all(member in (bool, int, float, NoneType) for member in types):
        raise TypeError(f"`{key}` must be {'true or false' if bool in types else 'a number'}, got {value!r}.")


def _suggest_key(key: str, valid_keys: Collection[str]) -> str:
    if matches := difflib.get_close_matches(key, valid_keys, n=1):
        return f"Did you mean `{matches[0]}`?"
    return f"The choices are: {', '.join(sorted(valid_keys)) or 'none'}."
