"""Hooks with which some attention-only architectures accept a packed batch. Other inputs pass unchanged.

These models use ``attention_mask`` as a [rows, width] padding mask too, or ignore ``position_ids``.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_seq.attention.pairwise_masks import MASK_CONSUMERS, install_mask_hooks

type _Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_ESM_TRAINING_MASK_RATIO = 0.15 * 0.8


def install_packing_hooks(model: nn.Module) -> None:
    """Adapt each submodule of ``model`` that needs it. Calling this again has no effect."""
    for module in model.modules():
        if vars(module).get("_has_packing_hook"):
            continue
        match type(module).__name__:
            case "EsmEmbeddings":
                module.register_forward_pre_hook(_embed_esm_segments, with_kwargs=True)
            case "DebertaEmbeddings" | "DebertaV2Embeddings":
                module.register_forward_pre_hook(_drop_pairwise_mask, with_kwargs=True)
            case "BloomModel":
                vars(module)["build_alibi_tensor"] = partial(_build_bloom_alibi, module)
            case "XLNetModel":
                module.register_forward_pre_hook(_convert_to_permutation_mask, with_kwargs=True)
            case name if name in MASK_CONSUMERS:
                install_mask_hooks(module)
            case "RoFormerEncoder":  # its rotary embeddings are relative, so it needs no position ids
                continue
            case _ if _ignores_position_ids(module):
                module.register_forward_pre_hook(_capture_position_ids, with_kwargs=True)
                module.get_submodule("embed_positions").register_forward_hook(_gather_position_embeddings)
            case _:
                continue
        vars(module)["_has_packing_hook"] = True


def _ignores_position_ids(module: nn.Module) -> bool:
    """Return whether ``module`` is a stack like BART's decoder, which always numbers the columns."""
    has_embeddings = isinstance(getattr(module, "embed_positions", None), nn.Module)
    return has_embeddings and "position_ids" not in inspect.signature(module.forward).parameters


def _capture_position_ids(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Count each position from the first key that it attends to. Some heads do not pass the ids on."""
    mask, positions = kwargs.get("attention_mask"), None
    # `generate` may pass a pairwise mask too, but only together with a cache.
    has_cache = any(kwargs.get(key) is not None for key in ("cache", "past_key_values"))
    if isinstance(mask, Tensor) and mask.ndim == 4 and mask.is_floating_point() and not has_cache:
        positions = torch.arange(mask.shape[-1], device=mask.device) - mask[:, 0].argmax(-1)
    vars(module.embed_positions)["_packed_position_ids"] = positions


def _gather_position_embeddings(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
    position_ids = vars(module).pop("_packed_position_ids", None)
    return output if position_ids is None else output.reshape(-1, output.shape[-1])[position_ids]


def _drop_pairwise_mask(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    """DeBERTa zeroes the embeddings of padding, to which no real token attends anyway."""
    mask = kwargs.get("mask")
    return args, kwargs | {"mask": None} if mask is not None and mask.ndim == 4 else kwargs


def _convert_to_permutation_mask(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Arguments:
    """XLNet takes a pairwise mask as ``perm_mask``, which is 1 where a key is hidden."""
    mask = kwargs.get("attention_mask")
    if mask is None or mask.ndim != 4:
        return args, kwargs
    return args, kwargs | {"attention_mask": None, "perm_mask": (mask[:, 0] != 0).to(mask.dtype)}


def _embed_esm_segments(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    """ESM scales a row by its fraction of mask tokens. Scale each segment by its own instead."""
    ids, mask, positions = (kwargs.get(key) for key in ("input_ids", "attention_mask", "position_ids"))
    if ids is None or positions is None or (mask is not None and len(mask.shape) == 2):
        return args, kwargs
    embeddings = module.word_embeddings(ids)
    if module.token_dropout:
        is_mask = (ids == module.mask_token_id).flatten()
        starts = F.pad(positions.expand_as(ids).diff() != 1, (1, 0), value=True)
        segment_ids = starts.flatten().cumsum(0) - 1
        counts = torch.stack([is_mask, torch.ones_like(is_mask)], dim=1).float()
        masked, total = torch.zeros_like(counts).index_add_(0, segment_ids, counts)[segment_ids].T
        scale = torch.where(is_mask, 0, (1 - _ESM_TRAINING_MASK_RATIO) / (1 - masked / total))
        embeddings = (embeddings * scale.view(*ids.shape, 1)).to(embeddings.dtype)
    return args, kwargs | {"input_ids": None, "inputs_embeds": embeddings, "attention_mask": None}


def _build_bloom_alibi(module: Any, attention_mask: Tensor, num_heads: int, dtype: torch.dtype) -> Any:
    """BLOOM's bias is a slope times the key's position, which a causal mask gives as its count of keys."""
    build = partial(type(module).build_alibi_tensor, module)
    if attention_mask.ndim != 4:
        return build(attention_mask, num_heads, dtype)
    slopes = build(torch.ones(1, 2, device=attention_mask.device), num_heads, torch.float32)[:, :, 1]
    positions = (attention_mask == 0).sum(-1) - 1
    return (slopes * positions).flatten(0, 1)[:, None].to(dtype)
