"""Protect floating-point targets, which have no ``ignore_index`` and need their full precision.

Under ``precision="bf16-true"``, Lightning casts every floating-point tensor before any hook sees the batch,
which rounds a target of 1039.5 to 1040.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lit_seq.callbacks.protocols import get_batch_metadata, get_datamodule
from lit_seq.lightning_patches.patching import add_callback

_PADDING_TARGET = -100
_LOSS_OPERATION = re.compile(r"sub|loss|entropy|kl_div")


def protect_float_targets(trainer: Trainer) -> None:
    """Keep the dtype of the targets and of ``loss_weight``, and check that the loss excludes padding rows."""
    vars(trainer.precision_plugin)["convert_input"] = partial(_convert_input, trainer)
    add_callback(trainer, _PaddingRowCheck)


def _convert_input(trainer: Trainer, batch: Any) -> Any:
    plugin = trainer.precision_plugin
    converted = type(plugin).convert_input(plugin, batch)
    if converted is not batch and get_batch_metadata(batch):
        for name in ("loss_weight", *_find_float_targets(trainer, batch)):
            if converted[name].itemsize < batch[name].itemsize:
                converted[name] = batch[name]
    return converted


def _find_float_targets(trainer: Trainer, batch: dict[str, Any]) -> list[str]:
    data = get_datamodule(trainer)
    return [
        name
        for name, field in (data.pipeline.encoders.items() if data else ())
        if field.role == "target" and isinstance(batch.get(name), Tensor) and batch[name].is_floating_point()
    ]


class _PaddingRowCheck(Callback):
    """Raises if the loss of a new run's first batch with padding rows depends on their targets."""

    _is_due = False

    def __init__(self) -> None:
        self._exit_stack = ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_due = trainer.global_step == 0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, _: int) -> None:
        meta = get_batch_metadata(batch) if self._is_due else None
        if meta is None or "segment_ids" in meta or not 0 < meta["examples"] < len(batch["index"]):
            return
        self._is_due = False
        for name in _find_float_targets(trainer, batch):
            if not (batch[name][batch["index"] >= 0] == _PADDING_TARGET).any():
                self._exit_stack.enter_context(_TargetGradientMode(name, batch[name]))

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._exit_stack.close()

    on_exception = on_train_end = on_train_batch_end


class _TargetGradientMode(TorchFunctionMode):
    """Checks the gradient with respect to a target, which distinguishes a masked loss from a plain mean.

    The step never sees a target that requires a gradient, on which ``numpy()`` would fail. Such an alias is
    only passed to a subtraction or a loss function whose result requires a gradient anyway.
    """

    def __init__(self, name: str, target: Tensor) -> None:
        self._name = name
        self._derived_tensors = {id(target): target}  # the references keep the ids unique

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if not any(id(each) in self._derived_tensors for each in tensors):
            return func(*args, **kwargs)
        if (
            any(each.requires_grad for each in tensors)
            and _LOSS_OPERATION.search(getattr(func, "__name__", ""))
            # Activation checkpointing recomputes outside this mode, and must save the same tensors.
            and not torch._C._autograd._top_saved_tensors_default_hooks(False)
        ):
            with suppress(RuntimeError):  # the operation is in-place, or has no derivative for its target
                return func(
                    *map(self._attach_hook, args), **{key: self._attach_hook(kwargs[key]) for key in kwargs}
                )
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_floating_point() and not result.requires_grad:
            self._derived_tensors[id(result)] = result
        return result

    def _attach_hook(self, value: Any) -> Any:
        if id(value) not in self._derived_tensors or value.requires_grad:
            return value
        alias = value.detach().requires_grad_()
        alias.register_hook(partial(_check_gradient, self._name, value == _PADDING_TARGET))
        return alias


def _check_gradient(name: str, is_padding: Tensor, gradient: Tensor) -> None:
    if gradient[is_padding].nan_to_num(0, 0, 0).any():
        raise ValueError(
            f"The loss must exclude the padding rows of `static_shapes=True`, got one that depends on their "
            f'targets in `batch["{name}"]`, which are -100. Mask the rows with `batch["index"] >= 0`.'
        )
