"""Suppress Lightning's warnings about ``val_dataloader`` when there is no validation split.

Lightning tests whether the DataModule defines the method, and takes its ``[]`` for one empty dataloader.
Setting the method to None would break its callers, and a warnings filter would also hide correct warnings.
"""

from lightning import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils._pytree import tree_flatten


def suppress_val_loader_warning(trainer: Trainer) -> None:
    """Detach the DataModule from the validation loop of ``fit``, and give that no dataloader."""
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    if is_overridden("validation_step", trainer.lightning_module):
        source.instance = no_loaders = CombinedLoader([], "sequential")
        no_loaders._flattened, no_loaders._spec = tree_flatten([])
    else:
        source.instance = trainer.lightning_module
