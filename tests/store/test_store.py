import hashlib
import json
import mmap
import os
import pickle
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest

from lit_seq.core.hashing import hash_json
from lit_seq.store import Column, DamagedError, Store, StoreWriter, open_arrays, readahead, write_arrays


def write_store(path, *chunks):
    """Write a store from chunks of (rows of ids, file index, first line). An empty row is an empty record."""
    with write_arrays(Path.cwd()) as arrays:
        writer = StoreWriter(arrays.append)
        for rows, file, line in chunks:
            values = np.array([token_id for row in rows for token_id in row], np.uint16)
            offsets = np.cumsum([0, *filter(None, map(len, rows))])
            column = Column(values, offsets, layers={"scored": values > 2})
            is_empty = np.array([not row for row in rows])
            writer.add(
                {"a/b": column}, np.full(len(rows), file, np.int32), np.arange(len(rows)) + line, is_empty
            )
        arrays.commit(Path(path), writer.get_metadata("key", {"note": 1}))
    return Path(path)


@pytest.fixture
def directory():
    return write_store("store", ([[1, 2], [], [3]], 0, 1), ([[]], 1, 1), ([[4, 5]], 2, 7))


def test_opened_store_has_written_values_in_read_only_arrays(directory):
    store = Store.open(directory)
    column = store.columns["a/b"]
    assert (len(store), store.key, store.info, store.blanks.tolist()) == (3, "key", {"note": 1}, [1, 3])
    assert (column.values.tolist(), column.offsets.tolist()) == ([1, 2, 3, 4, 5], [0, 2, 3, 5])
    assert column.layers["scored"].tolist() == [False, False, True, True, True]
    assert type(column.values) is np.ndarray
    assert not column.values.flags.writeable
    assert [item.tolist() for item in store.origins([2, 0, 1])] == [[2, 0, 0], [7, 1, 3]]
    with pytest.raises(IndexError, match="from 0 to 2"):
        store.origins([-1])


def test_stored_bytes_do_not_depend_on_chunk_boundaries():
    single_chunk = write_store("single", ([[1], [], [2, 3], [4]], 0, 1))
    three_chunks = write_store("three", ([[1]], 0, 1), ([[]], 0, 2), ([[2, 3], [4]], 0, 3))
    assert (single_chunk / "manifest.json").read_bytes() == (three_chunks / "manifest.json").read_bytes()


def test_mapped_store_pickles_as_path_and_in_memory_store_as_arrays(directory):
    assert b"scored" not in pickle.dumps(Store.open(directory))
    assert pickle.loads(pickle.dumps(Store.open(directory))).columns["a/b"].values.tolist() == [1, 2, 3, 4, 5]
    in_memory = Store({"y": Column(np.array([4, 5]))})
    assert (
        pickle.loads(pickle.dumps(in_memory)).key
        == in_memory.key
        != Store({"y": Column(np.array([4, 6]))}).key
    )


def test_columns_with_different_example_counts_raise():
    with pytest.raises(ValueError, match="one common number of examples"):
        Store({"a": Column(np.zeros(2)), "b": Column(np.zeros(2), np.array([0, 2]))})


def test_derived_arrays_are_recomputed_only_if_corrupt(directory):
    calls = []

    def compute():
        calls.append(1)
        return {"order": np.arange(6).reshape(3, 2)}

    for _ in range(2):
        order = Store.open(directory).get_derived_arrays("index", compute)["order"]
        assert order.tolist() == [[0, 1], [2, 3], [4, 5]]
    assert len(calls) == 1
    next(directory.glob("derived/*/0.bin")).write_bytes(bytes(48))
    assert Store.open(directory).get_derived_arrays("index", compute)["order"][2, 1] == 5
    Store.open(directory).get_derived_arrays("other", compute)
    assert len(calls) == 3


def test_derived_arrays_stay_in_memory_if_directory_is_deleted(directory):
    store = Store.open(directory)
    shutil.rmtree(directory)
    assert store.get_derived_arrays("index", lambda: {"order": np.arange(2)})["order"].tolist() == [0, 1]
    assert not directory.exists()


