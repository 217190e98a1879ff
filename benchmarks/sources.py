"""Time reading each format into columns, against `datasets` or the format's usual parser."""

import struct
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import conllu
import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from Bio.SeqIO.FastaIO import SimpleFastaParser

from benchmarks.harness import NOVELS, SPEECHES, VERSE, Comparison, read_decompressed, time_functions
from lit_seq.sources import PlainText, Tsv, as_source

INPUT_BYTES = 32_000_000
"""Small corpora are repeated up to this size, so that startup time is negligible."""


def run_suite(corpora_dir: Path) -> Iterator[Comparison]:
    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # otherwise each load sends a network request
    with tempfile.TemporaryDirectory() as temp_dir:
        for benchmark in (compare_text, compare_tables, compare_conll, compare_sequences):
            yield from benchmark(corpora_dir, Path(temp_dir))


def compare_text(corpora_dir: Path, temp_dir: Path) -> Iterator[Comparison]:
    for pattern in (NOVELS, SPEECHES):
        paths = sorted(corpora_dir.glob(pattern))
        byte_count = sum(len(read_decompressed(path)) for path in paths)
        reader = create_stream_reader("text", paths)
        yield compare_reads(f"{len(paths)} gzip files", paths, ["text"], "datasets", reader, byte_count)
    novels = write_copies(corpora_dir / NOVELS, temp_dir / "novels.txt")
    yield compare_reads("text", novels, ["text"], "datasets", create_stream_reader("text", [novels]))
    verse = write_copies(corpora_dir / VERSE, temp_dir / "verse.txt")
    yield compare_reads("short lines", verse, ["text"], "datasets", create_stream_reader("text", [verse]))
    reader = create_stream_reader("text", [verse], sample_by="paragraph")
    yield compare_reads("paragraphs", PlainText(verse, "paragraph"), ["text"], "datasets", reader)
    parallel_files = {
        language: write_copies(corpora_dir / f"tatoeba/*deu-eng.{language}", temp_dir / language, 300)
        for language in ("deu", "eng")
    }
    reader = create_stream_reader("text", list(parallel_files.values()))
    yield compare_reads("parallel text", parallel_files, list(parallel_files), "datasets", reader)


def compare_tables(corpora_dir: Path, temp_dir: Path) -> Iterator[Comparison]:
    csv = write_copies(corpora_dir / "banking77/train.csv", temp_dir / "a.csv", has_header=True)
    yield from compare_table_reads("CSV", csv, ["text", "category"], "csv")
    tsv, columns = (
        write_copies(corpora_dir / "sentiment-sentences/*.txt", temp_dir / "a.tsv"),
        ["text", "label"],
    )
    reader = create_stream_reader("csv", [tsv], sep="\t", names=columns, quoting=3)
    yield compare_reads("TSV", Tsv(tsv, columns), columns, "datasets", reader)

    jsonl = write_copies(corpora_dir / "gsm8k/train.jsonl.gz", temp_dir / "a.jsonl")
    columns = ["question", "answer"]
    yield from compare_table_reads("JSON Lines", jsonl, columns, "json")
    table = pa.concat_tables(chunk.table for chunk in as_source(jsonl).read(columns))
    parquet, arrow = temp_dir / "a.parquet", temp_dir / "a.arrow"
    for name, row_group_size in {"one row group": None, "groups of 1,000 rows": 1000}.items():
        pq.write_table(table, parquet, use_dictionary=False, row_group_size=row_group_size)
        yield from compare_table_reads(f"Parquet, {name}", parquet, columns, "parquet", table.nbytes)
    with pa.ipc.new_stream(arrow, table.schema) as writer:
        writer.write_table(table)
    yield from compare_table_reads("Arrow", arrow, columns, "arrow")
    records = table.to_pylist()
    reader = partial(datasets.Dataset.from_list, records)
    yield compare_reads("dicts", records, columns, "datasets", reader, table.nbytes)


