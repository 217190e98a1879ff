import enum
import importlib
import json
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from building import encode_split, fit_fields, read_rows, read_tokens

from lit_seq import Buckets, Encoder, Label, SequenceDataModule, Text
from lit_seq.build import Builder
from lit_seq.fields import (
    AlignedField,
    CategoricalEncoder,
    CategoricalField,
    EncodedChunk,
    Field,
    FieldEncoder,
    FieldEncoders,
    RecordError,
    SequenceField,
    TextEncoder,
    dictionary_encode,
    flatten_lists,
)
from lit_seq.preprocessing import spill_buffer
from lit_seq.sources import base


@dataclass(frozen=True, kw_only=True)
class Centered(Field):
    """One number for each example, minus the mean of the training split."""

    scale: Any = 1

    def create_encoder(self, name, vocab, state):
        return CenteredEncoder(name, self, vocab, state)

    def initialize_encoder(self, name, inputs):
        values = np.concatenate([table[self.get_columns(name)[0]] for table in inputs.read_tables()])
        return self.create_encoder(name, None, {"mean": values.mean()})


class CenteredEncoder(FieldEncoder):
    role = "target"

    def encode(self, table, options):
        values = self.read_column(table).to_numpy()
        if (values < 0).any():
            raise RecordError((values < 0).argmax(), "the rating is negative.")
        return EncodedChunk((values - self.fitted_state["mean"]) * self.field.scale)


@dataclass(frozen=True, kw_only=True)
class Vectors(AlignedField):
    """Two floats for each word."""

    def create_encoder(self, name, vocab, state):
        return FloatPairEncoder(name, self, vocab, state)


@dataclass(frozen=True, kw_only=True)
class Frames(SequenceField):
    """Floats of shape [time, 2]."""

    def create_encoder(self, name, vocab, state):
        return FloatPairEncoder(name, self, vocab, state)


class FloatPairEncoder(FieldEncoder):
    pad = 0

    def encode(self, table, options):
        pairs, offsets = flatten_lists(self.read_column(table))
        return EncodedChunk(np.array(pairs.to_pylist(), np.float32).reshape(-1, 2), offsets)


@dataclass(frozen=True, kw_only=True)
class Reversed(Text):
    def create_encoder(self, name, vocab, state):
        return ReversedEncoder(name, self, vocab, state)


class ReversedEncoder(TextEncoder):
    def tokenize(self, column, options):
        return super().tokenize(pc.utf8_reverse(column), options)


@dataclass(frozen=True, kw_only=True)
class Initial(CategoricalField):
    def create_encoder(self, name, vocab, state):
        return InitialEncoder(name, self, vocab, state)


class InitialEncoder(CategoricalEncoder):
    def encode(self, table, options):
        return dictionary_encode(pc.utf8_slice_codeunits(self.read_column(table), 0, 1))


