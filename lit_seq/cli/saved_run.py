"""Store a run's config in its checkpoints, and recreate the model and the data from one."""

import inspect
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from hydra.utils import get_object, instantiate
from lightning import Callback, LightningModule, Trainer
from omegaconf import DictConfig, OmegaConf

from lit_seq.augment.base import TransformBase
from lit_seq.batching import Mixture
from lit_seq.checkpoint import load_checkpoint
from lit_seq.cli.config import instantiate_value
from lit_seq.cli.user_modules import make_importable
from lit_seq.core.remote_path import AnyPath, parse_path
from lit_seq.datamodule import SequenceDataModule
from lit_seq.fields import Field
from lit_seq.models import ReferenceModel
from lit_seq.models.hf.base import MODEL_CLASS_KEY
from lit_seq.sources import Source, redact

_CONFIG_KEY = "lit_seq_config"
_TRUSTED_TYPES = (
    *(torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    *(Field, Mixture, Source, TransformBase),
)
"""The classes that a checkpoint may name. Any other callable, such as `os.system`, requires consent."""


class ConfigSaver(Callback):
    """Add the resolved ``config`` to each checkpoint, without credentials."""

    def __init__(self, config: DictConfig) -> None:
        self._config = _redact_strings(OmegaConf.to_container(config, resolve=True))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_CONFIG_KEY] = self._config


class SavedRun:
    """The run that saved a checkpoint.

    Args:
        config: A command's config, with the keys of ``saved_run.yaml``.

    Attributes:
        path: The checkpoint.
        checkpoint: Its content.
        settings: The run's config. It is empty unless this release's ``lit-seq train`` saved the checkpoint.

    Raises:
        FileNotFoundError: The checkpoint does not exist.
    """

    def __init__(self, config: DictConfig) -> None:
        self._config = config
        self.path = find_checkpoint_file(str(config.checkpoint))
        # Evaluation needs none of the training callbacks.
        warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`")
        self.checkpoint = load_checkpoint(self.path)
        self.settings: Mapping[str, Any] = self.checkpoint.get(_CONFIG_KEY, {})

    def create_model(self, **options: Any) -> LightningModule:
        """Create the model, without loading its weights.

        Its arguments are the checkpoint's hyperparameters, the run's ``model`` settings, ``options`` and the
        command's ``model`` settings. Later ones take precedence, and unknown ``options`` are skipped.

        Raises:
            ValueError: The model's class is unknown, or the checkpoint's settings are not trusted.
        """
        overrides: Any = OmegaConf.to_container(self._config.model, resolve=True)
        saved = dict(self.settings.get("model", {}))
        if "_target_" in overrides:
            saved.pop("_target_", None)
        elif "_target_" not in saved:
            saved["_target_"] = self._infer_model_class()
        self._check_targets(saved)
        model_class = get_object(overrides.get("_target_") or saved["_target_"])
        parameters = inspect.signature(model_class).parameters
        options = {name: value for name, value in options.items() if name in parameters}
        settings = OmegaConf.merge(saved, options, overrides)
        hparams = self.checkpoint.get("hyper_parameters", {})
        # Passed outside Hydra, which would interpret their strings.
        arguments = {name: hparams[name] for name in parameters if name in hparams and name not in settings}
        model = instantiate(settings, _partial_=True)(**arguments)
        if not isinstance(model, LightningModule):
            raise TypeError(f"`model` must be a LightningModule, got a {type(model).__name__}.")
        return model

    def create_datamodule(self, **arguments: Any) -> SequenceDataModule:
        """Create a DataModule with the checkpoint's fields and these constructor ``arguments``."""
        for field in self.settings.get("data", {}).get("fields", {}).values():
            if field:  # a user's field type must be imported before it is restored
                self._check_targets({"_target_": field["_target_"]})
        return SequenceDataModule.from_checkpoint(self.checkpoint, **arguments)

    def instantiate_data_setting(self, name: str) -> Any:
        """Return the value of the run's ``data.NAME``, or None if it has none."""
        setting = self.settings.get("data", {}).get(name)
        self._check_targets(setting)
        return instantiate_value(setting)

    def _infer_model_class(self) -> str:
        if MODEL_CLASS_KEY in self.checkpoint:
            return str(self.checkpoint[MODEL_CLASS_KEY])
        if (
            self.checkpoint.get("hyper_parameters", {}).keys()
            == inspect.signature(ReferenceModel).parameters.keys()
        ):
            return "lit_seq.models.ReferenceModel"
        raise ValueError(f"{self.path} does not name its LightningModule. Pass model=module.Class.")

    def _check_targets(self, node: Any) -> None:
        """Import each ``_target_`` in the saved ``node``, and raise `ValueError` if one is not trusted."""
        for key, text in _iterate_strings(node):
            is_safe = "${" not in text  # an interpolation could produce another `_target_`
            if key in ("_target_", "path"):
                make_importable(text)
            if key == "_target_":
                target = get_object(text)
                is_safe = isinstance(target, type) and issubclass(target, _TRUSTED_TYPES)
            if not is_safe and not self._config.trust_checkpoint:
                raise ValueError(
                    f"The settings in {self.path} would evaluate {json.dumps(text)}, which may run any code. "
                    "If you trust the file, pass trust_checkpoint=true."
                )


def find_checkpoint_file(location: str) -> AnyPath:
    """Return ``location``, or its last checkpoint if it is a run directory."""
    path = parse_path(location)
    if (last_path := path / "checkpoints/last.ckpt").exists():
        return last_path
    if not path.is_file() and not (location.endswith(".ckpt") and path.is_dir()):  # the latter is sharded
        raise FileNotFoundError(f"`checkpoint` must be an existing checkpoint or run directory, got {path}.")
    return path


def _iterate_strings(node: Any, key: object = None) -> Iterator[tuple[object, str]]:
    if isinstance(node, str):
        yield key, node
    elif isinstance(node, dict | list | tuple):
        for child_key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _iterate_strings(child, child_key)


def _redact_strings(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _redact_strings(child) for key, child in node.items()}
    if isinstance(node, list):
        return list(map(_redact_strings, node))
    return redact(node) if isinstance(node, str) else node
