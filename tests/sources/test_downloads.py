import gzip
import hashlib
import logging
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from sources.sample_files import COMPRESSORS, build_archive, read_rows, read_values, write_file, write_indexed

from lit_seq import SequenceDataModule
from lit_seq.core.hashing import hash_json
from lit_seq.sources import Csv, as_source, download, redact


def find_staging_directories():
    return list(Path("cache").rglob(".*.part"))


def test_repeated_download_transfers_file_once(server):
    url = server.add_page("/a.txt", b"text")
    assert download(url, "cache") == download(url, "cache")
    assert download(url, "cache").read_bytes() == b"text"
    assert server.transfers == ["/a.txt"]


def test_urls_with_same_or_no_file_name_have_separate_entries(server):
    paths = ["/1/a.txt", "/2/a.txt", "/2/a.txt?v=2", "/3/", "/%2e%2e", "/a%2Fb.txt?sig=x%2By%3D"]
    files = [download(server.add_page(path, path.encode()), "cache") for path in paths]
    assert [file.read_text() for file in files] == paths


def test_checksum_is_verified_even_if_url_is_cached(server):
    url, digest = server.add_page("/a.txt", b"text"), hashlib.sha256(b"text").hexdigest()
    assert read_values(f"{url}#sha256={digest.upper()}") == ["text"]
    download(url, "cache")
    with pytest.raises(ValueError, match=f"must have the SHA-256 0{{64}}, got {digest}"):
        download(url, "cache", sha256="0" * 64)
    assert find_staging_directories() == []


def test_failed_forced_download_keeps_cached_copy(server):
    url = server.add_page("/a.txt", b"old")
    path = download(url, "cache")
    server.add_page("/a.txt", b"the new text")
    server.disconnects = True
    with pytest.raises(OSError, match="Cannot access"):
        download(url, "cache", force=True)
    assert path.read_bytes() == b"old"
    server.disconnects = False
    assert download(url, "cache", force=True).read_bytes() == b"the new text"
    assert find_staging_directories() == []


def test_deleting_archive_causes_no_second_transfer(server):
    url = server.add_page("/a.zip", build_archive("zip", {"d/a": b"1", "d/b": b"2"}))
    assert download(url, "cache").name == "d"
    assert list(Path("cache").rglob("a.zip"))
    assert (download(url, "cache", keep_archive=False) / "a").read_bytes() == b"1"
    assert not list(Path("cache").rglob("a.zip"))
    assert read_values(f"{url}::d/b") == ["2"]
    assert len(server.transfers) == 1


def test_keep_archive_false_keeps_plain_file(server):
    assert download(server.add_page("/a.txt", b"x"), "cache", keep_archive=False).read_bytes() == b"x"
    assert download(server.add_page("/a.txt.gz", gzip.compress(b"x")), "cache").name == "a.txt"


def test_format_detection_ignores_query_string(server):
    url = server.add_page("/a.csv.gz?download=1", gzip.compress(b"n,text\n1,a\n"))
    assert read_rows(url) == [(url.partition("?")[0], 2, "a")]


def test_indexed_url_downloads_sibling_files(server):
    write_indexed("train.de", [[4, 2]])
    url = server.add_page("/train.de.idx?v=1", Path("train.de.idx").read_bytes())
    server.add_page("/train.de.bin?v=1", Path("train.de.bin").read_bytes())
    server.add_page("/dict.de.txt?v=1", b"a 1\n")
    assert read_values(url) == [[4, 2]]
    assert as_source(url, "cache").find_vocab_file("text").read_text() == "a 1\n"


