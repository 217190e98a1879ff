"""Print evaluation metrics as plain lines, which remain in a job's log unlike the progress bar."""

from lightning import Callback, LightningModule, Trainer
from tqdm import tqdm


class ValidationPrinter(Callback):
    """Print the step and the metrics after each validation and test run.

    Attributes:
        last_validation_step: The global step of the most recent validation in this process.
    """

    last_validation_step: int | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.last_validation_step = trainer.global_step
            _print_metrics(trainer, "val")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _print_metrics(trainer, "test")


def _print_metrics(trainer: Trainer, split: str) -> None:
    metrics = trainer.callback_metrics  # read on every rank, because it may run a collective operation
    if trainer.is_global_zero:
        # With ddp_spawn, `global_step` is 0 again after `fit`.
        step = f"step {trainer.global_step}" if trainer.global_step else "final"
        values = (f"{name} {value:.4f}" for name, value in metrics.items() if name.startswith(split))
        tqdm.write("  ".join([step, *values]))
