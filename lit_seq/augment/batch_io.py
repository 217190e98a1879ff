"""Read the text fields of a batch as `Tokens`, and write the transformed fields back."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from lit_seq.augment.field_info import TextFieldInfo, exclude_id_ranges
from lit_seq.augment.segments import SegmentLayout
from lit_seq.augment.token_batch import Tokens
from lit_seq.batch import Batch, is_packed
from lit_seq.core.types import IGNORE


class TextOutput(NamedTuple):
    """The attributes of transformed `Tokens` that are written to a batch."""

    ids: Tensor
    targets: Tensor | None
    has_decoder_labels: bool
    metadata: dict[str, Tensor]
    moves: tuple[Tensor, SegmentLayout] | None
    """`Tokens.source_index` and the resulting layout, if any token has moved."""

    @classmethod
    def from_tokens(cls, tokens: Tokens) -> Self:
        """Select the attributes of ``tokens``."""
        moves = None if tokens.source_index is None else (tokens.source_index, tokens.segments)
        return cls(tokens.ids, tokens.targets, tokens.labels is None, tokens.metadata, moves)


def read_layout(batch: Batch, name: str, pad_left: bool) -> SegmentLayout:
    """Return the layout of the field ``name`` in ``batch``."""
    meta, mask = batch["meta"], batch[name]["attention_mask"]
    lengths = meta["lengths"][name]
    if is_packed(meta, name):
        return SegmentLayout.from_packed(mask, lengths, meta["positions"], meta["segment_ids"])
    return SegmentLayout.from_padded(mask, lengths, pad_left)


def read_tokens(batch: Batch, field: TextFieldInfo) -> Tokens:
    """Return the tokens of ``field`` in ``batch``, or raise `ValueError` if they are already transformed."""
    meta, name = batch["meta"], field.name
    ids, mask = batch[name]["input_ids"], batch[name]["attention_mask"]
    if "labels" in batch[name] or mask.ndim != 2:
        raise ValueError(f"Field {name!r} is already transformed. Transform each batch only once.")
    loss_mask, word_ids = meta.get("scored", {}).get(name), meta.get("word_ids", {}).get(name)
    loss_mask = mask if loss_mask is None else loss_mask & mask
    non_special = exclude_id_ranges(ids, mask, field.special_ranges)
    return Tokens(ids, ids, read_layout(batch, name, field.pad_left), non_special, loss_mask, word_ids, {})


def write_output(batch: Batch, field: TextFieldInfo, output: TextOutput) -> None:
    """Write the ``output`` for ``field`` into ``batch``, which is a shallow copy of the input batch."""
    meta, name = batch["meta"], field.name
    text = batch[name] = {**batch[name], "input_ids": output.ids}
    if output.moves is not None:
        _realign_token_values(batch, field, *output.moves)
    for key, values in output.metadata.items():
        meta[key] = {**meta.get(key, {}), name: values}
    if output.targets is not None:
        text["labels"] = output.targets


def add_dummy_label(batch: Batch, field: TextFieldInfo, has_decoder_labels: bool, causal: bool) -> None:
    """If all labels of ``field`` are `IGNORE`, set the first one that contributes to the loss to 0.

    A mean over no labels is NaN, even with a loss weight of 0. Class 0 is valid for every model.
    """
    labels, first_index = batch[field.name]["labels"], int(causal)
    if field.pad_left and not field.packed and not has_decoder_labels:
        first_index = (labels.shape[1] - batch["meta"]["lengths"][field.name][0]).clamp(min=first_index)
    indices = torch.arange(labels.numel(), device=labels.device).view(labels.shape)
    batch[field.name]["labels"] = labels.masked_fill((indices == first_index) & (labels == IGNORE).all(), 0)


def _realign_token_values(
    batch: Batch, field: TextFieldInfo, source_index: Tensor, segments: SegmentLayout
) -> None:
    """Update every per-token tensor of ``field`` in ``batch`` after its tokens have moved."""
    meta, name = batch["meta"], field.name
    text, padding = batch[name], ~segments.mask

    def gather_values(values: Tensor, fill_value: int) -> Tensor:
        gathered = values.flatten(0, 1).index_select(0, source_index.flatten()).view(values.shape)
        return gathered.masked_fill_(padding.view(*padding.shape, *[1] * (values.ndim - 2)), fill_value)

    text["input_ids"] = text["input_ids"].masked_fill(padding, field.pad)
    text["attention_mask"] = segments.mask
    if "token_type_ids" in text:
        text["token_type_ids"] = gather_values(text["token_type_ids"], 0)
    if "position_ids" in text:
        text["position_ids"] = segments.positions * segments.mask + field.first_position
    for aligned_name, spec in field.aligned_fields.items():
        if aligned_name in batch:
            batch[aligned_name] = gather_values(batch[aligned_name], spec.pad)
    meta["lengths"] = {**meta["lengths"], name: segments.lengths}
    for key, fill_value in (("scored", 0), ("word_ids", -1)):
        if name in meta.get(key, {}):
            meta[key] = {**meta[key], name: gather_values(meta[key][name], fill_value)}
    if segments.ids is not None:
        meta["segment_ids"], meta["positions"] = segments.ids, segments.positions
