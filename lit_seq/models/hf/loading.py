"""Create a ``transformers`` model from its pretrained files, or from the architecture in a checkpoint."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lit_seq.attention.varlen import VARLEN_IMPLEMENTATION, register_varlen_attention
from lit_seq.core.validation import check_choice
from lit_seq.fields.tokenization.pretrained import import_hf_module

_ATTENTION_IMPLEMENTATIONS = (
    *("eager", "sdpa", "flex_attention", VARLEN_IMPLEMENTATION),
    *("flash_attention_2", "flash_attention_3", "flash_attention_4"),
)


@dataclass(frozen=True)
class ModelLoader:
    """Creates models of the ``transformers`` class ``auto_class``. The other arguments are `HFModel`'s."""

    auto_class: str
    dtype: str
    attention: str | None

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, ("float32", "bfloat16"))
        # Any other name would load a kernel's code from the Hub, and a checkpoint provides this argument.
        check_choice("attention", self.attention, (None, *_ATTENTION_IMPLEMENTATIONS))

    def load_pretrained(self, name: str, head_settings: Mapping[str, Any]) -> Any:
        """Load the Hub name or directory ``name`` with ``head_settings``, or raise `ValueError`."""
        auto_class = getattr(import_hf_module("transformers"), self.auto_class)
        if name.startswith("~"):
            name = str(Path(name).expanduser())
        try:
            model = auto_class.from_pretrained(name, **self._get_options(), **head_settings)
        except (OSError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(
                f"`name` must be a Hub name or directory for {self.auto_class}, got {name!r}: {reason}"
            ) from error
        _tie_weights(model, model.all_tied_weights_keys)
        return model

    def create_uninitialized(self, architecture: Mapping[str, Any]) -> Any:
        """Return a model with the ``architecture`` from `get_architecture`, and uninitialized weights."""
        transformers = import_hf_module("transformers")
        settings = json.loads(architecture["config"])
        # A checkpoint must not select code, such as an attention kernel from the Hub.
        settings = {key: value for key, value in settings.items() if "_implementation" not in key}
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        with import_hf_module("transformers.initialization").no_init_weights():
            model = getattr(transformers, self.auto_class).from_config(config, **self._get_options())
        _tie_weights(model, architecture["tied_weights"])
        if generation := architecture["generation_config"]:
            model.generation_config = transformers.GenerationConfig.from_dict(json.loads(generation))
        return model

    def _get_options(self) -> dict[str, Any]:
        register_varlen_attention()
        return {
            "dtype": getattr(torch, self.dtype),
            "attn_implementation": self.attention,
            "trust_remote_code": False,
        }


def get_architecture(model: Any) -> dict[str, Any]:
    """Return all of ``model`` but its weights, as plain values that load with ``weights_only=True``."""
    return {
        "config": model.config.to_json_string(use_diff=False),
        "generation_config": model.generation_config.to_json_string() if model.can_generate() else None,
        "tied_weights": dict(model.all_tied_weights_keys),
    }


def _tie_weights(model: Any, source_names: Mapping[str, str]) -> None:
    """Tie each parameter in ``source_names`` to its source, and keep ``model`` from tying others later.

    The config of FLAN-T5, for example, ties an output layer that has its own pretrained weights.
    """
    model._tied_weights_keys, model.all_tied_weights_keys = dict(source_names), dict(source_names)
    model.tie_weights(recompute_mapping=False)
