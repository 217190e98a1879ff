"""Stack batches by rows, transform them in one call, and slice each batch's result out of the stack.

The result for a segment depends on neither its row nor its padding, so it equals that of a separate call.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_seq.augment.base import Objective
from lit_seq.augment.batch_io import TextOutput, read_layout
from lit_seq.augment.masking import MaskWords
from lit_seq.augment.objectives import CausalLM, SeqToSeq
from lit_seq.augment.pipeline import TransformPipeline
from lit_seq.augment.reordering import SwapField
from lit_seq.augment.segments import SegmentLayout
from lit_seq.augment.validation import check_label_leakage
from lit_seq.batch import Batch
from lit_seq.core.types import Split

type Inputs = dict[tuple[str, str | None], Tensor]
"""The tensors that transforms read, by their key in a batch and their text field, if any."""

_TEXT_KEYS = ("input_ids", "attention_mask")
_PADDING_VALUES = {"word_ids": -1, "segment_ids": -1}


class BatchStacker:
    """Read and stack the inputs of the transforms of ``pipeline`` that apply in ``split``."""

    def __init__(self, pipeline: TransformPipeline, split: Split) -> None:
        self.pipeline, self.split = pipeline, split
        transforms = [bound.transform for bound in pipeline.get_transforms(split)]
        # A user's class may depend on the shape of its batch, or on the number of calls.
        self.can_stack = bool(transforms) and all(
            type(transform).__module__.startswith(f"{__package__}.") for transform in transforms
        )
        self._is_packed = any(field.packed for field in pipeline.fields.values())
        # On a CPU, copying a batch into a stack then takes longer than the calls that it saves.
        self.is_memory_bound = all(isinstance(transform, CausalLM | SeqToSeq) for transform in transforms)
        # Each input is compared and copied for every batch, so those that no transform reads are omitted.
        self._reads_index = any(isinstance(transform, SwapField) for transform in transforms)
        reads_word_ids = any(isinstance(transform, MaskWords) for transform in transforms)
        self._field_keys = ("lengths", "scored", "word_ids") if reads_word_ids else ("lengths", "scored")

    def get_inputs(self, batch: Batch) -> Inputs:
        """Return the tensors of ``batch`` that determine the result, together with its split and step."""
        meta = batch["meta"]
        inputs: Inputs = {("key", None): meta["key"]}
        if self._reads_index:
            inputs["index", None] = batch["index"]
        if self._is_packed:
            inputs["segment_ids", None], inputs["positions", None] = meta["segment_ids"], meta["positions"]
        for name in self.pipeline.fields:
            for key in (*_TEXT_KEYS, "labels"):  # Labels mean that the batch is already transformed.
                if key in batch[name]:
                    inputs[key, name] = batch[name][key]
            for key in self._field_keys:
                if name in meta.get(key, ()):
                    inputs[key, name] = meta[key][name]
        return inputs


class BatchStack:
    """Batches that are transformed together.

    Args:
        stacker: The transforms.
        arrays: The `BatchStacker.get_inputs` of each batch, as arrays.
        steps: The optimizer step of each batch.

    Attributes:
        batch: The stacked inputs, on the CPU.
        is_transformed: Whether `apply_transforms` has succeeded.
    """

    def __init__(
        self, stacker: BatchStacker, arrays: Sequence[dict[Any, NDArray[Any]]], steps: Sequence[int]
    ) -> None:
        self._pipeline, self._split = stacker.pipeline, stacker.split
        first_name = next(iter(self._pipeline.fields))
        segment_counts = [len(each["key", None]) for each in arrays]
        self._segment_offsets = [0, *accumulate(segment_counts)]
        self._row_offsets = [0, *accumulate(len(each["input_ids", first_name]) for each in arrays)]
        self._outputs: dict[str, tuple[TextOutput, bool, bool]] = {}
        meta: dict[str, Any] = {"split": self._split}
        for key, values in (("step", steps), ("first_rows", self._row_offsets[:-1])):
            meta[key] = torch.from_numpy(np.repeat(values, segment_counts))
        self.batch: Batch = {"meta": meta}
        self.is_transformed = False
        for key, name in dict.fromkeys(path for each in arrays for path in each):
            # A batch has a loss mask only if it excludes some token.
            parts = [
                each[(key, name) if (key, name) in each else ("attention_mask", name)] for each in arrays
            ]
            stacked = torch.from_numpy(self._stack_arrays(parts, key, name))
            if name is None:
                (self.batch if key == "index" else meta)[key] = stacked
            elif key in _TEXT_KEYS:
                self.batch.setdefault(name, {})[key] = stacked
            else:
                meta.setdefault(key, {})[name] = stacked

    def apply_transforms(self, batch: Batch) -> None:
        """Transform ``batch``, which is `batch` on the target device, and keep only the outputs."""
        meta, self.batch = batch["meta"], {}
        for name, tokens in self._pipeline.transform_texts(batch, meta["first_rows"]).items():
            has_new_ids = tokens.ids is not batch[name]["input_ids"]
            has_new_layout = tokens.segments.lengths is not meta["lengths"][name]
            output = TextOutput.from_tokens(tokens)._replace(
                ids=_to_sliceable(tokens.ids),
                targets=_to_sliceable(tokens.targets),
                metadata={key: _to_sliceable(values) for key, values in tokens.metadata.items()},
            )
            self._outputs[name] = output, has_new_ids, has_new_layout
        self.is_transformed = True

    def write_outputs(self, index: int, batch: Batch) -> Batch:
        """Return the transformed ``batch``, which is member ``index``. Call it once for each member."""
        for bound in self._pipeline.get_transforms(self._split):
            check_label_leakage(bound, self._pipeline.fields[bound.field], batch)
        outputs = {name: self._slice_output(index, batch, name) for name in self._outputs}
        return self._pipeline.write_outputs(batch, outputs)

    def _stack_arrays(self, parts: Sequence[NDArray[Any]], key: str, name: str | None) -> NDArray[Any]:
        if key == "segment_ids":
            parts = [part + self._segment_offsets[index] * (part >= 0) for index, part in enumerate(parts)]
        if len({part.shape[1:] for part in parts}) == 1:
            return np.concatenate(parts)
        shape = self._row_offsets[-1], max(part.shape[1] for part in parts)
        stacked = np.full(shape, _PADDING_VALUES.get(key, 0), parts[0].dtype)
        for index, part in enumerate(parts):
            stacked[self._get_region(index, name, part.shape[1], shape[1])] = part
        return stacked

    def _get_region(self, index: int, name: str | None, width: int, stack_width: int) -> tuple[slice, slice]:
        """Return the rows and columns of member ``index`` in the stacked tensors of field ``name``."""
        field = None if name is None else self._pipeline.fields[name]
        start = stack_width - width if field and field.pad_left and not field.packed else 0
        return slice(*self._row_offsets[index : index + 2]), slice(start, start + width)

    def _slice_output(self, index: int, batch: Batch, name: str) -> TextOutput:
        (output, has_new_ids, has_new_layout), field = self._outputs[name], self._pipeline.fields[name]
        ids, targets, moves = batch[name]["input_ids"], output.targets, output.moves
        width, stack_width = ids.shape[1], output.ids.shape[1]
        rows, columns = region = self._get_region(index, name, width, stack_width)
        segments = slice(*self._segment_offsets[index : index + 2])
        if targets is not None:
            label_columns = (
                slice(self._get_label_width(batch, name)) if output.has_decoder_labels else columns
            )
            targets = _extract_region(targets, (rows, label_columns))
        if moves is not None:
            source_index, layout = moves[0][region], moves[1]
            source_index = source_index.add(source_index // stack_width, alpha=width - stack_width)
            # Padding may refer to any position, and is overwritten.
            source_index.sub_(rows.start * width + columns.start).clamp_(0, ids.numel() - 1)
            layout = (
                _slice_layout(layout, region, segments)
                if has_new_layout
                else read_layout(batch, name, field.pad_left)
            )
            moves = source_index, layout
        metadata = {key: _extract_region(values, segments) for key, values in output.metadata.items()}
        ids = _extract_region(output.ids, region) if has_new_ids else ids
        return TextOutput(ids, targets, output.has_decoder_labels, metadata, moves)

    def _get_label_width(self, batch: Batch, name: str) -> int:
        field = self._pipeline.fields[name]
        return max(
            objective.get_label_width(field, batch[objective.get_target_field(field)]["input_ids"].shape[1])
            for bound in self._pipeline.get_transforms(self._split)
            if bound.field == name and isinstance(objective := bound.transform, Objective)
        )


def _slice_layout(layout: SegmentLayout, region: tuple[slice, slice], segments: slice) -> SegmentLayout:
    mask, lengths = _extract_region(layout.mask, region), _extract_region(layout.lengths, segments)
    if layout.ids is None:
        return SegmentLayout.from_padded(mask, lengths, layout.pad_left)
    segment_ids = (layout.ids[region] - segments.start).clamp_(min=-1)
    return SegmentLayout.from_packed(mask, lengths, _extract_region(layout.positions, region), segment_ids)


def _to_sliceable(values: Tensor | None) -> Any:
    """Return a CPU tensor as an array, which `_extract_region` slices in a third of the time."""
    return values.numpy() if values is not None and values.is_cpu else values


def _extract_region(values: Tensor | NDArray[Any], region: slice | tuple[slice, slice]) -> Tensor:
    """Return ``values[region]`` as a contiguous tensor whose storage contains nothing else."""
    if isinstance(values, np.ndarray):  # A stack on a CPU is small, so a view may keep it allocated.
        return torch.from_numpy(np.ascontiguousarray(values[region]))
    return values[region].clone(memory_format=torch.contiguous_format)
