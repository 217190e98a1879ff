"""Transform a dataloader's upcoming batches together, since the cost of a call is mostly fixed.

This is memoization: a stored result is used only for a batch that equals the one it was computed from.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import log
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_seq.augment.pipeline import TransformPipeline
from lit_seq.augment.stacking import BatchStack, BatchStacker, Inputs
from lit_seq.batch import Batch
from lit_seq.core.types import Split

_MAX_WINDOW_BATCHES = 64
_MAX_CONSECUTIVE_MISSES = 4


class _Limits(NamedTuple):
    """The sizes of a window, a stack, its first batch and the padding that a batch may add, in positions."""

    window_size: int
    stack_size: int
    batch_size: int
    padding_size: int


# A saved call is worth few positions on a CPU. On an accelerator, it saves many kernel launches.
_CPU_LIMITS = _Limits(2**17, 2**16, 2**13, 2**10)
_MEMORY_BOUND_CPU_LIMITS = _Limits(0, 0, 0, 0)  # nothing is read ahead or stacked
_ACCELERATOR_LIMITS = _Limits(2**21, 2**19, 2**19, 2**16)


class _Result(NamedTuple):
    """Member ``position`` of ``stack``, transformed on ``device`` from the inputs in ``snapshot``."""

    stack: BatchStack
    position: int
    device: torch.device
    snapshot: object


@dataclass(slots=True)
class _Entry:
    """A batch, with the shapes that its text fields were collated with."""

    batch: Batch
    row_count: int
    widths: list[int]
    size: int
    """The number of positions in all text fields."""
    result: _Result | None = None


@dataclass
class _Window:
    """The batches of one iteration that are collated but not yet yielded, so nothing has modified them."""

    stacker: BatchStacker
    entries: deque[_Entry] = field(default_factory=deque)
    current: _Result | None = None
    """The result for the batch that was yielded last."""
    size: int = 0
    """The positions to read ahead. It is 0 until a batch is transformed."""
    miss_count: int = 0
    """The number of consecutive batches that differed from the inputs of their stored result."""


class Lookahead:
    """Apply ``pipeline`` to batches, using results that were computed ahead wherever they are valid."""

    def __init__(self, pipeline: TransformPipeline) -> None:
        self._pipeline = pipeline
        self._window: _Window | None = None  # that of the iteration that yielded last
        self._transferred: tuple[_Result, Inputs] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookahead, (self._pipeline,)

    def track_batches(self, batches: Iterator[Batch], split: Split) -> Iterator[Batch]:
        """Yield ``batches`` of ``split`` unchanged, and read ahead once the consumer transforms them."""
        window = _Window(BatchStacker(self._pipeline, split))
        if not window.stacker.can_stack:
            yield from batches
            return
        entries, buffered_size = window.entries, 0
        try:
            while True:
                while buffered_size <= window.size and len(entries) <= _MAX_WINDOW_BATCHES:
                    if (batch := next(batches, None)) is None:
                        break
                    shapes = [batch[name]["input_ids"].shape for name in self._pipeline.fields]
                    row_count, widths = shapes[0][0], [shape[1] for shape in shapes]
                    entries.append(_Entry(batch, row_count, widths, row_count * sum(widths)))
                    buffered_size += entries[-1].size
                if not entries:
                    return
                entry = entries.popleft()
                buffered_size -= entry.size
                self._window, window.current = window, entry.result
                yield entry.batch
        finally:
            if self._window is window:
                self._window = self._transferred = None

    def transfer_batch(
        self, batch: Batch, device: torch.device, transfer: Callable[[Batch, torch.device], Batch]
    ) -> Batch:
        """Return ``transfer(batch, device)``, with the inputs of any new stack in the same transfer.

        Device tensors cannot be compared without synchronization. `apply_transforms` detects only the changes
        to the result that torch records, so no user code, which could write through ``Tensor.data``, may run
        between the two calls.
        """
        window, self._transferred = self._get_window(batch), None
        if window is None:
            return transfer(batch, device)
        result = self._find_result(window, batch, device)
        stack = self._stack_upcoming(window, device)
        with torch.inference_mode(False):  # Inference tensors have no version counter.
            moved = transfer({"batch": batch, "stack": stack and stack.batch}, device)
        if stack is not None:
            stack.apply_transforms(moved["stack"])
        if result is not None:
            inputs = window.stacker.get_inputs(moved["batch"])  # The references keep their ids unique.
            self._transferred = result._replace(snapshot=_get_versions(moved["batch"], inputs)), inputs
        return moved["batch"]  # type: ignore[no-any-return]

    def apply_transforms(self, batch: Batch) -> Batch:
        """Return ``pipeline(batch)``."""
        if torch.compiler.is_compiling() or (window := self._get_window(batch)) is None:
            return self._pipeline(batch)
        result, transferred, self._transferred = None, self._transferred, None
        if transferred is not None:
            inputs = window.stacker.get_inputs(batch)
            if list(map(id, inputs.values())) == list(map(id, transferred[1].values())):
                result = transferred[0] if _get_versions(batch, inputs) == transferred[0].snapshot else None
        elif (keys := batch["meta"]["key"]).is_cpu:
            result = self._find_result(window, batch, keys.device)
            if (stack := self._stack_upcoming(window, keys.device)) is not None:
                stack.apply_transforms(stack.batch)
        return self._pipeline(batch) if result is None else result.stack.write_outputs(result.position, batch)

    def _get_window(self, batch: Batch) -> _Window | None:
        window = self._window
        if window is None or window.stacker.split != batch["meta"]["split"]:
            return None
        # If the consumer modifies or delays its batches, further results would be discarded too.
        return window if window.miss_count < _MAX_CONSECUTIVE_MISSES else None

    def _find_result(self, window: _Window, batch: Batch, device: torch.device) -> _Result | None:
        """Return the stored result if it is valid for ``batch``, which is on the CPU, and for ``device``."""
        if (result := window.current) is None or not result.stack.is_transformed:
            return None
        inputs = window.stacker.get_inputs(batch)
        if result.device == device and all(map(_is_cpu_array, inputs.values())):
            arrays = {key: tensor.numpy() for key, tensor in inputs.items()}
            if _take_snapshot(batch, arrays) == result.snapshot:
                window.current, window.miss_count = None, 0  # The consumer may modify the result.
                return result
        window.miss_count += 1
        return None

    def _stack_upcoming(self, window: _Window, device: torch.device) -> BatchStack | None:
        """If the next batch has no result, stack it with batches of similar widths that have none either."""
        if window.entries and window.entries[0].result is not None:
            return None
        cpu_limits = _MEMORY_BOUND_CPU_LIMITS if window.stacker.is_memory_bound else _CPU_LIMITS
        limits = cpu_limits if device.type == "cpu" else _ACCELERATOR_LIMITS
        window.size = limits.window_size
        if not window.entries or window.entries[0].size > limits.batch_size:
            return None
        members = _select_members([each for each in list(window.entries) if each.result is None], limits)
        if len(members) < 2:
            return None
        arrays = [
            {key: tensor.numpy() for key, tensor in window.stacker.get_inputs(each.batch).items()}
            for each in members
        ]
        stack = BatchStack(window.stacker, arrays, [each.batch["meta"]["step"] for each in members])
        for position, member in enumerate(members):
            member.result = _Result(stack, position, device, _take_snapshot(member.batch, arrays[position]))
        return stack


def _select_members(entries: list[_Entry], limits: _Limits) -> list[_Entry]:
    """Return the first of ``entries``, and the others of the most similar widths that fit in ``limits``."""
    first = entries[0]
    members, row_count, widths, max_size = [first], first.row_count, first.widths, first.size
    others = [each for each in entries[1:] if first.size + each.size <= limits.stack_size]
    for entry in sorted(others, key=lambda each: abs(log(sum(each.widths) / sum(first.widths)))):
        new_widths = list(map(max, widths, entry.widths))
        new_max_size = min(limits.stack_size, max_size + entry.size + limits.padding_size)
        if (row_count + entry.row_count) * sum(new_widths) <= new_max_size:
            members.append(entry)
            row_count, widths, max_size = row_count + entry.row_count, new_widths, new_max_size
    return members


def _is_cpu_array(value: object) -> bool:
    return type(value) is Tensor and value.is_cpu and value.dtype in (torch.int64, torch.bool)


def _take_snapshot(batch: Batch, arrays: dict[Any, Any]) -> object:
    contents = [(key, array.shape, array.tobytes()) for key, array in arrays.items()]
    return batch["meta"]["step"], contents


def _get_versions(batch: Batch, inputs: Inputs) -> object:
    return batch["meta"]["step"], [(key, tensor._version) for key, tensor in inputs.items()]
