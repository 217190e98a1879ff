"""One rank's view of a split: which batches it loads, and its position in the run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from lit_seq.batching.batch_sampler import BatchSampler, SegmentTable
from lit_seq.batching.epoch_plan import Batching
from lit_seq.batching.sharding import EpochSharding, ShardableSampler
from lit_seq.batching.trained_tokens import TrainedTokens
from lit_seq.core.types import Ints
from lit_seq.core.validation import check_integer

# Sampling is vectorized over about this many segments.
_SEGMENTS_PER_CHUNK = 2**14


@dataclass(frozen=True)
class DistributedConfig:
    """The position of a process among the data-parallel ranks.

    Attributes:
        rank: The data-parallel rank, from 0.
        world_size: The number of data-parallel ranks.
        accumulate_grad_batches: The batches that each rank contributes to an optimizer step.
        is_assumed: Whether ``world_size`` is 1 only because no other rank had been launched.
        accumulation_schedule: Ascending pairs of an epoch and the accumulation from that epoch onwards.
    """

    rank: int = 0
    world_size: int = 1
    accumulate_grad_batches: int = 1
    is_assumed: bool = False
    accumulation_schedule: tuple[tuple[int, int], ...] = ()

    def __post_init__(self) -> None:
        # The names are those of `SequenceDataModule.loader`.
        check_integer("accumulation", self.accumulate_grad_batches, 1)
        if not 0 <= self.rank < self.world_size:
            raise ValueError(
                f"`rank` must be from 0 to ranks - 1, got {self.rank} with ranks={self.world_size}."
            )

    @classmethod
    def from_process_group(cls) -> Self:
        """Return the config of this process in ``torch.distributed``, or a single rank without a group."""
        import torch.distributed as dist

        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls(is_assumed=True)

    @property
    def batches_per_step(self) -> int:
        """The batches in an optimizer step, over all ranks."""
        return self.world_size * self.accumulate_grad_batches

    def for_epoch(self, epoch: int) -> Self:
        """Return the config with the accumulation that ``accumulation_schedule`` has for ``epoch``."""
        values = [value for start, value in self.accumulation_schedule if start <= epoch]
        return replace(self, accumulate_grad_batches=values[-1]) if values else self

    def check_gather_size(self, batches_per_gather: int) -> None:
        """Raise `ValueError` if the ranks would gather batches that were not planned together."""
        if batches_per_gather > 1 and batches_per_gather % self.world_size:
            raise ValueError(
                f"`Buckets.batches_per_gather` must be a multiple of the world size {self.world_size}, got "
                f"{batches_per_gather}. Set it to the largest world size of the run."
            )


class PhaseInfo(NamedTuple):
    """A phase of a run."""

    number: int
    """The number of preceding phases."""
    start_step: int
    batching: Batching


class IterationRange(NamedTuple):
    """The batches ``start <= batch_idx < stop`` of one rank in ``epoch``."""

    epoch: int
    start: int
    stop: int
    all_reduce: Callable[[Ints], Ints] | None = None
    """Sums an array over the ranks. It is set only if all of them iterate over this range together."""


class SampledSteps(NamedTuple):
    """Consecutive optimizer steps, in which a rank has N batches."""

    first_batch_idx: int
    segments: SegmentTable
    """This rank's N batches."""
    positions: Ints
    """[N]: each batch's position in the epoch, which does not depend on the rank."""
    global_steps: Ints
    """[N]: each batch's optimizer step; 0 outside training."""
    all_segments: SegmentTable | None
    """If requested, the N × world size batches of all ranks, with the rank varying fastest."""
    config: DistributedConfig
    """The parallel configuration of these steps."""
    phase: PhaseInfo | None = None
    """None in a run without a schedule."""
    dataset_sizes: Sequence[int] = ()
    """The segments of each corpus in the batching mode of ``phase``, if there is one."""


