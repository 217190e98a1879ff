import gzip
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from sources.sample_files import build_archive, read_rows, read_values, write_file

from lit_seq.sources import as_source, extract

MEMBERS = {"d/a.txt": b"first", "d/b.csv.gz": gzip.compress(b"text\nsecond")}


def list_file_names(directory):
    return sorted(
        path.name for path in Path(directory).rglob("*") if path.is_file() and path.suffix != ".lock"
    )


@pytest.mark.parametrize("suffix", ["zip", "tar", "tgz", "tar.gz", "tar.bz2", "tar.xz", "tar.zst"])
def test_extract_returns_single_top_level_entry(suffix):
    directory = extract(write_file(f"a.{suffix.upper()}", build_archive(suffix, MEMBERS)))
    assert directory.name == "d"
    assert {f"d/{path.name}": path.read_bytes() for path in directory.iterdir()} == MEMBERS


@pytest.mark.parametrize("suffix", ["zip", "tar"])
@pytest.mark.parametrize("names", [[], ["a", "b"]])
def test_extract_returns_directory_without_single_top_level_entry(suffix, names):
    directory = extract(write_file(f"a.{suffix}", build_archive(suffix, dict.fromkeys(names, b"x"))), "out")
    assert directory.parent == Path("out")
    assert list_file_names(directory) == names


def test_extract_reuses_output_unless_forced_or_file_changed():
    path = extract(write_file("a.txt.gz", gzip.compress(b"one")))
    assert (path.name, path.read_text()) == ("a.txt", "one")
    path.write_text("edited")
    assert extract("a.txt.gz").read_text() == "edited"
    assert extract("a.txt.gz", force=True).read_text() == "one"
    assert extract(write_file("a.txt.gz", gzip.compress(b"another"))).read_text() == "another"


def test_extract_returns_non_archive_unchanged_even_with_zip_content():
    torch.save([1], "model.pt")
    assert extract("model.pt") == Path("model.pt")
    assert list_file_names(".") == ["model.pt"]


@pytest.mark.parametrize("suffix", ["zip", "tar"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("../../../escaped", b"x"),
        ("d/../../escaped", b"x"),
        ("..\\escaped", b"x"),
        ("{cwd}/escaped", b"x"),
        ("C:escaped", b"x"),
        ("link", (tarfile.SYMTYPE, "../../..")),
        ("link", (tarfile.LNKTYPE, "../../../a.tar")),
        ("pipe", (tarfile.FIFOTYPE, "")),
    ],
)
def test_unsafe_member_raises_and_leaves_no_files(suffix, name, content):
    members = {"fine": b"x", name.format(cwd=Path.cwd()): content, "link/escaped": b"x"}
    with pytest.raises(ValueError, match=f"a.{suffix} is not safe to extract"):
        extract(write_file(f"a.{suffix}", build_archive(suffix, members)), "out")
    assert list_file_names(".") == [f"a.{suffix}"]


@pytest.mark.parametrize(
    ("suffix", "stop"),
    [("zip", -9), ("tar", 515), ("tar", 1024), ("tar", 1100), ("tar.gz", 60), ("tar.gz", -2)],
)
def test_truncated_archive_raises_and_leaves_no_files(suffix, stop):
    with pytest.raises(ValueError, match=f"a.{suffix} is truncated"):
        extract(write_file(f"a.{suffix}", build_archive(suffix, MEMBERS)[:stop]), "out")
    assert list_file_names("out") == []


def test_unbounded_zip_method_raises():
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a", "x")
    with pytest.raises(ValueError, match="neither stored nor deflated"):
        extract("a.zip")


def test_member_count_above_limit_raises(monkeypatch):
    monkeypatch.setattr("lit_seq.sources.io.archives.MAX_MEMBERS", 1)
    with pytest.raises(ValueError, match=r"a.zip has more than 1 members"):
        extract(write_file("a.zip", build_archive("zip", MEMBERS)))


def test_member_pattern_selects_archive_members():
    write_file("a.zip", build_archive("zip", MEMBERS))
    assert read_rows("a.zip::d/*") == [("a.zip::d/a.txt", 1, "first"), ("a.zip::d/b.csv.gz", 2, "second")]
    with pytest.raises(ValueError, match=r"a.zip contains 2 files, \['d/a.txt', 'd/b.csv.gz'\]\. Select"):
        read_values("a.zip")
    with pytest.raises(FileNotFoundError, match=r"none matches '../../../a.zip'"):
        read_values("a.zip::../../../a.zip")


def test_single_member_needs_no_pattern():
    assert read_values(
        write_file("a.zip", build_archive("zip", {"a.txt": b"x", "__MACOSX/._a.txt": b"\0\5"}))
    ) == ["x"]


def test_archive_without_cache_dir_raises():
    with pytest.raises(ValueError, match="`cache_dir` must be set"):
        as_source(write_file("a.zip", build_archive("zip", MEMBERS))).get_files()


@pytest.mark.parametrize("suffix", ["zip", "tar"])
def test_backslash_in_member_name_separates_directories(suffix):
    directory = extract(write_file(f"a.{suffix}", build_archive(suffix, {"d\\a.txt": b"x"})))
    assert (directory / "a.txt").read_bytes() == b"x"