def compare_conll(corpora_dir: Path, temp_dir: Path) -> Iterator[Comparison]:
    def parse_conllu() -> int:
        with treebank.open(encoding="utf-8") as stream:
            return sum(1 for _ in conllu.parse_incr(stream))

    def parse_columns() -> int:
        sentences: list[tuple[list[str], list[str]]] = []
        words, tags = [], []
        with entities.open(encoding="utf-8") as stream:
            for line in stream:
                if cells := line.split():
                    words.append(cells[0])
                    tags.append(cells[-1])
                elif words:
                    sentences.append((words, tags))
                    words, tags = [], []
        return len(sentences)

    treebank = write_copies(corpora_dir / "ud-[ef]*/*.conllu*", temp_dir / "a.conllu", copy_count=1)
    columns = ["form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
    yield compare_reads("CoNLL-U", treebank, columns, "conllu", parse_conllu, target=10)
    entities = write_copies(corpora_dir / "wnut17/wnut17train.conll", temp_dir / "a.conll", copy_count=20)
    yield compare_reads("CoNLL columns", entities, ["form", "tag"], "a loop over lines", parse_columns)


def compare_sequences(corpora_dir: Path, temp_dir: Path) -> Iterator[Comparison]:
    def parse_fasta() -> int:
        with fasta.open() as stream:
            return sum(1 for _ in SimpleFastaParser(stream))

    fasta = write_copies(corpora_dir / "ecoli-proteome/*.gz", temp_dir / "a.fasta")
    yield compare_reads("FASTA", fasta, ["id", "sequence"], "Biopython", parse_fasta)

    lengths = np.random.default_rng(0).integers(1, 200, 160_000, "<i4")
    byte_offsets = 2 * (np.cumsum(lengths, dtype="<i8") - lengths)
    index_path, data_path = temp_dir / "a.idx", temp_dir / "a.bin"
    header = struct.pack("<9sQBQ", b"MMIDIDX", 1, 8, len(lengths))
    index_path.write_bytes(header + lengths.tobytes() + byte_offsets.tobytes())
    (np.arange(lengths.sum()) % 50_000).astype("<u2").tofile(data_path)

    def slice_memmap() -> int:
        buffer = memoryview(np.memmap(data_path, mode="r"))
        return len([np.frombuffer(buffer, "<u2", *row) for row in zip(lengths, byte_offsets, strict=True)])

    yield compare_reads("fairseq ids", index_path, ["ids"], "a memmap slice per record", slice_memmap)


def compare_reads(
    name: str,
    spec: Any,
    columns: list[str],
    baseline: str,
    run_baseline: Callable[[], object],
    byte_count: int | None = None,
    target: float = 1,
) -> Comparison:
    times = time_functions(lambda: sum(map(len, as_source(spec).read(columns))), run_baseline)
    byte_count = byte_count or sum(path.stat().st_size for path in as_source(spec).get_files())
    return Comparison(f"Read {name}", baseline, "B", byte_count, *times, target)


def compare_table_reads(
    name: str, path: Path, columns: list[str], builder: str, byte_count: int | None = None
) -> Iterator[Comparison]:
    """Compare with `datasets` in streaming mode, and in its default mode, which also writes a cache."""

    def load_dataset() -> int:
        with tempfile.TemporaryDirectory(dir=path.parent) as cache_dir:
            return len(
                datasets.load_dataset(builder, data_files=str(path), split="train", cache_dir=cache_dir)
            )

    reader = create_stream_reader(builder, [path])
    yield compare_reads(name, path, columns, "datasets, streaming", reader, byte_count)
    yield compare_reads(name, path, columns, "datasets.load_dataset", load_dataset, byte_count)


def create_stream_reader(builder: str, paths: list[Path], **options: Any) -> Callable[[], int]:
    """Return a function that streams Arrow tables with `datasets`, its fastest mode, and counts the rows."""
    files = list(map(str, paths))
    stream = datasets.load_dataset(builder, data_files=files, split="train", streaming=True, **options)
    return lambda: sum(map(len, stream.with_format("arrow").iter(100_000)))


def write_copies(pattern: Path, path: Path, copy_count: int | None = None, has_header: bool = False) -> Path:
    """Write the files that match ``pattern`` to ``path`` repeatedly, by default up to `INPUT_BYTES`."""
    content = b"".join(map(read_decompressed, as_source(pattern).get_files()))
    header = content[: content.index(b"\n") + 1] if has_header else b""
    path.write_bytes(header + content[len(header) :] * (copy_count or max(1, INPUT_BYTES // len(content))))
    return path
