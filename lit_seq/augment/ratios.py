"""The fraction of tokens that a transform selects: constant, sampled for each segment, or scheduled."""

from dataclasses import dataclass

from torch import Tensor

from lit_seq.core.config import ConfigBase
from lit_seq.core.validation import is_integer
from lit_seq.ops.random_bits import RATIO_SCALE, to_fixed_point, to_fixed_point_range


@dataclass(frozen=True)
class Schedule(ConfigBase):
    """A ratio that is linear in the optimizer step. Evaluation uses ``start``, so its masks are constant.

    Args:
        start: The ratio at step 0.
        end: The ratio from step ``steps`` onward.
        steps: The number of optimizer steps from ``start`` to ``end``.

    Raises:
        ValueError: If a ratio is outside [0, 1], or ``steps`` is not an integer from 1 to 2**32.
    """

    start: float
    end: float
    steps: int

    def __post_init__(self) -> None:
        to_fixed_point("Schedule.start", self.start)
        to_fixed_point("Schedule.end", self.end)
        if not is_integer(self.steps) or not 0 < self.steps <= 2**32:
            raise ValueError(f"`Schedule.steps` must be an integer from 1 to 2**32, got {self.steps!r}.")
        object.__setattr__(self, "steps", int(self.steps))

    def compute_ratios(self, step: Tensor) -> Tensor:
        """Return the fixed-point ratio at each element of the int64 ``step``."""
        start, end = round(self.start * RATIO_SCALE), round(self.end * RATIO_SCALE)
        return start + (end - start) * step.clamp(max=self.steps) // self.steps


type Ratio = float | tuple[float, float] | Schedule


def parse_ratio(name: str, ratio: object) -> Ratio:
    """Convert a number, a ``(low, high)`` sequence, or a `Schedule` or a mapping of its arguments.

    Raises:
        TypeError: If ``ratio`` has another type. The message calls it ``name``.
        ValueError: If it is out of range.
    """
    if isinstance(ratio, Schedule):
        return ratio
    if hasattr(ratio, "keys"):
        return Schedule(**ratio)  # type: ignore[arg-type]
    low, high = to_fixed_point_range(name, ratio)
    return low / RATIO_SCALE if low == high else (low / RATIO_SCALE, high / RATIO_SCALE)


def get_max_ratio(ratio: Ratio) -> int:
    """Return the maximum of ``ratio`` over all segments and steps, in fixed point."""
    if isinstance(ratio, Schedule):
        return round(max(ratio.start, ratio.end) * RATIO_SCALE)
    return round((ratio[1] if isinstance(ratio, tuple) else ratio) * RATIO_SCALE)
