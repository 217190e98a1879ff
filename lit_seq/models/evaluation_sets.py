"""The names under which the models log the metrics of each evaluation set."""

from lightning import Trainer


def get_metric_prefixes(trainer: Trainer) -> list[str]:
    """Return ``["val"]`` or ``["test"]``, or a prefix such as ``"val/NAME"`` for each of several sets."""
    split, loaders = (
        ("test", trainer.test_dataloaders) if trainer.testing else ("val", trainer.val_dataloaders)
    )
    return [f"{split}/{name}" for name in loaders] if isinstance(loaders, dict) else [split]
