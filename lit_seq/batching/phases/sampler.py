"""The training sampler of one rank, for a run that may have phases."""

import math
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, cast

import numpy as np

from lit_seq.batching.batch_sampler import BatchSampler
from lit_seq.batching.distributed_sampler import (
    DistributedBatchSampler,
    DistributedConfig,
    PhaseInfo,
    SampledSteps,
    compute_chunk_size,
    sample_steps,
)
from lit_seq.batching.epoch_plan import Batching
from lit_seq.batching.phases.corpora import TrainingCorpora
from lit_seq.batching.phases.phase import Schedule
from lit_seq.batching.phases.settings import PhaseSettings
from lit_seq.batching.phases.started_phase import StartedPhase
from lit_seq.batching.phases.timeline import Cursor, EpochSteps, ScheduledPhase, Timeline
from lit_seq.batching.phases.token_search import OmittedRange
from lit_seq.batching.sharding import EpochSharding

_CURSOR_KEYS = "epoch", "position", "group", "origin", "step", "epoch_step", "skipped_count"


class PhasedBatchSampler(DistributedBatchSampler):
    """A `DistributedBatchSampler` that follows a schedule, and continues a run whose settings have changed.

    While neither applies, `has_schedule` is false and it behaves exactly as its base class. Otherwise its
    state includes the settings and start of every phase so far, and the epochs differ in length.

    Args:
        batch_sampler: The batches of the DataModule's own settings.
        config: The rank whose batches are sampled.
        corpora: The training corpora.
        batching: The DataModule's batching mode.
        schedule: The DataModule's phases and skipped steps.
        saved_phase: The `DataState.first_phase` of a checkpoint whose settings differ. A state without phases
            refers to it, unless it has its own ``saved_phase``.

    Raises:
        ValueError: A phase's settings do not suit the corpora or ``config``.
    """

    def __init__(
        self,
        batch_sampler: BatchSampler,
        config: DistributedConfig,
        corpora: TrainingCorpora,
        batching: Batching,
        schedule: Schedule,
        saved_phase: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(batch_sampler, config)
        self._corpora, self._schedule, self._saved_phase = corpora, schedule, saved_phase
        self._phases = [ScheduledPhase(0, None, cache(partial(corpora.resolve_settings, batching)))]
        weights = None
        for phase in schedule.phases:
            batching, weights = phase.batching or batching, phase.weights or weights
            get_settings = cache(partial(corpora.resolve_settings, batching, weights))
            config.check_gather_size(getattr(get_settings().batching, "batches_per_gather", None) or 1)
            self._phases.append(ScheduledPhase(phase.start_step, phase.start_tokens, get_settings))
        self._timeline_state: Mapping[str, Any] | None = None
        self._batch_limit: int | float = 1.0
        self._is_scheduled = bool(schedule or config.accumulation_schedule or corpora.has_pass_limit)
        self._timeline = self._create_initial_timeline() if self._is_scheduled else None

    def __len__(self) -> int:
        # Lightning reads the length once, before the run's position is known. The fit loop then corrects it.
        return super().__len__() if self.external_range else self.get_batch_count(self.next_start[0])

    @property
    def has_schedule(self) -> bool:
        """Whether the run has phases, skipped steps, an accumulation schedule or `Mixture.max_passes`."""
        return self._timeline is not None

    def set_batch_limit(self, limit: int | float) -> None:
        """Count the steps of a schedule as a Trainer with this ``limit_train_batches`` does."""
        if repr(limit) != repr(self._batch_limit):  # 1 is one batch, and 1.0 is all of them
            self._batch_limit = limit
            vars(self).pop("_initial_timeline", None)
            self._timeline = self._timeline and self._create_timeline(self._timeline.start, self._phases)

    def get_batch_count(self, epoch: int) -> int:
        return self._get_steps(epoch).batch_count if self._timeline else super().get_batch_count(epoch)

    def is_exhausted(self, epoch: int) -> bool:
        return self._timeline is not None and self._get_timeline(epoch).is_exhausted(epoch)

    def count_steps(self, epoch_count: float, max_steps: float = math.inf) -> int:
        """Return the optimizer steps of a schedule after ``epoch_count`` epochs, at most ``max_steps``."""
        timeline = cast(Timeline, self._timeline)
        step_count, epoch = timeline.start.step, timeline.start.epoch
        while epoch < epoch_count and step_count < max_steps and not timeline.is_exhausted(epoch):
            step_count, epoch = timeline.get_end(epoch).step, epoch + 1
        return int(min(step_count, max_steps))

    def find_token_step(
        self, state: Mapping[str, Any], token_count: float, epoch_count: float, max_steps: float
    ) -> int:
        """Return the optimizer steps of a run that ends ``token_count`` tokens after the sampler ``state``.

        It ends earlier if it reaches ``epoch_count`` or ``max_steps``. Any two of the limits may be infinite.
        """
        timeline = self._create_timeline(self._read_cursor(state), self._phases)
        return timeline.find_token_step(token_count, epoch_count, max_steps)

    def locate_step(self, step: int) -> tuple[int, int]:
        """Return the epoch and this rank's first batch index of the optimizer step ``step``.

        Raises:
            ValueError: The sampler has resumed after ``step``, or the run ends before it.
        """
        timeline = self._timeline or self._initial_timeline
        if step < timeline.start.step:
            raise ValueError(
                f"`step` must be at least {timeline.start.step:,} after this resume, got {step:,}."
            )
        epoch = timeline.start.epoch
        while (end := timeline.get_end(epoch)).step <= step:
            if timeline.is_exhausted(epoch):
                raise ValueError(
                    f"`step` must be below {end.step:,}, at which every corpus reaches `Mixture.max_passes`, "
                    f"got {step:,}."
                )
            epoch += 1
        epoch_step = end.epoch_step - (end.step - step)
        return epoch, epoch_step * self.config.for_epoch(epoch).accumulate_grad_batches

    def get_phases(self, stop_step: int) -> list[PhaseInfo]:
        """Return the phases that start before the optimizer step ``stop_step``."""
        timeline = self._timeline or self._initial_timeline
        last = timeline.get_end(self.locate_step(max(stop_step - 1, timeline.start.step))[0]).phase
        return [each.describe() for each in last.history if each.start_step < stop_step]

    def get_state(self, epoch: int, batch_idx: int) -> dict[str, Any]:
        # Users save this mapping, so its keys are part of the stored format.
        totals = self.trained_tokens.totals.get(self._normalize_boundary(epoch, batch_idx))
        tokens = {"tokens": list(totals)} if totals else {}
        if self._timeline is None:
            return super().get_state(epoch, batch_idx) | tokens
        plan = self._get_steps(int(epoch))
        cursor = plan.get_cursor(-(-int(batch_idx) // plan.config.accumulate_grad_batches))
        return {key: getattr(cursor, key) for key in _CURSOR_KEYS} | {
            "phases": [each.to_dict() for each in cursor.phase.history],
            "omitted": list(map(list, cursor.omitted)),
            "scheduled_starts": self._get_scheduled_starts(cursor.scheduled_count),
            **tokens,
        }

    def load_state(self, state: Mapping[str, Any]) -> int:
        """Resume from the result of `get_state`, and return this rank's next batch index.

        If the settings at that step differ from the saved ones, a new phase starts there. With the key
        ``later_phases``, which is the ``phases`` of a later state, the run follows those instead.
        """
        if (
            self._is_scheduled
            or self._saved_phase
            or state.keys() & {"phases", "later_phases", "saved_phase"}
        ):
            # A DataModule and its dataloader load the same state, and planning may take seconds.
            if self._timeline is None or state != self._timeline_state:
                self._timeline, self._timeline_state = self._load_timeline(state), deepcopy(state)
            start = self._timeline.start
            accumulation = self.config.for_epoch(start.epoch).accumulate_grad_batches
            self._next_start = start.epoch, start.epoch_step * accumulation
        else:
            self._timeline = None
            super().load_state(state)
        if "tokens" in state:
            self.trained_tokens.totals = {self._normalize_boundary(*self._next_start): tuple(state["tokens"])}
        return self._next_start[1]

    def _normalize_boundary(self, epoch: int, batch_idx: int) -> tuple[int, int]:
        """Return the key in `TrainedTokens.totals`. The end of an epoch is the start of the next."""
        return (epoch + 1, 0) if 0 < self.get_batch_count(epoch) <= batch_idx else (epoch, batch_idx)

    def _load_timeline(self, state: Mapping[str, Any]) -> Timeline:
        cursor, phases = self._read_cursor(state), self._phases
        if later_phases := state.get("later_phases"):
            recorded = StartedPhase.from_dicts(self._corpora, later_phases).history[cursor.phase.index :]
            phases = [ScheduledPhase(each.start_step, None, _bind_value(each.settings)) for each in recorded]
            cursor = replace(cursor, scheduled_count=0)
        return self._create_timeline(cursor, phases)

    def iterate_steps(self, epoch: int, start: int, stop: int, all_ranks: bool) -> Iterator[SampledSteps]:
        if self._timeline is None:
            yield from super().iterate_steps(epoch, start, stop, all_ranks)
            return
        config, ranges, _, _ = self._get_steps(epoch)
        accumulation, previous_phase = config.accumulate_grad_batches, None
        for _, cursor, batching, sharding, first_step, step_count in ranges:
            low = max(start // accumulation, cursor.epoch_step) * accumulation
            high = min(stop, (cursor.epoch_step + step_count) * accumulation)
            if low >= high:
                continue
            if previous_phase and previous_phase is not cursor.phase:
                previous_phase.release_memory()
            phase = previous_phase = cursor.phase
            phase.check_sources()
            dataset_sizes = phase.count_segments()
            sampler, phase_info = phase.get_sampler(epoch), phase.describe()._replace(batching=batching)
            chunk_size = compute_chunk_size(sampler, config, all_ranks, self.segments_per_chunk)
            for first in range(low, high, chunk_size):
                batch_indices = np.arange(first, min(first + chunk_size, high))
                first_batch_idx = (cursor.epoch_step - first_step) * accumulation
                global_steps = batch_indices // accumulation + (cursor.step - cursor.epoch_step)
                steps = sample_steps(
                    sampler, sharding, config, batch_indices, first_batch_idx, global_steps, all_ranks
                )
                yield steps._replace(
                    positions=steps.positions + phase.get_position_offset(epoch),
                    phase=phase_info,
                    dataset_sizes=dataset_sizes,
                )

    def _get_steps(self, epoch: int) -> EpochSteps:
        return self._get_timeline(epoch).get_epoch(epoch)

    def _get_timeline(self, epoch: int) -> Timeline:
        timeline = cast(Timeline, self._timeline)
        return timeline if epoch >= timeline.start.epoch else self._initial_timeline

    @cached_property
    def _initial_timeline(self) -> Timeline:
        """The timeline of a run that has had the current settings from step 0."""
        return self._create_initial_timeline()

    def _create_initial_timeline(self) -> Timeline:
        first_phase = StartedPhase(self._corpora, self._phases[0].get_settings())
        return self._create_timeline(Cursor(first_phase), self._phases)

    def _create_timeline(self, start: Cursor, phases: list[ScheduledPhase]) -> Timeline:
        return Timeline(start, self.config, phases, self._schedule.count_skipped_steps(), self._batch_limit)

    def _get_scheduled_starts(self, phase_count: int) -> list[list[int | None]]:
        return [[each.start_step, each.start_tokens] for each in self._schedule.phases[:phase_count]]

    def _read_cursor(self, state: Mapping[str, Any]) -> Cursor:
        cursor = self._parse_state(state) if "phases" in state else self._convert_state(state)
        return replace(cursor, recorded_tokens=state["tokens"][1]) if "tokens" in state else cursor

    def _parse_state(self, state: Mapping[str, Any]) -> Cursor:
        starts = state["scheduled_starts"]
        return Cursor(
            StartedPhase.from_dicts(self._corpora, state["phases"]),
            # The timeline would find the count again, but `start_tokens` makes that slow.
            scheduled_count=len(starts) if starts == self._get_scheduled_starts(len(starts)) else 0,
            omitted=tuple(OmittedRange(*each) for each in state["omitted"]),
            **{name: state[name] for name in _CURSOR_KEYS},
        )

    def _convert_state(self, state: Mapping[str, Any]) -> Cursor:
        """Return the cursor for a state of the base class."""
        saved_phase = (state.get("later_phases") or [state.get("saved_phase", self._saved_phase)])[0]
        stored = saved_phase or StartedPhase(self._corpora, self._phases[0].get_settings()).to_dict()
        if "fair_repeats" not in state and stored["settings"]["order"] == "fair" and state["epoch"]:
            stored = {**stored, "settings": stored["settings"] | {"order": "fixed_counts"}}
        epoch, position, group, origin = (state[key] for key in ("epoch", "position", "group", "origin"))
        phase = StartedPhase.from_dicts(self._corpora, [stored])
        if phase.is_exhausted(epoch):
            return Cursor(phase, epoch, step=state.get("step", 0))
        sampler = phase.get_sampler(epoch)
        sharding, steps_per_epoch = (
            EpochSharding(sampler, epoch, group, origin),
            -(-sampler.batch_count // group),
        )
        epoch_step = steps_per_epoch - sharding.step_count + sharding.find_step(position)
        step = state.get("step", epoch * steps_per_epoch + epoch_step)
        return Cursor(phase, epoch, position, group, origin, step, epoch_step)


def _bind_value(settings: PhaseSettings) -> Callable[[], PhaseSettings]:
    return lambda: settings
