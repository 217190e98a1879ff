"""Which of the draws from each corpus's remainder belong to each epoch of a phase, and to each round."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

from lit_seq.batching.phases.remainder import Remainder
from lit_seq.batching.phases.settings import CorpusSettings, PhaseSettings

# Each round has a plan of its own and ends with a partial batch, so rounds are few and not short.
_MAX_ROUNDS, _MIN_ROUND_BATCHES = 32, 32
_MAX_COUNT_DIFFERENCE = 2  # between the draws of two segments of a corpus, at the end of an epoch

type DrawRanges = list[tuple[int, int]]
"""For each corpus, a range of the draws from its remainder."""


class DrawPlan:
    """Divides the draws of a phase into epochs. Each epoch continues where the preceding one ended.

    An ``epoch_index`` counts from the phase's first epoch.

    Args:
        settings: The settings of the phase.
        remainders: What the preceding phases left of each corpus.
        continues_epoch: Whether the first epoch is only the rest of one. It then ends when every corpus has
            completed a pass in it, and the draws of its segments differ by at most `_MAX_COUNT_DIFFERENCE`.
    """

    def __init__(
        self, settings: PhaseSettings, remainders: Sequence[Remainder], continues_epoch: bool
    ) -> None:
        self._has_weights, self._continues_epoch = settings.has_weights, continues_epoch
        self._scales = [
            _DrawScale(corpus, remainder, counts_tokens=settings.order == "balanced")
            for corpus, remainder in zip(settings.corpora, remainders, strict=True)
        ]
        self._first_amounts = self._measure_rest() if continues_epoch else [Fraction(0)] * len(remainders)

    def get_ranges(self, epoch_index: int) -> DrawRanges:
        """Return the draws of an epoch."""
        starts, stops = (self._count_draws(self._get_amounts(epoch_index + step)) for step in (0, 1))
        return list(zip(starts, stops, strict=True))

    def has_complete_passes(self, epoch_index: int) -> bool:
        """Return whether an epoch draws each corpus's sample count, in complete passes only."""
        return not (self._continues_epoch and epoch_index == 0) and all(
            scale.is_complete_epoch(*bounds)
            for scale, bounds in zip(self._scales, self.get_ranges(epoch_index), strict=True)
        )

    def count_passes_before(self, epoch_index: int) -> list[float]:
        """Return the `DrawCounts.epoch_start` of each corpus in an epoch."""
        if epoch_index == 0:
            return [scale.remainder.epoch_start for scale in self._scales]
        return [
            scale.count_passes(amount, includes_fraction=self._has_weights)
            for scale, amount in zip(self._scales, self._get_amounts(epoch_index), strict=True)
        ]

    def plan_rounds(self, epoch_index: int, get_batch_size: Callable[[], float]) -> list[DrawRanges]:
        """Return the draws of each round of an epoch. Only batches of one round are shuffled together.

        In the rest of an epoch, a round ends whenever a corpus completes its current pass, so no repeat
        precedes an unseen segment. A round of several passes is divided, so that the repeats stay even.

        Args:
            epoch_index: The epoch.
            get_batch_size: Returns the mean segments of a batch. With infinity, no round is divided.
        """
        scales, starts = self._scales, self._get_amounts(epoch_index)
        totals = [
            stop - start for start, stop in zip(starts, self._get_amounts(epoch_index + 1), strict=True)
        ]
        pass_ends = {Fraction(0), Fraction(1)}
        if self._continues_epoch and epoch_index == 0:
            pairs = zip(scales, totals, strict=True)
            pass_ends |= {scale.pending / total for scale, total in pairs if scale.pending < total}
        pass_count = max(total / scale.size for scale, total in zip(scales, totals, strict=True))
        fractions = [Fraction(0)]
        for low, high in pairwise(sorted(pass_ends)):
            if (count := math.ceil(min(pass_count, _MAX_ROUNDS) * (high - low))) > 1:
                batch_count = sum(totals) * (high - low) / get_batch_size()
                count = min(count, int(batch_count // _MIN_ROUND_BATCHES))
            fractions += [*(low + (high - low) * index / count for index in range(1, count)), high]
        bounds = [
            self._count_draws([start + fraction * n for start, n in zip(starts, totals, strict=True)])
            for fraction in fractions
        ]
        return [list(zip(low, high, strict=True)) for low, high in pairwise(bounds)]

    def _measure_rest(self) -> list[Fraction]:
        """Return the amount of each corpus in the rest of the first epoch."""
        required = [scale.measure_required(self._has_weights) for scale in self._scales]
        if not self._has_weights:
            return required
        pairs = list(zip(required, self._scales, strict=True))
        epoch_fraction = max(amount / scale.sample_count for amount, scale in pairs)
        return [
            max(amount, scale.apply_limit(Fraction(round(epoch_fraction * scale.sample_count))))
            for amount, scale in pairs
        ]

    def _get_amounts(self, epoch_index: int) -> list[Fraction]:
        """Return the amount of each corpus before an epoch."""
        if epoch_index == 0:
            return [Fraction(0)] * len(self._scales)
        epoch_count, amounts = epoch_index - self._continues_epoch, []
        for scale, first in zip(self._scales, self._first_amounts, strict=True):
            if self._has_weights:
                amount = first + epoch_count * scale.sample_count
            else:
                amount = scale.add_passes(first, epoch_count)
            amounts.append(max(first, scale.apply_limit(amount)))
        return amounts

    def _count_draws(self, amounts: Sequence[Fraction]) -> list[int]:
        return [scale.count_draws(amount) for scale, amount in zip(self._scales, amounts, strict=True)]


class _DrawScale:
    """Measures the draws from ``remainder`` as an *amount*: in average segments of a complete pass.

    After a change of the batching mode, the members of an incomplete pass may be much shorter than those.
    With ``counts_tokens``, a draw then counts for less than 1.
    """

    def __init__(self, corpus: CorpusSettings, remainder: Remainder, counts_tokens: bool) -> None:
        self.remainder, self.sample_count = remainder, corpus.sample_count
        self._max_passes = corpus.max_passes
        self._pass_sizes: list[int] = remainder.pass_sizes.tolist()
        self.size = self._pass_sizes[-1]
        totals = remainder.pass_token_counts.tolist() if counts_tokens else self._pass_sizes
        amounts = [Fraction(total * self.size, totals[-1]) for total in totals]
        self.pending = amounts[0]
        # The start of each incomplete pass, and of the first complete one.
        self._pass_starts: list[Fraction] = list(accumulate(amounts[:-1], initial=Fraction(0)))
        self._drawn: Fraction = (remainder.pass_count + len(amounts) - 1) * self.size - self._pass_starts[-1]

    def measure_required(self, has_weights: bool) -> Fraction:
        """Return the amount that the first epoch needs to complete a pass, and to even out the draws."""
        pass_count, start = self.remainder.pass_count, Fraction(self.remainder.epoch_start)
        required = self.pending if pass_count <= start else Fraction(0)
        if pass_count + 1 > (self._max_passes or math.inf):
            required = self.apply_limit(required)
        if has_weights and start % 1:  # the epoch began within a pass
            required = max(required, self.apply_limit(round((start + 1) * self.size) - self._drawn))
        # An interrupted epoch of several passes may have drawn a segment many times, and another never.
        return max(required, self.apply_limit(self._pass_starts[-1 - _MAX_COUNT_DIFFERENCE :][0]))

    def apply_limit(self, amount: Fraction) -> Fraction:
        """Return as much of ``amount`` as `Mixture.max_passes` allows."""
        if self._max_passes is None:
            return amount
        return min(amount, max(math.floor(self._max_passes * self.size) - self._drawn, Fraction(0)))

    def add_passes(self, amount: Fraction, pass_count: int) -> Fraction:
        """Return the amount at the end of ``pass_count`` passes after the first epoch's ``amount``."""
        pass_count += bisect_left(self._pass_starts, amount)
        incomplete_count = min(pass_count, len(self._pass_starts) - 1)
        start: Fraction = self._pass_starts[incomplete_count]
        return start + Fraction((pass_count - incomplete_count) * self.size)

    def count_passes(self, amount: Fraction, includes_fraction: bool) -> float:
        """Return the run's passes after ``amount``: the complete ones, or the mean draws of a segment."""
        complete_count = self.remainder.pass_count + bisect_right(self._pass_starts, amount) - 1
        complete_count += max(amount - self._pass_starts[-1], 0) // self.size
        return float(max(complete_count, math.floor(self._drawn + amount) / self.size * includes_fraction))

    def count_draws(self, amount: Fraction) -> int:
        """Return how many of the first draws ``amount`` covers."""
        index = bisect_right(self._pass_starts, amount) - 1
        amount -= self._pass_starts[index]
        if index + 1 < len(self._pass_starts):
            amount *= self._pass_sizes[index] / (self._pass_starts[index + 1] - self._pass_starts[index])
        return sum(self._pass_sizes[:index]) + int(amount)

    def is_complete_epoch(self, start: int, stop: int) -> bool:
        """Return whether the draws from ``start`` to ``stop`` are ``sample_count`` in complete passes."""
        offset = start - sum(self._pass_sizes[:-1])
        is_aligned = offset >= 0 and offset % self.size == 0 and self.sample_count % self.size == 0
        return is_aligned and stop - start == self.sample_count
