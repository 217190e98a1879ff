"""Stop a run after a number of tokens."""

from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lit_seq.callbacks.protocols import get_batch_metadata
from lit_seq.callbacks.token_counter import TokenCounter
from lit_seq.core.validation import check_integer
from lit_seq.lightning_patches.patching import find_callbacks, set_max_steps


class TokenBudget(Callback):
    """Stop training after the first optimizer step with which the run has ``max_tokens`` tokens.

    The run ends as it does at ``max_steps``, so it can be resumed with a larger budget. ``max_steps`` and
    ``max_epochs`` still apply if they are set, and ``estimated_stepping_batches`` includes the budget.

    Args:
        max_tokens: The sum of ``meta["tokens"]`` over all ranks, from the start of the run. ``2e9`` is valid.

    Attributes:
        step_count: The steps of the complete run, once ``estimated_stepping_batches`` has been read.

    Raises:
        ValueError: ``max_tokens`` is not a positive whole number.
    """

    def __init__(self, max_tokens: int | float) -> None:
        if isinstance(max_tokens, float) and max_tokens.is_integer():
            max_tokens = int(max_tokens)
        check_integer("max_tokens", max_tokens, 1)
        self.max_tokens = int(max_tokens)
        self.step_count: int | None = None
        self._original_max_steps: int | None = None

    def count_remaining_tokens(self, trainer: Trainer) -> int:
        """Return the tokens that are left of the budget, which are negative if the last step exceeded it.

        Raises:
            ValueError: ``trainer`` does not count tokens.
        """
        for counter in find_callbacks(trainer, TokenCounter):
            return self.max_tokens - counter.count_tokens(trainer)
        raise ValueError(
            "`TokenBudget` needs a `TokenCounter`, and the Trainer has none. Pass the SequenceDataModule as "
            "`datamodule=` with its `tokens` callback enabled, or add `TokenCounter()` to the callbacks."
        )

    def extrapolate_step_count(self, trainer: Trainer) -> int:
        """Return `step_count` if it is known, and else an estimate from the mean size of the steps so far."""
        step, remaining = trainer.global_step, self.count_remaining_tokens(trainer)
        if self.step_count is not None or remaining == self.max_tokens:
            return self.step_count or step + 1
        return step - (-max(remaining, 0) * step // (self.max_tokens - remaining))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.step_count = None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.step_count = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_if_exhausted(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if "step_tokens" not in (get_batch_metadata(batch) or ()):
            raise ValueError(
                "`TokenBudget` needs the training batches of a SequenceDataModule, got a batch without "
                '`meta["step_tokens"]`. Set `max_steps` instead.'
            )
        self._stop_if_exhausted(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._restore_max_steps(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._restore_max_steps(trainer)

    def _stop_if_exhausted(self, trainer: Trainer) -> None:
        if self._original_max_steps is None and self.count_remaining_tokens(trainer) <= 0:
            rank_zero_info(f"The run has reached its budget of {self.max_tokens:,} tokens.")
            # `should_stop` would add a validation and an epoch end, and would persist in the checkpoint.
            self._original_max_steps = trainer.max_steps
            set_max_steps(trainer, trainer.global_step)

    def _restore_max_steps(self, trainer: Trainer) -> None:
        if self._original_max_steps is not None:
            set_max_steps(trainer, self._original_max_steps)
            self._original_max_steps = None
