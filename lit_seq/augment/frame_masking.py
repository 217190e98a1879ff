"""SpecAugment's time and feature masking of float frames (Park et al., 2019)."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lit_seq.augment.base import TransformBase
from lit_seq.augment.random_context import generate_stream_bits
from lit_seq.augment.segments import SegmentLayout
from lit_seq.core.types import Split
from lit_seq.core.validation import check_integer
from lit_seq.ops.random_bits import RATIO_SCALE, generate_bits, sample_below, to_fixed_point


@dataclass(frozen=True)
class FrameMasking(TransformBase, ABC):
    """Overwrite random intervals along one axis of a `Frames` field, independently for each segment.

    An interval's width is uniform from 0 to its maximum, and its start is uniform among those that fit.

    Args:
        max_width: The maximum width of an interval.
        count: The number of intervals, which may overlap.
        max_ratio: The maximum width as a fraction of the axis, rounded down.
        value: The value to write.

    Raises:
        ValueError: If ``max_width`` or ``count`` is not a non-negative integer, or ``max_ratio`` is outside
            [0, 1].
    """

    default_splits: ClassVar[tuple[Split, ...]] = ("train",)

    max_width: int
    count: int = 2
    _: KW_ONLY
    max_ratio: float = 0.2
    value: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer(self._qualify_name("max_width"), self.max_width, 0)
        check_integer(self._qualify_name("count"), self.count, 0)
        to_fixed_point(self._qualify_name("max_ratio"), self.max_ratio)

    def mask_frames(
        self, frames: Tensor, segments: SegmentLayout, keys: Tensor, stream: str, active: Tensor | None
    ) -> Tensor:
        """Return a masked copy of ``frames``, [R, W, features]. Padding is unchanged.

        Args:
            frames: The field's ``input_features``.
            segments: Their layout.
            keys: int64 [S], the random key of each segment.
            stream: The name of the transform's random stream.
            active: bool [S], the segments to mask. None means all.
        """
        sizes = self._get_axis_sizes(frames, segments)[:, None]
        max_widths = (sizes * round(self.max_ratio * RATIO_SCALE) // RATIO_SCALE).clamp_(max=self.max_width)
        counters = torch.arange(2 * self.count, device=keys.device)
        bits = generate_bits(generate_stream_bits(keys, stream)[:, None], counters)
        widths = sample_below(bits[:, 0::2], max_widths + 1)
        starts = sample_below(bits[:, 1::2], sizes - widths + 1)
        stops = starts + (widths if active is None else widths * active[:, None])
        is_masked = self._create_mask(frames, segments, starts, stops) & segments.mask[..., None]
        return torch.where(is_masked, self.value, frames)

    @abstractmethod
    def _get_axis_sizes(self, frames: Tensor, segments: SegmentLayout) -> Tensor:
        """Return the size of the masked axis in each segment: int64 [S]."""

    @abstractmethod
    def _create_mask(self, frames: Tensor, segments: SegmentLayout, starts: Tensor, stops: Tensor) -> Tensor:
        """Convert intervals, [S, count], to a mask that is broadcastable to ``frames``."""


@dataclass(frozen=True)
class MaskTime(FrameMasking):
    """Overwrite ``count`` intervals of consecutive frames. See `FrameMasking` for the arguments."""

    max_width: int = 70

    def _get_axis_sizes(self, frames: Tensor, segments: SegmentLayout) -> Tensor:
        return segments.lengths

    def _create_mask(self, frames: Tensor, segments: SegmentLayout, starts: Tensor, stops: Tensor) -> Tensor:
        positions = segments.positions[..., None]
        is_inside = (_spread(starts, segments) <= positions) & (positions < _spread(stops, segments))
        return is_inside.any(-1, keepdim=True)


@dataclass(frozen=True)
class MaskFeatures(FrameMasking):
    """Overwrite ``count`` intervals of features in every frame. See `FrameMasking` for the arguments."""

    max_width: int = 15

    def _get_axis_sizes(self, frames: Tensor, segments: SegmentLayout) -> Tensor:
        return torch.full_like(segments.lengths, frames.shape[-1])

    def _create_mask(self, frames: Tensor, segments: SegmentLayout, starts: Tensor, stops: Tensor) -> Tensor:
        features = torch.arange(frames.shape[-1], device=frames.device)
        return _spread(((starts[..., None] <= features) & (features < stops[..., None])).any(1), segments)


def _spread(values: Tensor, segments: SegmentLayout) -> Tensor:
    """Expand per-segment ``values``, [S, N], to values that are broadcastable to [R, W, N]."""
    return values[:, None] if segments.ids is None else values[segments.ids]