def overwrite_in_place(path, data):
    """Overwrite the start of the file, and restore its modification time."""
    stat = path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda directory: os.truncate(directory / "0.bin", 4),
        lambda directory: overwrite_in_place(directory / "0.bin", b"\x09"),
        lambda directory: (directory / "1.bin").unlink(),
        lambda directory: (directory / "manifest.json").unlink(),
        lambda directory: os.truncate(directory / "manifest.json", 50),
        lambda directory: (directory / "manifest.json").write_text("[1]"),
        lambda directory: (directory / "manifest.json").write_text(
            (directory / "manifest.json").read_text().replace("<u2", "<i2")
        ),
    ],
)
def test_open_raises_for_corrupt_store(directory, corrupt):
    corrupt(directory)
    with pytest.raises(DamagedError, match="store"):
        Store.open(directory)


def test_open_verifies_only_files_with_changed_signature(directory, monkeypatch):
    hashed, sha256 = [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda data: hashed.append(type(data)) or sha256(data))

    def count_checksums(path, **options):
        hashed.clear()
        Store.open(path, **options)
        return hashed.count(memoryview)

    shutil.copytree(directory, "copy")
    assert [count_checksums(path) for path in (directory, "copy", "copy")] == [0, 6, 0]
    assert count_checksums(directory, verify=True) == 6


def test_newer_format_version_is_not_reported_as_corruption(directory):
    (directory / "manifest.json").write_text('{"version": 3}')
    with pytest.raises(ValueError, match=r"format version of at most 2, got 3\. Upgrade lit_seq") as caught:
        Store.open(directory)
    assert not isinstance(caught.value, DamagedError)


def test_manifest_with_object_dtype_raises(directory):
    manifest = json.loads((directory / "manifest.json").read_text())
    del manifest["sha256"]
    manifest["arrays"][1]["dtype"] = "O"
    (directory / "manifest.json").write_text(json.dumps(manifest | {"sha256": hash_json(manifest)}))
    with pytest.raises(DamagedError, match="non-numeric dtype"):
        open_arrays(directory)


def test_second_commit_keeps_first_store_and_leaves_no_files(directory):
    write_store(directory, ([[9]], 0, 1))
    assert len(Store.open(directory)) == 3
    assert [path.name for path in Path.cwd().iterdir()] == ["store"]


def test_writer_deletes_only_abandoned_staging_directories():
    abandoned, remote, stale = (
        Path(f".{host}+{number}.part")
        for number, host in enumerate([socket.gethostname(), "remote", "remote"])
    )
    with write_arrays(Path.cwd()) as writer:
        for directory in (abandoned, remote, stale):
            directory.mkdir()
        os.utime(stale, (0, 0))
        write_store("store", ([[1]], 0, 1))
        assert [item.exists() for item in (writer.directory, abandoned, remote, stale)] == [
            True,
            False,
            True,
            False,
        ]


def test_prefetch_calls_madvise_only_after_major_faults(monkeypatch):
    advice, fault_counts = [], [0]

    class RecordingMemoryMap(bytes):
        def madvise(self, *arguments):
            advice.append(arguments)

    page = mmap.PAGESIZE
    monkeypatch.setattr(readahead, "_MIN_FILE_BYTES", 0)
    monkeypatch.setattr(readahead, "_count_major_faults", lambda: fault_counts[0])
    reader = readahead.ReadAhead(RecordingMemoryMap(3 * page))
    starts, stops = np.array([page // 2 + 1, page]), np.array([page // 2 + 3, 9 * page])
    for _ in range(3):
        reader.request(2 * starts, 2 * stops)
    assert advice == [
        (mmap.MADV_RANDOM,),
        (mmap.MADV_WILLNEED, page, 6),
        (mmap.MADV_WILLNEED, 2 * page, page),
    ]
    fault_counts[0] += 1
    reader.request(2 * starts, 2 * stops)
    assert len(advice) == 5


def test_prefetch_ignores_arrays_that_are_not_memory_mapped(directory, monkeypatch):
    monkeypatch.setattr(readahead, "_MIN_FILE_BYTES", 0)
    store = Store.open(directory)
    values = store.columns["a/b"].values
    for array in (values, values.copy(), store.blanks):
        store.prefetch(array, np.array([0, 3]), np.array([2, 9]))
    assert len(store._prefetchers) == 2
