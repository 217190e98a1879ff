import io
import json
from pathlib import Path

import pytest
import torch
from building import encode_split, fit_fields, read_rows

from lit_seq.build import Builder
from lit_seq.fields import Chars, FieldEncoders, Ids, Label, Numbers, Tags, Text
from lit_seq.sources import Records
from lit_seq.vocab import UNK, Vocabulary

RECORDS = [{"a": "x Y", "b": "the", "tags": "p q", "n": [0.5, 1], "y": "k", "ids": [1]}]


def test_state_restores_every_field_type_without_files():
    Path("dict.txt").write_text("the 9\n")
    fields = {
        "a": Text(lowercase=True, eos=True, max_length=9, pad_left=True),
        "shared": Text(column=["a", "b"], vocab="a"),
        "b": Text(vocab=Path("dict.txt")),
        "provided": Text(column="b", vocab=Vocabulary([UNK, "the"])),
        "ids": Ids(size=3, special_ids=[0]),
        "tags": Tags(follows="a"),
        "n": Numbers(follows="a"),
        "chars": Chars(follows="a"),
        "y": Label(classes=["j", "k"]),
    }
    encoders, store = fit_fields(fields, RECORDS)
    Path("dict.txt").unlink()
    checkpoint = io.BytesIO()
    torch.save(encoders.state(), checkpoint)
    checkpoint.seek(0)
    state = torch.load(checkpoint, weights_only=True)
    assert state == json.loads(json.dumps(state))
    restored = FieldEncoders.from_state(state)
    assert (restored.fingerprint, restored.state()) == (encoders.fingerprint, state)
    assert (restored["a"].max_length, restored["a"].pad_left) == (9, True)
    reencoded = Builder(restored.fields, "elsewhere").encode(Records(RECORDS), restored)
    assert reencoded.key == store.key
    assert [read_rows(reencoded, name) for name in fields] == [read_rows(store, name) for name in fields]


def test_fingerprint_changes_only_when_ids_change():
    def get_fingerprint(texts=("a a b",), **settings):
        return fit_fields({"text": Text(**settings)}, list(texts))[0].fingerprint

    same = [
        get_fingerprint(),
        get_fingerprint(max_length=2, overflow="crop", pad_left=True),
        get_fingerprint(["a b"]),
    ]
    others = [get_fingerprint(["b b a"]), get_fingerprint(lowercase=True), get_fingerprint(eos=True)]
    assert len(set(same)) == 1
    assert len({same[0], *others}) == 4


def test_newer_state_version_raises():
    with pytest.raises(ValueError, match=r"version must be 1, got 2\. Upgrade"):
        FieldEncoders.from_state({"version": 2})


def test_unknown_field_name_raises_with_valid_names():
    encoders, _ = fit_fields({"text": Text()}, ["a"])
    with pytest.raises(KeyError, match=r"no field 'txt'. The fields are \['text'\]"):
        encoders["txt"]


def test_prediction_requires_only_one_text_field():
    encoders, _ = fit_fields({"de": Text(), "en": Text(vocab="de")}, [{"de": "ja", "en": "yes"}])
    assert list(encode_split(encoders, ["ja"], predict=True).columns) == ["de"]
    assert read_rows(encode_split(encoders, [{"en": "yes"}], predict=True), "en") == [[4]]
    with pytest.raises(ValueError, match="'de'"):
        encode_split(encoders, [{"fr": "oui"}], predict=True)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"y": Label()}, ValueError, "must contain a field with a length"),
        ({"text": "words"}, TypeError, r"fields\['text'\]` must be a Field"),
        ({"index": Text()}, ValueError, "reserved batch keys"),
        ({"a": Text(vocab="b"), "b": Text(vocab="a")}, ValueError, "must name a Text that has its own"),
        ({"a": Text(), "b": Text(vocab="a", tokenizer="chars")}, ValueError, "shares the tokenizer of 'a'"),
        ({"a": Text(vocab="typo")}, FileNotFoundError, r"a file or one of the fields \['a'\], got 'typo'"),
        ({"a": Text()}, ValueError, "'a' is fitted to a training corpus, but there is none"),
        (
            {"a": Text(tokenizer="bytes", eos=True, max_length=1)},
            ValueError,
            "must exceed its 1 special tokens",
        ),
    ],
)
def test_invalid_field_combination_raises(fields, error, message):
    with pytest.raises(error, match=message):
        Builder(fields).fit([])
