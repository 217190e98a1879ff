import errno
import fcntl
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from lit_seq.core.atomic_file import open_atomic, write_memo

PATH = Path("file")
KILLED_WRITER = """
import os, pathlib, signal
from lit_seq.core.atomic_file import open_atomic
with open_atomic(pathlib.Path("file")) as file:
    file.write(b"incomplete")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def write_file(content):
    with open_atomic(PATH) as file:
        file.write(content)


@pytest.mark.parametrize(("overwrite", "success_count"), [(True, 4), (False, 1)])
def test_concurrent_writers_leave_the_complete_content_of_one(overwrite, success_count):
    barrier = Barrier(4, timeout=30)

    def write_content(content):
        with open_atomic(PATH, overwrite=overwrite) as file:
            for _ in range(3):
                file.write(content)
                file.flush()
                barrier.wait()
        return content * 3

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(write_content, content) for content in (b"a", b"b", b"c", b"d")]
    contents = [future.result() for future in futures if not isinstance(future.exception(), FileExistsError)]
    assert len(contents) == success_count
    assert PATH.read_bytes() in contents
    assert list(Path().iterdir()) == [PATH]


def test_file_created_during_write_is_not_overwritten():
    with pytest.raises(FileExistsError), open_atomic(PATH, overwrite=False):
        PATH.write_text("first")
    assert PATH.read_text() == "first"


def test_killed_writer_keeps_old_content_and_next_writer_deletes_its_temporary_file():
    write_file(b"old")
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER]).returncode == -signal.SIGKILL
    assert sorted(path.read_bytes() for path in Path().iterdir()) == [b"incomplete", b"old"]
    assert PATH.read_bytes() == b"old"
    write_file(b"new")
    assert list(Path().iterdir()) == [PATH]


@pytest.mark.parametrize("has_locks", [True, False])
def test_writer_deletes_stale_temporary_file_but_not_that_of_running_writer(monkeypatch, has_locks):
    def raise_unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    stale_path = Path(".file.0.partial")
    stale_path.touch()
    os.utime(stale_path, (0, 0))
    with open_atomic(PATH) as file:
        write_file(b"inner")
        file.write(b"outer")
    assert PATH.read_bytes() == b"outer"
    assert list(Path().iterdir()) == [PATH]


def test_write_memo_ignores_unwritable_path():
    write_memo(PATH, [1])
    write_memo(PATH / "child", [2])
    assert PATH.read_text() == "[1]"
