import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lit_seq.core.atomic_directory import create_directory_once

TARGET = Path("target")
KILLED_WRITER = """
import os, pathlib, signal
from lit_seq.core.atomic_directory import create_directory_once
create_directory_once(pathlib.Path("target"), lambda _: os.kill(os.getpid(), signal.SIGKILL))
"""


def list_files(directory):
    return [path.name for path in directory.iterdir()]


def test_concurrent_callers_populate_once_and_all_see_complete_directory():
    calls = []

    def populate(directory):
        calls.append(directory)
        time.sleep(0.2)
        (directory / "file").touch()

    def create_and_list(_):
        create_directory_once(TARGET, populate)
        return list_files(TARGET)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(create_and_list, range(4))) == [["file"]] * 4
    assert len(calls) == 1


def test_killed_writer_creates_no_target_and_next_writer_deletes_its_staging_directory():
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER]).returncode == -signal.SIGKILL
    assert (TARGET.exists(), len(list(Path().glob(".*.part")))) == (False, 1)
    create_directory_once(TARGET, lambda directory: (directory / "file").touch())
    assert (list_files(TARGET), list(Path().glob(".*.part*"))) == (["file"], [])


def test_force_replaces_target_only_if_populate_succeeds():
    create_directory_once(TARGET, lambda directory: (directory / "old").touch())
    with pytest.raises(FileNotFoundError):
        create_directory_once(TARGET, lambda directory: (directory / "absent").read_text(), force=True)
    assert list_files(TARGET) == ["old"]
    create_directory_once(TARGET, lambda directory: (directory / "new").touch(), force=True)
    assert list_files(TARGET) == ["new"]
