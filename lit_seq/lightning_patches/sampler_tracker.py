"""Convert between the position of the fit loop and the state of the training sampler.

Lightning never tells a dataloader where to start, and its counters are valid for one world size only.
"""

from typing import TYPE_CHECKING, Any

from lit_seq.batching.distributed_sampler import create_start_state
from lit_seq.callbacks.distributed import get_data_parallel_rank
from lit_seq.callbacks.protocols import CheckpointableDataModule, ResumableSampler, get_datamodule
from lit_seq.checkpoint.progress import FitInterval
from lit_seq.lightning_patches.epoch_length import set_epoch_length
from lit_seq.lightning_patches.sampler_sync import get_data_epoch

if TYPE_CHECKING:
    from lit_seq.lightning_patches.fit_loop import ResumableFitLoop


class SamplerTracker:
    """Holds the training sampler of a fit loop, from one call of ``fit`` to the next.

    Attributes:
        sampler: That of the current or last call, or None if its dataloader is not the DataModule's.
    """

    def __init__(self, fit_loop: "ResumableFitLoop") -> None:
        self._fit_loop = fit_loop
        self.sampler: ResumableSampler | None = None
        self._positioned_sampler: ResumableSampler | None = None
        self._datamodule: CheckpointableDataModule | None = None
        self._pickled_state: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sampler": None, "_positioned_sampler": None, "_pickled_state": self.get_state()}

    @property
    def is_same_run(self) -> bool:
        """Whether ``fit`` was called again, perhaps in the epoch that the last call ended early."""
        has_position = bool(self.sampler or self._pickled_state)
        return has_position and get_datamodule(self._fit_loop.trainer) is self._datamodule

    @property
    def is_epoch_skipped(self) -> bool:
        """Whether ``skip_steps`` or ``max_passes`` leaves no batch of the current epoch."""
        return bool(self.sampler and not self.sampler.get_batch_count(self._fit_loop.epoch_loop.epoch))

    @property
    def has_accumulation_schedule(self) -> bool:
        """Whether a ``GradientAccumulationScheduler`` sets the accumulation of each epoch."""
        return bool(self.sampler and self.sampler.config.accumulation_schedule)

    def position_sampler(self) -> ResumableSampler | None:
        """Return the training sampler, if it is the DataModule's, at the position where this run starts.

        ``estimated_stepping_batches`` needs that position before the loop runs.
        """
        trainer = self._fit_loop.trainer
        sampler = getattr(trainer.train_dataloader, "rank_sampler", None)
        if not isinstance(sampler, ResumableSampler):
            return None
        if sampler is not self._positioned_sampler:
            sampler.set_batch_limit(trainer.limit_train_batches)
            sampler.load_state(self.get_start_state())
            self._positioned_sampler = sampler
        return sampler

    def forget_position(self) -> None:
        """Make the next `position_sampler` load the start state again."""
        self._positioned_sampler = None

    def begin_run(self, sampler: ResumableSampler | None) -> None:
        """Replace the sampler of the last call of ``fit`` with ``sampler``."""
        self.sampler, self._pickled_state = sampler, None
        self._datamodule = get_datamodule(self._fit_loop.trainer)

    def get_start_state(self) -> dict[str, Any]:
        """Return the sampler state of the checkpoint or of the last call of ``fit``, or a new epoch's."""
        trainer, loop = self._fit_loop.trainer, self._fit_loop.epoch_loop
        if progress := self._fit_loop.loaded_progress:
            state, step, batch_count = progress["sampler_state"], progress["step"], progress["total_batches"]
            epoch = progress["epoch"] + (progress["stage"] == "epoch_schedulers")
        else:
            state = self.get_state() if self.is_same_run else None
            epoch, step, batch_count = trainer.current_epoch, trainer.global_step, loop.total_batch_count
        # Under manual optimization, `global_step` counts the steps of all optimizers.
        step = step if trainer.lightning_module.automatic_optimization else batch_count
        return {"step": step} | (state or create_start_state(get_data_epoch(trainer, epoch)))

    def get_state(self) -> dict[str, Any] | None:
        """Return the sampler state after the last complete optimizer step, if there is a sampler."""
        return self._pickled_state if self.sampler is None else self._compute_state(self.sampler)

    def apply_schedule(self) -> None:
        """Set the length of the current epoch, if a schedule makes the epochs differ in length."""
        if self.sampler and self.sampler.has_schedule:
            set_epoch_length(self._fit_loop.trainer, self.sampler, self._fit_loop.epoch_loop.epoch)

    def create_fit_interval(self, sampler: ResumableSampler) -> FitInterval:
        """Return the record of a call of ``fit`` that starts now with ``sampler``."""
        trainer = self._fit_loop.trainer
        return FitInterval(
            start_step=trainer.global_step,
            sampler_state=self._compute_state(sampler),
            world_size=get_data_parallel_rank(trainer)[1],
            accumulate_grad_batches=trainer.accumulate_grad_batches,
            batches_per_epoch=int(self._fit_loop.max_batches),
            overfit=bool(vars(trainer)["overfit_batches"]),
            accumulation_schedule=list(map(list, sampler.config.accumulation_schedule)),
            limit_train_batches=trainer.limit_train_batches,
        )

    def _compute_state(self, sampler: ResumableSampler) -> dict[str, Any]:
        loop = self._fit_loop.epoch_loop
        # `limit_train_batches` may end an epoch before the sampler does.
        is_limited = loop.batch_count == self._fit_loop.max_batches and not sampler.has_schedule
        is_epoch_end = is_limited or loop.stage == "epoch_schedulers"
        epoch = get_data_epoch(loop.trainer, loop.epoch)
        return sampler.get_state(epoch, sampler.get_batch_count(epoch) if is_epoch_end else loop.batch_count)
