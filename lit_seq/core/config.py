"""Let settings dataclasses pass through Hydra's containers with their annotations unchanged.

Without ``_convert_``, Hydra stores the objects of a list or mapping in an OmegaConf container. OmegaConf 2.3
splits each dataclass into nodes by its type hints, and rejects hints such as ``Literal`` or a union with a
sequence. It has no per-class option for this, so this module replaces its reference to ``get_type_hints``.
The replacement returns the same hints for every class except the subclasses of `ConfigBase`.
"""

import dataclasses
from typing import Any, get_type_hints

from omegaconf import OmegaConf, _utils

_SCALAR_TYPES = (bool, int, float, str, bool | None, int | None, float | None, str | None)


class ConfigBase:
    """The base of a dataclass that validates its own values, so OmegaConf checks only its scalar fields."""


def to_container(value: Any) -> Any:
    """Convert an OmegaConf container to lists, dicts and dataclass instances. Return other values as is."""
    return OmegaConf.to_object(value) if OmegaConf.is_config(value) else value


def _get_omegaconf_type_hints(cls: type) -> dict[str, Any]:
    if not (issubclass(cls, ConfigBase) and dataclasses.is_dataclass(cls)):
        return get_type_hints(cls)
    # Scalars keep their type, so OmegaConf converts 1 to 1.0 as in the settings that checkpoints record.
    return {
        field.name: field.type if field.type in _SCALAR_TYPES else Any for field in dataclasses.fields(cls)
    }


vars(_utils)["get_type_hints"] = _get_omegaconf_type_hints
