import errno
import fcntl
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from lit_seq import SequenceDataModule
from lit_seq.core import file_lock
from lit_seq.core.atomic_directory import create_directory_once, remove_stale_directories
from lit_seq.core.file_lock import try_lock, wait_for_lock

LOCK_PATH, TARGET = Path(".target.lock"), Path("target")


@pytest.fixture(params=["ENOLCK", "EOPNOTSUPP", "ENOSYS"])
def unsupported_flock(request, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(getattr(errno, request.param), request.param)

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(file_lock, "_HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(file_lock, "_HEARTBEAT_TIMEOUT_SECONDS", 0.5)


def test_concurrent_writers_commit_one_directory_without_locks(unsupported_flock):
    LOCK_PATH.write_text("12345\nother-host\n")  # the marker file of a killed `filelock` holder
    barrier = Barrier(3, timeout=30)

    def populate(directory):
        (directory / "first").touch()
        barrier.wait()
        remove_stale_directories(directory.parent)
        barrier.wait()
        (directory / "second").touch()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(create_directory_once, [TARGET] * 3, [populate] * 3))
    assert sorted(TARGET.iterdir()) == [TARGET / "first", TARGET / "second"]
    assert list(Path().glob(".*.part*")) == []


def test_build_ignores_lock_files_of_other_host_without_locks(unsupported_flock):
    Path("corpus.txt").write_text("a b\nc\n")
    SequenceDataModule("corpus.txt", cache_dir="first").prepare_data()
    Path("second/locks").mkdir(parents=True)
    for entry in [*Path("first/stores").iterdir(), *Path("first/codecs").iterdir()]:
        Path("second/locks", f"{entry.name}.lock").write_text("12345\nother-host\n")
    assert len(SequenceDataModule("corpus.txt", cache_dir="second").store("train")) == 2


def test_only_old_staging_directories_are_removed_without_locks(unsupported_flock):
    old, recent = (Path(f".{socket.gethostname()}+{index}.part") for index in range(2))
    old.mkdir()
    recent.mkdir()
    os.utime(old, (0, 0))
    remove_stale_directories(Path())
    assert list(Path().glob(".*.part")) == [recent]


def test_lock_without_heartbeat_times_out(short_timeout):
    with LOCK_PATH.open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        start = time.monotonic()
        create_directory_once(TARGET, lambda directory: (directory / "file").touch())
    assert time.monotonic() - start >= 0.5
    assert (TARGET / "file").exists()


def test_holder_with_heartbeat_excludes_waiter_beyond_timeout(short_timeout):
    events = []

    def record_waiter():
        with wait_for_lock(LOCK_PATH):
            events.append("waiter")

    with ThreadPoolExecutor(1) as pool, wait_for_lock(LOCK_PATH):
        pool.submit(record_waiter)
        time.sleep(1)
        events.append("holder")
    assert events == ["holder", "waiter"]


def test_exception_in_block_propagates_and_releases_lock():
    with pytest.raises(FileNotFoundError), wait_for_lock(LOCK_PATH):
        Path("absent").read_text()
    with try_lock(LOCK_PATH) as first, try_lock(LOCK_PATH) as second:
        assert (first, second) == ("acquired", "contended")


def test_lock_file_that_cannot_be_created_is_unavailable():
    Path("file").touch()
    with try_lock(Path("file/lock")) as result:
        assert result == "unavailable"
