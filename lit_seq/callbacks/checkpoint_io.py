"""Write checkpoints atomically, and verify those that are read from a URL."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from lit_seq.checkpoint.remote_files import download_checkpoint
from lit_seq.core.atomic_file import open_atomic
from lit_seq.core.remote_path import RemotePath, parse_path


class AtomicCheckpointIO(TorchCheckpointIO):
    """A checkpoint writer that keeps the previous file intact if the process is killed or the disk is full.

    Lightning's writer uses the system's temporary directory. If that is on another file system, as on most
    clusters, it overwrites the previous checkpoint in place. For a URL, transient errors are retried, and a
    corrupt reply is never loaded.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any | None = None
    ) -> None:
        """Write ``checkpoint`` to ``path``. With ``storage_options``, delegate to Lightning."""
        if storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
        elif isinstance(target := parse_path(path), RemotePath):
            torch.save(checkpoint, buffer := io.BytesIO())
            target.write_bytes(buffer.getvalue())
        else:
            with open_atomic(target.expanduser()) as file:
                torch.save(checkpoint, file)

    def load_checkpoint(self, path: str | Path, *arguments: Any, **options: Any) -> dict[str, Any]:
        """Load the checkpoint at the path or URL ``path``. The other arguments are Lightning's."""
        if not isinstance(source := parse_path(path), RemotePath):
            return super().load_checkpoint(path, *arguments, **options)
        with download_checkpoint(source) as local_path:
            return super().load_checkpoint(local_path, *arguments, **options)
