"""Files of release 0.1, which every later release must open. Never regenerate them."""

import json
import shutil
from pathlib import Path

from building import read_rows

from lit_seq.build import encode_in_memory
from lit_seq.fields import FieldEncoders
from lit_seq.sources import Records
from lit_seq.store import Store

SAVED = Path(__file__).with_name("version_1")
RECORDS = [
    {"text": "the cat saw the dog", "tags": "D N V D N", "y": "pets"},
    {"text": "", "tags": "", "y": ""},
    {"text": "é", "tags": "N", "y": "other"},
]
EXPECTED = {
    "text": [[2, 4, 5, 7, 4, 6], [2, 8]],
    "tags": [[-100, 0, 1, 2, 0, 1], [-100, 1]],
    "chars": [[[], [2, 5, 4], [6, 3, 2], [10, 3, 11], [2, 5, 4], [7, 9, 8]], [[], [12]]],
    "y": [1, 0],
}


def test_version_1_store_opens():
    store = Store.open(shutil.copytree(SAVED / "store", "store"))
    assert {name: read_rows(store, name) for name in store.columns} == EXPECTED
    assert (store.blanks.tolist(), store.origins([1])[1].tolist()) == ([1], [3])


def test_version_1_state_gives_same_ids():
    encoders = FieldEncoders.from_state(json.loads((SAVED / "codecs.json").read_bytes()))
    store = encode_in_memory(Records(RECORDS[::2]), encoders)
    assert {name: read_rows(store, name) for name in encoders} == EXPECTED
