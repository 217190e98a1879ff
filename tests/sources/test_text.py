import gzip
import os
import pickle
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sources.sample_files import (
    COMPRESSORS,
    patch_chunk_bytes,
    read_line_numbers,
    read_rows,
    read_rows_once,
    read_table,
    read_values,
    write_file,
)

from lit_seq.sources import Files, PlainText, as_source


@pytest.mark.parametrize(
    "content",
    ["é a\n\nb\n", "é a\n\nb", "é a\r\n\r\nb\r\n", "\ufeffé a\n\r\nb", "é a\r\rb\r", "é a\r\rb"],
    ids=["clean", "no final newline", "CRLF", "BOM and mixed ends", "CR", "CR and no final one"],
)
def test_file_variants_yield_same_lines(content):
    assert read_rows(write_file("a.txt", content)) == [
        ("a.txt", 1, "é a"),
        ("a.txt", 2, ""),
        ("a.txt", 3, "b"),
    ]


@pytest.mark.parametrize("source_class", [PlainText, Files])
@pytest.mark.parametrize(
    "content", ["", "x", "x\r\n\r\ny", "x\ry", "\ufeffx\n", "xy\0\n", "x\n" * 40_000], ids=len
)
def test_many_small_files_yield_the_rows_of_each(source_class, content):
    contents = [f"é {index}\n\n" * (index % 3) for index in range(140)]
    contents[135] = content
    paths = [write_file(f"{index}.txt", each) for index, each in enumerate(contents)]
    assert read_rows_once(source_class(paths)) == [
        row for path in paths for row in read_rows_once(PlainText(path))
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.txt", b"x\n\xff\n", "b.txt, line 2: .* is not text in UTF-8"),
        ("b.txt", "x\n".encode("utf-16-le"), "b.txt, line 1: .* is not text in UTF-8"),
        (
            "b.txt",
            b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "b.txt is a Git LFS pointer",
        ),
        ("b", b'{"text": "x"}\n', "b has no known extension"),
    ],
)
def test_invalid_file_among_small_files_is_named(name, content, message):
    with pytest.raises(ValueError, match=message):
        read_rows_once(Files([write_file("a.txt", "x\n"), write_file(name, content)]))


def test_only_lf_ends_line():
    line = "a\u2028b\x85c\rd\x0be\x0cf\x1cg\0h"
    assert read_values(write_file("a.txt", f"{line}\nz\n")) == [line, "z"]


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\n\0\ufeff"))))
def test_arbitrary_lines_round_trip(texts):
    assert read_values(write_file("a.txt", "".join(f"{text}\n" for text in texts))) == texts


def test_paragraph_unit_joins_consecutive_non_blank_lines():
    source = PlainText(write_file("a.txt", "\r\na\r\n b\r\n \t\r\n\r\nc"), unit="paragraph")
    assert read_rows(source) == [("a.txt", 2, "a\n b"), ("a.txt", 6, "c")]


def test_file_unit_yields_one_record_per_file_including_empty():
    paths = [write_file("1.txt", "a\r\n\r\nb\r\n"), write_file("2.txt", ""), write_file("3.txt", "c")]
    assert read_values(PlainText(paths, unit="file")) == ["a\n\nb", "", "c"]


def test_single_column_matches_any_name():
    assert read_values(write_file("a.weird", "x\n"), "de") == ["x"]
    with pytest.raises(ValueError, match=r"a.weird is read as plain text.*Tsv\(path, columns=\['a', 'b'\]"):
        read_values("a.weird", "a", "b")


def test_glob_is_sorted_and_list_keeps_order():
    for name in "b", "a", "sub/c":
        write_file(f"data/{name}.txt", name)
    assert read_rows("data/**/*.txt") == [(f"data/{name}.txt", 1, name) for name in ("a", "b", "sub/c")]
    assert read_values([Path("data/b.txt"), f"file://{Path.cwd()}/data/a.*"]) == ["b", "a"]


def test_existing_path_is_not_expanded_as_glob():
    write_file("a1.txt", "the match")
    assert read_values(write_file("a[1].txt", "the path")) == ["the path"]


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("nothing.txt", FileNotFoundError, "nothing.txt does not exist"),
        ("nothing-*.txt", FileNotFoundError, r"No file matches nothing-\*.txt"),
        ("sheet", FileNotFoundError, "sheet does not exist. Did you mean sheet.XLSX"),
        (".", IsADirectoryError, "is a directory. Pass a glob"),
        (os.devnull, ValueError, "cannot be read twice"),
        ("sheet.XLSX", ValueError, "sheet.XLSX is a spreadsheet"),
    ],
)
def test_invalid_location_raises_on_first_access(path, error, message):
    write_file("sheet.XLSX", "PK")
    source = as_source(path)
    with pytest.raises(error, match=message):
        source.get_files()


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_concatenated_compressed_streams_are_read(suffix):
    compress = COMPRESSORS[suffix]
    assert read_values(write_file(f"A.TXT.{suffix.upper()}", compress(b"a\nb") + compress(b"c\n"))) == [
        "a",
        "bc",
    ]


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("stop", [0, 20, -1])
def test_truncated_compressed_file_raises(suffix, stop):
    path = write_file(f"a.{suffix}", COMPRESSORS[suffix](b"some words\n" * 99)[:stop])
    with pytest.raises(ValueError, match=f"a.{suffix} is truncated"):
        read_values(path)


