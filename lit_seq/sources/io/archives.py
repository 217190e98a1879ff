"""Extract zip and tar archives, never outside the output directory."""

import os
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from lit_seq.core.atomic_directory import create_directory_once
from lit_seq.core.hashing import hash_json
from lit_seq.sources.io.compression import check_decompressed_size, open_binary
from lit_seq.sources.io.local_file import LocalFile

SUFFIX_PATTERN = r"\.(?:zip|tgz|tar(?:\.(?:gz|bz2|xz|zst))?)"
MAX_MEMBERS = 2_000_000
_BUFFER_BYTES = 1 << 16


def is_archive(name: str) -> bool:
    """Return whether ``name`` has an archive extension. By content, a torch checkpoint is a zip file too."""
    return re.search(SUFFIX_PATTERN + "$", name, re.IGNORECASE) is not None


def extract(
    path: str | os.PathLike[str], parent: str | os.PathLike[str] | None = None, *, force: bool = False
) -> Path:
    """Extract a zip, tar or compressed file into a new directory, unless that directory exists.

    Args:
        path: The archive. Any other file is returned unchanged.
        parent: The parent of the output directory. Defaults to the archive's directory.
        force: Whether to extract again. The directory is replaced only if that succeeds.

    Returns:
        The archive's top-level entry if there is exactly one, and otherwise the output directory.

    Raises:
        FileNotFoundError: ``path`` does not exist.
        ValueError: The archive is corrupt, has an unsafe member, or exceeds a limit.
    """
    file = LocalFile(Path(path), os.fspath(path))
    if not is_archive(file.path.name) and not file.compression:
        file.path.stat()
        return file.path
    return get_root_entry(extract_once(file, file.path.parent if parent is None else Path(parent), force))


def extract_once(file: LocalFile, parent: Path, force: bool = False) -> Path:
    """Return the directory in ``parent`` with the content of ``file``, and extract it if needed."""
    status = file.path.stat()
    key = hash_json([str(file.path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])[:32]
    output_directory = parent / f"{file.path.name[:60]}-{key}"
    create_directory_once(output_directory, lambda directory: extract_archive(file, directory), force)
    return output_directory


def get_root_entry(directory: Path) -> Path:
    """Return the entry of ``directory`` if there is exactly one, and otherwise ``directory``."""
    entries = list(directory.iterdir())
    return entries[0] if len(entries) == 1 else directory


def extract_archive(file: LocalFile, output_directory: Path) -> None:
    """Write the content of an archive or a compressed ``file`` into the empty ``output_directory``."""
    try:
        if file.path.suffix.lower() == ".zip":
            with zipfile.ZipFile(file.path) as archive:
                archive.extractall(output_directory, _validate_zip_members(archive, file))
        elif is_archive(file.path.name):
            _extract_tar(file, output_directory)
        else:
            with (
                open_binary(file) as stream,
                (output_directory / file.decompressed_name).open("wb") as output,
            ):
                output.writelines(iter(lambda: stream.read(_BUFFER_BYTES), b""))
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, UnicodeError) as error:
        raise file.create_corruption_error(error) from None
    except (RuntimeError, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        raise ValueError(f"{file.name} cannot be extracted ({error}). Extract it manually.") from None


def _validate_zip_members(archive: zipfile.ZipFile, file: LocalFile) -> Iterator[zipfile.ZipInfo]:
    total_size = 0
    for index, member in enumerate(archive.infolist()):
        if member.header_offset < 0:
            raise zipfile.BadZipFile("a member has a negative offset")
        # zipfile decompresses the other methods in memory, without a bound.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise NotImplementedError(f"{member.filename!r} is neither stored nor deflated")
        member.filename = member.filename.replace("\\", "/")
        is_regular = not stat.S_ISLNK(member.external_attr >> 16) and member.filename.strip(".") != ""
        _check_member(file, member.filename, is_regular, index, total_size := total_size + member.file_size)
        yield member


def _extract_tar(file: LocalFile, output_directory: Path) -> None:
    total_size = 0
    with open_binary(file) as stream, tarfile.open(None, "r|", stream, _BUFFER_BYTES) as archive:  # type: ignore[call-overload]
        for index, member in enumerate(archive):
            total_size += member.size
            _check_member(file, member.name, member.isfile() or member.isdir(), index, total_size)
            member.name = member.name.replace("\\", "/")
            archive.extract(member, output_directory, set_attrs=False, filter="data")
        # tarfile treats a missing or corrupt header as the end of the archive, which is two zero blocks.
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end-of-archive marker")
        while stream.read(_BUFFER_BYTES):  # the checksum of a compressed stream is at its end
            pass


def _check_member(file: LocalFile, name: str, is_regular: bool, index: int, total_size: int) -> None:
    # tarfile's data filter accepts internal links, and both libraries silently rewrite absolute paths.
    path = PureWindowsPath(name)  # parses both separators, and drives
    if not is_regular or path.anchor or ".." in path.parts:
        raise ValueError(
            f"{file.name} is not safe to extract: the member {name!r} is a link, a device or a path outside "
            "the output directory. Create the archive from regular files."
        )
    if index >= MAX_MEMBERS:
        raise ValueError(f"{file.name} has more than {MAX_MEMBERS:,} members. Extract it manually.")
    check_decompressed_size(file, total_size)  # neither library reads past a member's declared size
