"""Convert a packed batch to model inputs in which no example attends to another.

This runs on the device, after the transforms. R is the number of rows, W their width, S the number of
segments and T the number of real tokens.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lit_seq.batch import Batch


class LocalAttention(NamedTuple):
    """The limit of a layer's attention within a segment. Without either value, there is none."""

    max_distance: int | None = None
    chunk_size: int | None = None


@dataclass(frozen=True)
class PackedFormat:
    """How a model is told where the examples of a packed batch start.

    Attributes:
        attention: "mask" is a dense [R, 1, W, W] mask, and "flex" a ``BlockMask``. "positions" has only
            position ids. "varlen" is one row of T tokens, with ``cu_seq_lens_q`` and its companions.
        causal: Whether a mask also hides later tokens.
        first_position: The position id of each example's first token.
        mask_dtype: The type of a dense mask, which is additive unless it is bool. None follows the
            ``loss_weight``, which a true half-precision run has cast.
        layer_limits: The limit for each type of layer. With several, the mask is a dict with these keys.
        has_seq_idx: Whether to add ``seq_idx``, which resets convolutional and recurrent layers.
    """

    attention: Literal["mask", "flex", "positions", "varlen"]
    causal: bool
    first_position: int = 0
    mask_dtype: torch.dtype | None = None
    layer_limits: Mapping[str, LocalAttention] = field(default_factory=dict)
    has_seq_idx: bool = False


def build_packed_attention(batch: Batch, format: PackedFormat, aligned_fields: Collection[str] = ()) -> Batch:
    """Return a shallow copy of a packed batch with its text in ``format``, and with ``meta["cu_seqlens"]``.

    Args:
        batch: A packed batch, after the transforms.
        format: The inputs to build.
        aligned_fields: The fields with one value for each token, which "varlen" flattens with the text.
    """
    name, lengths = next(iter(batch["meta"]["lengths"].items()))
    if format.attention == "varlen":
        batch = _remove_padding(batch, name, aligned_fields)
    meta = {**batch["meta"], "cu_seqlens": F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))}
    text = {**batch[name], "position_ids": meta["positions"] + format.first_position}
    if format.attention in ("mask", "flex"):
        dtype = format.mask_dtype or batch["loss_weight"].dtype
        limits = format.layer_limits or {"full_attention": LocalAttention()}
        masks = {layer: _build_mask(meta, format, limit, dtype) for layer, limit in limits.items()}
        text["attention_mask"] = masks if len(masks) > 1 else masks.popitem()[1]
    else:
        # Hugging Face decoders look for boundaries in the position ids only without a mask and a cache.
        text.pop("attention_mask", None)
        text["use_cache"] = False
    if format.attention == "varlen":
        text["cu_seq_lens_q"] = text["cu_seq_lens_k"] = meta["cu_seqlens"]
        text["max_length_q"] = text["max_length_k"] = meta["packed_size"][1]
    if format.has_seq_idx:
        text["seq_idx"] = meta["segment_ids"].int()
    return {**batch, name: text, "meta": meta}


def _build_mask(
    meta: Mapping[str, Any], format: PackedFormat, limit: LocalAttention, dtype: torch.dtype
) -> Any:
    segment_ids, positions = meta["segment_ids"], meta["positions"]
    (row_count, width), device = segment_ids.shape, segment_ids.device

    def can_attend(row: Tensor, head: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
        allowed: Tensor = segment_ids[row, query] == segment_ids[row, key]
        if format.causal:
            allowed = allowed & (key <= query)
        if limit.max_distance is not None:
            allowed = allowed & ((query - key).abs() <= limit.max_distance)
        if limit.chunk_size is not None:
            query_chunk, key_chunk = (positions[row, index] // limit.chunk_size for index in (query, key))
            allowed = allowed & (query_chunk == key_chunk)
        return allowed

    if format.attention == "flex":
        from torch.nn.attention.flex_attention import create_block_mask  # slow to import

        return create_block_mask(can_attend, row_count, None, width, width, device)
    columns = torch.arange(width, device=device)
    rows = torch.arange(row_count, device=device)[:, None, None, None]
    allowed = can_attend(rows, None, columns[:, None], columns)
    if dtype == torch.bool:
        return allowed
    # Additive, because eager attention adds a bool mask to its scores without an error.
    return torch.where(allowed, torch.zeros((), dtype=dtype, device=device), torch.finfo(dtype).min)


def _remove_padding(batch: Batch, name: str, aligned_fields: Collection[str]) -> Batch:
    """Flatten each [R, W, ...] tensor to [1, T, ...]. T is known on the host, so nothing synchronizes."""
    meta = dict(batch["meta"])
    token_count, _ = meta["packed_size"]
    is_real = batch[name]["attention_mask"].flatten()
    indices = torch.nonzero_static(is_real, size=token_count)[:, 0] if token_count < len(is_real) else None

    def flatten(values: Tensor) -> Tensor:
        values = values.flatten(0, 1)
        return (values if indices is None else values.index_select(0, indices))[None]

    meta |= {key: flatten(meta[key]) for key in ("segment_ids", "positions")}
    for key in ("scored", "word_ids"):
        if name in meta.get(key, ()):
            meta[key] = {**meta[key], name: flatten(meta[key][name])}
    return {
        **batch,
        **{other: flatten(batch[other]) for other in aligned_fields if other in batch},
        name: {key: flatten(values) for key, values in batch[name].items() if key != "attention_mask"},
        "meta": meta,
    }
