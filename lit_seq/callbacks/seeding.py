"""Seed the global generators for the run, and again for each batch."""

from functools import partial
from typing import Any

from lightning import Callback, LightningModule, Trainer

from lit_seq.batch import Batch
from lit_seq.callbacks.distributed import get_data_parallel_rank
from lit_seq.callbacks.protocols import get_batch_metadata
from lit_seq.callbacks.rng import check_seed, get_rng_state, set_rng_state, set_seed
from lit_seq.lightning_patches.fetch_hook import register_transfer_hook
from lit_seq.ops.hashing import hash_to_key


def seed_batch(batch: Batch, seed: int) -> None:
    """Seed the global generators from the position of ``batch``, as `Seeding` does under a Trainer.

    In a loop without one, this makes dropout independent of the rank and of any interruption.

    Args:
        batch: A batch of the DataModule, on its device.
        seed: The seed of the run.
    """
    meta = batch["meta"]
    scope = ("train", meta["epoch"]) if meta["split"] == "train" else ("evaluation", 0)
    set_seed(hash_to_key(seed, *scope, meta["position"]) % 2**32, batch["index"].device)


class Seeding(Callback):
    """Make dropout, and any other use of the global generators, a function of the batch's position.

    A batch then gets the same random numbers on any rank and after any history. A callback cannot seed
    weights that are initialized before ``Trainer.fit``: call `set_seed` first. When the Trainer returns, the
    generators are restored to their previous state.

    Args:
        seed: The default is the DataModule's seed.
        per_batch: If false, each rank is seeded once, differently, when training starts.

    Raises:
        TypeError: ``seed`` is not an integer or None.
        ValueError: ``seed`` is not in ``[0, 2**32)``.
    """

    def __init__(self, seed: int | None = None, per_batch: bool = True) -> None:
        self.seed = None if seed is None else check_seed(seed)
        self.per_batch = per_batch
        self._previous_state: dict[str, Any] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._previous_state = get_rng_state(trainer.strategy.root_device)
        # The same on every rank, so that layers created in `setup` or `configure_model` are equal.
        set_seed(self._derive_seed(trainer, "setup"))
        register_transfer_hook(trainer, partial(self._seed_transfer, trainer))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Otherwise every model created after a run, as in an ensemble, would get the same initial weights.
        if self._previous_state is not None:
            set_rng_state(self._previous_state)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        set_seed(self._derive_seed(trainer, "rank", get_data_parallel_rank(trainer)[0], trainer.global_step))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._seed_batch(trainer, batch, batch_idx, "train", trainer.current_epoch)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._seed_batch(trainer, batch, batch_idx, "evaluation", dataloader_idx)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Every validation ends in the same state, so later hooks would get the same numbers in each epoch.
        if self.per_batch:
            set_seed(
                self._derive_seed(trainer, "validated", trainer.global_step), trainer.strategy.root_device
            )

    def _seed_transfer(self, trainer: Trainer, batch: Any) -> None:
        """Seed the batch transfer hooks, which precede ``on_train_batch_start``."""
        if meta := get_batch_metadata(batch):
            epoch = trainer.current_epoch if trainer.training else 0
            self._seed_batch(trainer, batch, 0, "transfer", meta["split"], epoch)

    def _seed_batch(self, trainer: Trainer, batch: Any, batch_idx: int, *scope: int | str) -> None:
        if self.per_batch:
            meta = get_batch_metadata(batch)
            position = (meta["position"],) if meta else (get_data_parallel_rank(trainer)[0], batch_idx)
            set_seed(self._derive_seed(trainer, *scope, *position), trainer.strategy.root_device)

    def _derive_seed(self, trainer: Trainer, *parts: int | str) -> int:
        seed = self.seed
        if seed is None:
            seed = getattr(getattr(trainer, "datamodule", None), "seed", 0)
        return hash_to_key(seed, *parts) % 2**32
