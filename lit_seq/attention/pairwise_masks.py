"""Deliver an additive [R, 1, W, W] mask to the attention of architectures that assume a [R, W] padding mask.

The model receives a padding mask of ones, and the layers receive the pairwise mask in place of the one that
the model derives from it. Other inputs pass unchanged.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

type _Arguments = tuple[tuple[Any, ...], dict[str, Any]]

MASK_CONSUMERS = {
    "FlaubertModel": "attentions",
    "LayoutLMModel": "encoder",
    "LongformerModel": "encoder",
    "MarkupLMModel": "encoder",
    "OpenAIGPTModel": "h",
    "XLMModel": "attentions",
}
"""For each model class, the submodule or list of submodules that takes a mask as its second argument.

None is inside a layer that activation checkpointing calls again after the model has returned.
"""


def install_mask_hooks(model: nn.Module) -> None:
    """Adapt ``model``, whose class is in `MASK_CONSUMERS`."""
    model.register_forward_pre_hook(_withhold_mask, with_kwargs=True)
    model.register_forward_hook(_release_mask, always_call=True)
    consumers = model.get_submodule(MASK_CONSUMERS[type(model).__name__])
    for consumer in consumers if isinstance(consumers, nn.ModuleList) else [consumers]:
        consumer.register_forward_pre_hook(partial(_restore_mask, model), with_kwargs=True)
    for module in model.modules():
        if type(module).__name__ == "LongformerSelfAttention":
            vars(module)["forward"] = partial(_attend_longformer, module)


def _withhold_mask(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    mask = kwargs.get("attention_mask")
    if mask is None or mask.ndim != 4:
        return args, kwargs
    vars(model)["_pairwise_mask"] = mask
    return args, kwargs | {"attention_mask": torch.ones_like(mask[:, 0, 0], dtype=torch.long)}


def _release_mask(model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    vars(model).pop("_pairwise_mask", None)


def _restore_mask(
    model: nn.Module, consumer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Arguments:
    if (mask := vars(model).get("_pairwise_mask")) is None:
        return args, kwargs
    if padding := args[0].shape[1] - mask.shape[-1]:  # Longformer pads to a multiple of its window
        mask = F.pad(mask, (0, padding, 0, padding), value=torch.finfo(mask.dtype).min)
    if type(consumer).__name__ == "MultiHeadAttention":  # XLM's mask is [R, W, W], and true where allowed
        mask = mask[:, 0] == 0
    return ((args[0], mask, *args[2:]), kwargs) if args[1:] else (args, kwargs | {"attention_mask": mask})


def _attend_longformer(module: Any, states: Tensor, attention_mask: Tensor, **kwargs: Any) -> Any:
    """Compute the local attention densely, since the chunked computation takes no pairwise mask."""
    if attention_mask.ndim != 4:
        return type(module).forward(module, states, attention_mask, **kwargs)
    columns = torch.arange(states.shape[1], device=states.device)
    is_distant = (columns[:, None] - columns).abs() > module.one_sided_attn_window_size
    query, key, value = (
        projection(states).unflatten(-1, (module.num_heads, -1)).transpose(1, 2)
        for projection in (module.query, module.key, module.value)
    )
    mask = torch.zeros_like(attention_mask, dtype=query.dtype)
    mask.masked_fill_(is_distant | (attention_mask != 0), torch.finfo(query.dtype).min)
    output = F.scaled_dot_product_attention(query, key, value, mask, module.dropout * module.training)
    return (output.transpose(1, 2).flatten(2),)
