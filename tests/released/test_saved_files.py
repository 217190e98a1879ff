"""Vocabularies, record files, objects and state dicts that a release saved load unchanged."""

import pytest
import torch
from released.scenarios import LOOP_SCENARIOS, make_data, make_object, make_records, snapshot_batches
from released.snapshots import assert_snapshots_match, read_expected, take_snapshot

from lit_seq.store import RecordFile, load_object, merge_records, write_records
from lit_seq.vocab import Vocabulary, read_vocabulary


@pytest.fixture(autouse=True)
def _copy_saved_files(copy_fixtures):
    copy_fixtures("saved")


def test_vocabulary_loads():
    expected = read_expected("vocabulary")
    for vocab in (
        Vocabulary.load("saved/vocab.json"),
        read_vocabulary("saved/vocab.json"),
        Vocabulary.from_state(torch.load("saved/vocab_state.pt", weights_only=True)),
    ):
        assert list(map(str, vocab)) == expected["tokens"]
        assert dict(vocab.roles) == expected["roles"]
        assert list(map(int, vocab.counts)) == expected["counts"]
        assert vocab.fingerprint == expected["fingerprint"]


def test_record_file_loads():
    records = RecordFile("saved/all.records")
    for key, expected in make_records().items():
        assert take_snapshot(list(records[key])) == take_snapshot(expected)


def test_record_file_merges_with_a_new_one():
    write_records("new.records", make_records())
    merge_records("merged.records", ["saved/all.records", "new.records"])
    records = RecordFile("merged.records")
    for key, expected in make_records().items():
        assert take_snapshot(list(records[key])) == take_snapshot(expected * 2)


def test_object_loads():
    assert take_snapshot(load_object("saved/object.pt")) == take_snapshot(make_object())


@pytest.mark.parametrize("name", LOOP_SCENARIOS)
def test_loop_without_a_trainer_resumes(name):
    state = torch.load(f"saved/{name}.pt", weights_only=True)
    data = make_data(name)
    data.load_state_dict(state["data"])
    loader = data.train_dataloader()
    loader.load_state_dict(state["loader"])
    snapshots = snapshot_batches(data, loader) + snapshot_batches(data, loader)
    assert_snapshots_match(snapshots, read_expected(f"loop_{name}"))
