"""Download a URL into the cache, atomically and with checksum verification."""

import hashlib
import json
import os
import re
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_seq.core import urls
from lit_seq.core.atomic_directory import create_directory_once
from lit_seq.core.atomic_file import write_memo
from lit_seq.core.hashing import hash_json
from lit_seq.sources.io import archives, remote_files
from lit_seq.sources.io.local_file import LocalFile

_METADATA_NAME = "download.json"
_HTML_START = re.compile(
    rb"(\xef\xbb\xbf)?(\s|<\?xml[^>]*>|<!--((?!-->).)*-->)*<(!doctype\s+html|html|head|body|title|meta|script)[\s>]",
    re.IGNORECASE | re.DOTALL,
)


class _CachedCopyIsCurrentError(Exception):
    """Aborts the replacement of a cache entry."""


def download(
    url: str,
    cache_dir: str | os.PathLike[str],
    *,
    sha256: str | None = None,
    unpack: bool = True,
    keep_archive: bool = True,
    force: bool = False,
) -> Path:
    """Download a URL unless the cached copy is current. One process downloads while the others wait.

    Without a checksum, each call asks the server whether the file has changed. If that request fails, the
    cached copy is used with a warning.

    Args:
        url: Any URL that fsspec opens. It may end in ``#sha256=DIGEST``.
        cache_dir: The cache directory. An entry is keyed by the complete URL and the checksum.
        sha256: The expected hex digest of the downloaded file.
        unpack: Whether to extract an archive or a compressed file.
        keep_archive: Whether to keep the downloaded file after extraction.
        force: Whether to download again. The cached copy is replaced only if that succeeds.

    Returns:
        The downloaded file. After extraction, the top-level entry if there is exactly one, and otherwise the
        directory of the entries.

    Raises:
        ImportError: The URL's protocol needs a package that is not installed.
        OSError: The transfer failed. It is a `FileNotFoundError` if the URL does not exist.
        ValueError: The checksum differs, the response is an HTML page, or extraction failed.
    """
    path = download_once(url, Path(cache_dir).expanduser(), sha256, unpack, keep_archive, force)
    return archives.get_root_entry(path) if path.is_dir() else path


def download_once(
    url: str,
    cache_dir: Path,
    sha256: str | None = None,
    unpack: bool = False,
    keep_archive: bool = False,
    force: bool = False,
) -> Path:
    """Return the cached file, or the directory that it was extracted into. Arguments are as in `download`."""
    url, _, url_digest = url.partition("#sha256=")
    sha256 = (sha256 or url_digest).lower()
    if not re.fullmatch("([0-9a-f]{64})?", sha256):
        raise ValueError(f"`sha256` must be 64 hex digits, got {sha256!r}.")
    path = Path("file", urls.get_file_name(url))
    unpack = unpack and (archives.is_archive(path.name) or LocalFile(path, "").compression is not None)
    directory, start_time = cache_dir / "downloads" / hash_json([url, sha256, unpack])[:32], time.time_ns()

    def populate_directory(staging_directory: Path) -> None:
        cached = {} if force else _read_metadata(directory)
        if start_time < cached.get("time", 0) < time.time_ns():  # written while this process waited
            raise _CachedCopyIsCurrentError
        file = LocalFile(staging_directory / path, urls.redact_url(url))
        file.path.parent.mkdir()
        if (version := remote_files.fetch_url(url, file.path, cached.get("version", {}))) is None:
            raise _CachedCopyIsCurrentError
        metadata = {"version": version, "sha256": _verify_download(file, sha256), "time": time.time_ns()}
        if metadata["sha256"] == cached.get("sha256"):  # other processes may be reading the cached copy
            write_memo(directory / _METADATA_NAME, metadata)
            raise _CachedCopyIsCurrentError
        if unpack:
            (staging_directory / "unpacked").mkdir()
            archives.extract_archive(file, staging_directory / "unpacked")
        (staging_directory / _METADATA_NAME).write_text(json.dumps(metadata | {"time": time.time_ns()}))

    is_cached = _adopt_entry(directory, path, is_verified=bool(sha256) or unpack)
    try:
        if force or not (is_cached and sha256):
            create_directory_once(directory, populate_directory, force=True)
    except _CachedCopyIsCurrentError:
        pass
    except (OSError, ValueError, ImportError) as error:
        if force or not is_cached:
            raise
        warnings.warn(f"{error} Using the cached copy, which may be outdated.", stacklevel=2)
    if unpack and not keep_archive and (directory / path).exists():  # the cache may be read-only
        (directory / path).unlink(missing_ok=True)
    return directory / ("unpacked" if unpack else _get_cached_path(directory, path))


def list_urls(url: str, cache_dir: Path) -> list[str]:
    """Return the sorted URLs that ``url`` matches, or its previous matches if the server is unreachable."""
    if not remote_files.is_glob(url):
        return [url]
    memo_path = cache_dir / "downloads" / f"{hash_json(url)[:32]}.json"
    try:
        pattern, matches = remote_files.match_glob(url)
    except OSError as error:
        if isinstance(error, FileNotFoundError) or not memo_path.exists():
            raise
        warnings.warn(f"{error} Using the cached listing, which may be outdated.", stacklevel=2)
        pattern, matches = json.loads(memo_path.read_bytes())
    if not matches:
        raise FileNotFoundError(f"No file matches {urls.redact_url(url)}.")
    write_memo(memo_path, [pattern, matches])
    return [url.removesuffix(pattern) + match for match in matches]


def _read_metadata(directory: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(json.loads((directory / _METADATA_NAME).read_bytes()))
    return {}


def _adopt_entry(directory: Path, path: Path, is_verified: bool) -> bool:
    """Return whether ``directory`` is valid. Release 0.1 shortened file names and cached error pages."""
    if not directory.exists():
        return False
    if (cached_path := _get_cached_path(directory, path)) != path:
        with suppress(OSError):  # the cache may be read-only
            cached_path = (directory / cached_path).rename(directory / path).relative_to(directory)
    if is_verified or _read_metadata(directory):
        return True
    with suppress(FileNotFoundError):  # another process is replacing the entry
        return (directory / cached_path).stat().st_size > 0 and not _is_error_page(directory / cached_path)
    return False


def _get_cached_path(directory: Path, path: Path) -> Path:
    return next((each.relative_to(directory) for each in directory.glob(f"{path.parent}/*")), path)


def _verify_download(file: LocalFile, sha256: str) -> str:
    """Return the SHA-256 of ``file``. Raise `ValueError` if it is not ``sha256``, or for an error page."""
    with file.path.open("rb") as stream:
        actual = hashlib.file_digest(stream, "sha256").hexdigest()
    if sha256 and actual != sha256:
        raise ValueError(
            f"{file.name} must have the SHA-256 {sha256}, got {actual}. Retry, or update the checksum if "
            "the file has changed."
        )
    if not sha256 and _is_error_page(file.path):
        raise ValueError(
            f"{file.name} returned an HTML page, such as a login form. Use the raw file's URL, or append "
            "#sha256=DIGEST if the page is the data."
        )
    return actual


def _is_error_page(path: Path) -> bool:
    with path.open("rb") as stream:
        return path.suffix.lower() not in (".htm", ".html", ".xhtml") and bool(
            _HTML_START.match(stream.read(4096))
        )