@pytest.mark.parametrize(
    ("encoding", "line"), [("cp1252", 3), ("utf-16", 1), ("utf-16-le", 1), ("utf-32", 1)]
)
@pytest.mark.parametrize("size", [8, 1 << 20])
def test_non_utf8_file_requires_encoding_option(encoding, line, size):
    path = write_file("a.txt", "first\nsecond\ncafé\n".encode(encoding))
    with patch_chunk_bytes(size), pytest.raises(ValueError, match=f"a.txt, line {line}: .*`encoding` option"):
        read_rows_once(path)
    assert read_values(Files(path, encoding=encoding)) == ["first", "second", "café"]


def test_wrong_encoding_option_raises_with_line_number():
    with pytest.raises(ValueError, match=r"a.txt, line 2: b'\\xc3' is not text in ASCII"):
        read_values(PlainText(write_file("a.txt", "a\né\n"), encoding="ascii"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"path": []}, TypeError, "`path` must be"),
        ({"path": 3}, TypeError, "`path` must be.*got 3"),
        ({"path": "a", "unit": "word"}, ValueError, "`unit` must be.*got 'word'"),
        ({"path": "a", "encoding": "hex"}, ValueError, "`encoding` must be.*got 'hex'"),
    ],
)
def test_invalid_option_raises_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        PlainText(**options)


def test_settings_depend_on_format_and_not_on_path():
    def get_settings(spec):
        return as_source(spec).get_settings()

    assert get_settings(write_file("a.txt", "x")) == get_settings(
        PlainText(write_file("elsewhere/b.text", "x"), encoding="UTF8")
    )
    assert get_settings("a.txt") != get_settings(PlainText("a.txt", unit="file"))
    assert get_settings(write_file("a.csv", "x")) != get_settings(write_file("a.tsv", "x"))


def test_chunk_size_is_bounded_and_small_files_are_coalesced():
    for number in range(50):
        write_file(f"small/{number:02}.txt", "a few words\n")
    assert len(list(as_source("small/*").read(["text"]))) == 1
    write_file("big", ("x" * 99 + "\n") * 100_000)
    sizes = [chunk.table.nbytes for chunk in as_source("big").read(["text"])]
    assert len(sizes) > 3
    assert max(sizes) < 4 << 20


def test_prefetching_preserves_order_and_raises_first_error():
    for number in range(30):
        write_file(f"{number:02}.txt", f"{number}\n" * (30 - number))
    assert read_values("*.txt") == [str(number) for number in range(30) for _ in range(30 - number)]
    write_file("10.txt", b"fine\n" * 99 + b"\xff")
    write_file("11.txt", b"\xff")
    with patch_chunk_bytes(8), pytest.raises(ValueError, match=r"10.txt, line 100"):
        read_rows_once("*.txt")


def test_sources_and_chunks_are_picklable():
    source = as_source(write_file("a.txt", "a\nb\n"))
    (chunk,) = source.read(["text"])
    assert read_line_numbers(pickle.loads(pickle.dumps(source))) == [1, 2]
    assert pickle.loads(pickle.dumps(chunk)).table == chunk.table


def test_paragraph_unit_normalizes_cr_cr_lf():
    assert read_values(PlainText(write_file("a.txt", "a\r\r\nb\r\r\n\r\r\nc\r\r\n"), "paragraph")) == [
        "a\nb",
        "c",
    ]


