"""Make ``Tuner.scale_batch_size`` and ``BatchSizeFinder`` tune ``max_tokens``.

Lightning's search sets a ``batch_size`` attribute and runs the first batches of an epoch. Those vary in
shape, so a later one could still run out of memory. This search runs the epoch's largest batches instead.
Lightning still saves and restores the model around it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from typing import Any, Final, cast

import numpy as np
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.tuner import batch_size_scaling
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import _TunerExitException
from lightning.pytorch.utilities.memory import garbage_collection_cuda, is_oom_error

from lit_seq.batch import Batch
from lit_seq.callbacks.protocols import CheckpointableDataModule, get_datamodule
from lit_seq.checkpoint import DataState
from lit_seq.core.types import Split
from lit_seq.lightning_patches.patching import find_callbacks, override_attributes
from lit_seq.loading import SequenceDataLoader

_SPLITS: Final[dict[str | None, Split]] = {"fit": "train", "validate": "val", "test": "test"}
_PRECISION: Final = 0.01
"""The binary search ends when its bounds differ by this fraction."""


def patch_batch_size_finders(trainer: Trainer) -> list[BatchSizeFinder]:
    """Make the finders of ``trainer`` tune the DataModule's batching, and return those that do."""
    data, finders = get_datamodule(trainer), find_callbacks(trainer, BatchSizeFinder)
    for finder in finders if data else ():
        if (name := finder._batch_arg_name) in ("batch_size", "max_tokens") and not hasattr(data, name):
            finder._batch_arg_name = "batching"  # its `setup` requires the attribute to exist
            vars(finder)["scale_batch_size"] = partial(_tune_batching, finder, name == "batch_size")
    return [finder for finder in finders if finder._batch_arg_name == "batching"]


def restore_tuned_limit(data: CheckpointableDataModule, state: DataState) -> None:
    """Use the limit that the search of the checkpoint's run found."""
    name = _get_limit_name(data)
    data.update_batching(**{name: state.settings["batching"].get(name)})


def _get_limit_name(data: CheckpointableDataModule) -> str:
    return "max_rows" if data.batching.max_tokens is None else "max_tokens"


def _tune_batching(
    finder: BatchSizeFinder, counts_rows: bool, trainer: Trainer, model: LightningModule
) -> None:
    """Replace ``finder.scale_batch_size``. If ``counts_rows``, its bounds count rows of maximum width."""
    data = cast(CheckpointableDataModule, get_datamodule(trainer))
    name, is_fitting = _get_limit_name(data), trainer.state.fn == "fit"
    if is_fitting and trainer.global_step:
        raise ValueError(
            f"`{name}` must be tuned before the first step, got a Trainer at step {trainer.global_step}. "
            "Use a new Trainer."
        )
    original = getattr(data.batching, name)
    loaders = [loader for _, each in _list_data_sources(trainer, data) for loader in each]
    if getattr(loaders[0].rank_sampler, "has_schedule", False):
        raise ValueError(
            f"`{name}` must be tuned without `phases` or `skip_steps`, got a DataModule that has them. Tune "
            "each batching mode on a DataModule of its own."
        )
    width = max(int(loader.rank_sampler.batch_sampler.layout.widths.max()) for loader in loaders)
    minimum = width if name == "max_tokens" else 1
    unit = minimum if counts_rows else 1

    def search(_trainer: Trainer, _size: int, _name: str, _trials: int, options: Any, _maximum: int) -> int:
        try:
            run_trial = partial(_run_trial, trainer, data, name, options, finder._steps_per_trial)
            return _search_limit(run_trial, finder, minimum, unit, name)
        finally:
            data.update_batching(**{name: original})  # Lightning now loads the checkpoint that it saved

    with override_attributes(
        batch_size_scaling, _adjust_batch_size=lambda *_, **__: (0, False), _run_power_scaling=search
    ):
        limit = batch_size_scaling._scale_batch_size(trainer, steps_per_trial=finder._steps_per_trial)
    finder.optimal_batch_size = limit
    if limit is not None:  # `fast_dev_run` skips the search
        data.update_batching(**{name: limit})
        batch_size_scaling._reset_dataloaders(trainer)
        if is_fitting:
            trainer.strategy.setup_optimizers(trainer)  # a schedule may depend on the number of steps
        else:
            cast(Any, trainer._active_loop).reset()
    if finder._early_exit:
        raise _TunerExitException


