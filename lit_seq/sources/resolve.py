"""Convert the value of a split argument to a source."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from pathlib import Path
from typing import Any

from lit_seq.core.config import to_container
from lit_seq.sources.base import Source
from lit_seq.sources.combined import ConcatSource, ZipSource
from lit_seq.sources.formats.by_extension import Files
from lit_seq.sources.in_memory import Reader, Records, is_from_package
from lit_seq.sources.io.paths import Location

_PATH_SUFFIX = re.compile(r"(\.\w+|\*|/\S+)$")
_UNSPACED_TEXT = re.compile(
    r"""(?!.*\.[A-Za-z]\w{0,9}$) (  # no extension
        [^/*]* [\u0e00-\u109f\u1780-\u17ff\u3000-\u9fff\uff00-\uffef] [^/*]*  # a script without spaces
        | [A-Z][A-Z-]+ | [A-Z-]{10,}\* | [ACGTUNacgtun]{4,}  # residues, and a final stop codon
        | [^/*]* [=(] [^/*]*  # a formula
    )""",
    re.VERBOSE | re.ASCII,
)
_NUCLEOTIDES = re.compile(r"[ACGTUN]{4,}")
_MIN_PEPTIDE_COUNT = 10
_SAMPLE_SIZE = 100
_MIN_SINGLE_TEXT_LENGTH = 6


def as_source(spec: Any, cache_dir: Location | None = None) -> Source:
    """Return the source for a split, without opening a file.

    Args:
        spec: A path, a glob or a URL; a source; a list of those; ``{column: any of those}`` for parallel
            files; any data that `Records` accepts; or a function that yields records. A list of strings is
            text data only if one of them contains whitespace and cannot be a path, or if most are in a
            script without spaces or are biological sequences.
        cache_dir: The directory for downloads and extracted archives, unless the source sets its own.

    Raises:
        TypeError: ``spec`` has none of these types.
    """
    source = _create_source(to_container(spec))
    return source if cache_dir is None else source.with_cache_dir(Path(cache_dir))


def _create_source(spec: Any) -> Source:
    if isinstance(spec, Source):
        return spec
    if isinstance(spec, str | os.PathLike):
        return Files(spec)
    if isinstance(spec, Mapping) and is_from_package(spec, "datasets"):
        raise TypeError(f"A split must be one dataset, got the splits {list(spec)}. Pass one: ds['train'].")
    if isinstance(spec, Mapping) and spec and all(map(_is_file_spec, spec.values())):
        return ZipSource({str(column): _create_source(item) for column, item in spec.items()})
    if _is_file_spec(spec):
        has_sources = any(isinstance(item, Source) for item in spec)
        return ConcatSource([_create_source(item) for item in spec]) if has_sources else Files(list(spec))
    if isinstance(spec, Sized):
        return Records(spec)
    if callable(spec):
        return Reader(spec)
    if isinstance(spec, Iterable) and not isinstance(spec, Iterator):
        return Reader(spec.__iter__)
    raise TypeError(
        "A split must be a path, a glob, a URL, a list, {column: path}, data in memory, a source or a "
        f"function that yields records, got {type(spec).__name__}. Pass a generator function uncalled."
    )


def _is_file_spec(spec: Any) -> bool:
    if isinstance(spec, str | os.PathLike | Source):
        return True
    if not isinstance(spec, Sequence) or not spec:
        return False
    if isinstance(spec[0], str) and os.path.isfile(spec[0]):  # noqa: PTH113 (Path.is_file raises on long text)
        return True
    if not all(isinstance(item, str | os.PathLike | Source) and not _is_text(item) for item in spec):
        return False
    return not _are_unspaced_texts(list(islice(spec, _SAMPLE_SIZE)))


def _are_unspaced_texts(items: Sequence[Any]) -> bool:
    """Return whether most ``items`` are texts without spaces, such as Chinese, proteins or SMILES."""
    if not all(isinstance(item, str) and not os.path.lexists(item) for item in items):
        return False
    if len(items) == 1 and len(items[0]) < _MIN_SINGLE_TEXT_LENGTH:
        return False
    # A few short uppercase words, such as MNLI and README, may be file names as well as peptides.
    are_words = len(items) < _MIN_PEPTIDE_COUNT and all(re.fullmatch(r"[A-Z-]{1,20}", item) for item in items)
    if are_words and not all(map(_NUCLEOTIDES.fullmatch, items)):
        return False
    return 2 * sum(bool(_UNSPACED_TEXT.fullmatch(item)) for item in items) > len(items)


def _is_text(value: object) -> bool:
    """Return whether ``value`` cannot be a path. A mistyped path must not become training data."""
    return isinstance(value, str) and len(value.split()) > 1 and not _PATH_SUFFIX.search(value)
