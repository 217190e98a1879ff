from pathlib import Path

import pytest
from sources.sample_files import read_line_numbers, read_values, write_file, write_indexed

from lit_seq.sources import as_source

SEQUENCES = [[4, 65535, 2], [], [5, 2], [6] * 20]


@pytest.mark.parametrize(
    "format_options",
    [
        {},
        {"dtype": "<u4", "code": 9},
        {"megatron": True},
        {"megatron": True, "modes": True, "dtype": "<i4", "code": 4},
    ],
    ids=str,
)
@pytest.mark.parametrize("path", ["a.idx", "a.bin", "a.*"])
def test_fairseq_and_megatron_formats_yield_ids(format_options, path):
    write_indexed("a", SEQUENCES, **format_options)
    assert read_values(path, "ids") == SEQUENCES
    assert read_line_numbers(path) == [1, 2, 3, 4]
    assert as_source(path).get_files() == [Path("a.idx"), Path("a.bin")]


def test_uppercase_extensions_are_paired():
    write_indexed("a", SEQUENCES)
    Path("a.idx").rename("B.IDX")
    assert read_values(Path("a.bin").rename("B.BIN")) == SEQUENCES


def test_index_longer_than_one_batch_is_read_completely(monkeypatch):
    monkeypatch.setattr("lit_seq.sources.formats.indexed._INDEX_BATCH_ROWS", 3)
    assert read_values(write_indexed("a", SEQUENCES * 2)) == SEQUENCES * 2


def test_find_vocab_file_prefers_language_dictionary():
    source = as_source({side: write_indexed(f"bin/train.de-en.{side}", SEQUENCES) for side in ("de", "en")})
    write_file("bin/dict.de.txt", "Hund 1\n")
    write_file("bin/dict.txt", "dog 1\n")
    assert [source.find_vocab_file(side).name for side in ("de", "en")] == ["dict.de.txt", "dict.txt"]
    assert Path("bin/dict.de.txt") in source.get_files()
    assert as_source(write_indexed("bin/other", SEQUENCES, megatron=True)).find_vocab_file("text") is None


def test_shards_with_different_dictionaries_raise():
    for shard in "12":
        write_indexed(f"{shard}/train", SEQUENCES)
        write_file(f"{shard}/dict.txt", "same 1\n")
    assert as_source("*/train.idx").find_vocab_file("text") == Path("1/dict.txt")
    write_file("2/dict.txt", "other 1\n")
    with pytest.raises(ValueError, match="must share a dictionary"):
        as_source("*/train.idx").find_vocab_file("text")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("a.bin", lambda data: data[:-1], "a.bin is truncated.*shorter than its index"),
        ("a.bin", lambda data: data + b"\0\0", "a.bin is truncated.*longer than its index"),
        ("a.idx", lambda data: data[:-1], "a.idx is truncated.*does not match 4 sequences"),
        ("a.idx", lambda data: data[:-8] + bytes(8), "a.idx is truncated.*sequence 4 does not follow"),
        ("a.idx", lambda data: data[:17] + b"\6" + data[18:], "over integers, got version 1 and type code 6"),
        ("a.idx", lambda data: b"TNTIDX\0\0" + data, "legacy 'lazy' format"),
    ],
)
def test_corrupt_file_pair_raises(name, change, message):
    write_indexed("a", SEQUENCES)
    write_file(name, change(Path(name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        read_values("a.idx")


def test_missing_paired_file_raises_with_its_name():
    with pytest.raises(FileNotFoundError, match=r"a.idx does not exist, and a.bin requires it"):
        read_values(write_file("a.bin", b"\0\0"))
