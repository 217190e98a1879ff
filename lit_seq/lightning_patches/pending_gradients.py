"""Save the gradients that manual optimization has accumulated for a later optimizer step.

Under automatic optimization there are none between two steps. Lightning's checkpoints have no gradients.
"""

import hashlib
from collections.abc import Collection, Mapping

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from torch import Tensor
from torch.optim import Optimizer

from lit_seq.callbacks.distributed import all_gather_by_rank, gather_on_rank_zero

type Gradients = dict[str, Tensor]
"""Gradients by the name of their parameter."""


def copy_pending_gradients(trainer: Trainer, stepped_optimizers: Collection[Optimizer]) -> Gradients:
    """Return a copy of the gradients of all optimizers but those that stepped after the last backward."""
    model = trainer.lightning_module
    if model.automatic_optimization or not _has_complete_gradients(trainer):
        return {}
    pending = {
        parameter
        for optimizer in trainer.optimizers
        if optimizer not in stepped_optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    return {
        name: parameter.grad.detach().clone()
        for name, parameter in model.named_parameters()
        if parameter.grad is not None and parameter in pending
    }


def gather_gradients(trainer: Trainer, gradients: Gradients) -> dict[int, Gradients]:
    """Return the ``gradients`` by rank on rank 0, and at least the local ones elsewhere. All ranks call this.

    Ranks differ only if they have skipped the all-reduce. Otherwise the result has one entry.
    """
    if trainer.lightning_module.automatic_optimization:
        return {}
    gradients = {name: gradient.cpu() for name, gradient in gradients.items()}
    digest = hashlib.sha256()
    for gradient in gradients.values():
        digest.update(gradient.to_dense().flatten().view(torch.uint8).numpy().data)
    are_equal = len(set(all_gather_by_rank(trainer, digest.digest()).values())) == 1
    by_rank = {} if are_equal else dict(enumerate(gather_on_rank_zero(trainer, gradients)))
    return by_rank or {trainer.global_rank: gradients}


def restore_gradients(trainer: Trainer, by_rank: Mapping[int, Gradients]) -> None:
    """Load the result of `gather_gradients`. On another world size each rank gets the mean, as from DDP."""
    if not _has_complete_gradients(trainer):
        return
    sources = [by_rank[trainer.global_rank]] if len(by_rank) == trainer.world_size else [*by_rank.values()]
    for name, parameter in trainer.lightning_module.named_parameters():
        if parts := [each[name] for each in sources if name in each]:
            parameter.grad = (sum(parts[1:], parts[0]) / len(sources)).to(parameter.device, parameter.dtype)


def _has_complete_gradients(trainer: Trainer) -> bool:
    """Return whether ``grad`` has all that was accumulated. Sharded strategies use private buffers."""
    strategy = trainer.strategy
    is_replicated = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
    return is_replicated and not isinstance(strategy, DeepSpeedStrategy)