@pytest.mark.parametrize(
    ("page", "error", "message"),
    [
        (404, FileNotFoundError, "a.txt does not exist"),
        (403, PermissionError, "a.txt .*403.*Check the credentials"),
        (500, OSError, "Cannot access .*a.txt .*500"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", ValueError, "a.txt returned an HTML page"),
    ],
)
def test_failure_reaches_all_waiting_threads_and_is_not_cached(server, page, error, message):
    url = server.add_page("/a.txt", page)
    with ThreadPoolExecutor(3) as pool:
        for future in [pool.submit(download, url, "cache") for _ in range(3)]:
            with pytest.raises(error, match=message):
                future.result(timeout=20)
    assert download(server.add_page("/a.txt", b"x"), "cache").read_bytes() == b"x"


@pytest.mark.parametrize("page", [b"text\nfine\n", b"text\na,b\n", 403, 404])
def test_credentials_are_sent_but_never_logged(server, page, caplog):
    caplog.set_level(logging.DEBUG)
    server.credentials = b"SECRET:SECRET/@"
    url = server.add_page("/a.csv?token=SECRET", page).replace("//", "//SECRET:SECRET%2F%40@")
    source = as_source([Csv(url)], "cache")
    output = [repr(source)]
    try:
        output += [source.get_settings(), source.names, source.get_files(), source.split_by_file()]
        assert read_values(source) == ["fine"]
    except (OSError, ValueError):
        assert page != b"text\nfine\n"
        output.append(traceback.format_exc())
    output = str([*output, caplog.text, *Path("cache").rglob("*")])
    assert "/a.csv" in caplog.text
    assert "SECRET" not in output


@pytest.mark.parametrize(
    ("url", "output"),
    [
        ("s3://key:se/cr+et@bucket/a?.txt", "s3://bucket/a?.txt"),
        ("https://token@host:8080/a#b", "https://host:8080/a"),
        ("https://user:p@ss?word@host/a", "https://host/a"),
        ("https://host/a.zip?key=secret::d/*.txt", "https://host/a.zip"),
        ("https://host:8080/package@1.0/a", "https://host:8080/package@1.0/a"),
        ("https://host/my corpus.txt?token=secret", "https://host/my corpus.txt"),
        (
            "a: https://host/my\n  corpus.txt?token=secret\nb: c?d=e",
            "a: https://host/my\n  corpus.txt\nb: c?d=e",
        ),
        ("https://host/a?name=it's mine&token=secret", "https://host/a"),
        ("https://user:pass word@host/a", "https://host/a"),
        ("abfs://container@account/a?sig=secret", "abfs://container@account/a"),
        ("data/user:x@y?.txt", "data/user:x@y?.txt"),
    ],
)
def test_redact_removes_credentials_and_query(url, output):
    assert redact(url) == output


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified", None])
@pytest.mark.parametrize("name", ["a.txt", "a.zip"])
def test_changed_file_is_downloaded_again(server, validator, name):
    server.sends_etag = validator == "ETag"
    for day, text in enumerate(["old", "new"], 1):
        server.headers = {validator: f"0{day} Jan 2020 00:00:00 GMT"} if validator == "Last-Modified" else {}
        body = build_archive("zip", {"a.txt": text.encode()}) if name == "a.zip" else text.encode()
        url = server.add_page(f"/{name}", body)
        inode = download(url, "cache").stat().st_ino
        assert read_values(url) == [text]
        assert download(url, "cache").stat().st_ino == inode


def test_url_with_checksum_is_not_requested_again(server):
    url = f"{server.add_page('/a.txt', b'text')}#sha256={hashlib.sha256(b'text').hexdigest()}"
    assert read_values(url) == ["text"]
    assert server.requests == ["/a.txt"]


@pytest.mark.parametrize("page", [None, 503, b"<html>Sign in</html>"])
def test_cached_copy_is_used_with_warning_if_server_fails(server, page):
    url = server.add_page("/a.txt", b"text")
    download(url, "cache")
    if page is None:
        server.shutdown()
        server.server_close()
    server.add_page("/a.txt", page)
    with pytest.warns(UserWarning, match="Using the cached copy"):
        assert read_values(url) == ["text"]


@pytest.mark.parametrize(("content", "is_valid"), [(b"text", True), (b"", False), (b"<head>Error", False)])
def test_entry_of_first_release_is_used_offline_only_if_valid(server, content, is_valid):
    url = server.add_page("/my%20a.txt", 503)
    write_file(f"cache/downloads/{hash_json([url, '', False])[:32]}/file/my_a.txt", content)
    with pytest.warns(UserWarning, match="cached copy") if is_valid else pytest.raises(OSError, match="503"):
        assert read_values(url) == ["text"]
    server.add_page("/my%20a.txt", b"new")
    assert read_values(url) == ["new"]


@pytest.mark.parametrize(
    ("status", "path", "body", "message"),
    [
        (202, "/a.txt", b"", "status 202"),
        (206, "/a.txt", b"a part", "status 206"),
        (200, "/uc?id=1", b"<!DOCTYPE html><p>Quota exceeded", "HTML page"),
        (200, "/a.txt", b'\xef\xbb\xbf<?xml version="1.0"?>\n<!-- error -->\n<html lang="en">', "HTML page"),
        (200, "/a.csv", b"<HEAD><TITLE>Error</TITLE></HEAD>", "HTML page"),
    ],
)
def test_response_that_is_not_the_file_raises_and_is_not_cached(server, status, path, body, message):
    server.status = status
    with pytest.raises((OSError, ValueError), match=message):
        download(server.add_page(path, body), "cache")
    assert list(Path("cache/downloads").glob("[!.]*")) == []


@pytest.mark.parametrize("status", [429, 503])
def test_transient_error_is_retried(server, status):
    server.failures = [status]
    assert download(server.add_page("/a.txt", b"text"), "cache").read_bytes() == b"text"


@pytest.mark.parametrize(("status", "request_count"), [(400, 1), (403, 1), (404, 1), (501, 1), (503, 3)])
def test_request_count_depends_on_error_status(server, status, request_count):
    with pytest.raises(OSError, match=r"a\.txt"):
        download(server.add_page("/a.txt", status), "cache")
    assert len(server.requests) == request_count


def test_refused_connection_is_not_retried(server, caplog):
    caplog.set_level(logging.DEBUG, "lit_seq")
    server.shutdown()
    server.server_close()
    with pytest.raises(OSError, match="ClientConnectorError"):
        download(server.add_page("/a.txt", b"text"), "cache")
    assert "Retrying" not in caplog.text


def test_checkpoint_url_with_permanent_status_is_not_retried(server, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "lit_seq")
    monkeypatch.setattr("lit_seq.core.filesystems.RETRY_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(OSError, match="410"):
        SequenceDataModule.from_checkpoint(server.add_page("/last.ckpt", 410))
    assert "Retrying" not in caplog.text


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("a.txt", gzip.compress(b"text")),
        ("a.txt.gz", gzip.compress(b"text")),
        ("a.txt.gz", gzip.compress(gzip.compress(b"text"))),
        ("a.txt.xz", gzip.compress(COMPRESSORS["xz"](b"text"))),
        ("a.tgz", build_archive("tgz", {"a.txt": b"text"})),
    ],
    ids=["text", "gzip", "gzip twice", "xz", "tar"],
)
def test_gzip_content_encoding_is_decoded(server, name, body):
    server.headers = {"Content-Encoding": "gzip"}
    assert read_values(server.add_page(f"/{name}", body)) == ["text"]


