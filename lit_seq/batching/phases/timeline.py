"""Map the optimizer steps of a run to positions in the samplers of its phases."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from lit_seq.batching.distributed_sampler import DistributedConfig
from lit_seq.batching.epoch_plan import Batching
from lit_seq.batching.phases.settings import PhaseSettings
from lit_seq.batching.phases.started_phase import StartedPhase
from lit_seq.batching.phases.token_search import OmittedRange, PrefixTokenCounter
from lit_seq.batching.sharding import EpochSharding


class ScheduledPhase(NamedTuple):
    """A phase that has yet to be located in the run. One of its starts is None."""

    start_step: int | None
    start_tokens: int | None
    get_settings: Callable[[], PhaseSettings]


@dataclass(frozen=True)
class Cursor:
    """A step boundary of a run, for any world size.

    Attributes:
        phase: The phase.
        epoch: The zero-based epoch.
        position: The position in the phase's sampler of that epoch.
        group: The batches per step of the sharding that reached ``position``.
        origin: The start position of that sharding.
        step: The optimizer step that runs next.
        epoch_step: The same, counted from the start of the epoch.
        scheduled_count: The index of the scheduled phase that applies.
        skipped_count: The steps of data that have been skipped since the last optimizer step.
        omitted: The positions that were skipped, or were beyond ``limit_train_batches``.
        recorded_tokens: The tokens before the timeline's start, if its sampler state has them.
    """

    phase: StartedPhase
    epoch: int = 0
    position: int = 0
    group: int = 0
    origin: int = 0
    step: int = 0
    epoch_step: int = 0
    scheduled_count: int = 0
    skipped_count: int = 0
    omitted: tuple[OmittedRange, ...] = ()
    recorded_tokens: int | None = None

    def advance(self, sharding: EpochSharding, first_step: int, step_count: int) -> "Cursor":
        """Return the cursor after ``step_count`` steps, if this one is at ``first_step`` of ``sharding``."""
        return replace(
            self,
            position=sharding.get_step_position(first_step + step_count),
            step=self.step + step_count,
            epoch_step=self.epoch_step + step_count,
            skipped_count=0,
        )

    def omit_until(self, position: int) -> "Cursor":
        """Return the cursor at ``position``, without training on the rows before it."""
        omitted = OmittedRange(self.phase.index, self.epoch, self.position, position)
        return replace(self, position=position, omitted=(*self.omitted, omitted))


class StepRange(NamedTuple):
    """Consecutive optimizer steps that read consecutive steps of one sharding."""

    arrival: Cursor
    """The cursor before the phase changes and skips of the first step, which a resumed run may alter."""
    start: Cursor
    batching: Batching
    sharding: EpochSharding
    first_step: int
    """The index of the first step in ``sharding``."""
    step_count: int


class EpochSteps(NamedTuple):
    """The steps of one epoch, from where the timeline starts."""

    config: DistributedConfig
    ranges: list[StepRange]
    end: Cursor
    batch_count: int
    """Per rank, after ``limit_train_batches``."""

    def get_cursor(self, epoch_step: int) -> Cursor:
        """Return the cursor before the step ``epoch_step`` of the epoch."""
        for arrival, start, _, sharding, first_step, step_count in self.ranges:
            if (elapsed := epoch_step - start.epoch_step) < step_count:
                return start.advance(sharding, first_step, elapsed) if elapsed > 0 else arrival
        return self.end


class Timeline:
    """The epochs of a run from ``start`` onwards, if its parallel configuration stays as it is.

    Args:
        start: Where the run starts or resumes.
        config: The parallel configuration.
        phases: The first applies from the start of the run, and each of the others from its own start.
        skipped_counts: The steps of data to skip before each optimizer step.
        batch_limit: The Trainer's ``limit_train_batches``.
    """

    def __init__(
        self,
        start: Cursor,
        config: DistributedConfig,
        phases: Sequence[ScheduledPhase],
        skipped_counts: Mapping[int, int],
        batch_limit: int | float,
    ) -> None:
        self.start, self._config, self._phases = start, config, phases
        self._skipped_counts, self._batch_limit = Counter(skipped_counts), batch_limit
        self._ends: dict[int, Cursor] = {}
        self._get_plan = lru_cache(maxsize=4)(self._plan_limited_epoch)  # a plan references large arrays
        self._started_phases: dict[Any, StartedPhase] = {}
        self._tokens = PrefixTokenCounter()

    def get_epoch(self, epoch: int) -> EpochSteps:
        """Return the plan of ``epoch``, which must not precede ``start``."""
        return self._get_plan(epoch)

    def get_end(self, epoch: int) -> Cursor:
        """Return the end of the plan of ``epoch``."""
        while (next_epoch := self.start.epoch + len(self._ends)) <= epoch:
            self._ends[next_epoch] = self._get_plan(next_epoch).end
        return self._ends[epoch]

    def is_exhausted(self, epoch: int) -> bool:
        """Return whether the run has ended before ``epoch``, because of `Mixture.max_passes`."""
        end = self.get_end(epoch)
        return end.epoch_step == 0 and end.phase.is_exhausted(epoch)

    def find_token_step(self, token_count: float, epoch_count: float, max_steps: float) -> int:
        """Return the step before which ``token_count`` tokens follow ``start``, or the first other limit."""
        step, epoch = self.start.step, self.start.epoch
        while token_count > 0 and epoch < epoch_count and step < max_steps and not self.is_exhausted(epoch):
            for _, start, _, sharding, first_step, step_count in self.get_epoch(epoch).ranges:
                if token_count <= 0:
                    break
                range_tokens = 0
                if token_count < math.inf:
                    range_tokens = self._tokens.count_range(start.phase, sharding, first_step, step_count)
                if range_tokens >= token_count:
                    step_count = self._tokens.count_steps(
                        start.phase, sharding, first_step, step_count, int(token_count)
                    )
                step, token_count = start.step + step_count, token_count - range_tokens
            epoch += 1
        return int(min(step, max_steps))

    def _plan_limited_epoch(self, epoch: int) -> EpochSteps:
        cursor, limit = self.start, self._batch_limit
        if epoch > cursor.epoch:
            cursor = replace(self.get_end(epoch - 1), epoch=epoch, position=0, origin=0, epoch_step=0)
        if isinstance(limit, int):
            return self._plan_epoch(cursor, limit)
        plan = self._plan_epoch(cursor, None)
        return plan if limit >= 1 else self._plan_epoch(cursor, max(int(plan.batch_count * limit), 1))

    def _plan_epoch(self, cursor: Cursor, max_batches: int | None) -> EpochSteps:
        config, ranges, arrival = self._config.for_epoch(cursor.epoch), [], cursor
        accumulation, batches_per_step = config.accumulate_grad_batches, config.batches_per_step
        max_steps = None if max_batches is None else -(-max_batches // accumulation)
        if cursor.phase.is_exhausted(cursor.epoch):  # other settings may have data left
            cursor = self._start_due_phases(cursor)
        while cursor.position < (sampler := cursor.phase.get_sampler(cursor.epoch)).end_position:
            if max_steps is not None and cursor.epoch_step >= max_steps:
                cursor = cursor.omit_until(sampler.end_position)
                break
            phase, cursor = cursor.phase, self._start_due_phases(cursor)
            if cursor.phase is not phase:
                continue
            if cursor.group != batches_per_step:
                cursor = replace(cursor, group=batches_per_step, origin=cursor.position)
            sharding = EpochSharding(sampler, cursor.epoch, batches_per_step, cursor.origin)
            first_step = sharding.find_step(cursor.position)
            step_count = sharding.step_count - first_step
            if (skip_count := min(self._skipped_counts[cursor.step] - cursor.skipped_count, step_count)) > 0:
                cursor = cursor.omit_until(sharding.get_step_position(first_step + skip_count))
                cursor = replace(cursor, skipped_count=cursor.skipped_count + skip_count)
                continue
            if max_steps is not None:
                step_count = min(step_count, max_steps - cursor.epoch_step)
            step_count = self._count_steps_to_event(cursor, sharding, first_step, step_count)
            batching = self._phases[cursor.scheduled_count].get_settings().batching
            ranges.append(StepRange(arrival, cursor, batching, sharding, first_step, step_count))
            arrival = cursor = cursor.advance(sharding, first_step, step_count)
        batch_count = cursor.epoch_step * accumulation
        return EpochSteps(config, ranges, cursor, min(batch_count, max_batches or batch_count))

    def _start_due_phases(self, cursor: Cursor) -> Cursor:
        count = cursor.scheduled_count
        while count + 1 < len(self._phases) and self._is_due(self._phases[count + 1], cursor):
            count += 1
        cursor, settings = replace(cursor, scheduled_count=count), self._phases[count].get_settings()
        if not cursor.phase.settings.requires_new_phase(settings):
            return cursor
        start = cursor.step, cursor.epoch, cursor.position
        phase = StartedPhase(cursor.phase.corpora, settings, cursor.phase, *start)
        phase = self._started_phases.setdefault((cursor.phase, count, start), phase)
        return replace(cursor, phase=phase, position=0, origin=0)

    def _is_due(self, phase: ScheduledPhase, cursor: Cursor) -> bool:
        if phase.start_tokens is None:
            return cursor.step >= (phase.start_step or 0)
        return self._count_tokens(cursor) >= phase.start_tokens

    def _count_steps_to_event(
        self, cursor: Cursor, sharding: EpochSharding, first_step: int, max_count: int
    ) -> int:
        """Return the steps from ``cursor`` to the next skip or scheduled phase, at most ``max_count``."""
        count = min([max_count, *(step - cursor.step for step in self._skipped_counts if step > cursor.step)])
        for start_step, start_tokens, _ in self._phases[cursor.scheduled_count + 1 :][:1]:
            if start_tokens is None:
                return min(count, (start_step or 0) - cursor.step)
            token_count = start_tokens - self._count_tokens(cursor)
            return self._tokens.count_steps(cursor.phase, sharding, first_step, count, token_count)
        return count

    def _count_tokens(self, cursor: Cursor) -> int:
        start = self.start
        if start.recorded_tokens is None or not any(None in each.sources for each in start.phase.history):
            return self._compute_tokens(cursor)
        # The size histogram of a removed corpus gives only an upper bound on its tokens.
        return start.recorded_tokens + self._compute_tokens(cursor) - self._compute_tokens(start)

    def _compute_tokens(self, cursor: Cursor) -> int:
        return self._tokens.count_trained_tokens(cursor.phase, cursor.epoch, cursor.position, cursor.omitted)
