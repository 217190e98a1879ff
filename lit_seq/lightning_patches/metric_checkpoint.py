"""Store the running state of ``self.log`` in checkpoints, which Lightning does not."""

from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.utilities.apply_func import move_data_to_device
from torch import Tensor

from lit_seq.lightning_patches.logged_metrics import (
    WeightedResultCollection,
    create_result,
    describe_result,
    merge_states,
)
from lit_seq.lightning_patches.model_state import TorchmetricStates
from lit_seq.lightning_patches.patching import patch_class

type MetricStates = dict[str, dict[str, Tensor]]
"""The ``metric_state`` of each logged value, by ``"{hook}.{name}"``."""


def get_running_states(trainer: Trainer) -> MetricStates:
    """Return the state of each value that is reduced over the training epoch. Updates do not mutate it."""
    return {
        key: metric.metric_state
        for key, metric in trainer.fit_loop.epoch_loop._results.items()
        if metric.meta.on_epoch and not metric.has_reset and not metric.meta.sync.group
    }


def dump_logged_metrics(
    trainer: Trainer, states: MetricStates, torchmetrics: TorchmetricStates, is_mid_epoch: bool
) -> dict[str, Any]:
    """Return this rank's metrics in their stored form, on the CPU.

    Args:
        trainer: The Trainer.
        states: The running states of ``self.log``.
        torchmetrics: The states of the model's training metrics.
        is_mid_epoch: If false, the logged torchmetrics are omitted, because Lightning is about to reset them.

    Returns:
        The ``running`` states, the ``torchmetrics``, and the ``latest`` values, which schedulers and early
        stopping read.
    """
    results = trainer.fit_loop.epoch_loop._results
    if not is_mid_epoch:
        logged = tuple(f"{each.meta.metric_attribute}." for each in results.values() if not each.is_tensor)
        torchmetrics = {
            name: state for name, state in torchmetrics.items() if not f"{name}.".startswith(logged)
        }
    # The public `callback_metrics` may start a collective, which would hang a save after one rank failed.
    latest = {
        name: torch.as_tensor(value).detach().cpu()
        for name, value in trainer._logger_connector._callback_metrics.items()
        if isinstance(value, Tensor | int | float)
    }
    return {
        "latest": latest,
        "running": {key: describe_result(results[key], state) for key, state in states.items()},
        "torchmetrics": move_data_to_device(torchmetrics, "cpu"),
    }


def restore_logged_metrics(trainer: Trainer, by_rank: dict[int, dict[str, Any]], is_mid_epoch: bool) -> None:
    """Restore the state of ``self.log``, after that of the model's torchmetrics.

    Args:
        trainer: The Trainer.
        by_rank: Each rank's `dump_logged_metrics`. On another world size, the sums are divided evenly.
        is_mid_epoch: Whether to restore the running states as well as the latest values.
    """
    device, connector = trainer.strategy.root_device, trainer._logger_connector
    is_same_world_size = len(by_rank) == trainer.world_size
    local = by_rank[trainer.global_rank if is_same_world_size else min(by_rank)]
    connector._callback_metrics.update({name: value.to(device) for name, value in local["latest"].items()})
    if not is_mid_epoch:
        return
    connector._first_loop_iter = False  # otherwise the first `self.log` would clear the sums
    results = patch_class(trainer.fit_loop.epoch_loop._results, WeightedResultCollection)
    for key, entry in local["running"].items():
        metric = create_result(trainer, entry, should_sync=entry["sync"] or not is_same_world_size)
        state = entry["state"]
        if not metric.is_tensor:
            state = {"value": dict(trainer.lightning_module.named_modules()).get(entry["torchmetric"])}
            if state["value"] is None:
                continue
        elif not is_same_world_size:
            states = [saved["running"][key]["state"] for saved in by_rank.values() if key in saved["running"]]
            state = merge_states(metric.meta, states, trainer.world_size)
        vars(metric).update(move_data_to_device(state, device), _update_count=1)
        results[key] = metric
    results.restored_keys = local["running"].keys() & results.keys()
