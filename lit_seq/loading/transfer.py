"""Move a batch to a device with one copy, from one pinned buffer."""

import ctypes
import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lit_seq.batch import Batch

_logger = logging.getLogger("lit_seq")
_SCALAR_TYPES = frozenset({int, float, bool, str, type(None)})


def can_use_single_copy(batch: object, device: torch.device) -> bool:
    """Return whether `copy_through_buffer` supports ``batch`` and ``device``."""
    is_supported = device.type == "meta" or (device.type == "cuda" and _verify_single_copy(device))
    return is_supported and type(batch) is dict and _has_only_plain_values(batch)


def copy_through_buffer(batch: Batch, device: torch.device) -> Batch:
    """Copy ``batch``, which must satisfy `can_use_single_copy`, to ``device`` through one buffer.

    Every call allocates its buffer from torch's caching host allocator, which reuses pinned memory only
    after the copies from it have completed.
    """
    sources: list[Tensor] = []
    destinations: list[Tensor] = []
    moved = _allocate_tensors(batch, device, sources, destinations)
    if sources:
        sizes, is_cuda = [source.nbytes for source in sources], device.type == "cuda"
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
        address = buffer.data_ptr()
        # `torch.cat` needs a flat byte view of each source, which takes longer to create than to copy.
        for source, size in zip(sources, sizes, strict=True):
            ctypes.memmove(address, source.data_ptr(), size)
            address += size
        # One kernel fills all tensors. As views, each would keep the complete buffer allocated, and
        # `torch.save` would reject them for sharing a storage between dtypes.
        torch._foreach_copy_(destinations, buffer.to(device, non_blocking=is_cuda).split_with_sizes(sizes))
    return moved


def _allocate_tensors(
    values: dict[str, Any], device: torch.device, sources: list[Tensor], destinations: list[Tensor]
) -> dict[str, Any]:
    """Return ``values`` with empty tensors on ``device``, and append their byte views to ``destinations``."""
    allocated = dict(values)
    for key, value in values.items():
        if type(value) is dict:
            allocated[key] = _allocate_tensors(value, device, sources, destinations)
        elif type(value) is Tensor:
            allocated[key] = torch.empty_like(value, device=device, memory_format=torch.contiguous_format)
            sources.append(value.contiguous())
            destinations.append(allocated[key].flatten().view(torch.uint8))
    return allocated


def _has_only_plain_values(value: Any) -> bool:
    if type(value) is Tensor:
        is_dense = value.layout == torch.strided and value.is_contiguous() and not value.is_complex()
        return value.is_cpu and is_dense and not value.requires_grad
    if type(value) is dict:
        return all(map(_has_only_plain_values, value.values()))
    if type(value) is tuple:
        return _SCALAR_TYPES.issuperset(map(type, value))
    return type(value) in _SCALAR_TYPES


@cache
def _verify_single_copy(device: torch.device) -> bool:
    """Return whether `copy_through_buffer` preserves values on ``device``. This synchronizes, once."""
    ids = torch.arange(-99, 99, device="cpu").view(2, -1)
    probe = {"mask": ids[0] % 3 == 0, "ids": ids * 2**40, "weight": ids[0, 0] / 7}
    try:
        if all(each.cpu().equal(probe[key]) for key, each in copy_through_buffer(probe, device).items()):
            return True
        reason = "it changed the values"
    except RuntimeError as error:
        reason = str(error)
    _logger.warning(f"Tensors are copied to {device} separately, because a single copy failed: {reason}")
    return False
