"""The identity of a source and of its parts, by content."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Self

from lit_seq.core.hashing import hash_json
from lit_seq.fields import Field
from lit_seq.preprocessing.class_labels import ClassNames, read_class_names
from lit_seq.preprocessing.file_hashes import FileState
from lit_seq.preprocessing.referenced_files import find_referenced_files
from lit_seq.sources import Source


class SourceSnapshot:
    """A ``source`` with the state of its files, and of those that its records name for ``fields``.

    Attributes:
        files: The result of ``hash_files``.
        content_hash: A hash of the source's bytes and settings, which does not depend on its location.
    """

    def __init__(
        self,
        source: Source,
        fields: Mapping[str, Field],
        hash_files: Callable[[Sequence[Path]], list[FileState]],
    ) -> None:
        self.source, self._fields = source, fields
        self.files = hash_files([*source.get_files(), *find_referenced_files(source, fields)])
        self.content_hash = hash_content(source, self.files)

    @cached_property
    def class_names(self) -> ClassNames:
        """The names that the source's schemas declare for the fields."""
        return read_class_names(self.source, self._fields)

    def with_source(self, source: Source) -> Self:
        """Return the snapshot of a ``source`` with the same files, such as another held-out split."""
        snapshot = copy(self)
        snapshot.source, snapshot.content_hash = source, hash_content(source, self.files)
        return snapshot

    def hash_inputs(self) -> list[str]:
        """Return the content hash of each input: a file, a set of parallel files, or other data."""
        parts = (partition.source for partition in self.source.split_into_partitions(by_file=True))
        return [hash_content(part, self.select_files(part)) for part in parts]

    def select_files(self, part: Source) -> list[FileState]:
        """Return the `files` of a ``part`` of the source."""
        paths = [*part.get_files(), *find_referenced_files(part, self._fields)]
        try:
            return [self._files_by_path[path] for path in paths]
        except KeyError as error:
            raise ValueError(
                f"{error.args[0]} appeared during the build. Run again when it is complete."
            ) from None

    def check_unchanged(self) -> None:
        """Raise `ValueError` if a file has been modified since the snapshot."""
        for file in self.files:
            file.check_unchanged()

    @cached_property
    def _files_by_path(self) -> dict[Path, FileState]:
        return {file.path: file for file in self.files}


def hash_content(source: Source, files: Sequence[FileState]) -> str:
    """Return a hash of the settings of ``source`` and the content of its ``files``."""
    return hash_json([source.get_settings(), [file.digest for file in files]])
