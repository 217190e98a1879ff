"""What a checkpoint stores about its data, and how to read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Final, Self

from lit_seq.checkpoint.migrations import VERSION, migrate_state
from lit_seq.checkpoint.progress import FitProgress
from lit_seq.checkpoint.remote_files import download_checkpoint, read_without_tensors
from lit_seq.core.remote_path import RemotePath, parse_path
from lit_seq.core.urls import is_http

CHECKPOINT_KEY: Final = "lit_seq"
_DEEPSPEED_PATTERN: Final = "checkpoint/*mp_rank_00_model_states.pt"
"""The files to which DeepSpeed adds Lightning's keys: one under ZeRO 1 and 2, one per rank under ZeRO 3."""

type Checkpoint = str | PathLike[str] | RemotePath | Mapping[str, Any]
"""The path or URL of a checkpoint file, the directory of a sharded checkpoint, or a loaded checkpoint."""


@dataclass(frozen=True)
class DataState:
    """The data of a run, as plain values that load with ``weights_only=True``.

    Attributes:
        encoders: The result of `FieldEncoders.state`: field settings, vocabularies and tokenizers.
        settings: What a resumed run must share with this one, by the name of the DataModule's argument.
        causal: Whether the objective predicts the next token. None if there is no objective.
        progress: The position of the fit loop. None in a weights-only checkpoint, or without exact resume.
        first_phase: The corpora and sample counts that ``settings`` give, with which a run continues after a
            change. None without a training split, and in a checkpoint of an earlier release.
        file_hashes: The content hash of each file of each training corpus, in the order that the run reads.
            A file to which records were appended during the run may occur again, for those records.
        file_ranges: A `SavedRange` for each of ``file_hashes``.
    """

    encoders: Mapping[str, Any]
    settings: Mapping[str, Any]
    causal: bool | None
    progress: FitProgress | None = None
    first_phase: Mapping[str, Any] | None = None
    file_hashes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    file_ranges: Mapping[str, Sequence[Sequence[Any]]] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Read the result of `to_dict`, of this release or an earlier one.

        Raises:
            ValueError: A later release wrote ``stored``.
        """
        state = migrate_state(stored)
        return cls(
            state["fields"],
            state["settings"],
            state["causal"],
            state.get("progress"),
            state.get("first_phase"),
            state.get("file_hashes", {}),
            state.get("file_ranges", {}),
        )

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Read the state in ``checkpoint``. No code from the file runs, and no weights are read.

        Raises:
            ValueError: The checkpoint is corrupt, or was not saved with a `SequenceDataModule`.
        """
        loaded = load_checkpoint(checkpoint, tensors=False)
        if CHECKPOINT_KEY not in loaded:
            raise ValueError(
                f"The checkpoint contains no vocabularies: its keys are {list(loaded)}. Use one that was "
                "saved by a Trainer with a SequenceDataModule."
            )
        return cls.from_dict(loaded[CHECKPOINT_KEY])

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, in the current format version."""
        stored = {
            "version": VERSION,
            "fields": self.encoders,
            "settings": self.settings,
            "causal": self.causal,
            "first_phase": self.first_phase,
            "file_hashes": self.file_hashes,
            "file_ranges": self.file_ranges,
        }
        return stored if self.progress is None else stored | {"progress": self.progress}


def load_checkpoint(checkpoint: Checkpoint, *, tensors: bool = True) -> Mapping[str, Any]:
    """Load ``checkpoint`` with its tensors memory-mapped. No code from the file runs.

    Args:
        checkpoint: A checkpoint, its path or its URL.
        tensors: Whether the values of its tensors are needed. If not, they may be on the meta device.

    Raises:
        OSError: The URL cannot be fetched, or its content is corrupt.
        ValueError: The file is corrupt, or is not a checkpoint.
    """
    if isinstance(checkpoint, Mapping):
        return checkpoint
    path = parse_path(checkpoint)
    try:
        if isinstance(path, RemotePath):
            return _load_url(path, tensors)
        if not path.is_dir():
            return _load_file(path)
        if deepspeed_path := min(path.glob(_DEEPSPEED_PATTERN), default=None):
            return _load_deepspeed_file(deepspeed_path)
        return _load_file(path / "meta.pt")  # a sharded checkpoint stores everything but its tensors there
    except (RuntimeError, UnpicklingError) as error:
        raise ValueError(
            f"{path} is corrupt, or is not a checkpoint that loads with `weights_only=True`. Name another "
            "one, or remove it."
        ) from error


def _load_file(path: Path) -> dict[str, Any]:
    import torch

    return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))


def _load_url(url: RemotePath, tensors: bool) -> dict[str, Any]:
    import torch

    if not tensors and not is_http(url.url):  # an HTTP server may not support ranges
        return dict(torch.load(read_without_tensors(url), map_location="meta", weights_only=True))
    with download_checkpoint(url) as path:
        return _load_file(path)


class _Placeholder:
    """Replaces an object of DeepSpeed, such as its loss scaler, so that loading it runs no code."""

    def __init__(self, *_: object) -> None:
        pass


def _load_deepspeed_file(path: Path) -> dict[str, Any]:
    import torch

    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals(
        [(_Placeholder, name) for name in names if name.startswith("deepspeed.")]
    ):
        return _load_file(path)
