"""Run steps that take ``dataloader_iter`` on the loops' ordinary path.

For such a step, Lightning skips the transfer hooks, which augment a batch, and gives the batch hooks the
previous batch. It also counts calls instead of batches, so a checkpoint would not know its position.

Here Lightning sees a step that takes a batch. That batch is the first item of the step's iterator, which
fetches and prepares any further ones itself.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, cast

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.call import _call_strategy_hook
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lit_seq.batch import Meta
from lit_seq.callbacks.monitor import DataMonitor
from lit_seq.callbacks.prediction_writer import PredictionWriter
from lit_seq.callbacks.protocols import get_batch_metadata
from lit_seq.callbacks.seeding import Seeding
from lit_seq.callbacks.token_counter import TokenCounter
from lit_seq.lightning_patches.dummy_batch_metrics import DummyBatchMetricFilter
from lit_seq.lightning_patches.epoch_loop import ResumableEpochLoop
from lit_seq.lightning_patches.patching import add_callback, find_callbacks, override_attributes

type _Item = tuple[Any, int, int]
"""A batch, its index and the index of its dataloader."""


def adapt_iterator_steps(trainer: Trainer) -> None:
    """Give every step that takes ``dataloader_iter`` the batches that any other step gets."""
    if _find_iterator_steps(trainer.lightning_module):
        add_callback(trainer, _StepReplacer)


def _find_iterator_steps(model: LightningModule) -> list[str]:
    return [
        name
        for name in ("training_step", "validation_step", "test_step", "predict_step")
        if (step := getattr(model, name, None)) and is_param_in_hook_signature(step, "dataloader_iter", True)
    ]


class _StepReplacer(Callback):
    """Replaces those steps of the model while the Trainer runs."""

    def __init__(self) -> None:
        self._exit_stack = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        steps = {
            name: _AdaptedStep(pl_module, name, getattr(pl_module, name)).run
            for name in _find_iterator_steps(pl_module)
        }
        self._exit_stack.enter_context(override_attributes(pl_module, **steps))

    def teardown(self, *_: Any, **__: Any) -> None:
        self._exit_stack.close()

    on_exception = teardown


class _AdaptedStep:
    """Calls a step with an iterator, and counts the batches that it fetched."""

    def __init__(self, model: LightningModule, name: str, step: Callable[[Any], Any]) -> None:
        self._model, self._name, self._step = model, name, step
        self._step_metadata: list[Meta | None] = []  # of the batches of the current optimizer step

    def run(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """Return the step's output.

        Raises:
            ValueError: The step would drop a batch, or ends an optimizer step where no run can resume.
        """
        if isinstance(batch, Iterator):  # another step delegates to this one
            return self._step(batch)
        trainer = self._model.trainer
        iterator = _BatchIterator(trainer, (batch, batch_idx, dataloader_idx))
        try:
            output = self._step(iterator)
        except StopIteration as error:
            raise ValueError(
                f"`{self._name}` must handle the end of `dataloader_iter`, got StopIteration after "
                f"{len(iterator.metadata)} batches, which would be dropped. Check `dataloader_iter.done`."
            ) from error
        if not iterator.metadata:
            raise ValueError(f"`{self._name}` must fetch a batch from `dataloader_iter`, got none.")
        if trainer.training:
            self._count_batches(trainer, iterator.metadata, batch_idx % trainer.accumulate_grad_batches)
        return output

    def _count_batches(self, trainer: Trainer, metadata: list[Meta | None], call_index: int) -> None:
        loop, accumulation = trainer.fit_loop.epoch_loop, trainer.accumulate_grad_batches
        self._step_metadata = [*(self._step_metadata if call_index else ()), *metadata]
        if loop._should_accumulate():
            return  # the counter decides which call ends the optimizer step
        fetcher: Any = trainer.fit_loop._data_fetcher
        if len(self._step_metadata) % accumulation and not fetcher.done:
            raise ValueError(
                "An optimizer step must fetch a multiple of `accumulate_grad_batches` batches from "
                f"`dataloader_iter`, which is {accumulation}, got {len(self._step_metadata)}."
            )
        for _ in self._step_metadata[call_index + 1 :]:
            if isinstance(loop, ResumableEpochLoop):
                loop.record_due_validation()
            loop.batch_progress.increment_by(1)
        loop.batch_progress.is_last_batch = fetcher.done
        for counter in find_callbacks(trainer, TokenCounter):
            counter.set_pending_step(trainer, self._step_metadata[::accumulation])


class _BatchIterator(Iterator[_Item]):
    """The ``dataloader_iter`` of one call of a step, with the properties of Lightning's.

    Attributes:
        metadata: That of each batch that it has returned.
    """

    def __init__(self, trainer: Trainer, first_item: _Item) -> None:
        self._trainer, self._item = trainer, first_item
        self._loop = cast(Any, trainer._active_loop)
        self._fetcher: Any = self._loop._data_fetcher
        self.metadata: list[Meta | None] = []

    @property
    def length(self) -> int | None:
        """The batches of the epoch."""
        length: int | None = self._fetcher.length
        return length

    @property
    def fetched(self) -> int:
        """The batches of the epoch that have been returned."""
        return int(self._fetcher.fetched) - (not self.metadata)

    @property
    def done(self) -> bool:
        """Whether no batch is left for this call."""
        trainer, (_, batch_idx, dataloader_idx) = self._trainer, self._item
        if not self.metadata:
            return False
        if self._fetcher.done or (trainer.predicting and find_callbacks(trainer, PredictionWriter)):
            return True  # the writer matches each output with one batch
        if not trainer.training:  # a logged value belongs to one set
            return bool(batch_idx + 1 >= self._loop.max_batches[dataloader_idx])
        # Each later call of this optimizer step needs a batch, or the epoch would end without the update.
        later_call_count = -(self._loop.batch_idx + 1) % trainer.accumulate_grad_batches
        return self.length is not None and self.length - self.fetched <= later_call_count

    def __next__(self) -> _Item:
        if self.done:
            raise StopIteration
        if self.metadata:
            self._item = self._fetch_item()
        elif self._trainer.training:  # the loop's index omits the earlier calls' further batches
            self._item = self._item[0], self._fetcher.fetched - 1, 0
        self.metadata.append(get_batch_metadata(self._item[0]))
        return self._item

    def _fetch_item(self) -> _Item:
        """Do what the loop does before a step, but for the hooks of the user."""
        trainer, model = self._trainer, self._trainer.lightning_module
        batch, (_, previous_idx, dataloader_idx) = next(self._fetcher)[0], self._item
        batch = model._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), dataloader_idx)
        batch = _call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=dataloader_idx)
        if not trainer.predicting and (results := trainer._results) is not None:
            results.batch, results.batch_size = batch, None
        stage = "train" if trainer.training else "predict" if trainer.predicting else "validation"
        for metric_filter in find_callbacks(trainer, DummyBatchMetricFilter):
            metric_filter.on_train_batch_end()
        for callback in vars(trainer)["callbacks"]:
            if isinstance(callback, Seeding | DataMonitor | DummyBatchMetricFilter):
                getattr(callback, f"on_{stage}_batch_start")(trainer, model, batch, previous_idx + 1)
        return batch, previous_idx + 1, dataloader_idx
