"""A phase with a known start, and its samplers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any, cast

import numpy as np

from lit_seq.batching.batch_sampler import BatchSampler
from lit_seq.batching.buckets import Buckets, BucketShapes
from lit_seq.batching.distributed_sampler import PhaseInfo
from lit_seq.batching.epoch_plan import compute_bucket_shapes
from lit_seq.batching.phases.corpora import TrainingCorpora
from lit_seq.batching.phases.draw_counts import DrawCounts, add_counts
from lit_seq.batching.phases.draw_plan import DrawPlan
from lit_seq.batching.phases.epoch_sampler import EpochSampler
from lit_seq.batching.phases.prefix_draws import count_earlier_draws
from lit_seq.batching.phases.remainder import Remainder, RemainderIndex
from lit_seq.batching.phases.settings import PhaseSettings, decode_groups, encode_groups
from lit_seq.batching.segments import CorpusIndex, SegmentIndex
from lit_seq.core.hashing import hash_json
from lit_seq.ops.hashing import hash_to_key

_CACHE_VERSION = 4


@dataclass(frozen=True, eq=False)
class StartedPhase:
    """A phase and, through ``previous``, the history of the run. Its samplers are a pure function of that.

    Attributes:
        corpora: The corpora that the run has now.
        settings: The settings of this phase.
        previous: The preceding phase.
        start_step: The first optimizer step.
        epoch: The epoch in which the phase starts.
        position: The position in that epoch's sampler of ``previous`` at which the phase starts.
        stored: The result of `to_dict`, if the phase was read from it.
    """

    corpora: TrainingCorpora = field(repr=False)
    settings: PhaseSettings
    previous: "StartedPhase | None" = field(default=None, repr=False)
    start_step: int = 0
    epoch: int = 0
    position: int = 0
    stored: Mapping[str, Any] | None = field(default=None, repr=False)

    @classmethod
    def from_dicts(cls, corpora: TrainingCorpora, history: Sequence[Mapping[str, Any]]) -> "StartedPhase":
        """Return the last phase of ``history``, which has the result of `to_dict` for each phase."""
        phase = None
        for stored in history:
            start = stored["start_step"], stored["epoch"], stored["position"]
            phase = cls(corpora, PhaseSettings.from_dict(stored["settings"]), phase, *start, stored)
        return cast(StartedPhase, phase)

    def to_dict(self) -> Mapping[str, Any]:
        """Return the settings and the start as JSON values, with the size histogram of each corpus."""
        return self.stored or self._computed_dict

    @cached_property
    def history(self) -> "tuple[StartedPhase, ...]":
        """The phases of the run, up to this one."""
        return (*(self.previous.history if self.previous else ()), self)

    @property
    def index(self) -> int:
        """The number of preceding phases."""
        return len(self.history) - 1

    @cached_property
    def sources(self) -> list[int | None]:
        """The index that each corpus of ``settings`` has in the run now, or None if it was removed."""
        return self.corpora.find_sources(self.settings.corpora)

    def describe(self) -> PhaseInfo:
        """Return what the consumers of this phase's batches need to know."""
        return PhaseInfo(self.index, self.start_step, self.settings.batching)

    def count_segments(self) -> list[int]:
        """Return the segments that each corpus of the run has in this phase, or 0 if it is not sampled."""
        indexes = dict(zip(self.sources, self._indexes, strict=True))
        return [int(index.counts.sum()) if (index := indexes.get(i)) else 0 for i in range(len(self.corpora))]

    def check_sources(self) -> None:
        """Raise `ValueError` if this phase's batches cannot be loaded, because a corpus was removed."""
        if None in self.sources:
            name = self.settings.corpora[self.sources.index(None)].name
            raise ValueError(
                f"`train` must contain the corpus {name!r} as it was at step {self.start_step:,}, to load "
                "the steps of that phase. Use the data, the settings and a checkpoint of that time."
            )

    def get_position_offset(self, epoch: int) -> int:
        """Return the positions of ``epoch`` that earlier phases have used."""
        if self.previous is None or epoch != self.epoch:
            return 0
        return self.previous.get_position_offset(epoch) + self.position

    def get_sampler(self, epoch: int) -> EpochSampler:
        """Return this phase's batches in ``epoch``.

        Raises:
            ValueError: They depend on the values of a corpus that was removed.
        """
        if self._is_ordinary(epoch):
            return EpochSampler([self._complete_sampler], epoch)
        return self._get_rounds(epoch)[0]

    def is_exhausted(self, epoch: int) -> bool:
        """Return whether every corpus has reached its ``max_passes`` before ``epoch``."""
        if not self.settings.has_pass_limit:
            return False
        # The rest of an epoch may be empty for another reason.
        ranges = [each for step in (0, 1) for each in self._plan.get_ranges(epoch - self.epoch + step)]
        return all(start == stop for start, stop in ranges)

    def release_memory(self) -> None:
        """Free what only the loading of this phase needs."""
        for remainder in vars(self).get("_remainders", ()):
            remainder.release_memory()

    @cached_property
    def _computed_dict(self) -> dict[str, Any]:
        return {
            "settings": self.settings.to_dict(),
            "start_step": self.start_step,
            "epoch": self.epoch,
            "position": self.position,
            "continues_pass": self._continues_pass,
            "remainders": [
                [each.pass_count, encode_groups(each.groups), each.epoch_start] for each in self._remainders
            ],
        }

    @property
    def _is_initial(self) -> bool:
        """Whether this phase samples as a run without a schedule does, because no draw precedes it."""
        return self.epoch == 0 and not self._continues_pass and not self.settings.has_pass_limit

    def _is_ordinary(self, epoch: int) -> bool:
        """Return whether ``epoch`` has the batches that a run without a schedule has with these settings."""
        return self._is_initial or self._plan.has_complete_passes(epoch - self.epoch)

    @cached_property
    def _continues_pass(self) -> bool:
        """Whether the first epoch is not a complete one, because a pass had begun before this phase."""
        if self.stored:
            return bool(self.stored["continues_pass"])
        return bool(self.get_position_offset(self.epoch)) or any(
            len(each.pass_sizes) > 1 for each in self._remainders
        )

    @cached_property
    def _indexes(self) -> list[CorpusIndex | None]:
        batching = self.settings.batching
        if None in self.sources and isinstance(batching, Buckets) and batching.unique_by:
            name = self.settings.corpora[self.sources.index(None)].name
            raise ValueError(
                f"`train` must still contain the corpus {name!r}, because under `Buckets.unique_by` its "
                "values determined which examples the run has seen. Exclude it with a weight of 0 in a Phase."
            )
        return [
            None
            if source is None
            else self.corpora.get_index(batching, source, corpus.example_count, corpus.min_size)
            for source, corpus in zip(self.sources, self.settings.corpora, strict=True)
        ]

    @cached_property
    def _remainders(self) -> list[Remainder]:
        remainders, count_draws = [], cache(StartedPhase._count_previous_draws)
        for slot, index in enumerate(self._indexes):
            if index is None:
                pass_count, groups, epoch_start = cast(Mapping[str, Any], self.stored)["remainders"][slot]
                remainders.append(Remainder(decode_groups(groups), pass_count, epoch_start))
            elif self.previous is None:
                remainders.append(Remainder.from_arrays(index, Remainder.compute_arrays(index, None)))
            else:
                compute = partial(self._compute_remainder, slot, index, count_draws)
                arrays = index.corpus.get_cached_arrays(f"remainder-{self._cache_key}-{slot}", compute)
                remainders.append(Remainder.from_arrays(index, arrays))
        return remainders

    @cached_property
    def _cache_key(self) -> str:
        history = [[each.settings.to_dict(), each.epoch, each.position] for each in self.history]
        return hash_json([_CACHE_VERSION, self.corpora.seed, self.corpora.fields_key, history])

    def _compute_remainder(
        self, slot: int, index: CorpusIndex, count_draws: "Callable[[StartedPhase], dict[int, DrawCounts]]"
    ) -> dict[str, Any]:
        """Return the arrays of what the last phase that sampled the corpus ``slot`` left of it."""
        source, successor = cast(int, self.sources[slot]), self
        while successor.previous and source not in successor.previous.sources:
            successor = successor.previous
        draws = count_draws(successor).pop(source, None)
        if draws is None or draws.index.corpus.example_count > index.corpus.example_count:
            return Remainder.compute_arrays(index, None)
        if successor.epoch != self.epoch:
            draws = replace(draws, epoch_start=draws.pass_count)
        draws = draws.convert(index, self.settings.corpora[slot].max_passes)
        return Remainder.compute_arrays(index, draws)

    def _count_previous_draws(self) -> dict[int, DrawCounts]:
        """Return the draws of the run before this phase, for each source of the preceding phase."""
        phase, epoch = self.previous, self.epoch
        if phase is None:
            return {}
        if not phase._is_ordinary(epoch):
            return phase._count_round_draws(epoch, self.position)
        if (epoch, self.position) == (0, 0):
            return {}
        return phase._count_ordinary_draws(epoch, self.position)

    def _count_ordinary_draws(self, epoch: int, position: int) -> dict[int, DrawCounts]:
        """Return the draws before ``position`` of an ordinary ``epoch``, for each source."""
        sampler, prefix = self._complete_sampler, next(self.get_sampler(epoch).get_prefixes(position), None)
        counts = prefix.count_draws() if prefix else [np.zeros(n, np.uint8) for n in sampler.dataset_sizes]
        pass_counts, epoch_starts = [0] * len(counts), [0.0] * len(counts)
        if epoch and self._is_initial:
            earlier = count_earlier_draws(sampler, epoch)
            counts = list(map(add_counts, counts, earlier))
            epoch_starts = [int(each.sum()) / len(each) for each in earlier]
        elif not self._is_initial:
            epoch_starts = self._plan.count_passes_before(epoch - self.epoch)
            pass_counts = list(map(int, epoch_starts))
        return {
            source: DrawCounts(index, counts[slot], pass_counts[slot], epoch_starts[slot]).normalize()
            for slot, (source, index) in enumerate(zip(self.sources, self._indexes, strict=True))
            if source is not None and index is not None
        }

    def _count_round_draws(self, epoch: int, position: int) -> dict[int, DrawCounts]:
        """Return the draws before ``position`` of an ``epoch`` that has rounds, for each source."""
        remainders, (sampler, round_slots) = self._remainders, self._get_rounds(epoch)
        member_draws = [
            each.count_member_draws(start, hash_to_key(self._key, slot)).astype(
                np.min_scalar_type(stop // each.pass_sizes[-1] + 2), copy=False
            )
            for slot, (each, (start, stop)) in enumerate(
                zip(remainders, self._plan.get_ranges(epoch - self.epoch), strict=True)
            )
        ]
        for prefix, slots in zip(sampler.get_prefixes(position), round_slots, strict=False):
            for slot, index, draws in zip(
                slots, prefix.sampler.planner.indexes, prefix.count_draws(), strict=True
            ):
                cast(RemainderIndex, index).add_member_draws(draws, member_draws[slot])
        epoch_starts = self._plan.count_passes_before(epoch - self.epoch)
        return {
            source: remainders[slot].add_draws(member_draws[slot], epoch_starts[slot])
            for slot, source in enumerate(self.sources)
            if source is not None
        }

    @cached_property
    def _complete_epoch(self) -> tuple[list[SegmentIndex], list[int]]:
        """The index and the sample count of each corpus in an ordinary epoch."""
        indexes: list[SegmentIndex] = [
            self._create_removed_index(slot) if index is None else index
            for slot, index in enumerate(self._indexes)
        ]
        return indexes, [corpus.sample_count for corpus in self.settings.corpora]

    @cached_property
    def _complete_sampler(self) -> BatchSampler:
        return self._create_sampler(range(len(self.sources)), *self._complete_epoch, None)

    @cached_property
    def _shapes(self) -> BucketShapes | None:
        """The shapes of an ordinary epoch. A compiled model and ``all_gather`` need them in every round."""
        mode, order = self.settings.batching, self.settings.order
        return (
            compute_bucket_shapes(mode, *self._complete_epoch, order) if isinstance(mode, Buckets) else None
        )

    def _create_removed_index(self, slot: int) -> RemainderIndex:
        """Return an index with the sizes of a removed corpus, which cannot return its segments."""
        remainder = self._remainders[slot]
        start, stop = np.append(0, remainder.pass_sizes).cumsum()[-2:].tolist()
        return RemainderIndex(remainder, start, stop, 0, self.settings.corpora[slot].is_banded)

    @cached_property
    def _key(self) -> int:
        # The arguments of `hash_to_key` seed the order, so a change would alter resumed runs.
        return hash_to_key(self.corpora.seed, "phase", self.epoch, self.get_position_offset(self.epoch))

    @cached_property
    def _plan(self) -> DrawPlan:
        return DrawPlan(self.settings, self._remainders, self._continues_pass)

    @cached_property
    def _get_rounds(self) -> Callable[[int], tuple[EpochSampler, list[list[int]]]]:
        return lru_cache(maxsize=2)(self._create_rounds)

    def _create_rounds(self, epoch: int) -> tuple[EpochSampler, list[list[int]]]:
        """Return the sampler of ``epoch``, and the corpora that each of its rounds draws from."""
        key, epoch_index = self._key, epoch - self.epoch
        seed_key = hash_to_key(key, "epoch", epoch_index) if epoch_index else key
        samplers: list[BatchSampler] = []
        round_slots = []
        for ranges in self._plan.plan_rounds(epoch_index, self._measure_batch_size):
            indexes = {
                slot: RemainderIndex(remainder, *ranges[slot], hash_to_key(key, slot), corpus.is_banded)
                for slot, (remainder, corpus) in enumerate(
                    zip(self._remainders, self.settings.corpora, strict=True)
                )
            }
            if slots := [slot for slot, index in indexes.items() if len(index.counts)]:
                sample_counts = [int(indexes[slot].counts.sum()) for slot in slots]
                seed = hash_to_key(seed_key, "round", len(samplers))
                samplers.append(self._create_sampler(slots, [indexes[s] for s in slots], sample_counts, seed))
                round_slots.append(slots)
        return EpochSampler(samplers, 0), round_slots

    def _measure_batch_size(self) -> float:
        """Return the argument of `DrawPlan.plan_rounds`. A short round may not fill a contrastive batch."""
        mode = self.settings.batching
        is_contrastive = isinstance(mode, Buckets) and (mode.unique_by or mode.batches_per_gather)
        if is_contrastive:
            return math.inf
        return self._complete_sampler.segment_count / self._complete_sampler.batch_count

    def _create_sampler(
        self,
        slots: Sequence[int],
        indexes: Sequence[SegmentIndex],
        sample_counts: list[int],
        seed: int | None,
    ) -> BatchSampler:
        settings = self.settings
        corpora = [(self.sources[slot], settings.corpora[slot].example_count) for slot in slots]
        template = self.corpora.get_template(settings.batching)
        shapes = self._shapes and self._shapes._replace(widths=[self._shapes.widths[slot] for slot in slots])
        return template.derive_sampler(corpora, indexes, sample_counts, settings.order, seed, shapes)