@pytest.mark.parametrize("stem", ["corpus_" * 12 + "text_document", "my%20corpus"])
def test_remote_megatron_pair_keeps_its_name(server, stem):
    write_indexed("a", [[4, 2]], megatron=True)
    server.add_page(f"/{stem}.bin", Path("a.bin").read_bytes())
    assert read_values(server.add_page(f"/{stem}.idx", Path("a.idx").read_bytes())) == [[4, 2]]


def test_container_before_at_sign_is_not_a_user_name(monkeypatch):
    class AzureFileSystem(MemoryFileSystem):
        protocol, store, pseudo_dirs = "abfs", {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return re.sub(r"^abfs://(\w+)@[^/]+", r"/\1", path).rstrip("/")

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "abfs", AzureFileSystem)
    fsspec.filesystem("abfs").pipe("/container/d/a.txt", b"text")
    root = "abfs://container@account.invalid/d"
    assert read_rows(f"{root}/a.txt") == read_rows(f"{root}/*.txt") == [(f"{root}/a.txt", 1, "text")]


# Imports once, then forks a process for each input line and prints its pid.
FORK_SERVER_SCRIPT = """
import os, sys, aiohttp
from lit_seq.sources import download
for url in sys.stdin:
    if (child := os.fork()) == 0:
        download(url.strip(), "cache")
        os._exit(0)
    print(child, flush=True)
sys.exit(any(os.wait()[1] for _ in range(int(sys.argv[1]))))
"""


