"""The interfaces through which callbacks and patches use the DataModule, its sampler and its batches."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
from lightning import Trainer
from numpy.typing import NDArray

from lit_seq.batch import FieldSpec, Meta, TargetCounter
from lit_seq.batching import Batching, DistributedConfig, IterationRange, Mixture
from lit_seq.checkpoint import DataState, ResumeChanges
from lit_seq.core.types import Split
from lit_seq.loading import SequenceDataLoader


class SizedStore(Protocol):
    """A binarized corpus, whose length is its number of examples."""

    @property
    def blanks(self) -> NDArray[np.int64]:
        """The zero-based indices of the empty input records, which are not examples."""

    def __len__(self) -> int: ...


class FittedPipeline(Protocol):
    """What determines the corpora and the targets of a run."""

    @property
    def sources(self) -> Mapping[Split, Mapping[str, object]]:
        """The corpora of each provided split, by name."""

    @property
    def mixture(self) -> Mixture | None:
        """The weights of the training corpora, if there are several."""

    @property
    def encoders(self) -> Mapping[str, FieldSpec]:
        """The fitted fields."""

    @property
    def transforms(self) -> TargetCounter:
        """The transforms, which may include an objective."""


@runtime_checkable
class CheckpointableDataModule(Protocol):
    """A DataModule that stores its data state in checkpoints."""

    @property
    def seed(self) -> int:
        """The seed of the run."""

    @property
    def has_static_shapes(self) -> bool:
        """Whether the batches have only a few shapes."""

    @property
    def pipeline(self) -> FittedPipeline:
        """The fields and the transforms."""

    @property
    def batching(self) -> Batching:
        """The batching mode."""

    def update_batching(self, **settings: Any) -> None:
        """Replace settings of `batching`."""

    def loader(self, split: Split, name: str | None, /, *, accumulation: int) -> SequenceDataLoader:
        """Return this rank's dataloader."""

    def store(self, split: Split, /) -> SizedStore:
        """Return the binarized data of ``split``."""

    def get_data_state(self) -> DataState:
        """Return what a checkpoint stores about the data."""

    def restore_encoders(self, state: DataState) -> None:
        """Use the vocabularies and tokenizers of ``state``."""

    def prepare_stage(self, state: DataState | None) -> ResumeChanges:
        """Build the splits of the Trainer's stage on every rank, given the checkpoint's state, if any."""


@runtime_checkable
class ResumableSampler(Protocol):
    """A training sampler that can start at any batch of any epoch."""

    external_range: Callable[[], IterationRange] | None
    """Returns the range of batches whenever an iteration begins."""

    config: DistributedConfig

    @property
    def next_start(self) -> tuple[int, int]:
        """The epoch and batch index of the loaded state."""

    @property
    def has_schedule(self) -> bool:
        """Whether the epochs may differ in length."""

    def get_batch_count(self, epoch: int) -> int:
        """Return this rank's number of batches in ``epoch``."""

    def is_exhausted(self, epoch: int) -> bool:
        """Return whether neither ``epoch`` nor a later one has a batch."""

    def set_batch_limit(self, limit: int | float) -> None:
        """Apply ``limit_train_batches`` to the epochs of a schedule."""

    def count_steps(self, epoch_count: float, max_steps: float) -> int:
        """Return the optimizer steps of a schedule after ``epoch_count`` epochs, at most ``max_steps``."""

    def find_token_step(
        self, state: Mapping[str, Any], token_count: float, epoch_count: float, max_steps: float
    ) -> int:
        """Return the optimizer steps of a run that ends ``token_count`` tokens after ``state``."""

    def get_state(self, epoch: int, batch_idx: int) -> dict[str, Any]:
        """Return the state from which training resumes at ``batch_idx``, for any world size."""

    def load_state(self, state: Mapping[str, Any]) -> int:
        """Resume from the result of `get_state`, and return this rank's next batch index."""


def get_datamodule(trainer: Trainer) -> CheckpointableDataModule | None:
    """Return the DataModule of ``trainer``, or None if it is not a `CheckpointableDataModule`."""
    data = vars(trainer)["datamodule"]
    return data if isinstance(data, CheckpointableDataModule) else None


def get_batch_metadata(batch: object) -> Meta | None:
    """Return ``batch["meta"]``, or None if the batch is from another library's dataloader."""
    meta = batch.get("meta") if isinstance(batch, dict) else None
    return cast(Meta, meta) if isinstance(meta, dict) and "position" in meta else None
