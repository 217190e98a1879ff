"""An entry that release 0.1 fitted or encoded incorrectly is rebuilt."""

import json
import shutil
import warnings

import numpy as np
import pytest
from building import encode_split, fit_fields, read_rows

from lit_seq import Label, Tags, Text
from lit_seq.build import Builder, get_cache_dir, list_cache
from lit_seq.fields import FieldEncoders
from lit_seq.fields.categorical import CategoricalEncoder
from lit_seq.sources import Records, hold_out
from lit_seq.store import open_arrays, save_arrays
from lit_seq.vocab import Vocabulary


def write_released_entry(encoders, **last_field):
    """Replace the cached ``encoders`` with a state of release 0.1, and return it."""
    state = encoders.state()
    del state["revision"]
    state["fields"][-1] |= last_field
    (entry,) = (each for each in list_cache() if each.kind == "codecs")
    metadata = open_arrays(entry.path)[1]
    shutil.rmtree(entry.path)
    save_arrays(entry.path, {"state": np.frombuffer(json.dumps(state).encode(), np.uint8)}, metadata)
    return state


@pytest.mark.parametrize(
    ("field", "cell", "released_classes", "released_values", "values"),
    [
        (Tags(), "-100 0 1", ["-100", "0", "1"], [0, 1, 2], [-100, 0, 1]),
        (Tags(), "1.0 0 1", ["0", "1", "1.0"], [2, 0, 1], [1, 0, 1]),
        (Label(multiple=True), [0, 1, 0], ["0", "1"], [1, 1], [0, 1, 0]),
    ],
)
def test_wrong_classes_are_refitted_but_a_checkpoint_keeps_them(
    field, cell, released_classes, released_values, values
):
    fields, records = {"text": Text(), "y": field}, [{"text": "a b c", "y": cell}]
    state = write_released_entry(
        fit_fields(fields, records)[0], vocab=Vocabulary(released_classes).state(), facts={}
    )
    assert read_rows(encode_split(FieldEncoders.from_state(state), records), "y") == [released_values]
    with pytest.warns(UserWarning, match=r"earlier release fitted the fields \['y'\]"):
        assert read_rows(fit_fields(fields, records)[1], "y") == [values]


def test_entry_without_held_out_classes_is_refitted():
    train = hold_out(Records([{"text": "a", "y": number} for number in range(20)]), {"val": 0.3})["train"]
    builder = Builder({"text": Text(), "y": Label()})
    encoders, (store,) = builder.fit([train])
    write_released_entry(encoders, vocab=Vocabulary(list(map(str, read_rows(store, "y")))).state())
    with pytest.warns(UserWarning, match="earlier release"):
        assert len(builder.fit([train])[0]["y"].vocab) == 20


@pytest.mark.parametrize("side", ["left", "right"])
def test_entry_is_refitted_only_if_it_lacks_a_tokenizer_option(side):
    transformers = pytest.importorskip("transformers")
    transformers.BertTokenizer(truncation_side=side).save_pretrained("saved")
    fields = {"text": Text(tokenizer="saved")}
    encoders, _ = fit_fields(fields, ["a"])
    facts = {key: value for key, value in encoders["text"].fitted_state.items() if key != "truncation_side"}
    write_released_entry(encoders, facts=facts)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert fit_fields(fields, ["a"])[0]["text"].truncate_left == (side == "left")
    assert any("earlier release" in str(each.message) for each in caught) == (side == "left")


def test_store_with_another_spelling_as_unknown_is_rebuilt(monkeypatch):
    encoders, _ = fit_fields({"text": Text(), "y": Label()}, [{"text": "a", "y": True}])
    records = [{"text": "a", "y": "True"}]
    with monkeypatch.context() as patch:
        patch.delattr(CategoricalEncoder, "lookup_ids")
        assert read_rows(encode_split(encoders, records, predict=True), "y") == [-100]
    shutil.rmtree(get_cache_dir() / "tasks")  # release 0.1 had none
    with pytest.warns(UserWarning, match="earlier release stored wrong labels"):
        assert read_rows(encode_split(encoders, records, predict=True), "y") == [0]
