import errno
import os
import random
import resource
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest
from building import create_source, fit_fields, read_rows
from resume.processes import FORK_CONTEXT

from lit_seq.build import Builder, get_cache_dir
from lit_seq.fields import Text
from lit_seq.preprocessing.tasks import EncodeTask

FIELDS = {"text": Text()}


@pytest.fixture(scope="module")
def processes():
    """A context that forks children from a single-threaded server that has imported the package."""
    return FORK_CONTEXT


@pytest.fixture
def corpus():
    Path("a.txt").write_text("".join(f"w{n % 5000} of {n % 7} and w{n}\n" for n in range(30_000)))
    return Path("a.txt").absolute()


def start_child(processes, function, *arguments):
    # Passed as source code, because a child cannot import a test module by its name.
    script = str(Path(__file__).with_name("child_processes.py"))
    code = f"import runpy; runpy.run_path({script!r})[{function!r}](*a)"
    receiver, sender = processes.Pipe(duplex=False)
    child = processes.Process(target=exec, args=(code, {"a": (sender, *arguments)}), daemon=True)
    child.start()
    sender.close()
    return child, receiver


def test_eight_processes_build_one_store_once(processes, corpus):
    barrier = processes.Barrier(8)
    children = [
        start_child(processes, "build_after_barrier", corpus, get_cache_dir(), barrier) for _ in range(8)
    ]
    keys, reads = zip(*(receiver.recv() for _, receiver in children), strict=True)
    assert (len(set(keys)), sum(reads)) == (1, 1)
    assert [path.name for path in get_cache_dir().glob("stores/*")] == [keys[0]]


def test_eight_processes_agree_without_file_locks(processes, corpus):
    get_cache_dir().mkdir()
    (get_cache_dir() / "locks").touch()
    barrier = processes.Barrier(8)
    children = [
        start_child(processes, "build_after_barrier", corpus, get_cache_dir(), barrier) for _ in range(8)
    ]
    keys, reads = zip(*(receiver.recv() for _, receiver in children), strict=True)
    assert len(set(keys)) == 1 < sum(reads)
    assert [path.name for path in get_cache_dir().glob("stores/*")] == [keys[0]]


def test_build_error_is_raised_in_every_waiting_process(processes, corpus):
    corpus.write_bytes(corpus.read_bytes() + b"\xff\n")
    barrier = processes.Barrier(3)
    children = [
        start_child(processes, "build_after_barrier", corpus, get_cache_dir(), barrier) for _ in range(3)
    ]
    assert all("line 30001" in receiver.recv() for _, receiver in children)


@pytest.mark.parametrize("kills", [8, pytest.param(50, marks=pytest.mark.slow)])
def test_killed_build_is_repeated_and_stale_files_are_removed(processes, corpus, kills):
    expected = (fit_fields(FIELDS, corpus)[1].path / "manifest.json").read_bytes()
    rng, stale_count = random.Random(0), 0
    for index in range(kills):
        cache = Path(f"cache{index}").absolute()
        # Half are killed at a random time, and half while the store's files are being written.
        child, receiver = start_child(processes, "notify_and_build", corpus, cache, index % 2)
        receiver.recv()
        time.sleep(rng.uniform(0, 0.003 if index % 2 else 0.05))
        os.kill(child.pid, signal.SIGKILL)
        child.join()
        stale_count += any(cache.rglob(".*.part*"))
        (store,) = Builder(FIELDS, cache).fit([create_source(corpus)])[1]
        assert (store.path / "manifest.json").read_bytes() == expected
        assert not [*cache.glob("*/.*.part"), *cache.glob("shards/*/.*")]
        shutil.rmtree(cache)
    assert stale_count


def test_full_disk_raises_and_leaves_no_store(corpus):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Cannot write to the cache .* Free space .* cache_dir"):
            fit_fields(FIELDS, corpus)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(get_cache_dir().glob("stores/*"))
    assert len(fit_fields(FIELDS, corpus)[1]) == 30_000


def test_read_only_cache_serves_hits_and_raises_on_miss(processes):
    with tempfile.TemporaryDirectory() as name:  # pytest's own directory is not readable by other users
        directory = Path(name)
        for file in ("built.txt", "new.txt"):
            (directory / file).write_text(f"a b {file}\n")
        Builder(FIELDS, directory / "first").fit([create_source(directory / "built.txt")])
        shutil.copytree(directory / "first", directory / "cache")
        for path in (directory, *directory.rglob("*")):
            path.chmod(0o555)
        _, receiver = start_child(processes, "build_without_write_access", directory)
        warm, derived, (error_number, message) = receiver.recv()
    assert (warm, derived, error_number) == ([3, 4, 5], [0, 1], errno.EACCES)
    assert f"Cannot write to the cache {directory / 'cache'}" in message


def test_file_modified_during_build_raises(corpus, monkeypatch):
    encode_source, text = EncodeTask._encode, corpus.read_text()

    def edit_and_restore(*arguments):
        corpus.write_text(text.upper())
        split = encode_source(*arguments)
        corpus.write_text(text)
        return split

    monkeypatch.setattr(EncodeTask, "_encode", edit_and_restore)
    with pytest.raises(ValueError, match=r"a\.txt changed while it was being read"):
        fit_fields(FIELDS, corpus)
    assert not list(get_cache_dir().glob("stores/*"))


@pytest.mark.parametrize("pattern", ["stores/*/1.bin", "codecs/*/0.bin", "shards/*/*"])
@pytest.mark.parametrize("corrupt", [lambda data: data[:-2], lambda data: data[:50] + b"!" + data[51:]])
def test_corrupt_entry_is_rebuilt(corpus, pattern, corrupt):
    encoders, store = fit_fields(FIELDS, corpus)
    expected = encoders.fingerprint, read_rows(store)
    for file in get_cache_dir().glob(pattern):
        file.write_bytes(corrupt(file.read_bytes()))
    with pytest.warns(UserWarning, match="building it again"):
        encoders, store = fit_fields(FIELDS, corpus)
    assert (encoders.fingerprint, read_rows(store)) == expected


def test_store_of_newer_version_raises_and_is_unchanged(corpus):
    manifest = fit_fields(FIELDS, corpus)[1].path / "manifest.json"
    manifest.write_text('{"version": 3}')
    with pytest.raises(ValueError, match=r"[Uu]pgrade lit_seq"):
        fit_fields(FIELDS, corpus)
    assert manifest.read_text() == '{"version": 3}'
