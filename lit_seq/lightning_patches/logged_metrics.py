"""Make the epoch-level reductions of ``self.log`` exact on any number of ranks.

Lightning weights each batch by its rows, although a loss is a mean over targets. It averages the integer sum
of those weights over the ranks and truncates it, so logging 1.0 for 3 + 2 examples gives 1.25. It counts
dummy batches, reports rank 0's part without ``sync_dist``, and numbers named evaluation sets.
"""

from collections.abc import Mapping, Sequence, Set
from functools import reduce
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _METRICS,
    _Metadata,
    _ResultCollection,
    _ResultMetric,
    _Sync,
)
from torch import Tensor

from lit_seq.callbacks.distributed import all_gather_by_rank, get_data_parallel_rank
from lit_seq.callbacks.protocols import FittedPipeline, get_batch_metadata, get_datamodule
from lit_seq.core.types import Split
from lit_seq.lightning_patches.dummy_batch_metrics import DummyBatchMetricFilter
from lit_seq.lightning_patches.patching import add_callback, patch_class

_OPTIONS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph"),
    *("add_dataloader_idx", "dataloader_idx"),
)


def patch_logged_metrics(trainer: Trainer) -> None:
    """Weight logged values by their targets, skip dummy batches, and reduce evaluations over the ranks."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        patch_class(loop._results, WeightedResultCollection).is_weighted = True
    patch_class(trainer._logger_connector, _ReducingLoggerConnector)
    add_callback(trainer, DummyBatchMetricFilter)
    add_callback(trainer, _ResultConfigurator)


class WeightedResultCollection(_ResultCollection):
    """The values that one loop has logged."""

    is_weighted = False
    has_mixed_units = False
    """Whether the batches have both per-token and per-example targets."""
    set_names: Sequence[str] = ()
    """The name of each evaluation set, if they have names."""
    restored_keys: Set[str] = frozenset()
    """The keys that were loaded from a checkpoint or from another rank, and have not been logged since."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, fx: str, name: str, *arguments: Any, **options: Any) -> None:
        key = f"{fx}.{name}"
        if key not in self.restored_keys:
            super().log(fx, name, *arguments, **options)
            return
        # Lightning raises if the options differ from the entry's, as `sync_dist` may on another world size.
        self.restored_keys -= {key}
        restored_state = self.pop(key).metric_state
        super().log(fx, name, *arguments, **options)
        metric = self[key]
        if metric.meta.on_epoch and restored_state.keys() == metric.metric_state.keys():
            restored_state = move_data_to_device(restored_state, metric.value.device)
            vars(metric).update(merge_states(metric.meta, [restored_state, metric.metric_state]))

    def metrics(self, on_step: bool) -> _METRICS:
        metrics = super().metrics(on_step)
        if self.dataloader_idx is not None and self.set_names:
            suffix, name = (
                self.DATALOADER_SUFFIX.format(self.dataloader_idx),
                self.set_names[self.dataloader_idx],
            )

            def rename_keys[T](values: dict[str, T]) -> dict[str, T]:
                return {key.replace(suffix, f"/{name}"): value for key, value in values.items()}

            metrics["log"], metrics["pbar"] = rename_keys(metrics["log"]), rename_keys(metrics["pbar"])
            # A callback may also monitor the key that Lightning documents.
            metrics["callback"] |= rename_keys(metrics["callback"])
        return metrics

    def _extract_batch_size(self, value: _ResultMetric, batch_size: int | None, meta: _Metadata) -> Any:
        if self.is_weighted and batch_size is None and (batch_meta := get_batch_metadata(self.batch)):
            if self.has_mixed_units and value.is_tensor:
                _check_unit_is_known(meta)
            batch_size = batch_meta["targets"]
        weight = super()._extract_batch_size(value, batch_size, meta)
        return weight * 1.0 if self.is_weighted else weight

    def update_metrics(self, key: str, value: Any, batch_size: Any) -> None:
        meta = get_batch_metadata(self.batch) if self.is_weighted else None
        if meta is None or (meta["targets"] and meta["examples"]) or not isinstance(value, Tensor):
            super().update_metrics(key, value, batch_size)
            return
        # A mean over no targets is NaN. A NaN is dropped only here, where it is expected.
        weight = value.isfinite() * batch_size * bool(meta["examples"])
        metric = self[key]
        previous_value = metric.value
        super().update_metrics(key, value.nan_to_num(0, 0, 0), weight)
        if metric.meta.on_epoch and not meta["examples"]:
            metric.value = previous_value


