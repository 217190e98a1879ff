"""Map a Trainer's ``global_step`` to a sampler position, across the calls of ``fit`` that make up a run."""

from typing import Any, cast

from lit_seq.batching import DistributedConfig
from lit_seq.batching.phases import PhasedBatchSampler
from lit_seq.checkpoint import FitInterval, FitProgress
from lit_seq.datamodule import SequenceDataModule
from lit_seq.loading import SequenceDataLoader


def seek_to_step(
    data: SequenceDataModule, interval: FitInterval, step: int, rank: int = 0
) -> tuple[SequenceDataLoader, int, int]:
    """Return the dataloader of ``rank`` in ``interval``, and the epoch and first batch index of ``step``."""
    accumulation, batch_count = interval["accumulate_grad_batches"], interval["batches_per_epoch"]
    schedule = tuple((epoch, value) for epoch, value in interval.get("accumulation_schedule", ()))
    config = DistributedConfig(rank, interval["world_size"], accumulation, accumulation_schedule=schedule)
    loader = data.pipeline.create_dataloader("train", None, data.seed, config)
    sampler, state = (
        cast(PhasedBatchSampler, loader.rank_sampler),
        {"step": interval["start_step"]} | interval["sampler_state"],
    )
    sampler.set_batch_limit(interval.get("limit_train_batches", batch_count))
    start = min(sampler.load_state(state), batch_count)
    epoch, elapsed_steps = state["epoch"], step - interval["start_step"]
    if sampler.has_schedule:
        return loader, *sampler.locate_step(state["step"] + elapsed_steps)
    first_epoch_steps = -(-(batch_count - start) // accumulation)
    if elapsed_steps < first_epoch_steps:
        return loader, epoch, start + elapsed_steps * accumulation
    full_epochs, step_in_epoch = divmod(elapsed_steps - first_epoch_steps, -(-batch_count // accumulation))
    return loader, 0 if interval["overfit"] else epoch + 1 + full_epochs, step_in_epoch * accumulation


def create_initial_interval(
    data: SequenceDataModule, world_size: int, accumulation: int, limit: int | float
) -> FitInterval:
    """Return the only interval of a run that never changes its parallel configuration.

    Args:
        data: The run's DataModule.
        world_size: The number of data-parallel ranks.
        accumulation: The Trainer's ``accumulate_grad_batches``.
        limit: The Trainer's ``limit_train_batches``.

    Raises:
        ValueError: ``limit`` leaves no batch.
    """
    loader = data.loader("train", rank=0, ranks=world_size, accumulation=accumulation)
    batch_count = min(limit, len(loader)) if isinstance(limit, int) else int(len(loader) * min(limit, 1))
    if batch_count < 1:
        raise ValueError(f"`limit_train_batches` must keep at least 1 batch, got {limit} of {len(loader):,}.")
    return FitInterval(
        start_step=0,
        sampler_state=loader.rank_sampler.get_state(0, 0),
        world_size=world_size,
        accumulate_grad_batches=accumulation,
        batches_per_epoch=batch_count,
        overfit=False,
        limit_train_batches=limit,
    )


def find_interval(data: SequenceDataModule, progress: FitProgress, step: int) -> FitInterval:
    """Return the interval of ``progress`` that contains ``step``. The last one is extended without end.

    Raises:
        ValueError: ``progress`` does not determine the batches of ``step``.
    """
    intervals, sampler_state = progress["fit_intervals"], progress["sampler_state"]
    if not intervals or sampler_state is None:
        raise ValueError(
            "`checkpoint` must record the sampler's position, got one whose run had not started, or did not "
            "train on the DataModule's dataloader."
        )
    if step < (first_step := intervals[0]["start_step"]):
        raise ValueError(
            f"`step` must be at least {first_step:,} with this checkpoint, got {step:,}. Earlier steps had "
            "other data or settings: replay them with those, and with an earlier checkpoint."
        )
    if phases := sampler_state.get("phases"):  # the schedule and the settings may have changed since
        intervals = [
            each | {"sampler_state": each["sampler_state"] | {"later_phases": phases}} for each in intervals
        ]
    intervals = [*intervals, intervals[-1] | {"start_step": progress["step"], "sampler_state": sampler_state}]
    index = max(index for index, interval in enumerate(intervals) if interval["start_step"] <= step)
    interval, *later = intervals[index:]
    if later and not _is_contiguous(data, interval, later[0]):
        raise ValueError(
            f"The batches of step {step:,} cannot be determined: from step {interval['start_step']:,} to "
            f"{later[0]['start_step']:,}, `global_step` and the sampler did not advance together, as with "
            "several optimizers or a hook that ends an epoch early. Count the steps by their batches, and "
            "replay without the checkpoint."
        )
    return interval


def _is_contiguous(data: SequenceDataModule, interval: FitInterval, successor: FitInterval) -> bool:
    """Return whether ``interval``, advancing once per step, reaches the position of ``successor``."""
    step = successor["start_step"]
    # Normalize both states with the successor's configuration: a limited epoch may be over only for it.
    history = {key: value for key, value in interval["sampler_state"].items() if key == "later_phases"}
    reached = successor | {"sampler_state": _get_sampler_state(data, interval, step) | history}
    expected, actual = (_get_sampler_state(data, each, step) for each in (reached, successor))
    return (expected["epoch"], expected["position"]) == (actual["epoch"], actual["position"])


def _get_sampler_state(data: SequenceDataModule, interval: FitInterval, step: int) -> dict[str, Any]:
    loader, epoch, batch_idx = seek_to_step(data, interval, step)
    return loader.rank_sampler.get_state(epoch, batch_idx)
