"""Files and in-memory data as streams of Arrow columns."""

from lit_seq.core.urls import redact
from lit_seq.sources.base import Chunk, Source
from lit_seq.sources.columns import TextColumn
from lit_seq.sources.formats.by_extension import Files
from lit_seq.sources.formats.columnar import ArrowFile, Parquet
from lit_seq.sources.formats.conll import Conll, Conllu
from lit_seq.sources.formats.csv import Csv, Tsv
from lit_seq.sources.formats.fasta import Fasta
from lit_seq.sources.formats.indexed import Indexed
from lit_seq.sources.formats.json_lines import JsonLines
from lit_seq.sources.formats.text import PlainText
from lit_seq.sources.formats.token_file import TokenFile
from lit_seq.sources.holdout import HashSplitSource, hold_out
from lit_seq.sources.in_memory import Reader, Records
from lit_seq.sources.io.archives import extract
from lit_seq.sources.io.downloads import download
from lit_seq.sources.resolve import as_source
from lit_seq.sources.transformed import Filtered, Mapped

__all__ = [
    "ArrowFile",
    "Chunk",
    "Conll",
    "Conllu",
    "Csv",
    "Fasta",
    "Files",
    "Filtered",
    "HashSplitSource",
    "Indexed",
    "JsonLines",
    "Mapped",
    "Parquet",
    "PlainText",
    "Reader",
    "Records",
    "Source",
    "TextColumn",
    "TokenFile",
    "Tsv",
    "as_source",
    "download",
    "extract",
    "hold_out",
    "redact",
]
