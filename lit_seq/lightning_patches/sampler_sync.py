"""Tell the training sampler at which epoch and batch the Trainer is, which Lightning never does."""

from functools import partial

from lightning import Trainer

from lit_seq.batching import DistributedBatchSampler, IterationRange
from lit_seq.callbacks.distributed import sum_over_data_parallel_ranks
from lit_seq.lightning_patches.fetch_hook import get_fetch_observer


def sync_sampler_with_trainer(trainer: Trainer, sampler: DistributedBatchSampler) -> None:
    """Make each iteration of ``sampler`` start at the current epoch and batch of ``trainer``.

    Raises:
        ValueError: ``sampler`` has a schedule that the Trainer's settings cannot follow.
    """
    get_fetch_observer(trainer)
    if sampler.has_schedule and not hasattr(trainer.fit_loop, "sampler_tracker"):
        raise ValueError(
            "`callbacks` must keep `resume` enabled in a run with `phases`, `skip_steps`, `max_passes` or "
            "a GradientAccumulationScheduler, got False. Lightning's own loop needs epochs of one length."
        )
    if sampler.has_schedule and vars(trainer)["overfit_batches"]:
        raise ValueError(
            "`overfit_batches` must be 0 in a run with `phases`, `skip_steps`, `max_passes` or a "
            f"GradientAccumulationScheduler, got {vars(trainer)['overfit_batches']}. It repeats one epoch."
        )
    sampler.external_range = partial(_get_iteration_range, trainer, sampler)


def _get_iteration_range(trainer: Trainer, sampler: DistributedBatchSampler) -> IterationRange:
    epoch, fetcher = get_data_epoch(trainer, trainer.current_epoch), trainer.fit_loop._data_fetcher
    batch_count = sampler.get_batch_count(epoch)
    if fetcher is None or not get_fetch_observer(trainer).is_fetching:
        return IterationRange(epoch, 0, batch_count)  # user code is iterating, perhaps on one rank only
    all_reduce = partial(sum_over_data_parallel_ranks, trainer) if trainer.world_size > 1 else None
    return IterationRange(
        epoch, fetcher.fetched, int(min(trainer.num_training_batches, batch_count)), all_reduce
    )


def get_data_epoch(trainer: Trainer, epoch: int) -> int:
    """Return the epoch to sample: ``overfit_batches`` repeats the batches of epoch 0."""
    return 0 if vars(trainer)["overfit_batches"] else epoch