class _ResultConfigurator(Callback):
    """Describes the data to the result collection of each loop that starts."""

    def _configure_results(self, trainer: Trainer, pl_module: LightningModule) -> None:
        results, data = patch_class(trainer._results, WeightedResultCollection), get_datamodule(trainer)
        split: Split = "train" if trainer.training else "test" if trainer.testing else "val"
        loaders = None if trainer.training else getattr(trainer, f"{split}_dataloaders")
        results.set_names = list(loaders) if data and isinstance(loaders, dict) else ()
        results.has_mixed_units = data is not None and _has_mixed_units(data.pipeline, split)

    on_train_start = on_validation_start = on_test_start = _configure_results


def _has_mixed_units(pipeline: FittedPipeline, split: Split) -> bool:
    targets = [field for field in pipeline.encoders.values() if field.role == "target"]
    is_per_token = [field.has_length or field.follows is not None for field in targets]
    return not all(is_per_token) and (any(is_per_token) or pipeline.transforms.has_objective(split))


def _check_unit_is_known(meta: _Metadata) -> None:
    if meta.on_epoch and meta.is_mean_reduction:
        raise ValueError(
            f"`self.log({meta.name!r}, ...)` must have a `batch_size`, because the batch has both per-token "
            'and per-example targets. Pass `batch["meta"]["examples"]` for a mean over examples, or '
            '`batch["meta"]["targets"]` for a mean over tokens.'
        )


class _ReducingLoggerConnector(_LoggerConnector):
    """Reduces an evaluation's values over the ranks, at the two calls that all ranks make to read them."""

    def update_eval_epoch_metrics(self) -> dict[str, Tensor]:
        _reduce_over_ranks(self.trainer)
        return super().update_eval_epoch_metrics()

    def on_epoch_end(self) -> None:
        if self.trainer.evaluating:
            _reduce_over_ranks(self.trainer)
        super().on_epoch_end()


def _reduce_over_ranks(trainer: Trainer) -> None:
    """Compute each logged tensor from the states of all ranks, in one collective for any set of keys."""
    if trainer.world_size == 1:
        return
    results = patch_class(trainer._results, WeightedResultCollection)
    local = {
        key: describe_result(metric, metric.metric_state)
        for key, metric in results.valid_items()
        if metric.is_tensor and metric.meta.on_epoch and metric.update_called
        if not (metric.meta.sync.rank_zero_only or metric.meta.sync.group)
    }
    entries: dict[str, dict[int, Any]] = {}
    for rank, described in all_gather_by_rank(trainer, (get_data_parallel_rank(trainer)[0], local)).values():
        for key, entry in described.items():
            entries.setdefault(key, {}).setdefault(rank, entry)  # a tensor-parallel group counts once
    for key, by_rank in entries.items():
        if key not in results:
            results[key] = create_result(trainer, next(iter(by_rank.values())), should_sync=False)
            results.restored_keys |= {key}
        metric = results[key]
        state = merge_states(metric.meta, [entry["state"] for entry in by_rank.values()])
        value = state["value"] / state.get("cumulated_batch_size", 1)
        metric._computed, metric.has_reset = value.to(trainer.strategy.root_device), False


def describe_result(metric: _ResultMetric, state: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the stored form of a logged value whose running state is ``state``, on the CPU."""
    meta = metric.meta
    return {
        "options": {name: getattr(meta, name) for name in _OPTIONS},
        "reduce": meta.reduce_fx.__name__,
        "sync": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
        "torchmetric": None if metric.is_tensor else meta.metric_attribute,
        "state": {name: value.detach().cpu() for name, value in state.items()},
    }


def create_result(trainer: Trainer, entry: Mapping[str, Any], should_sync: bool) -> _ResultMetric:
    """Create an empty logged value with the options in ``entry``, a result of `describe_result`."""
    meta = _Metadata(**entry["options"], reduce_fx=entry["reduce"], metric_attribute=entry["torchmetric"])
    meta.sync = _Sync(trainer.strategy.reduce, should_sync, rank_zero_only=entry["rank_zero_only"])
    return _ResultMetric(meta, is_tensor=entry["torchmetric"] is None)


def merge_states(meta: _Metadata, states: list[dict[str, Tensor]], world_size: int = 1) -> dict[str, Tensor]:
    """Combine the running ``states`` of several parts of an epoch. A sum is divided by ``world_size``."""
    if meta.is_max_reduction or meta.is_min_reduction:
        select = torch.maximum if meta.is_max_reduction else torch.minimum
        return {"value": reduce(select, [state["value"] for state in states])}
    return {name: reduce(torch.add, [state[name] for state in states]) / world_size for name in states[0]}
