"""Pair the files that the globs of parallel columns match."""

import operator
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from lit_seq.sources.base import Source
from lit_seq.sources.file_source import FileSource
from lit_seq.sources.io.local_file import LocalFile


def pair_files(source: Source, reference: Source) -> Source:
    """Return ``source`` with each glob's files in the order of the corresponding files of ``reference``.

    Sorting is not enough: ``news.de`` precedes ``news.dev.de``, but ``news.en`` follows ``news.dev.en``.

    Raises:
        ValueError: Only some files correspond by name, and their order contradicts the names.
    """
    if not (isinstance(source, FileSource) and isinstance(reference, FileSource)):
        return source
    groups, reference_groups = source.files_by_location, reference.files_by_location
    if list(map(len, groups)) != list(map(len, reference_groups)):
        return source
    ordered_groups = list(map(_order_files, groups, reference_groups))
    if ordered_groups == groups:
        return source
    return replace(source, path=[file for group in ordered_groups for file in group])


def _order_files(files: list[LocalFile], reference_files: list[LocalFile]) -> list[LocalFile]:
    keys, reference_keys = _compute_keys(files), _compute_keys(reference_files)
    files_by_key = dict(zip(keys, files, strict=True))
    if len(files_by_key) < len(files):
        return files
    if set(keys) == set(reference_keys):
        return [files_by_key[key] for key in reference_keys]
    for key, reference_file, file in zip(reference_keys, reference_files, files, strict=True):
        if files_by_key.get(key, file) != file:
            raise ValueError(
                f"Parallel globs must match corresponding files, but {reference_file.name} would be paired "
                f"with {file.name} instead of {files_by_key[key].name}. Pass a list of files for each column."
            )
    return files


def _compute_keys(files: Sequence[LocalFile]) -> list[tuple[str, ...]]:
    """Return the words of each file's name, without those that all names share."""
    word_counts = [Counter(re.findall(r"[^\W_]+", file.name)) for file in files]
    shared_words = reduce(operator.and_, word_counts)
    return [tuple((counts - shared_words).elements()) for counts in word_counts]