class Recorder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.batches = []

    def training_step(self, batch, batch_idx):
        self.batches.append(batch)
        return ((self.weight - batch["rating"]) ** 2).sum() * batch["loss_weight"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def create_pairs(index):
    return [[index + 0.5, float(step)] for step in range(index % 3 + 1)]


RECORDS = [
    {"text": " ".join(["w"] * (index % 3 + 1)), "pairs": create_pairs(index), "rating": float(index)}
    for index in range(8)
]
FIELD_SETS = {
    "aligned": {"text": Text(bos=True), "pairs": Vectors(), "rating": Centered(scale=2)},
    "frames": {"pairs": Frames(), "rating": Centered(scale=2)},
}


def train_model(fields, max_steps, checkpoint=None):
    data = SequenceDataModule(RECORDS, fields=fields, batching=Buckets(max_tokens=6), seed=0)
    trainer = L.Trainer(
        max_steps=max_steps,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Recorder()
    trainer.fit(model, data, ckpt_path=checkpoint, weights_only=True)
    return trainer, model


def assert_batch_matches_records(batch, indices, fields):
    prefix = [[0.0, 0.0]] if "text" in fields else []
    for row, index in zip(batch["pairs"].tolist(), indices, strict=True):
        expected = prefix + create_pairs(index)
        assert row == expected + [[0.0, 0.0]] * (len(row) - len(expected))
    assert batch["rating"].tolist() == [2 * (index - 3.5) for index in indices]


@pytest.mark.parametrize("fields", FIELD_SETS.values(), ids=FIELD_SETS)
def test_custom_fields_train_resume_and_serve_from_checkpoint(fields):
    _, uninterrupted = train_model(fields, 7)
    for batch in uninterrupted.batches:
        assert_batch_matches_records(batch, batch["index"].tolist(), fields)
        assert batch["pairs"].dtype == torch.float32
        assert batch["pairs"].shape[:2].numel() <= 6
    assert {index for batch in uninterrupted.batches for index in batch["index"].tolist()} == set(range(8))

    train_model(fields, 2)[0].save_checkpoint("last.ckpt")
    _, resumed = train_model(fields, 7, "last.ckpt")
    assert [batch["index"].tolist() for batch in resumed.batches] == [
        batch["index"].tolist() for batch in uninterrupted.batches[2:]
    ]
    assert resumed.weight.item() == uninterrupted.weight.item()

    # These two records have another mean, so the ratings show that the fitted state was restored.
    data = SequenceDataModule.from_checkpoint("last.ckpt", test=RECORDS[:2])
    (batch,) = data.loader("test")
    assert_batch_matches_records(batch, batch["index"].tolist(), fields)
    encoder = Encoder.from_checkpoint("last.ckpt")
    assert_batch_matches_records(encoder(RECORDS[:2]), [0, 1], fields)
    assert "rating" not in encoder([{"text": "w", "pairs": [[1.0, 2.0]]}])


def test_field_aligned_to_frames_has_one_value_for_each_frame():
    fields = {"frames": Frames(column="pairs"), "pairs": Vectors()}
    _, store = fit_fields(fields, RECORDS)
    assert read_rows(store, "pairs") == read_rows(store, "frames") == list(map(create_pairs, range(8)))


def test_frames_are_truncated_to_max_length():
    data = SequenceDataModule(test=RECORDS[2:3], fields={"pairs": Frames(max_length=2, overflow="truncate")})
    (batch,) = data.loader("test")
    assert batch["pairs"].tolist() == [create_pairs(2)[:2]]


def test_frames_survive_spilling_and_empty_records_are_skipped(monkeypatch):
    monkeypatch.setattr(base, "CHUNK_BYTES", 64)
    monkeypatch.setattr(spill_buffer, "MEMORY_BYTES", 0)
    Path("a.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in [*RECORDS, *[{"pairs": []}] * 20]))
    _, store = fit_fields({"pairs": Frames()}, "a.jsonl")
    assert read_rows(store, "pairs") == list(map(create_pairs, range(8)))
    assert store.blanks.tolist() == list(range(8, 28))


def test_text_subclass_has_its_own_store_and_is_restored():
    _, plain_store = fit_fields({"text": Text(eos=True)}, ["ab cd"])
    encoders, store = fit_fields({"text": Reversed(eos=True)}, ["ab cd"])
    assert read_tokens(encoders, store) == [["dc", "ba", "</s>"]]
    assert store.key != plain_store.key
    restored = FieldEncoders.from_state(json.loads(json.dumps(encoders.state())))
    assert read_tokens(restored, encode_split(restored, ["cd"])) == [["dc", "</s>"]]


def test_categorical_subclass_counts_its_classes():
    encoders, store = fit_fields({"text": Text(), "y": Initial(column="text")}, ["pos", "neg", "pro"])
    assert (list(encoders["y"].vocab), read_rows(store, "y")) == (["n", "p"], [1, 0, 1])


def test_cached_state_equals_fitted_state_and_skips_fitting(monkeypatch):
    cold, _ = fit_fields(FIELD_SETS["frames"], RECORDS)
    monkeypatch.delattr(FieldEncoders, "initialize")
    warm, _ = fit_fields(FIELD_SETS["frames"], RECORDS)
    for encoders in (cold, warm):
        mean = encoders["rating"].fitted_state["mean"]
        assert (mean, type(mean)) == (3.5, float)


def test_record_error_gets_field_and_line():
    with pytest.raises(ValueError, match="line 2: in the field 'rating', the rating is negative"):
        fit_fields(FIELD_SETS["frames"], [RECORDS[0], RECORDS[1] | {"rating": -1.0}])


def test_reading_absent_training_split_raises():
    with pytest.raises(ValueError, match="'rating' is fitted to a training corpus, but there is none"):
        Builder(FIELD_SETS["frames"]).fit([])


MODULE_SOURCE = """
import numpy as np
from lit_seq.fields import EncodedChunk, Field, FieldEncoder

OFFSET = 0

class Constant(Field):
    version = 1

    def create_encoder(self, name, vocab, state):
        return ConstantEncoder(name, self, vocab, state)

class ConstantEncoder(FieldEncoder):
    def encode(self, table, options):
        return EncodedChunk(np.full(len(table), 10) + OFFSET)
"""


def define_field(source_code=MODULE_SOURCE, module="user_fields"):
    namespace = {"__name__": module}
    exec(source_code, namespace)
    return {"text": Text(), "y": namespace["Constant"](column="text")}


@pytest.mark.parametrize(
    ("old", "new", "module", "expected"),
    [
        ("10", "20", "user_fields", 20),
        ("OFFSET = 0", "OFFSET = 5", "user_fields", 15),
        ("version = 1", "version = 2", "user_fields", 10),
        ("", "", "other_fields", 10),
    ],
)
def test_changed_code_version_or_module_does_not_share_cache(old, new, module, expected):
    _, before = fit_fields(define_field(), ["a"])
    _, after = fit_fields(define_field(MODULE_SOURCE.replace(old, new), module), ["a"])
    assert after.key != before.key
    assert read_rows(after, "y") == [expected]


def test_script_shares_cache_across_processes_and_state_loads_after_import(monkeypatch):
    main = """
if __name__ == "__main__":
    import json
    from lit_seq import Text
    from lit_seq.build import Builder
    from lit_seq.sources import Records

    encoders, (store,) = Builder({"text": Text(), "y": Constant(column="text")}).fit([Records(["a"])])
    print(json.dumps([store.key, encoders.state()]))
"""
    Path("train_script.py").write_text((MODULE_SOURCE + main).replace("Constant", "ScriptConstant"))
    outputs = [subprocess.check_output([sys.executable, "train_script.py"]) for _ in range(2)]
    assert outputs[0] == outputs[1]
    _, state = json.loads(outputs[0])
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(ValueError, match=r"__main__\.ScriptConstant of the field 'y' is not imported"):
        FieldEncoders.from_state(state)
    module = importlib.import_module("train_script")
    assert type(FieldEncoders.from_state(state)["y"].field) is module.ScriptConstant


def test_state_that_names_importable_module_raises_without_importing_it(monkeypatch):
    state = fit_fields(define_field(), ["a"])[0].state()
    state["fields"][1]["kind"] = "importable_fields.Constant"
    Path("importable_fields.py").write_text(MODULE_SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(ValueError, match=r"importable_fields\.Constant of the field 'y' is not imported"):
        FieldEncoders.from_state(state)
    assert "importable_fields" not in sys.modules


def test_state_of_other_class_version_raises():
    state = fit_fields(define_field(), ["a"])[0].state()
    fields = define_field(MODULE_SOURCE.replace("version = 1", "version = 2"))
    with pytest.raises(ValueError, match=r"`user_fields\.Constant\.version` must be 1, .* got 2"):
        FieldEncoders.from_state(state)
    assert FieldEncoders.from_state(fit_fields(fields, ["a"])[0].state()).fields == fields


def test_resume_with_other_class_version_raises(monkeypatch):
    train_model(FIELD_SETS["frames"], 1)[0].save_checkpoint("last.ckpt")
    monkeypatch.setattr(Centered, "version", 1)
    with pytest.raises(ValueError, match=r"fields\.rating\.version: 0 in the checkpoint, 1 now"):
        train_model(FIELD_SETS["frames"], 2, "last.ckpt")


def test_moved_class_with_type_name_loads_old_state():
    state = fit_fields(define_field(module="old_module"), ["a"])[0].state()
    moved = MODULE_SOURCE.replace("version = 1", "version = 1; type_name = 'old_module.Constant'")
    fields = define_field(moved, "new_module")
    assert FieldEncoders.from_state(state).fields == fields


def test_nested_settings_are_stored_as_plain_json():
    unit = enum.StrEnum("Unit", ["ms"]).ms
    builder = Builder({"text": Text(), "y": Centered(scale={"a": (np.float32(0.5), unit)})})
    (number, string) = builder.get_encoding_config()["y"]["scale"]["a"]
    assert [(number, type(number)), (string, type(string))] == [(0.5, float), ("ms", str)]


def test_settings_that_cannot_be_stored_raise():
    class Undeclared(Label):
        def __init__(self, threshold):
            super().__init__()
            self.threshold = threshold

    @dataclass(frozen=True, kw_only=True)
    class Reserved(Label):
        kind: str = "a"

    with pytest.raises(TypeError, match=r"must not be named `kind` or `version`, .* got \['kind'\]"):
        Builder({"text": Text(), "y": Reserved()})
    with pytest.raises(TypeError, match=r"`Centered\.scale` must consist of None, .* got <built-in"):
        Builder({"text": Text(), "y": Centered(scale=abs)})
    with pytest.raises(TypeError, match=r"must be dataclass fields, got the attributes \['threshold'\]"):
        Builder({"text": Text(), "y": Undeclared(0.5)})


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda chunk: chunk.slice_rows(0, 1), "must return 2 rows for 'pairs', got 1"),
        (lambda chunk: replace(chunk, offsets=None), "must return offsets for the sequences of 'pairs'"),
        (lambda chunk: replace(chunk, values=chunk.values[1:]), "offsets that ascend from 0 to 2"),
    ],
)
def test_inconsistent_chunk_raises(monkeypatch, modify, message):
    encode = FloatPairEncoder.encode
    monkeypatch.setattr(FloatPairEncoder, "encode", lambda *arguments: modify(encode(*arguments)))
    with pytest.raises(ValueError, match=message):
        fit_fields({"pairs": Frames()}, pa.Table.from_pylist(RECORDS[:2]))


def test_per_example_field_that_returns_sequences_raises():
    class Ragged(Field):
        def create_encoder(self, name, vocab, state):
            return FloatPairEncoder(name, self, vocab, state)

    with pytest.raises(ValueError, match="'pairs' must have one value for each example, got sequences"):
        fit_fields({"text": Text(), "pairs": Ragged()}, RECORDS)
