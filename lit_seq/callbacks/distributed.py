"""Collective operations among the ranks of a Trainer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Final, cast

import torch
import torch.distributed as dist
from lightning import Trainer
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lit_seq.core.types import Ints

ALL_RANKS_FAILED: Final = "all_ranks_failed"
"""The attribute of a Trainer that is true while all of its ranks handle an exception together."""


def get_data_parallel_rank(trainer: Trainer) -> tuple[int, int]:
    """Return the data-parallel rank and world size. The ranks of a tensor-parallel group share both."""
    sampler_kwargs = trainer.distributed_sampler_kwargs
    return (sampler_kwargs["rank"], sampler_kwargs["num_replicas"]) if sampler_kwargs else (0, 1)


def all_gather_by_rank[T](trainer: Trainer, value: T) -> dict[int, T]:
    """Return each rank's ``value`` by global rank, on every rank.

    After an exception the result has only the local value, unless all ranks are known to have raised one.
    """
    is_alone = trainer.interrupted and not (trainer.received_sigterm or vars(trainer).get(ALL_RANKS_FAILED))
    if is_alone or not _is_distributed(trainer):
        return {trainer.global_rank: value}
    values: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(values, value)
    return dict(enumerate(values))


def gather_on_rank_zero[T](trainer: Trainer, value: T) -> list[T]:
    """Return each rank's ``value`` on global rank 0, and ``[]`` elsewhere. No accelerator memory is used."""
    if not _is_distributed(trainer):
        return [value]
    values: list[Any] = [None] * trainer.world_size if trainer.is_global_zero else []
    group = _create_long_timeout_group()
    dist.gather_object(value, values or None, dst=0, group=group)
    dist.destroy_process_group(group)
    return values


def run_on_local_rank_zero_first[T](trainer: Trainer, build: Callable[[], T]) -> T:
    """Call ``build`` on local rank 0 of each node, without a timeout, and then on the other ranks.

    Returns:
        The result of this rank's call.

    Raises:
        RuntimeError: ``build`` raised on another rank. That rank raises the original exception.
    """
    if not _is_distributed(trainer):
        return build()
    group = _create_long_timeout_group()
    try:
        for should_build in (trainer.local_rank == 0, trainer.local_rank != 0):
            try:
                if should_build:
                    result = build()
            except Exception as error:
                _all_gather_errors(f"{type(error).__name__}: {error}", group)
                raise
            if errors := _all_gather_errors(None, group):
                raise RuntimeError(errors[0])
    finally:
        dist.destroy_process_group(group)
    return result


def sum_over_data_parallel_ranks(trainer: Trainer, values: Ints) -> Ints:
    """Return the elementwise sum of ``values``, counting each tensor-parallel group once."""
    total = trainer.strategy.reduce(
        torch.tensor(values, device=trainer.strategy.root_device), reduce_op="sum"
    )
    sums: Ints = total.cpu().numpy() * get_data_parallel_rank(trainer)[1] // trainer.world_size
    return sums


@contextmanager
def redirect_forward(module: nn.Module, function: Callable[[], object]) -> Iterator[None]:
    """Make ``module``, and so any wrapper around it, call ``function`` when it is called with one argument.

    Lightning does the same to call ``training_step`` through DDP or FSDP.
    """
    forward = module.forward
    module.forward = lambda _: function()
    try:
        yield
    finally:
        module.forward = forward


def call_with_full_parameters[T](trainer: Trainer, function: Callable[[], T]) -> T:
    """Call ``function`` without gradients inside the root FSDP unit of the model, if it has one."""
    module, wrapper = trainer.lightning_module, trainer.strategy.model or trainer.lightning_module
    is_wrapped = wrapper is not module and not isinstance(wrapper, DistributedDataParallel)
    if not is_wrapped and not hasattr(module, "unshard"):
        return function()
    results = []
    with torch.no_grad(), redirect_forward(module, lambda: results.append(function())):
        wrapper(None)
    return results[0]


def _all_gather_errors(local_error: str | None, group: dist.ProcessGroup) -> list[str]:
    errors: list[str | None] = [None] * group.size()
    dist.all_gather_object(errors, local_error, group=group)
    return [f"Rank {rank} could not prepare the data. {error}" for rank, error in enumerate(errors) if error]


def _is_distributed(trainer: Trainer) -> bool:
    return trainer.world_size > 1 and dist.is_initialized()


def _create_long_timeout_group() -> dist.ProcessGroup:
    """Create a CPU process group of all ranks, without the timeout of the training group."""
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timedelta(days=365)))
