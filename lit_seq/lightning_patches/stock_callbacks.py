"""Save and restore the state that Lightning's own callbacks omit from a checkpoint.

- ``BaseFinetuning`` freezes its modules again on resume.
- ``ModelPruning`` loses its masks, and the masked weights of the last forward pass, by which it prunes next.
- ``StochasticWeightAveraging`` sets itself up in ``on_train_epoch_start``, which a resumed epoch skips.
- ``WeightAveraging`` exchanges the model with its average for the duration of a validation.
- ``SpikeDetection`` loses its window, and raises an `AttributeError` on resume.
- ``LearningRateFinder`` and ``BatchSizeFinder`` search again on resume, which discards the optimizer state.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from operator import attrgetter
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    BatchSizeFinder,
    LearningRateFinder,
    ModelPruning,
    SpikeDetection,
    StochasticWeightAveraging,
)
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import prune

from lit_seq.callbacks.distributed import all_gather_by_rank
from lit_seq.lightning_patches.patching import find_callbacks, override_attributes


def dump_callback_state(trainer: Trainer) -> dict[str, Any]:
    """Return the state that the stock callbacks of ``trainer`` omit. Every rank must call this."""
    model = trainer.lightning_module
    state: dict[str, Any] = {}
    if find_callbacks(trainer, BaseFinetuning):
        state["requires_grad"] = {name: each.requires_grad for name, each in model.named_parameters()}
        state["track_running_stats"] = {
            name: each.track_running_stats
            for name, each in model.named_modules()
            if isinstance(each, _BatchNorm)
        }
    if find_callbacks(trainer, ModelPruning):
        pruned = [
            name.removesuffix("_orig") for name, _ in model.named_parameters() if name.endswith("_orig")
        ]
        masks = dict(model.named_buffers())
        state["pruning_masks"] = {
            name: masks[f"{name}_mask"].bool().cpu() for name in pruned if f"{name}_mask" in masks
        }
        if trainer.is_last_batch:  # otherwise a forward pass computes them before the next pruning
            state["masked_weights"] = {
                name: attrgetter(name)(model).detach().cpu() for name in state["pruning_masks"]
            }
        state["shares_lottery_weights"] = [
            original.data_ptr() == current.data_ptr() for original, current in _pair_lottery_weights(trainer)
        ]
    for callback in find_callbacks(trainer, SpikeDetection):
        state["spike_window"] = all_gather_by_rank(trainer, _dump_spike_window(callback))
    return state


def restore_callback_state(trainer: Trainer, state: Mapping[str, Any], started_epoch: int) -> None:
    """Restore the result of `dump_callback_state`, after the optimizers have been created and loaded.

    Args:
        trainer: The Trainer. The state of a callback that it no longer has is ignored.
        state: The saved state.
        started_epoch: The last epoch whose ``on_train_epoch_start`` has run.
    """
    model = trainer.lightning_module
    if find_callbacks(trainer, ModelPruning):
        for name, mask in state.get("pruning_masks", {}).items():
            module_name, _, parameter_name = name.rpartition(".")
            module = model.get_submodule(module_name)
            if not hasattr(module, f"{parameter_name}_mask"):
                prune.custom_from_mask(module, parameter_name, mask.to(model.device))  # type: ignore[no-untyped-call]
            if (weight := state.get("masked_weights", {}).get(name)) is not None:
                setattr(module, parameter_name, weight.to(model.device))
        pairs = zip(_pair_lottery_weights(trainer), state.get("shares_lottery_weights", ()), strict=False)
        for (original, current), is_shared in pairs:
            original.data = current.data if is_shared else original.data
    if find_callbacks(trainer, BaseFinetuning):
        for name, parameter in model.named_parameters():
            parameter.requires_grad = state.get("requires_grad", {}).get(name, parameter.requires_grad)
        for name, is_tracking in state.get("track_running_stats", {}).items():
            vars(model.get_submodule(name))["track_running_stats"] = is_tracking
    for detector in find_callbacks(trainer, SpikeDetection):
        if window := state.get("spike_window", {}).get(trainer.global_rank):
            vars(detector.running_mean).update(window)
            detector.running_mean.to(model.device)
    for averaging in find_callbacks(trainer, StochasticWeightAveraging):
        if averaging._scheduler_state is not None and not averaging._initialized:
            _resume_weight_averaging(trainer, averaging, started_epoch)


def remove_pruning_keys(state_dict: dict[str, Tensor], model: nn.Module, state: Mapping[str, Any]) -> None:
    """Make ``state_dict`` load into ``model`` before `restore_callback_state` has pruned that."""
    unpruned_names = dict(model.named_parameters()).keys()
    for name in state.get("pruning_masks", {}).keys() & unpruned_names:
        if f"{name}_orig" in state_dict:
            state_dict[name] = state_dict.pop(f"{name}_orig")
            del state_dict[f"{name}_mask"]


def undo_weight_swap(checkpoint: dict[str, Any]) -> None:
    """Exchange the current and the averaged weights of a ``checkpoint`` from inside a validation."""
    if current := checkpoint.get("current_model_state"):
        checkpoint["current_model_state"], checkpoint["state_dict"] = checkpoint["state_dict"], current


@contextmanager
def patch_callbacks_for_resume(trainer: Trainer) -> Iterator[None]:
    """Replace the hooks of stock callbacks that would break the loading of a checkpoint."""
    with ExitStack() as stack:
        for finder in (
            *find_callbacks(trainer, LearningRateFinder),
            *find_callbacks(trainer, BatchSizeFinder),
        ):
            stack.enter_context(override_attributes(finder, on_fit_start=None))
        for detector in find_callbacks(trainer, SpikeDetection):
            stack.enter_context(override_attributes(detector, running=detector.running_mean))
        yield


def _pair_lottery_weights(trainer: Trainer) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each initial weight that ``ModelPruning`` keeps, and the model's. A reset aliases them."""
    for callback in find_callbacks(trainer, ModelPruning):
        for layer in (callback._original_layers or {}).values():
            for index, name in layer["names"]:
                module = callback._parameters_to_prune[index][0]
                yield getattr(layer["data"], name), getattr(module, f"{name}_orig", getattr(module, name))


def _dump_spike_window(callback: SpikeDetection) -> dict[str, Any]:
    window = callback.running_mean
    counters = {"_num_vals_seen": window._num_vals_seen, "_update_count": window._update_count}
    return deepcopy(window.metric_state) | counters


def _resume_weight_averaging(trainer: Trainer, callback: StochasticWeightAveraging, epoch: int) -> None:
    """Repeat the callback's ``on_train_epoch_start``, and undo its changes to the rates and the weights."""
    model, groups = trainer.lightning_module, trainer.optimizers[0].param_groups
    learning_rates = [deepcopy(group["lr"]) for group in groups]
    # The epoch after `swa_end` only recomputes the statistics of BatchNorm, which the hook resets.
    weights = deepcopy(model.state_dict()) if epoch > callback.swa_end else None
    for each in sorted({min(epoch, callback.swa_end), epoch}):
        with override_attributes(trainer.fit_loop.epoch_progress.current, processed=each, completed=each):
            callback.on_train_epoch_start(trainer, model)
    for group, learning_rate in zip(groups, learning_rates, strict=True):
        group["lr"] = learning_rate
    if weights is not None:
        model.load_state_dict(weights)
