"""Fetch a checkpoint from a URL, and verify the CRC-32 of its records, which torch does not."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

from lit_seq.core.filesystems import CorruptReplyError
from lit_seq.core.remote_path import RemotePath

_BLOCK_BYTES: Final = 1 << 20


@contextmanager
def download_checkpoint(url: RemotePath) -> Iterator[Path]:
    """Yield a verified temporary copy of the checkpoint at ``url``."""
    with TemporaryDirectory(prefix="lit_seq-") as directory:
        local_path = Path(directory, "checkpoint.ckpt")

        def download(filesystem: Any, path: str) -> None:
            filesystem.get_file(path, str(local_path))
            with _open_archive(local_path) as archive:
                if name := archive.testzip():
                    raise zipfile.BadZipFile(f"{name} does not match its checksum")

        url.call(download)
        yield local_path


def read_without_tensors(url: RemotePath) -> io.BytesIO:
    """Return the checkpoint at ``url`` with empty tensor records, which torch loads to the meta device."""

    def copy_records(filesystem: Any, path: str) -> io.BytesIO:
        copy = io.BytesIO()
        with (
            filesystem.open(path, block_size=_BLOCK_BYTES) as file,
            _open_archive(file) as source,
            zipfile.ZipFile(copy, "w") as target,
        ):
            for name in source.namelist():
                target.writestr(name, b"" if name.split("/")[1:-1] == ["data"] else source.read(name))
        copy.seek(0)
        return copy

    return url.call(copy_records)


@contextmanager
def _open_archive(file: Any) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except (zipfile.BadZipFile, EOFError) as error:
        raise CorruptReplyError(str(error)) from None
