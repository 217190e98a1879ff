"""A file or a directory in object storage, with the part of `Path`'s interface that lit_seq needs."""

import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Final

from lit_seq.core import urls
from lit_seq.core.atomic_file import open_atomic
from lit_seq.core.filesystems import call_with_retries, iter_backoff_delays

# An object appears only once its upload is complete. A rename would copy it.
_ATOMIC_UPLOAD_PROTOCOLS: Final = ("s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oci", "memory")


@dataclass(frozen=True, order=True, repr=False)
class RemotePath:
    """Any URL that fsspec opens. Each method sends its requests through `call_with_retries`.

    Its string and its errors contain no credentials. It is not path-like, so `Path` cannot misread it.
    """

    url: str

    def __str__(self) -> str:
        return urls.redact_url(self.url)

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(f"{self.url.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        """The last segment."""
        return str(self).rstrip("/").rpartition("/")[2]

    @property
    def is_s3(self) -> bool:
        """Whether s3fs serves it."""
        return self.url.startswith(("s3://", "s3a://"))

    def call[T](self, request: Callable[[Any, str], T]) -> T:
        """Return ``request(filesystem, path)``, and repeat it after a transient error."""

        def send_uncached(filesystem: Any, path: str) -> T:
            filesystem.invalidate_cache(path)  # fsspec caches listings for the lifetime of the process
            return request(filesystem, path)

        return call_with_retries(self.url, send_uncached, iter_backoff_delays())

    def stat(self) -> dict[str, Any]:
        """Return fsspec's description of the file, or ``{}`` if it does not exist."""
        # `filesystem.exists` would report an outage as a missing file, and a run would restart at step 0.
        try:
            return dict(self.call(lambda filesystem, path: filesystem.info(path)))
        except FileNotFoundError:
            return {}

    def exists(self) -> bool:
        return bool(self.stat())

    def is_file(self) -> bool:
        return urls.is_http(self.url) or self.stat().get("type") == "file"

    def is_dir(self) -> bool:
        return not urls.is_http(self.url) and self.stat().get("type") == "directory"

    def list_children(self) -> dict[str, dict[str, Any]]:
        """Return fsspec's description of each child by name. A missing directory has none."""
        try:
            entries = self.call(lambda filesystem, path: filesystem.ls(path, detail=True))
        except FileNotFoundError:
            return {}
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in entries}

    def glob(self, pattern: str) -> list["RemotePath"]:
        """Return the children whose names match ``pattern``."""
        return [self / name for name in self.list_children() if fnmatchcase(name, pattern)]

    def read_bytes(self) -> bytes:
        return bytes(self.call(lambda filesystem, path: filesystem.cat_file(path)))

    def read_range(self, start: int, stop: int | None, verify: Callable[[bytes], None]) -> bytes:
        """Return the bytes from ``start`` to ``stop``, once ``verify`` raises no `CorruptReplyError`."""

        def read(filesystem: Any, path: str) -> bytes:
            verify(data := bytes(filesystem.cat_file(path, start=start, end=stop)))
            return data

        return self.call(read)

    def write_bytes(self, data: bytes) -> None:
        """Replace the file atomically with ``data``."""
        self.write_with(lambda filesystem, path: filesystem.pipe_file(path, data))

    def write_with(self, upload: Callable[[Any, str], object]) -> None:
        """Replace the file atomically with what ``upload(filesystem, path)`` writes."""

        def upload_and_rename(filesystem: Any, path: str) -> None:
            parent, _, name = path.rpartition("/")
            temporary_path = f"{parent}/.{name}.{secrets.token_hex(4)}.partial"
            filesystem.makedirs(parent, exist_ok=True)
            upload(filesystem, temporary_path)
            filesystem.mv(temporary_path, path)

        self.call(upload if self.url.partition(":")[0] in _ATOMIC_UPLOAD_PROTOCOLS else upload_and_rename)

    def unlink(self) -> None:
        self.call(lambda filesystem, path: filesystem.rm_file(path))


type AnyPath = Path | RemotePath


def parse_path(location: "str | os.PathLike[str] | RemotePath") -> AnyPath:
    """Return ``location`` as a `Path` if it is local or starts with ``file://``, and else as a URL."""
    if isinstance(location, RemotePath):
        return location
    text = os.fspath(location).removeprefix("file://")
    return RemotePath(text) if urls.is_url(text) else Path(text)


def check_no_credentials(name: str, location: object) -> None:
    """Raise `ValueError` if the argument ``name`` is a URL with credentials, which libraries would store."""
    if urls.is_url(location) and (redacted := urls.redact_url(str(location))) != location:
        raise ValueError(
            f"`{name}` must be a URL without credentials or a query, because checkpoints and logs store it, "
            f"got one for {redacted}. Set the credentials in the environment, as in AWS_ACCESS_KEY_ID."
        )


def write_atomically(path: AnyPath, data: bytes) -> None:
    """Replace the local or remote file ``path`` with ``data``. A crash leaves the old or the new content."""
    if isinstance(path, RemotePath):
        path.write_bytes(data)
        return
    with open_atomic(path) as file:
        file.write(data)


def get_modification_time(path: AnyPath) -> float:
    """Return when the local or remote file ``path`` was last written, in seconds since the epoch."""
    if isinstance(path, RemotePath):
        return float(path.call(lambda filesystem, name: filesystem.modified(name)).timestamp())
    return path.stat().st_mtime
