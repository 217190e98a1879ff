"""The user's description of a schedule: phases and skipped steps."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import itemgetter
from typing import Any, Self

from lit_seq.batching.buckets import Buckets
from lit_seq.batching.epoch_plan import Batching
from lit_seq.batching.mixture import Mixture, Weights
from lit_seq.batching.mode_validation import normalize_integers
from lit_seq.batching.packing import Packing
from lit_seq.batching.windows import Windows
from lit_seq.checkpoint import describe_settings
from lit_seq.core.config import ConfigBase
from lit_seq.core.validation import is_integer


@dataclass(frozen=True, kw_only=True)
class Phase(ConfigBase):
    """A change of the training data's settings during a run. It continues with the data not yet seen.

    A setting that is None keeps its value from the preceding phase.

    Args:
        start_step: The ``global_step`` of the first optimizer step with these settings.
        start_tokens: Instead of ``start_step``, start at the first step that this many tokens precede. They
            are the sum of ``meta["tokens"]`` over all ranks.
        weights: The weights of the `Mixture`, for all of its corpora. 0 excludes a corpus.
        batching: The batching mode.

    Raises:
        TypeError: ``batching`` is not a batching mode.
        ValueError: Not exactly one start is set, it is negative, or the phase changes no setting.
    """

    start_step: int | None = None
    start_tokens: int | None = None
    weights: Weights | None = None
    batching: Batching | None = None

    def __post_init__(self) -> None:
        if isinstance(tokens := self.start_tokens, float) and tokens.is_integer():  # such as 2e9
            object.__setattr__(self, "start_tokens", int(tokens))
        normalize_integers(self, "start_step", "start_tokens", minimum=0, optional=True)
        if (self.start_step is None) == (self.start_tokens is None):
            raise ValueError(
                "Exactly one of `Phase.start_step` and `Phase.start_tokens` must be set, got "
                f"{self.start_step} and {self.start_tokens}."
            )
        if not isinstance(self.batching, Buckets | Packing | Windows | None):
            raise TypeError(f"`Phase.batching` must be Buckets, Packing or Windows, got {self.batching!r}.")
        if self.weights is None and self.batching is None:
            raise ValueError("`Phase.weights` or `Phase.batching` must be set, got None for both.")


@dataclass(frozen=True)
class Schedule:
    """The validated ``phases`` and ``skip_steps`` of a DataModule. It is false if both are empty.

    Attributes:
        phases: In the order in which they start. Their ``weights`` are lists in the order of the corpora.
        skipped_ranges: Sorted pairs of an optimizer step and the end of the range of data skipped before it.
    """

    phases: tuple[Phase, ...] = ()
    skipped_ranges: tuple[tuple[int, int], ...] = ()

    @classmethod
    def parse(cls, phases: Any, skip_steps: Any, mixture: Mixture | None) -> Self:
        """Validate the DataModule's arguments.

        Args:
            phases: A list, each of whose items is a `Phase` or a mapping of its arguments.
            skip_steps: A list of ranges or of ``[start, stop]`` pairs, or one range.
            mixture: The training mixture, if there is one.

        Raises:
            TypeError: An argument has the wrong type.
            ValueError: The phases are out of order, their weights do not match ``mixture``, or a range is
                empty.
        """
        if not isinstance(phases, Sequence) or not all(isinstance(each, Phase | Mapping) for each in phases):
            raise TypeError(f"`phases` must be a list of Phase, got {phases!r}.")
        entries = [Phase(**each) if isinstance(each, Mapping) else each for each in phases]
        for name in ("start_step", "start_tokens"):
            starts = [start for each in entries if (start := getattr(each, name)) is not None]
            if any(first >= second for first, second in pairwise(starts)):
                raise ValueError(f"`phases` must have ascending values of `{name}`, got {starts}.")
        ranges = [skip_steps] if isinstance(skip_steps, range) else skip_steps
        if not isinstance(ranges, Sequence):
            raise TypeError(f"`skip_steps` must be a list of ranges, got {skip_steps!r}.")
        return cls(
            tuple(_normalize_weights(each, mixture) for each in entries),
            tuple(sorted(map(_parse_range, ranges))),
        )

    def __bool__(self) -> bool:
        return bool(self.phases or self.skipped_ranges)

    def describe(self, corpus_names: Sequence[str]) -> dict[str, Any]:
        """Return ``phases`` and ``skip_steps`` for `DataState.settings`. A weight of 0 is left out."""
        phases = [describe_settings(each) for each in self.phases]
        for phase in filter(itemgetter("weights"), phases):
            pairs = zip(corpus_names, phase["weights"], strict=True)
            phase["weights"] = {name: weight for name, weight in pairs if weight}
        return {"phases": phases, "skip_steps": list(map(list, self.skipped_ranges))}

    def count_skipped_steps(self) -> Counter[int]:
        """Return the number of steps whose data is skipped before each optimizer step."""
        counts: Counter[int] = Counter()
        for start, stop in self.skipped_ranges:
            counts[start] += stop - start
        return counts


def _normalize_weights(phase: Phase, mixture: Mixture | None) -> Phase:
    if phase.weights is None:
        return phase
    if mixture is None:
        raise ValueError(f"`train` must be a Mixture when a phase has weights, got {phase.weights}.")
    try:
        weights: Any = mixture.with_weights(phase.weights).weights
    except ValueError as error:
        raise ValueError(f"`Phase.weights` is invalid. {error} A weight of 0 excludes a corpus.") from None
    return replace(phase, weights=[float(weights.get(name, 0)) for name in mixture.corpora])


def _parse_range(value: Any) -> tuple[int, int]:
    bounds = (value.start, value.stop) if isinstance(value, range) and value.step == 1 else value
    is_pair = isinstance(bounds, list | tuple) and len(bounds) == 2 and all(map(is_integer, bounds))
    if not is_pair or not 0 <= bounds[0] < bounds[1]:
        raise ValueError(
            "`skip_steps` must contain ranges of one or more consecutive steps, such as [range(1200, 1400)] "
            f"or [[1200, 1400]], got the item {value!r}."
        )
    return int(bounds[0]), int(bounds[1])
