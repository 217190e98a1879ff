"""List and fetch remote files through fsspec. Errors and logs contain no credentials."""

import glob
import gzip
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, cast

from fsspec.asyn import sync

from lit_seq.core import urls
from lit_seq.core.filesystems import call_with_retries, convert_error, get_filesystem
from lit_seq.core.hashing import hash_json
from lit_seq.sources.io.compression import open_binary
from lit_seq.sources.io.local_file import LocalFile

type Version = dict[str, str]
"""The metadata that changes with the content of a remote file. It is empty if the server reports none."""

RETRY_DELAYS_SECONDS = (0.5, 2.0, 4.0)
"""Shorter than those of object storage, because a failed download may fall back to a cached copy."""
_BUFFER_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
# Each file system has its own names for these.
_VERSION_KEY = re.compile(
    r"etag|mtime|last.?modified|modify|modificationtime|updated|created|generation|blob_id|sha", re.IGNORECASE
)

_logger = logging.getLogger(__name__)


def is_glob(url: str) -> bool:
    """Return whether ``url`` has wildcards. HTTP has no listing, so an HTTP URL is never a glob."""
    return not urls.is_http(url) and glob.has_magic(urls.redact_url(url))


def match_glob(url: str) -> tuple[str, list[str]]:
    """Return the end of ``url`` from the first segment with a wildcard, and its sorted matches.

    As for local files, a wildcard matches no hidden name, and an existing file is not expanded.
    """
    with _open_filesystem(url) as (filesystem, path):
        root = re.split(r"[*?[]", path)[0]
        root = root[: root.rfind("/") + 1]
        pattern = path.removeprefix(root)
        entries = filesystem.glob(path, detail=True)
        if filesystem.isfile(path):
            return pattern, [pattern]
    hidden_patterns = [segment for segment in pattern.split("/") if segment.startswith(".")]

    def is_visible(segment: str) -> bool:
        return not segment.startswith(".") or any(fnmatchcase(segment, each) for each in hidden_patterns)

    names = (name.removeprefix(root) for name, entry in entries.items() if entry["type"] != "directory")
    return pattern, sorted(name for name in names if all(map(is_visible, name.split("/"))))


def get_version_hash(url: str) -> str:
    """Return a hash of the names and versions of the files that match ``url``, or "" if one has none."""
    url, _, digest = url.partition("#sha256=")
    if digest:
        return digest
    with _open_filesystem(url) as (filesystem, path):
        # As in `match_glob`, an existing file is not expanded.
        is_pattern = is_glob(url) and not filesystem.isfile(path)
        entries = filesystem.glob(path, detail=True) if is_pattern else {"": filesystem.info(path)}
        if not entries:
            raise FileNotFoundError
    versions = {
        name: _select_version(entry) for name, entry in entries.items() if entry["type"] != "directory"
    }
    return hash_json(versions) if all(versions.values()) else ""


def fetch_url(url: str, output_path: Path, cached_version: Version) -> Version | None:
    """Copy the content of ``url`` to ``output_path``, and return its version.

    Returns None, and transfers nothing, if the version is ``cached_version`` and that is not empty.
    """
    _logger.debug("Requesting %s", urls.redact_url(url))
    if urls.is_http(url):

        def fetch(filesystem: Any, path: str) -> Version | None:
            arguments = filesystem, path, output_path, cached_version
            return cast("Version | None", sync(filesystem.loop, _fetch_http, *arguments))

        return call_with_retries(url, fetch, RETRY_DELAYS_SECONDS, _is_server_error)
    with _open_filesystem(url) as (filesystem, path):
        version = _select_version(filesystem.info(path))
        if version and version == cached_version:
            return None
        filesystem.get_file(path, str(output_path))
        return version


def _is_server_error(error: Exception) -> bool:
    """Return whether a server was reached and failed. An offline machine must not wait for retries."""
    import aiohttp  # slow to import, and only HTTP needs it

    return not isinstance(error, aiohttp.ClientConnectorError) and isinstance(
        error, aiohttp.ClientResponseError | aiohttp.ClientPayloadError | aiohttp.ClientConnectionError
    )


async def _fetch_http(
    filesystem: Any, url: str, output_path: Path, cached_version: Version
) -> Version | None:
    """Send a GET request, because `get_file` hides the status and headers, and signed URLs forbid HEAD."""
    headers = filesystem.kwargs["headers"]
    if "etag" in cached_version:
        headers = headers | {"If-None-Match": cached_version["etag"]}
    compression = LocalFile(output_path, "").compression
    session = await filesystem.set_session()
    async with session.get(
        filesystem.encode_url(url.replace(" ", "%20") if filesystem.encoded else url),
        headers=headers,
        auto_decompress=not compression,
    ) as response:
        if response.status == 404:
            raise FileNotFoundError
        response.raise_for_status()
        version = _select_version({**response.headers, "size": response.content_length})
        if "etag" in cached_version and response.status == 304:
            return None
        if response.status not in (200, 203):
            raise OSError(f"the response has status {response.status}, and not the file")
        if version and version == cached_version:
            return None
        with output_path.open("wb") as output:
            async for data in response.content.iter_chunked(_BUFFER_BYTES):
                output.write(data)
        if compression and "gzip" in response.headers.get("Content-Encoding", "").lower():
            _remove_content_encoding(output_path, compression)
    return version


def _remove_content_encoding(path: Path, compression: str) -> None:
    """Undo ``Content-Encoding: gzip``, unless it only describes the compression of a ``.gz`` file."""
    with gzip.open(path) as stream:
        if compression == "gzip" and stream.read(2) != _GZIP_MAGIC:
            return
    encoded = LocalFile(path.rename(path.with_name(".encoded.gz")), path.name)
    with open_binary(encoded) as decoded, path.open("wb") as output:
        output.writelines(iter(lambda: decoded.read(_BUFFER_BYTES), b""))
    encoded.path.unlink()


def _select_version(metadata: dict[str, Any]) -> Version:
    version = {
        key.lower(): str(value) for key, value in metadata.items() if value and _VERSION_KEY.fullmatch(key)
    }
    return version and version | {"size": str(metadata.get("size"))}


@contextmanager
def _open_filesystem(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the file system and the path in it, and raise errors as `convert_error` returns them."""
    filesystem, path = get_filesystem(url)
    try:
        filesystem.invalidate_cache()  # fsspec caches listings for the lifetime of the process
        yield filesystem, path
    except Exception as error:  # each protocol has its own exception classes
        raise convert_error(error, url) from None
