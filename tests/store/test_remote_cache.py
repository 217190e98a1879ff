"""A cache in a bucket gives the batches of a local one, on machines with little disk and no source files."""

import gc
import json
import logging
import pickle
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
from s3_server import ACCESS_KEY, SECRET_KEY, fail_first_attempts
from support import to_comparable

from lit_seq import Buckets, Chars, Label, Mixture, Packing, SequenceDataModule, Tags, Text, Windows
from lit_seq.augment import MaskTokens
from lit_seq.build import list_cache
from lit_seq.preprocessing.cache import open_storage

URL = "s3://corpus/cache"
FILES = "data/*.jsonl"


def write_file(index, record_count=24):
    rng, path = random.Random(index), Path(f"data/{index}.jsonl")
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        for _ in range(record_count):
            words = [f"w{rng.randrange(400)}" for _ in range(rng.randint(1, 400))]
            record = {"text": " ".join(words), "tags": [word[-1] for word in words], "label": words[0][-1]}
            print(json.dumps(record), file=file)


@pytest.fixture(autouse=True)
def _write_corpus():
    for index in range(3):
        write_file(index)
    yield
    wait_for_copies()


@pytest.fixture
def switch_machine(tmp_path, monkeypatch):
    """Return a function that moves to a directory with no source files and an empty local cache."""

    def enter_directory(name="other"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setenv("LIT_SEQ_CACHE", str(tmp_path / name / "cache"))

    return enter_directory


def wait_for_copies():
    for thread in threading.enumerate():
        if thread.name == "lit_seq-copy":
            thread.join()


def load_batches(data, split="train", **options):
    return to_comparable(list(data.loader(split, **options).batches(0)))


def list_shard_requests(server):
    return [request for request in server.requests if request[0] == "GET" and "/shards/" in request[1]]


def count_local_bytes():
    return sum(path.stat().st_size for path in Path("cache").rglob("*") if path.is_file())


SETTINGS = {
    "masked": lambda: {"train": FILES, "augment": [MaskTokens()], "batching": Buckets(2048)},
    "packed": lambda: {"train": FILES, "batching": Packing(256, 1024)},
    "windows": lambda: {"train": FILES, "batching": Windows(128, 1024, concatenate=True)},
    "mixture": lambda: {"train": Mixture({"a": "data/0.jsonl", "b": "data/[12].jsonl"})},
    "aligned": lambda: {
        "train": FILES,
        "fields": {"text": Text(), "tags": Tags(), "chars": Chars(column="text"), "label": Label()},
    },
}


@pytest.mark.parametrize("name", SETTINGS)
def test_batches_equal_local_ones_without_source_files(name, switch_machine, tmp_path, monkeypatch):
    for limit in "blocks.MAX_READ_BYTES", "blocks.MAX_UNREAD_BYTES", "reader.MAX_PREFETCHED_BYTES":
        monkeypatch.setattr(f"lit_seq.store.remote.{limit}", 16_384)  # less than the corpus
    url = f"memory://{tmp_path.name}"
    local = SequenceDataModule(**SETTINGS[name](), val=0.2)
    val_name = "b" if name == "mixture" else None
    expected = load_batches(local, rank=1, ranks=2), load_batches(local, "val", name=val_name)
    SequenceDataModule(**SETTINGS[name](), val=0.2, cache_dir=url).prepare_data()
    switch_machine()
    data = SequenceDataModule(**SETTINGS[name](), val=0.2, cache_dir=url, local_cache_size=0)
    data.load_state_dict(local.state_dict())
    data = pickle.loads(pickle.dumps(data))
    assert (load_batches(data, rank=1, ranks=2), load_batches(data, "val", name=val_name)) == expected
    assert not list(Path().rglob("shards"))


def test_faulty_replies_change_no_batch_and_no_credential_is_stored(s3_server, switch_machine, caplog):
    caplog.set_level(logging.DEBUG, "lit_seq")
    expected = load_batches(SequenceDataModule(FILES))
    s3_server.select_fault = fail_first_attempts(["corrupt", 503])
    SequenceDataModule(FILES, cache_dir=URL).prepare_data()
    switch_machine()
    s3_server.select_fault = fail_first_attempts(["corrupt", "truncate", 500])
    data = SequenceDataModule(FILES, cache_dir=URL)
    assert load_batches(data) == expected
    wait_for_copies()
    s3_server.select_fault = lambda *request: None
    s3_server.requests.clear()
    assert load_batches(data) == expected
    assert not s3_server.requests

    stored = [
        caplog.text.encode(),
        pickle.dumps(data),
        *s3_server.filesystem.cat(URL, recursive=True, on_error="omit").values(),
    ]
    stored += [path.read_bytes() for path in Path("..").rglob("*") if path.is_file()]
    assert "Retrying" in caplog.text
    assert not any(key.encode() in content for content in stored for key in (ACCESS_KEY, SECRET_KEY))


@pytest.mark.parametrize(("fault", "message"), [("corrupt", "is corrupt"), (403, "Check the credentials")])
def test_persistent_fault_raises_and_is_not_cached(s3_server, fault, message):
    data = SequenceDataModule("data/0.jsonl", cache_dir=URL, local_cache_size=0)
    data.prepare_data()
    s3_server.select_fault = lambda *request: fault
    with pytest.raises(OSError, match=f"{URL}/shards/.*{message}"):
        load_batches(data)
    s3_server.select_fault = lambda *request: None
    assert load_batches(data) == load_batches(SequenceDataModule("data/0.jsonl"))


@pytest.mark.slow
def test_rank_requests_only_its_blocks_and_prefetches_all_of_them(s3_server, monkeypatch):
    from lit_seq.store.remote.range_requests import RangeRequestQueue

    write_file(3, record_count=1500)
    data = SequenceDataModule(FILES, augment=[MaskTokens()], cache_dir=URL, local_cache_size=0)
    loader, submit, urgent_requests = data.loader("train"), RangeRequestQueue.submit, []

    def record_urgent_requests(queue, requests, is_urgent=False):
        urgent_requests.extend(requests * is_urgent)
        submit(queue, requests, is_urgent=is_urgent)

    monkeypatch.setattr(RangeRequestQueue, "submit", record_urgent_requests)
    s3_server.requests.clear()
    (batch,) = loader.batches(0, 7, 8)
    assert 0 < len(list_shard_requests(s3_server)) <= batch["meta"]["examples"] + 1
    assert not urgent_requests


def test_ranks_share_one_limit_and_evict_only_closed_stores(switch_machine, tmp_path, monkeypatch):
    monkeypatch.setattr("lit_seq.preprocessing.sharded_build.FINALIZED_BYTES", 0)  # a shard for each file
    url = f"memory://{tmp_path.name}"
    for index in range(3, 8):
        write_file(index)
    expected = load_batches(SequenceDataModule(FILES), rank=0, ranks=4)
    for train in FILES, "data/0.jsonl":
        SequenceDataModule(train, cache_dir=url).prepare_data()
    switch_machine()
    ranks = [SequenceDataModule(FILES, cache_dir=url, local_cache_size="60kB") for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(lambda rank: load_batches(ranks[rank], rank=rank, ranks=4), range(4)))
    wait_for_copies()
    copies = set(Path("cache").glob("*/*/shards/*/*"))
    assert batches[0] == expected
    assert 40_000 < count_local_bytes() <= 60_000

    for path in copies:  # a corrupt copy is not read either
        path.write_bytes(bytes(path.stat().st_size))
    assert (
        load_batches(SequenceDataModule(FILES, cache_dir=url, local_cache_size=60_000), rank=0, ranks=4)
        == expected
    )
    wait_for_copies()

    def count_new_copies():
        previous = set(Path("cache").glob("*/*/shards/*/*"))
        load_batches(
            SequenceDataModule("data/0.jsonl", cache_dir=url, local_cache_size=count_local_bytes() + 1000)
        )
        wait_for_copies()
        return len(set(Path("cache").glob("*/*/shards/*/*")) - previous)

    load_batches(ranks[0])
    assert not count_new_copies()
    ranks.clear()
    gc.collect()
    assert count_new_copies()


@pytest.mark.slow
def test_appending_on_another_machine_uploads_only_new_shards(s3_server, switch_machine):
    fields = {"text": Text(tokenizer="bytes")}
    SequenceDataModule(FILES, fields=fields, cache_dir=URL).prepare_data()
    uploads = [path for method, path, _ in s3_server.requests if method == "PUT" and "/shards/" in path]
    switch_machine("second")
    shutil.copytree("../data", "data")
    write_file(3)
    s3_server.requests.clear()
    SequenceDataModule(FILES, fields=fields, cache_dir=URL).prepare_data()
    assert (
        sum(method == "PUT" and "/shards/" in path for method, path, _ in s3_server.requests)
        == len(uploads) // 3
    )
    switch_machine("third")
    assert len(SequenceDataModule(FILES, fields=fields, cache_dir=URL).store("train")) == 4 * 24


@pytest.mark.slow
def test_source_in_bucket_is_downloaded_only_if_changed(s3_server, switch_machine):
    s3_server.filesystem.pipe({"corpus/raw/a.txt": b"a b", "corpus/raw/b.txt": b"c"})
    SequenceDataModule("s3://corpus/raw/*.txt", cache_dir=URL).prepare_data()
    switch_machine()
    s3_server.requests.clear()
    assert len(SequenceDataModule("s3://corpus/raw/*.txt", cache_dir=URL).store("train")) == 2
    assert not [path for method, path, _ in s3_server.requests if method == "GET" and "/raw/" in path]
    data = SequenceDataModule(
        "s3://corpus/raw/*.txt", fields={"text": Text(tokenizer="chars")}, cache_dir=URL
    )
    assert " " in data.vocab()
    s3_server.filesystem.pipe("corpus/raw/b.txt", b"c\nd")
    assert len(SequenceDataModule("s3://corpus/raw/*.txt", cache_dir=URL).store("train")) == 3


def test_unprepared_settings_without_source_files_raise(switch_machine, tmp_path):
    url = f"memory://{tmp_path.name}"
    SequenceDataModule(FILES, cache_dir=url).prepare_data()
    switch_machine()
    with pytest.raises(FileNotFoundError, match=r"No file matches .*lit-seq prepare"):
        SequenceDataModule(FILES, fields={"text": Text(lowercase=True)}, cache_dir=url).prepare_data()


@pytest.mark.slow
def test_corrupt_local_entry_is_fetched_again_and_emptied_bucket_is_refilled(s3_server):
    expected = load_batches(SequenceDataModule(FILES))
    (data := SequenceDataModule(FILES, cache_dir=URL)).prepare_data()
    (data.store("train").path / "0.bin").write_bytes(b"corrupt")
    s3_server.requests.clear()
    assert load_batches(SequenceDataModule(FILES, cache_dir=URL, local_cache_size=0)) == expected
    assert {method for method, *_ in s3_server.requests} == {"GET"}
    s3_server.filesystem.rm(URL, recursive=True)
    assert load_batches(SequenceDataModule(FILES, cache_dir=URL, local_cache_size=0)) == expected


@pytest.mark.slow
def test_local_copy_is_listed_and_removed_without_changing_the_bucket(switch_machine, tmp_path):
    url = f"memory://{tmp_path.name}"
    expected = load_batches(SequenceDataModule(FILES, cache_dir=url))
    switch_machine()
    load_batches(SequenceDataModule(FILES, cache_dir=url))
    wait_for_copies()
    (entry,) = list_cache()
    assert (entry.kind, entry.size) == ("copy", count_local_bytes())
    assert [Path(name).name for name in entry.origin] == ["0.jsonl", "1.jsonl", "2.jsonl"]
    entry.remove()
    assert (list_cache(), count_local_bytes()) == ([], 0)
    assert load_batches(SequenceDataModule(FILES, cache_dir=url)) == expected


def test_entries_in_bucket_are_listed_verified_and_removed(s3_server):
    fields = {"text": Text(tokenizer="bytes")}
    for train in "data/[01].jsonl", "data/0.jsonl":
        SequenceDataModule(train, fields=fields, cache_dir=URL).prepare_data()
    stores = {entry.examples: entry for entry in list_cache(URL) if entry.kind == "store"}
    assert stores.keys() == {24, 48}
    own_files = stores[48].shard_files.keys() - stores[24].shard_files.keys()
    name = max(own_files, key=stores[48].shard_files.get)
    s3_server.filesystem.pipe(f"{URL}/{name}", bytes(stores[48].shard_files[name]))
    assert name in stores[48].verify()
    stores[48].remove()
    assert stores[24].verify() is None
    assert not any(s3_server.filesystem.exists(f"{URL}/{name}") for name in own_files)
    assert [entry.kind for entry in list_cache(URL)].count("store") == 1


@pytest.mark.parametrize("cache_dir", ["shared", "s3://corpus"])
def test_removing_all_entries_keeps_the_users_files(s3_server, cache_dir):
    filesystem, root = (s3_server.filesystem, "corpus") if "://" in cache_dir else fsspec.url_to_fs(cache_dir)
    names = ["shards/train-000.tar", "shards/00/part.parquet", "tasks/01/a.py", "stores/a/b", "downloads/a/b"]
    paths = [f"{root}/{name}" for name in names]
    for path in paths:
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        filesystem.pipe(path, b"data")
    SequenceDataModule(FILES, val=0.2, cache_dir=cache_dir).prepare_data()
    for entry in list_cache(cache_dir):
        entry.remove()
    remaining = {path for name in names for path in filesystem.find(f"{root}/{name.partition('/')[0]}")}
    assert remaining == set(paths)


def test_verification_retries_corrupt_replies(s3_server):
    SequenceDataModule("data/0.jsonl", fields={"text": Text(tokenizer="bytes")}, cache_dir=URL).prepare_data()
    s3_server.select_fault = fail_first_attempts(["corrupt", "truncate"], path_part="/shards/")
    assert [entry.verify() for entry in list_cache(URL)] == [None, None]


def test_lease_excludes_another_node_until_it_expires(s3_server, switch_machine, monkeypatch):
    first = open_storage(URL)
    switch_machine()
    with first.lock("task"):
        with open_storage(URL).lock("task", wait=False) as has_lock:
            assert not has_lock
        monkeypatch.setattr("lit_seq.store.remote.leases.TIMEOUT_SECONDS", 0)
        with open_storage(URL).lock("task") as has_lock:
            assert has_lock
    assert not s3_server.filesystem.find(URL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_dir": "s3://key:SECRET@corpus/a"}, "`cache_dir` must be a URL without credentials"),
        (
            {"cache_dir": "memory://a", "local_cache_size": "ten"},
            "`local_cache_size` must be a number of bytes",
        ),
        ({"cache_dir": Path("s3://corpus/a")}, "Pass a URL as a string"),
    ],
)
def test_invalid_argument_is_rejected(options, message):
    with pytest.raises(ValueError, match=message) as error:
        SequenceDataModule(FILES, **options)
    assert "SECRET" not in str(error.value)
