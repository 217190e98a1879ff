"""Resolve a config, create one from a function's arguments, or load a packaged one."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any, cast

from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lit_seq.cli.resolvers import register_resolvers

_EXCLUDED_LOCALS = ("self", "cls", "__class__", "kwargs")


def resolve(config: Mapping[Any, Any]) -> DictConfig:
    """Return a copy of ``config``, a dict or a `DictConfig`, with every interpolation resolved.

    >>> resolve({"a": 2, "b": "${a}", "c": "${lit_seq.calc:'${a} * 3'}"})
    {'a': 2, 'b': 2, 'c': 6}

    Raises:
        omegaconf.errors.InterpolationResolutionError: An interpolation is invalid.
    """
    register_resolvers()
    resolved = config.copy() if isinstance(config, DictConfig) else OmegaConf.create(dict(config))
    is_readonly = OmegaConf.is_readonly(resolved)
    OmegaConf.set_readonly(resolved, False)
    OmegaConf.resolve(resolved)
    OmegaConf.set_readonly(resolved, is_readonly)
    return resolved


def collect_arguments(arguments: Mapping[str, Any]) -> DictConfig:
    """Convert a function's arguments to a config, without ``self`` or ``cls`` and with ``kwargs`` flattened.

    >>> collect_arguments({"self": object(), "a": 1, "kwargs": {"b": 2}})
    {'a': 1, 'b': 2}

    Args:
        arguments: The function's ``locals()``.

    Raises:
        TypeError: A config cannot store one of the values.
    """
    named = {name: value for name, value in arguments.items() if name not in _EXCLUDED_LOCALS}
    config = OmegaConf.create()
    for name, value in (named | dict(arguments.get("kwargs", {}))).items():
        try:
            config[name] = value
        except OmegaConfBaseException:
            raise TypeError(
                f"`{name}` must be a string, number, path, enum or container of those, got {value!r}. "
                "Pass it as a string, or omit it."
            ) from None
    return config


def instantiate_value(value: Any) -> Any:
    """Return the setting ``value`` as plain containers, with each ``_target_`` in it instantiated."""
    if OmegaConf.is_config(value):  # its interpolations need its parent
        return instantiate(value, _convert_="all")
    return instantiate({"value": value}, _convert_="all")["value"]


def load_packaged_config(config_name: str) -> DictConfig:
    """Load the primary config ``config_name`` from ``lit_seq.conf``, without composing its defaults list."""
    path = files("lit_seq.conf") / f"{config_name}.yaml"
    return cast(DictConfig, OmegaConf.create(path.read_text("utf-8")))
