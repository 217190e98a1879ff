"""Track the state of the model that a training batch changes before its optimizer step is complete.

A checkpoint from inside a step must hold the buffers of the last complete step, because a resume repeats the
step. Lightning does not store the state of torchmetrics at all.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.utilities.apply_func import move_data_to_device
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_max, dim_zero_min, dim_zero_sum

from lit_seq.lightning_patches.stop_checkpoints import find_exception_checkpoints

_MIN_COPY_BUDGET_BYTES = 2**28

type Buffers = dict[tuple[nn.Module, str], Tensor | None]
"""Buffers by their module and name."""

type TorchmetricStates = dict[str, dict[str, Any]]
"""The ``metric_state`` and ``_update_count`` of each torchmetric, by its name in the model."""


class ModelStateTracker:
    """Copies the model's buffers, and the state of the torchmetrics that training updates.

    Validation's torchmetrics are excluded: they may be reset only after a checkpoint is saved.
    """

    def __init__(self) -> None:
        self._buffer_keys: list[tuple[nn.Module, str]] = []
        self._metrics: dict[str, Metric] = {}
        # The members of a collection share their state, although only one of them is updated.
        self._group_names: dict[str, str] = {}
        self._training_groups: set[str] = set()

    def scan_model(self, trainer: Trainer) -> None:
        """Find the buffers and torchmetrics of the Trainer's model."""
        modules = dict(trainer.lightning_module.named_modules())
        sizes = {
            (module, name): _count_bytes(buffer)
            for module in modules.values()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }
        keys, budget = sorted(sizes, key=sizes.__getitem__), _get_copy_budget(trainer)
        self._buffer_keys = keys[: bisect_right([*accumulate(map(sizes.__getitem__, keys))], budget)]
        self._metrics = {name: module for name, module in modules.items() if isinstance(module, Metric)}
        groups = [name for name, module in modules.items() if isinstance(module, Metric | MetricCollection)]
        self._group_names = {
            name: next(group for group in groups if f"{name}.".startswith(f"{group}."))
            for name in self._metrics
        }

    @contextmanager
    def detect_metric_updates(self) -> Iterator[None]:
        """Record the torchmetrics that the block updates as training metrics."""
        counts = {name: metric._update_count for name, metric in self._metrics.items()}
        yield
        self._training_groups.update(
            self._group_names[name] for name in counts if self._metrics[name]._update_count != counts[name]
        )

    def copy_buffers(self) -> Buffers:
        """Return a copy of each tracked buffer."""
        buffers = {(module, name): module._buffers.get(name) for module, name in self._buffer_keys}
        return {key: _copy_state(each) for key, each in buffers.items() if each is None or not is_lazy(each)}

    def copy_metric_states(self) -> TorchmetricStates:
        """Return a copy of the state of each training metric."""
        return {
            name: {key: _copy_state(state) for key, state in metric.metric_state.items()}
            | {"_update_count": metric._update_count}
            for name, metric in self._metrics.items()
            if self._group_names[name] in self._training_groups
        }

    def restore_metric_states(self, trainer: Trainer, by_rank: Mapping[int, TorchmetricStates]) -> None:
        """Load each rank's `copy_metric_states`. On a smaller world size, a rank merges several."""
        assigned = [
            states for rank, states in by_rank.items() if rank % trainer.world_size == trainer.global_rank
        ]
        for name, metric in self._metrics.items():
            states = [each[name] for each in assigned if name in each]
            if states and (len(by_rank) == trainer.world_size or _is_mergeable(metric)):
                state = states[0] if len(states) == 1 else _merge_metric_states(metric, states)
                vars(metric).update(move_data_to_device(state, trainer.strategy.root_device), _computed=None)
                self._training_groups.add(self._group_names[name])


@contextmanager
def substitute_buffers(buffers: Buffers) -> Iterator[None]:
    """Give the modules these ``buffers`` for the duration of the block."""
    current = {(module, name): module._buffers.get(name) for module, name in buffers}
    _assign_buffers(buffers)
    try:
        yield
    finally:
        _assign_buffers(current)


def _get_copy_budget(trainer: Trainer) -> float:
    """Return the bytes of buffers to copy at each step. All of them could be most of a quantized model."""
    if find_exception_checkpoints(trainer):
        return math.inf
    parameters = trainer.lightning_module.parameters()
    return max(sum(_count_bytes(each) for each in parameters if each.requires_grad), _MIN_COPY_BUDGET_BYTES)


def _count_bytes(tensor: Tensor) -> int:
    return 0 if is_lazy(tensor) else tensor.numel() * tensor.itemsize


def _assign_buffers(buffers: Buffers) -> None:
    for (module, name), buffer in buffers.items():
        module._buffers[name] = buffer


def _copy_state(state: Any) -> Any:
    if isinstance(state, Tensor):
        return state.detach().clone()
    return None if state is None else list(state)


def _is_mergeable(metric: Metric) -> bool:
    return all(
        isinstance(state, list) or metric._reductions[key] in (dim_zero_sum, dim_zero_min, dim_zero_max)
        for key, state in metric.metric_state.items()
    )


def _merge_metric_states(metric: Metric, states: list[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {"_update_count": sum(state["_update_count"] for state in states)}
    reductions: dict[str, Any] = metric._reductions
    for key, reduce_values in reductions.items():
        values = [state[key] for state in states]
        is_list = isinstance(values[0], list)
        merged[key] = (
            [item for value in values for item in value] if is_list else reduce_values(torch.stack(values))
        )
    return merged