def start_fork_server(child_count):
    command = [sys.executable, "-c", FORK_SERVER_SCRIPT, str(child_count)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)


def test_concurrent_processes_transfer_file_once(server):
    server.delay_seconds = 0.5
    url = server.add_page("/a.txt", b"text")
    with start_fork_server(child_count=8) as process:
        process.communicate(f"{url}\n" * 8, timeout=60)
    assert process.returncode == 0
    assert download(url, "cache").read_bytes() == b"text"
    assert len(server.transfers) == 1


def test_download_after_sigkill_is_complete_and_removes_staging_directories(server):
    members = {f"d/{number}": bytes([number]) * 9_000 for number in range(40)}
    body, rng, interrupted = build_archive("tar.gz", members), random.Random(0), 0
    server.delay_seconds = 0.004
    with start_fork_server(child_count=0) as process:
        for attempt in range(50):
            url = server.add_page(f"/{attempt}.tar.gz", body)
            server.half_sent.clear()
            print(url, file=process.stdin)
            child = int(process.stdout.readline())
            assert server.half_sent.wait(30)
            time.sleep(rng.uniform(0, 0.02))
            os.kill(child, signal.SIGKILL)
            interrupted += bool(find_staging_directories())
            directory = download(url, "cache")
            assert {f"d/{path.name}": path.read_bytes() for path in directory.iterdir()} == members
            assert find_staging_directories() == []
    assert interrupted


def test_download_removes_stale_staging_directory(server):
    url = server.add_page("/a.txt", b"text")
    Path("cache/downloads", f".{socket.gethostname()}+0.part", "old").mkdir(parents=True)
    assert download(url, "cache").read_bytes() == b"text"
    assert (find_staging_directories(), len(server.transfers)) == ([], 1)


@pytest.fixture
def bucket(s3_server):
    return s3_server.filesystem


def test_s3_objects_and_globs_are_read(bucket, caplog):
    bucket.pipe({"corpus/2.txt.gz": gzip.compress(b"b"), "corpus/1.txt": b"a"})
    caplog.set_level(logging.DEBUG)
    expected = [("s3://corpus/1.txt", 1, "a"), ("s3://corpus/2.txt.gz", 1, "b")]
    assert read_rows("s3://corpus/*.txt*") == read_rows("s3://dummy:SEC/RET@corpus/?.txt*") == expected
    assert "SEC/RET" not in caplog.text
    bucket.pipe("corpus/3.txt", b"c")
    assert read_values("s3://corpus/*.txt*") == ["a", "b", "c"]
    for missing in "s3://corpus/4.txt", "s3://corpus/*.csv":
        with pytest.raises(FileNotFoundError, match=re.escape(missing)):
            read_values(missing)


def test_changed_s3_object_is_downloaded_again(bucket):
    for text in "old", "new":
        bucket.pipe("corpus/changed.txt", text.encode())
        assert read_values("s3://corpus/changed.txt") == [text]


@pytest.mark.parametrize("key", ["c#/a#1.jsonl", "b[1].jsonl", "100%25.jsonl"])
def test_s3_key_with_special_characters_keeps_its_format(bucket, key):
    bucket.pipe(f"corpus/special/{key}", b'{"text": "a"}')
    assert read_rows(f"s3://corpus/special/{key}") == [(f"s3://corpus/special/{key}", 1, "a")]


def test_remote_glob_skips_hidden_files_and_works_offline(bucket, monkeypatch):
    bucket.pipe({f"corpus/spark/{key}": key.encode() for key in ("part-0", ".part-0.crc", ".tmp/part-1")})
    assert read_values("s3://corpus/spark/.*") == [".part-0.crc"]
    assert read_values("s3://corpus/spark/**") == ["part-0"]
    monkeypatch.setattr(fsspec, "url_to_fs", mock.Mock(side_effect=ConnectionRefusedError))
    with pytest.warns(UserWarning, match="Using the cached (listing|copy)"):
        assert read_values("s3://corpus/spark/**") == ["part-0"]


def test_missing_s3fs_error_names_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "_registry", {})
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    with pytest.raises(ImportError, match=r'pip install ".\[s3\]"'):
        download("s3://corpus/a.txt", "cache")
