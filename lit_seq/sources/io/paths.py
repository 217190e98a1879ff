"""Resolve paths, globs, URLs and archive members to local files."""

import glob
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from lit_seq.core import urls
from lit_seq.sources.io import archives, remote_files
from lit_seq.sources.io.downloads import download_once, list_urls
from lit_seq.sources.io.local_file import LocalFile

Location = str | os.PathLike[str]

_ARCHIVE_AND_MEMBERS = re.compile(rf"(.*{archives.SUFFIX_PATTERN}(?:[?#].*)?)::(.+)", re.IGNORECASE)


def resolve_location(location: Location, cache_dir: Location | None) -> list[LocalFile]:
    """Return the files at ``location``, sorted by name. Download and extract into ``cache_dir`` as needed."""
    if isinstance(location, LocalFile):
        return [location]
    container, member_pattern = _split_location(os.fspath(location))
    files = []
    if urls.is_url(container):
        download_dir = _require_cache_dir(cache_dir, urls.redact_url(container))
        for url in list_urls(container, download_dir):
            name, is_archive = urls.redact_url(url), archives.is_archive(urls.get_file_name(url))
            path = download_once(url, download_dir, unpack=is_archive)
            files += (
                _select_members(path, name, member_pattern) if is_archive else [LocalFile(path, name, url)]
            )
        if urls.is_redacted_differently(container):
            for file in files:
                file.applied_fixes.add("credentials in the file name")
        return files
    for path in find_local_files(container):
        file = LocalFile(path, str(path))
        if archives.is_archive(path.name):
            directory = archives.extract_once(file, _require_cache_dir(cache_dir, container) / "unpacked")
            files += _select_members(directory, file.name, member_pattern)
        else:
            files.append(file)
    return files


def get_location_version(location: str) -> str | None:
    """Return a hash that changes with the files at a URL, without downloading them.

    It is empty for local files, and if the server reports no version. It is None if there are no files, or if
    the server is unreachable.
    """
    container = _split_location(location)[0]
    if urls.is_url(container):
        with suppress(OSError):
            return remote_files.get_version_hash(container)
    else:
        with suppress(FileNotFoundError):
            find_local_files(container)
            return ""
    return None


def find_sibling_file(file: LocalFile, name: str, cache_dir: Location | None) -> LocalFile:
    """Return the file ``name`` in the local or remote directory of ``file``, or raise `FileNotFoundError`."""
    if file.url is not None:
        return resolve_location(urls.replace_file_name(file.url, name), cache_dir)[0]
    sibling = LocalFile(file.path.with_name(name), file.name.removesuffix(file.path.name) + name)
    if not sibling.path.exists():
        raise FileNotFoundError(f"{sibling.name} does not exist, and {file.name} requires it.")
    return sibling


def find_local_files(location: str) -> list[Path]:
    """Return the file at ``location`` or, if there is none, the files that it matches as a glob."""
    path = Path(location).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        raise IsADirectoryError(f"{location} is a directory. Pass a glob, such as {path / '*.txt'}.")
    if path.exists():
        raise ValueError(f"{location} is a pipe or a device, which cannot be read twice. Save it to a file.")
    if matches := _match_glob(str(path), Path()):
        return matches
    message = f"No file matches {location}." if glob.has_magic(location) else f"{location} does not exist."
    if suggestions := _match_glob(f"{glob.escape(str(path))}.*", Path()):
        message += f" Did you mean {suggestions[-1]}?"
    elif not path.is_absolute():
        message += f" The working directory is {Path.cwd()}."
        message += " If it is a text, pass Records(texts)." if str(path).isalpha() else ""
    raise FileNotFoundError(message)


def _split_location(location: str) -> tuple[str, str | None]:
    """Return the path or URL in ``location``, and the pattern of archive members that follows it."""
    match = _ARCHIVE_AND_MEMBERS.fullmatch(location)
    container, member_pattern = match.groups() if match else (location, None)
    return container.removeprefix("file://"), member_pattern


def _require_cache_dir(cache_dir: Location | None, name: str) -> Path:
    if cache_dir is None:
        raise ValueError(f"`cache_dir` must be set to download or extract {name}, got None.")
    return Path(cache_dir).expanduser()


def _match_glob(pattern: str, directory: Path) -> list[Path]:
    # Unlike Path.glob, this skips hidden files, as a shell does.
    names = sorted(glob.glob(pattern, root_dir=directory, recursive=True))  # noqa: PTH207
    # Two `**` or a symlinked directory reach a file by several routes. A symlinked file is distinct, because
    # a content-addressed cache links identical shards to one blob.
    resolve_directory = cache(lambda parent: (directory / parent).resolve())
    paths: dict[tuple[Path, str], Path] = {}
    for name in names:
        if not (path := directory / name).is_dir():
            parent, base_name = os.path.split(name)
            paths.setdefault((resolve_directory(parent), base_name), path)
    return list(paths.values())


def _select_members(directory: Path, archive_name: str, pattern: str | None) -> list[LocalFile]:
    members = {path: path.relative_to(directory).as_posix() for path in _match_glob("**", directory)}
    listing = f"{archive_name} contains {len(members)} files, {list(members.values())[:20]}"
    if pattern is None and len(members) != 1:  # a README or a test set must not become training data
        raise ValueError(f"{listing}. Select them with a name or a glob, as in {archive_name}::train/*.txt.")
    pattern = pattern or "**"
    paths = [directory / pattern] if directory / pattern in members else _match_glob(pattern, directory)
    if files := [LocalFile(path, f"{archive_name}::{members[path]}") for path in paths if path in members]:
        return files
    raise FileNotFoundError(f"{listing}, and none matches {pattern!r}.")
