"""Corpora of any size, made of random lines of the novels."""

import random
from pathlib import Path

from benchmarks.harness import NOVELS, read_decompressed

TOKENIZERS = {"Words": None, "Byte-level BPE": "FacebookAI/roberta-base"}


def read_novel_lines(corpora_dir: Path) -> list[bytes]:
    texts = map(read_decompressed, sorted(corpora_dir.glob(NOVELS)))
    return [line for text in texts for line in text.splitlines() if line.strip()]


def write_files(directory: Path, lines: list[bytes], indices: range, file_bytes: int) -> list[Path]:
    """Write a file of about ``file_bytes`` of random ``lines`` for each of ``indices``. No two are equal."""
    line_count = file_bytes * len(lines) // (sum(map(len, lines)) + len(lines))
    paths = [directory / f"{index:05}.txt" for index in indices]
    for index, path in zip(indices, paths, strict=True):
        path.write_bytes(b"\n".join(random.Random(index).choices(lines, k=line_count)) + b"\n")
    return paths