class DistributedBatchSampler:
    """Shard the batches of a `BatchSampler` across ranks, and track where the next iteration starts.

    Every rank has the same number of batches in every epoch. A *sampler state* identifies a step boundary
    independently of the world size: `get_state` creates one, and `load_state` resumes from it.

    Attributes:
        batch_sampler: The batches of the split, before sharding.
        config: The rank whose batches are sampled.
        external_range: If set, it chooses the range of each iteration, as a Trainer does.
        segments_per_chunk: About how many segments `iterate_steps` samples at once. It changes no batch.
        trained_tokens: The dataloader records the tokens of each training step in it.

    Raises:
        ValueError: The ranks would gather batches that were not planned together.
    """

    def __init__(self, batch_sampler: BatchSampler, config: DistributedConfig) -> None:
        config.check_gather_size(batch_sampler.layout.batches_per_gather)
        self.batch_sampler, self.config = batch_sampler, config
        self.external_range: Callable[[], IterationRange] | None = None
        self.segments_per_chunk = _SEGMENTS_PER_CHUNK
        self.trained_tokens = TrainedTokens()
        self._next_start = (0, 0)  # the epoch and batch index
        self._resumed_sharding: EpochSharding | None = None

    def __len__(self) -> int:
        step_count = -(-self.batch_sampler.batch_count // self.config.batches_per_step)
        return step_count * self.config.accumulate_grad_batches

    @property
    def has_schedule(self) -> bool:
        """Whether the epochs may differ in length."""
        return False

    def get_batch_count(self, epoch: int) -> int:
        """Return this rank's number of batches in ``epoch``."""
        return DistributedBatchSampler.__len__(self)

    def is_exhausted(self, epoch: int) -> bool:
        """Return whether neither ``epoch`` nor a later one has a batch, because of `Mixture.max_passes`."""
        return False

    @property
    def next_start(self) -> tuple[int, int]:
        """The epoch and batch index at which the next iteration starts, without an `external_range`."""
        return self._next_start

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration over a training split read ``epoch``. A position within it is kept."""
        if self.batch_sampler.training and epoch != self._next_start[0]:
            self._next_start = (epoch, 0)

    def begin_iteration(self) -> IterationRange:
        """Return the range of a new iteration, and advance to the next epoch.

        Raises:
            ValueError: The sampler was created before the ranks were launched.
        """
        if self.config.is_assumed and (world_size := DistributedConfig.from_process_group().world_size) > 1:
            raise ValueError(
                f"This loader was made before the launch, so each of the {world_size} ranks would get every "
                "example. Give the Trainer `datamodule=data`, or ask for the loader once the ranks run."
            )
        iteration = (
            self.external_range() if self.external_range else IterationRange(*self._next_start, len(self))
        )
        if not self.external_range:
            self.set_epoch(iteration.epoch + 1)
        return iteration

    def get_state(self, epoch: int, batch_idx: int) -> dict[str, Any]:
        """Return the sampler state from which training resumes at ``batch_idx``, for any world size.

        Args:
            epoch: The zero-based epoch.
            batch_idx: This rank's index of the first micro-batch of an optimizer step.
        """
        sharding = self._get_sharding(epoch, batch_idx)
        step = -(-(batch_idx - self._count_batches_before(sharding)) // self.config.accumulate_grad_batches)
        # Users save this mapping, so its keys are part of the stored format.
        state = {
            "epoch": sharding.epoch,
            "position": sharding.get_step_position(step),
            "group": sharding.batches_per_step,
            "origin": sharding.start_position,
        }
        return state | {"fair_repeats": 1} if self.batch_sampler.planner.replans_later_epochs else state

    def load_state(self, state: Mapping[str, Any]) -> int:
        """Resume from the result of `get_state`, and return this rank's next batch index.

        With the same number of batches per step, the steps equal those of the uninterrupted run. Otherwise
        the rest of the epoch is sharded again.
        """
        # A run that began before repeats were fair keeps its order.
        self.batch_sampler = self.batch_sampler.with_fair_repeats("fair_repeats" in state)
        epoch, position, batches_per_step = state["epoch"], state["position"], self.config.batches_per_step
        start_position = state["origin"] if state["group"] == batches_per_step else position
        sharding = EpochSharding(self.batch_sampler, epoch, batches_per_step, start_position)
        batch_idx = (
            self._count_batches_before(sharding)
            + sharding.find_step(position) * self.config.accumulate_grad_batches
        )
        self._resumed_sharding, self._next_start = sharding, (epoch, batch_idx)
        return batch_idx

    def iterate_steps(self, epoch: int, start: int, stop: int, all_ranks: bool) -> Iterator[SampledSteps]:
        """Yield the steps with this rank's batches from ``start`` of an epoch that ends at ``stop``.

        With ``all_ranks``, the batches of the other ranks are sampled too.
        """
        sampler, config, sharding = self.batch_sampler, self.config, self._get_sharding(epoch, start)
        accumulation, chunk_size = (
            config.accumulate_grad_batches,
            compute_chunk_size(sampler, config, all_ranks, self.segments_per_chunk),
        )
        for first in range(start - start % accumulation, stop, chunk_size):
            batch_indices = np.arange(first, min(first + chunk_size, stop))
            global_steps = (
                epoch * -(-stop // accumulation) + batch_indices // accumulation
            ) * sampler.training
            first_batch_idx = self._count_batches_before(sharding)
            yield sample_steps(
                sampler, sharding, config, batch_indices, first_batch_idx, global_steps, all_ranks
            )

    def _get_sharding(self, epoch: int, batch_idx: int) -> EpochSharding:
        resumed = self._resumed_sharding
        if resumed and resumed.epoch == epoch and batch_idx >= self._count_batches_before(resumed):
            return resumed
        return EpochSharding(self.batch_sampler, epoch, self.config.batches_per_step)

    def _count_batches_before(self, sharding: EpochSharding) -> int:
        """Return how many of this rank's batches precede a sharding that starts in the middle of an epoch."""
        return len(self) - sharding.step_count * self.config.accumulate_grad_batches


def create_start_state(epoch: int) -> dict[str, int]:
    """Return the sampler state at the start of ``epoch``, for a run without a history."""
    return {"epoch": epoch, "position": 0, "group": 1, "origin": 0, "fair_repeats": 1}


def compute_chunk_size(
    sampler: ShardableSampler, config: DistributedConfig, all_ranks: bool, segment_count: int
) -> int:
    """Return how many of a rank's batches to sample at once: a multiple of a step's."""
    sampled_per_step = config.batches_per_step if all_ranks else config.accumulate_grad_batches
    batch_count = segment_count * sampler.batch_count // sampler.segment_count
    return max(batch_count // sampled_per_step, 1) * config.accumulate_grad_batches


def sample_steps(
    sampler: ShardableSampler,
    sharding: EpochSharding,
    config: DistributedConfig,
    batch_indices: Ints,
    first_batch_idx: int,
    global_steps: Ints,
    all_ranks: bool,
) -> SampledSteps:
    """Sample a rank's consecutive ``batch_indices``, where ``sharding`` starts at its ``first_batch_idx``."""
    rank_zero_indices = (batch_indices - first_batch_idx) * config.world_size
    ranges, all_segments = sharding.get_micro_batches(rank_zero_indices + config.rank), None
    if all_ranks:
        indices = np.arange(rank_zero_indices[0], rank_zero_indices[-1] + config.world_size)
        all_segments = sampler.get_segments(sharding.epoch, sharding.get_micro_batches(indices))
    segments, positions = sampler.get_segments(sharding.epoch, ranges), sharding.get_positions(ranges)
    return SampledSteps(int(batch_indices[0]), segments, positions, global_steps, all_segments, config)
