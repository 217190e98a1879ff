"""Count the tokens before a position of a run, and find the step at which they reach a number."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from lit_seq.batching.phases.started_phase import StartedPhase
from lit_seq.batching.sharding import EpochSharding

# Counting a prefix takes time in proportion to the corpus, so up to this many segments are sampled instead.
_MAX_SAMPLED_SEGMENTS = 2**19
_SEGMENTS_PER_CHUNK = 2**16


class OmittedRange(NamedTuple):
    """Positions of a phase's sampler that a run did not train on."""

    phase_index: int
    epoch: int
    start: int
    stop: int


class PrefixTokenCounter:
    """Computes sums of ``meta["tokens"]`` from the lengths alone, and memoizes them."""

    def __init__(self) -> None:
        self._count_prefix = cache(_count_prefix)

    def count_trained_tokens(
        self, phase: StartedPhase, epoch: int, position: int, omitted: Sequence[OmittedRange]
    ) -> int:
        """Return the tokens of the run before ``position`` of ``phase`` in ``epoch``, less ``omitted``."""
        count, history = self._count_prefix, phase.history
        ends = [*((each.epoch, each.position) for each in history[1:]), (epoch, position)]
        total = sum(
            sum(count(each, complete, None) for complete in range(each.epoch, end[0])) + count(each, *end)
            for each, end in zip(history, ends, strict=True)
        )
        return total - sum(
            count(history[index], omitted_epoch, stop) - count(history[index], omitted_epoch, start)
            for index, omitted_epoch, start, stop in omitted
        )

    def count_range(
        self, phase: StartedPhase, sharding: EpochSharding, first_step: int, step_count: int
    ) -> int:
        """Return the tokens of ``step_count`` steps of ``sharding``, from ``first_step``."""
        start, stop = (
            self._count_prefix(phase, sharding.epoch, sharding.get_step_position(step))
            for step in (first_step, first_step + step_count)
        )
        return stop - start

    def count_steps(
        self, phase: StartedPhase, sharding: EpochSharding, first_step: int, max_count: int, token_count: int
    ) -> int:
        """Return the fewest steps from ``first_step`` that have ``token_count`` tokens, or ``max_count``."""
        epoch, sampler = sharding.epoch, phase.get_sampler(sharding.epoch)
        segments_per_step = sampler.segment_count * sharding.batches_per_step / sampler.batch_count

        def count_tokens(step: int) -> int:
            return self._count_prefix(phase, epoch, sharding.get_step_position(step))

        low, high = first_step, first_step + max_count
        target = count_tokens(low) + token_count
        if count_tokens(high) < target:
            return max_count
        # Interpolation search. Each probe aims short of the target, so that the sampling can start from it.
        margin = _MAX_SAMPLED_SEGMENTS / segments_per_step
        while True:
            tokens_per_step = (count_tokens(high) - count_tokens(low)) / (high - low)
            if (distance := (target - count_tokens(low)) / tokens_per_step) <= margin + 2:
                break
            probe = low + int(distance - margin / 2 - 1)
            low, high = (probe, high) if count_tokens(probe) < target else (low, probe)
        missing_count, chunk_size = (
            target - count_tokens(low),
            int(_SEGMENTS_PER_CHUNK / segments_per_step) + 1,
        )
        for start in range(low, high, chunk_size):
            bounds = np.array([start, min(start + chunk_size, high)]) * sharding.batches_per_step
            table = sampler.get_segments(epoch, sharding.get_micro_batches(np.arange(*bounds)))
            batch_tokens = table.sum_per_batch(table.token_counts)
            totals = batch_tokens.cumsum()[sharding.batches_per_step - 1 :: sharding.batches_per_step]
            if totals[-1] >= missing_count:
                return start + int(np.searchsorted(totals, missing_count)) + 1 - first_step
            missing_count -= int(totals[-1])
        return high - first_step


def _count_prefix(phase: StartedPhase, epoch: int, position: int | None) -> int:
    """Return the tokens of ``phase`` in ``epoch`` before ``position``, or all of them for None."""
    if position == 0:
        return 0
    sampler = phase.get_sampler(epoch)
    prefixes = sampler.get_prefixes(sampler.end_position if position is None else position)
    return sum(prefix.count_tokens() for prefix in prefixes)
