"""Create a command's Trainer."""

from collections.abc import Sequence

import torch
from hydra.utils import instantiate
from lightning import Callback, Trainer
from omegaconf import DictConfig


def create_trainer(settings: DictConfig, callbacks: Sequence[Callback] = ()) -> Trainer:
    """Instantiate ``settings``. A ``precision`` of null is bf16-mixed on a GPU that supports it."""
    if "callbacks" in settings:
        raise ValueError("There is no option `trainer.callbacks`. Put each under `callbacks`, with a name.")
    overrides = {}
    is_automatic = settings.get("precision", "unset") is None and not settings.get("plugins")
    uses_cuda = settings.get("accelerator", "auto") in ("auto", "gpu", "cuda") and torch.cuda.is_available()
    if is_automatic and uses_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        overrides["precision"] = "bf16-mixed"
    # Deterministic mode would launch a kernel for each `torch.empty`.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    trainer: Trainer = instantiate(settings, _partial_=True)(callbacks=list(callbacks), **overrides)
    return trainer