def test_padded_xz_streams_are_read_and_corrupt_stream_raises():
    first, second = COMPRESSORS["xz"](b"a\n"), COMPRESSORS["xz"](b"b\n")
    assert read_values(write_file("padded.txt.xz", first + bytes(8) + second + bytes(4))) == ["a", "b"]
    with pytest.raises(ValueError, match=r"a\.txt\.xz is truncated, corrupt"):
        read_values(write_file("a.txt.xz", first + b"\x01" + second[1:]))


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.conllu", "a.fasta"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_git_lfs_pointer_raises(name, end):
    pointer = ["version https://git-lfs.github.com/spec/v1", f"oid sha256:{'0' * 64}", "size 12345", ""]
    with pytest.raises(ValueError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        read_rows_once(write_file(name, end.join(pointer)), "form" if name == "a.conllu" else "id")


@pytest.mark.parametrize(
    ("name", "part", "column", "expected"),
    [
        ("a.txt", "a b\n", "text", "a b"),
        ("a.jsonl", '{"text": "a"}\n', "text", "a"),
        ("a.conll", "a O\n\n", "form", ["a"]),
        ("a.fasta", ">a\nAC\n", "sequence", "AC"),
    ],
)
@pytest.mark.parametrize("first_mark", ["", "\ufeff"])
def test_byte_order_marks_of_concatenated_files_are_removed(name, part, column, expected, first_mark):
    assert read_values(write_file(name, first_mark + "\ufeff".join([part] * 3)), column) == [expected] * 3


def test_only_leading_byte_order_marks_are_removed_if_file_starts_without_one():
    line = "\ufeff\ufeffb\ufeff\ufeff\ufefc\n"
    table = read_table(write_file("a.txt", "a\n" + line * 40_000), "text")
    assert table["text"].to_pylist() == ["a", *["b\ufeff\ufeff\ufefc"] * 40_000]


def test_byte_order_mark_after_missing_final_newline_is_removed():
    assert read_values(write_file("a.txt", "\ufeffa \ufeffb\uff0c")) == ["a b\uff0c"]
    path = write_file("b.txt", "a\n".encode("utf-16") + "b\n".encode("utf-16"))
    assert read_values(Files(path, encoding="utf-16")) == ["a", "b"]


@pytest.mark.parametrize(
    "name",
    ["a.jsonl-00000-of-00002", "a.jsonlines", "a.jl", "a.JSONL.part3", "a.jsonl.1.gz", "a.jsonl.gz-01"],
)
def test_json_lines_is_detected_under_other_names(name):
    compress = COMPRESSORS["gz"] if ".gz" in name else bytes
    assert read_values(write_file(name, compress(b'{"text": "a"}\n'))) == ["a"]


@pytest.mark.parametrize("suffix", ["ffn", "pep", "fsa"])
def test_fasta_is_detected_under_other_extensions(suffix):
    assert read_values(write_file(f"a.{suffix}", ">a\nAC\nGT\n"), "sequence") == ["ACGT"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.fastq", "@a\nAC\n+\nII\n", "is in FASTQ format"),
        ("a.reads", "@a\nAC\n+\nII\n", "looks like FASTQ"),
        ("part-0", '{"text": "a"}\n', "looks like JSON Lines"),
        ("a.seq", ">a\nACGTACGTACGT\n", "looks like FASTA"),
        ("a.ud", "# text = a\n1" + "\t_" * 9, "looks like CoNLL-U"),
    ],
)
def test_known_format_under_unknown_extension_raises(name, content, message):
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        read_values(write_file(name, content))
    assert read_values(PlainText(name)) == read_values(write_file("a.txt", content)) == content.splitlines()


def test_glob_matches_each_file_once():
    write_file("corpus/train/train/a.txt", "a")
    assert read_values("corpus/**/train/**/*.txt") == ["a"]
    Path("corpus/latest").symlink_to("train")
    assert read_values("corpus/**/*.txt") == ["a"]


def test_glob_keeps_shards_that_link_to_one_blob():
    for name in "1.txt", "2.txt":
        Path(name).symlink_to(write_file("blob", "a"))
    assert read_values("*.txt") == ["a", "a"]


@pytest.mark.parametrize("suffix", ["gz", "bz2"])
def test_zero_padding_is_skipped_and_other_trailing_bytes_raise(suffix):
    lines = [str(number) for number in range(50)]
    stream = COMPRESSORS[suffix]("".join(f"{line}\n" for line in lines).encode())
    assert read_values(write_file(f"a.{suffix}", (stream + bytes(512)) * 2)) == lines * 2
    with pytest.raises(ValueError, match="is truncated, corrupt"):
        read_values(write_file(f"b.{suffix}", stream + bytes(8) + b"more data"))


def test_zstd_with_largest_window_is_read():
    zstd = pytest.importorskip("compression.zstd")
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    frame = compressor.compress(b"b\n") + compressor.flush()
    assert read_values(write_file("a.zst", COMPRESSORS["zst"](b"a\n") + frame)) == ["a", "b"]
    with pytest.raises(ValueError, match="is truncated, corrupt"):
        read_values(write_file("b.zst", frame[:-1]))


def test_damaged_gzip_file_raises_unless_the_standard_library_reads_it():
    first, second = gzip.compress(b"a b c\n" * 20, mtime=0), gzip.compress("é\n".encode(), mtime=0)
    data = first + second
    truncated = [data[:size] for size in range(1, len(data))]
    modified = [data[:index] + bytes([data[index] ^ 5]) + data[index + 1 :] for index in range(len(data))]
    for content in (*truncated, *modified):
        path = write_file("a.txt.gz", content)
        try:
            expected = gzip.decompress(content).decode().splitlines()
        except (OSError, EOFError, zlib.error):
            with pytest.raises(ValueError, match=r"a\.txt\.gz is truncated, corrupt"):
                read_values(path)
        else:
            assert read_values(path) == expected
