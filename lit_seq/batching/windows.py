"""Batch sliding windows of a fixed length."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from lit_seq.batching.layout import BatchLayout
from lit_seq.batching.length_index import DatasetLengths
from lit_seq.batching.mode_validation import check_option, check_within_max_tokens, normalize_integers
from lit_seq.batching.sampling import SampleCounts
from lit_seq.batching.segments import WindowIndex


@dataclass(frozen=True)
class Windows:
    """Yield every sliding window once per epoch. An example's last window may be shorter.

    Outside training, a token in several windows counts towards the loss only in the first, so perplexity is
    exact.

    Args:
        length: The width of every row.
        max_tokens: The maximum of rows × ``length``, on one device.
        stride: The distance in tokens between window starts. None makes the windows adjacent.
        concatenate: Slide over the concatenation of all examples instead of within each.
        static_shapes: Add padding rows to partial batches, so that all batches have one shape.

    Raises:
        ValueError: A setting is out of range, or ``length`` exceeds ``max_tokens``.
    """

    length: int = 512
    max_tokens: int = 4096
    stride: int | None = None
    _: KW_ONLY
    concatenate: bool = False
    static_shapes: bool = False

    def __post_init__(self) -> None:
        normalize_integers(self, "length", "max_tokens")
        normalize_integers(self, "stride", optional=True)
        check_option(self, "concatenate")
        check_option(self, "static_shapes")
        check_within_max_tokens(self, "length", self.max_tokens)

    def create_index(self, corpus: DatasetLengths, training: bool) -> WindowIndex:
        """Return the windows of ``corpus``."""
        return WindowIndex(corpus, self.length, self.stride, self.concatenate, mask_overlap=not training)

    def create_layout(self, samples: SampleCounts, training: bool) -> BatchLayout:
        """Return a layout of ``samples`` with a single bucket and pool."""
        rows_per_batch = np.array([self.max_tokens // self.length])
        return BatchLayout(
            samples.offsets,
            np.diff(samples.offsets),
            rows_per_batch,
            samples.sizes,
            has_fixed_widths=True,
            padded_row_counts=rows_per_batch if self.static_shapes else None,
        )