def _search_limit(
    run_trial: Callable[[int], int | None], finder: BatchSizeFinder, minimum: int, unit: int, name: str
) -> int:
    """Return the largest limit that passes ``run_trial``: double it, and then bisect in "binsearch" mode."""
    maximum = max(finder._max_val * unit, minimum)
    limit = min(max(finder._init_val * unit, minimum), maximum)
    passed = failed = batch_count = 0
    for _ in range(finder._max_trials):
        previous_count, count = batch_count, run_trial(limit)
        rank_zero_info(f"{name}={limit} {'ran out of memory' if count is None else 'succeeded'}.")
        if count is None:
            failed = limit
        elif count == previous_count and not failed:
            break  # the corpus or `max_rows` bounds the batches
        else:
            passed, batch_count = limit, count
        if not failed:
            limit = min(2 * limit, maximum)
        elif not passed:
            limit = max(limit // 2, minimum)
        elif finder._mode == "binsearch" and failed - passed > _PRECISION * passed:
            limit = (passed + failed) // 2
        if limit in (passed, failed):
            break
    if not passed:
        raise RuntimeError(
            f"A batch must fit in memory, but `{name}={failed}` does not. Lower the fields' `max_length` or "
            "the batching's `length`, or use a smaller model."
        )
    margin = finder._margin if failed and finder._mode == "binsearch" else 0
    return max(int(passed * (1 - margin)), minimum)


def _run_trial(
    trainer: Trainer,
    data: CheckpointableDataModule,
    name: str,
    options: dict[str, Any],
    step_count: int,
    limit: int,
) -> int | None:
    """Run the largest batches under ``limit``. Return the batches of an epoch, or None if memory ran out."""
    data.update_batching(**{name: limit})
    sources, stage = _list_data_sources(trainer, data), trainer.state.stage
    step_count = max(step_count, _LargestBatches.SHAPE_COUNT)
    modes = {module: module.training for module in trainer.lightning_module.modules()}
    with ExitStack() as stack:
        for loop, loaders in sources:
            count = step_count * trainer.accumulate_grad_batches
            batches = [_LargestBatches(loader, count) for loader in loaders]
            instance = batches if len(batches) > 1 else batches[0]
            stack.enter_context(override_attributes(loop._data_source, instance=instance, name=""))
        settings = {"val_check_interval": 1.0, "check_val_every_n_epoch": 1, "overfit_batches": 0}
        limits = {f"limit_{split}_batches": step_count for split in ("val", "test", "predict")}
        stack.enter_context(override_attributes(trainer, **settings, **limits))
        stack.enter_context(override_attributes(trainer.fit_loop.epoch_loop, max_steps=step_count))
        stack.enter_context(override_attributes(trainer.strategy, lr_scheduler_configs=[]))
        try:
            batch_size_scaling._reset_progress(trainer)
            batch_size_scaling._reset_dataloaders(trainer)
            batch_size_scaling._try_loop_run(trainer, options)
            return sum(len(loader) for loader in sources[0][1])
        except RuntimeError as error:
            if not is_oom_error(error):
                raise
        finally:
            trainer.fit_loop.epoch_loop.val_loop._results.reset()  # memory may have run out there
            trainer.state.stage = stage
            trainer._logger_connector.reset_results()
            trainer._logger_connector.reset_metrics()
            trainer.lightning_module.zero_grad()
            for module, is_training in modes.items():
                module.training = is_training
    garbage_collection_cuda()  # only now has the exception released the activations
    return None


def _list_data_sources(
    trainer: Trainer, data: CheckpointableDataModule
) -> list[tuple[Any, Sequence[SequenceDataLoader]]]:
    """Return each loop that the Trainer's stage runs, with its dataloaders."""
    split = _SPLITS.get(trainer.state.fn, "predict")
    loops: dict[Split, Any] = {split: trainer._active_loop}
    if split == "train" and "val" in data.pipeline.sources:
        loops["val"] = trainer.fit_loop.epoch_loop.val_loop
    names = {split: [None] if split == "train" else data.pipeline.sources[split] for split in loops}
    return [
        (loop, [data.loader(split, name, accumulation=1) for name in names[split]])
        for split, loop in loops.items()
    ]


class _LargestBatches:
    """Repeats the batches of an epoch that have the most tokens, attention scores and rows."""

    SHAPE_COUNT: Final = 3

    def __init__(self, loader: SequenceDataLoader, batch_count: int) -> None:
        row_counts, widths = loader.rank_sampler.batch_sampler.get_shapes(0, np.arange(len(loader)))
        self._indices = [int(np.argmax(row_counts * widths**power)) for power in (1, 2, 0)]
        self._loader, self._batch_count = loader, batch_count

    def __len__(self) -> int:
        return self._batch_count

    def __iter__(self) -> Iterator[Batch]:
        for index in islice(cycle(self._indices), self._batch_count):
            yield from self._loader.batches(0, index, index + 1)
