"""Create a command's DataModule, and protect its input files from being overwritten."""

from collections.abc import Iterator
from pathlib import Path

from hydra.utils import instantiate
from lightning.pytorch.utilities import rank_zero_info
from omegaconf import DictConfig

from lit_seq.core.remote_path import AnyPath
from lit_seq.core.validation import check_local_path
from lit_seq.datamodule import SequenceDataModule


def create_datamodule(config: DictConfig) -> SequenceDataModule:
    """Instantiate ``config.data``, with the demo dataset if ``data.train`` is null.

    Raises:
        FileNotFoundError: A file of any split is missing.
    """
    overrides = {}
    if config.data.train is None:
        rank_zero_info("`data.train` is not set: using Python's language reference.")
        overrides = {
            "train": {"_target_": "lit_seq.cli.demo_dataset.load_python_reference"},
            "val": 0.1 if config.data.val is None else config.data.val,
        }
    data: SequenceDataModule = instantiate(config.data, **overrides)
    list(_iterate_source_files(data))  # report a missing validation file before building the training split
    return data


def check_output_path(path: Path, data: SequenceDataModule, *checkpoint_paths: AnyPath) -> None:
    """Raise `ValueError` if ``path`` is a URL, a directory, a file of ``data`` or a checkpoint."""
    check_local_path("output", path)
    input_paths = [
        *(each for each in checkpoint_paths if isinstance(each, Path)),
        *_iterate_source_files(data),
    ]
    if path.is_dir() or (path.exists() and any(map(path.samefile, input_paths))):
        raise ValueError(f"`output` must be a file other than those of the data or checkpoint, got {path}.")


def _iterate_source_files(data: SequenceDataModule) -> Iterator[Path]:
    for corpora in data.pipeline.sources.values():
        for source in corpora.values():
            yield from source.get_files()
