"""For any bytes, a reader yields valid records or raises a ValueError that names the file."""

from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sources.sample_files import build_archive, patch_chunk_bytes, read_rows_once, write_file, write_indexed

WORD = "\ta\tb\tX\t_\t_\t0\tdep\t_\t_\n"
SAMPLES = {
    "a.txt": ("é one\r\n\ntwo", ["text"]),
    "a.csv": ('text,n\n"a,\n""b""",1\n\nc,2\n', ["text", "n"]),
    "a.tsv": ('text\tn\n"a\t"\t1\n"b"\t2\n', ["text", "n"]),
    "a.jsonl": ('{"text": "a", "n": {"m": [1]}}\n\n' * 10, ["text", "n.m"]),
    "a.json": ('[{"text": "a"},\n{"text": "b"}]', ["text"]),
    "a.conllu": (f"# c\n1-2{WORD}1{WORD}2{WORD}\n1{WORD}", ["form", "head", "misc"]),
    "a.conll": ("-DOCSTART- O\n\n# O\nb B\n\nc O\n", ["form", "tag"]),
    "a.iob": ("# c\n\na\tO\nb\tB\n\t\nc\tO\n", ["form", "tag"]),
    "a.fasta": (">a b\nAC\nGT\n;c\n>d\n\nT\n", ["id", "sequence"]),
}
fragments = st.sampled_from([bytes([code]) for code in b'\n\r\t "#,;>-.01[]{}:\\\0'] + [b""]) | st.binary(
    max_size=8
)
edits = st.lists(st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 1, 2, 8, 999]), fragments), max_size=4)


def apply_edits(data, changes):
    for fraction, size, fragment in changes:
        at = int(fraction * len(data))
        data = data[:at] + fragment + data[at + size :]
    return data


def read_or_none(name, columns):
    try:
        return read_rows_once(name, *columns)
    except ValueError as error:
        if not str(error).startswith("a."):
            raise


@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=120)
@given(edits)
def test_mutated_text_file_is_read_consistently_or_raises(name, changes):
    content, columns = SAMPLES[name]
    write_file(name, apply_edits(content.encode(), changes))
    complete = read_or_none(name, columns)
    assert changes or complete
    if "json" not in name:  # in JSON, a number becomes a string only in a chunk with strings
        with patch_chunk_bytes(7):
            assert read_or_none(name, columns) == complete


@settings(max_examples=200)
@given(edits, st.booleans(), st.integers(9, 80), st.integers(0, 255))
def test_mutated_index_keeps_all_ids_or_raises(changes, megatron, position, byte):
    data = bytearray(Path(write_indexed("a", [[1, 2], [], [3]], megatron=megatron)).read_bytes())
    data[position % len(data)] = byte
    rows = read_or_none(write_file("a.idx", apply_edits(data, changes)), ["ids"])
    assert rows is None or sum(len(row[2]) for row in rows) in (3, 6)


@pytest.mark.parametrize("suffix", ["zip", "tar", "tar.xz"])
@settings(max_examples=100)
@given(st.integers(0, 600), st.integers(0, 255))
@example(-4, 255)  # in a zip file, the offset of its directory
def test_mutated_archive_keeps_content_or_raises(suffix, position, byte):
    data = bytearray(build_archive(suffix, {"d/a.txt": b"some text"}))
    data[position % len(data)] = byte
    rows = read_or_none(write_file(f"a.{suffix}", data), ["text"])
    assert rows is None or suffix == "tar" or rows[0][2] == "some text"  # only tar has no checksum of content
