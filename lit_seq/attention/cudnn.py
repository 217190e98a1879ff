"""Avoid the attention backend that is slow when the shapes of the batches vary."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def disable_cudnn_attention() -> Iterator[None]:
    """Disable cuDNN's ``scaled_dot_product_attention``, which builds a plan for each new shape."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
