"""Select the format of each file by its extension."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from lit_seq.core.types import Ints
from lit_seq.sources.base import Chunk, Partition, Rows, Source
from lit_seq.sources.combined import ConcatSource
from lit_seq.sources.file_source import FileSource, TextSource
from lit_seq.sources.formats.columnar import ArrowFile, Parquet
from lit_seq.sources.formats.conll import Conll, Conllu
from lit_seq.sources.formats.csv import Csv, Tsv
from lit_seq.sources.formats.fasta import Fasta
from lit_seq.sources.formats.indexed import Indexed
from lit_seq.sources.formats.json_lines import JsonLines
from lit_seq.sources.formats.text import PlainText
from lit_seq.sources.formats.token_file import TokenFile
from lit_seq.sources.io.local_file import LocalFile, remove_shard_suffix

_EXTENSIONS: dict[type[FileSource], tuple[str, ...]] = {
    Csv: (".csv", ".psv"),
    Tsv: (".tsv", ".tab"),
    JsonLines: (".jsonl", ".jsonlines", ".jl", ".ndjson", ".ldjson", ".json"),
    Parquet: (".parquet", ".parq", ".pq"),
    ArrowFile: (".arrow", ".feather", ".ipc"),
    Conllu: (".conllu",),
    Conll: (".conll", ".iob", ".iob1", ".iob2", ".bio", ".bioes", ".bmes"),
    Fasta: (".fasta", ".fa", ".faa", ".fna", ".fas", ".ffn", ".frn", ".fsa", ".mpfa", ".pep"),
    Indexed: (".idx", ".bin"),
    TokenFile: (".npy",),
}
# Editors and browsers append ".txt" to some names.
_APPENDED_TXT = re.compile(r"(\.(?:csv|tsv|jsonl|conllu?|fasta))\.txt$")
_UNSUPPORTED_FORMATS = {
    (".xls", ".xlsx", ".ods"): "a spreadsheet. Export it as CSV in UTF-8",
    (".fastq", ".fq"): "in FASTQ format. Convert it to FASTA",
}
_SIGNATURES = {
    "JSON Lines. Use JsonLines(path)": re.compile(r'\[?\s*\{\s*"[^"\n]*"\s*:'),
    "FASTA. Use Fasta(path)": re.compile(r">.+\n[A-Za-z*-]{10,}$", re.MULTILINE),
    "FASTQ. Convert it to FASTA": re.compile(r"@.+\n[A-Za-z.]+\n\+"),
    "CoNLL-U. Use Conllu(path)": re.compile(r"(#.*\n)*1(-\d+)?(\t[^\t\n]+){9}$", re.MULTILINE),
}
_SIGNATURE_LINES = 16


@dataclass(frozen=True, repr=False)
class AssumedText(PlainText):
    """Plain text as the default for an unknown extension. Content in a known format raises `ValueError`."""

    def read_file(self, file: LocalFile, columns: Sequence[str]) -> Iterator[Rows]:
        reader = super().read_file(file, columns)
        if file.is_continuation or _has_text_extension(file):
            yield from reader
            return
        first_rows: list[Rows] = []
        lines: list[str] = []
        while len(lines) < _SIGNATURE_LINES and (rows := next(reader, None)):
            first_rows.append(rows)
            lines += pc.utf8_slice_codeunits(rows[0][0][:_SIGNATURE_LINES], 0, 1000).to_pylist()
        head = "\n".join(lines[:_SIGNATURE_LINES]).lstrip()
        for advice, signature in _SIGNATURES.items():
            if signature.match(head):
                raise ValueError(
                    f"{file.name} has no known extension, and looks like {advice}, or use PlainText(path) to "
                    "read each line as text."
                )
        yield from chain(first_rows, reader)

    @property
    def _reads_any_line(self) -> bool:
        return all(map(_has_text_extension, self._files))

    def get_settings(self) -> dict[str, Any]:
        return super().get_settings() | {"format": PlainText.__name__}


@dataclass(frozen=True, repr=False)
class Files(TextSource):
    """Files whose case-insensitive extensions select their formats. The default format is plain text."""

    def read_file(self, file: LocalFile, columns: Sequence[str]) -> Iterator[Rows]:
        return self._create_source(_detect_format(file), [file]).read_file(file, columns)

    def read(self, columns: Sequence[str]) -> Iterator[Chunk]:
        return self._source.read(columns)

    def read_with_extra_columns(self, columns: Sequence[str], extra: Sequence[str]) -> Iterator[Chunk]:
        return self._source.read_with_extra_columns(columns, extra)

    def find_extra_columns(self, columns: Sequence[str], extra: Sequence[str]) -> list[str]:
        return self._source.find_extra_columns(columns, extra)

    def get_files(self) -> list[Path]:
        return self._source.get_files()

    def get_settings(self) -> dict[str, Any]:
        return self._source.get_settings()

    @property
    def names(self) -> list[str]:
        return self._source.names

    def find_empty_rows(self) -> list[Ints]:
        return self._source.find_empty_rows()

    def split_by_file(self) -> list[Source]:
        return self._source.split_by_file()

    def split_into_partitions(self, *, by_file: bool = False) -> list[Partition]:
        return self._source.split_into_partitions(by_file=by_file)

    def find_vocab_file(self, column: str) -> Path | None:
        return self._source.find_vocab_file(column)

    @cached_property
    def _source(self) -> Source:
        sources = [
            self._create_source(cls, list(files)) for cls, files in groupby(self._files, _detect_format)
        ]
        return sources[0] if len(sources) == 1 else ConcatSource(sources)

    def _create_source(self, source_class: type[FileSource], files: list[LocalFile]) -> FileSource:
        options = {"encoding": self.encoding} if issubclass(source_class, TextSource) else {}
        return source_class(files, cache_dir=self.cache_dir, **options)


def _has_text_extension(file: LocalFile) -> bool:
    return file.decompressed_name.lower().endswith(".txt")


def _detect_format(file: LocalFile) -> type[FileSource]:
    name = _APPENDED_TXT.sub(r"\1", remove_shard_suffix(file.decompressed_name).lower())
    for extensions, description in _UNSUPPORTED_FORMATS.items():
        if name.endswith(extensions):
            raise ValueError(f"{file.name} is {description}.")
    return next((cls for cls, extensions in _EXTENSIONS.items() if name.endswith(extensions)), AssumedText)
