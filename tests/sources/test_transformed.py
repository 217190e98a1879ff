import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import lightning as L
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from lit_seq import SequenceDataModule
from lit_seq.callbacks import PredictionWriter
from lit_seq.sources import Files, Records, as_source, hold_out

RECORDS = [{"word": "a", "note": "x"}, {"word": "b", "note": None}, {"word": "c", "note": "z"}]


def read_rows(source, column="text"):
    return [
        row
        for chunk in source.read([column])
        for row in zip(chunk.table[column].to_pylist(), chunk.file.tolist(), chunk.line.tolist(), strict=True)
    ]


@pytest.fixture
def files():
    Path("a.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    Path("a.json").write_text(json.dumps(RECORDS))
    Path("a.csv").write_text("word,note\na,x\nb,\nc,z\n")
    pq.write_table(pa.Table.from_pylist(RECORDS), "a.parquet")
    return [
        "a.jsonl",
        "a.json",
        "a.parquet",
        Records(RECORDS),
        Records(pa.Table.from_pylist(RECORDS)),
        "a.csv",
    ]


@pytest.mark.parametrize("batched", [False, True])
def test_filter_and_map_keep_file_and_line_in_every_format(files, batched):
    def has_note(data):
        return pc.not_equal(data["note"], "") if batched else data["note"]

    def join_columns(data):
        if batched:
            return {
                "text": pc.binary_join_element_wise(*(data[key].cast(pa.string()) for key in RECORDS[0]), "")
            }
        return {"text": data["word"] + data["note"]}

    source = (
        as_source(files)
        .filter(has_note, version=1, batched=batched)
        .map(join_columns, version=1, batched=batched)
    )
    expected = [
        (text, file, line + (file == 5)) for file in range(6) for text, line in (("ax", 1), ("cz", 3))
    ]
    assert read_rows(source) == expected
    assert source.get_filtered_count() == 6
    assert [row[0] for row in read_rows(source, "word")] == ["a", "c"] * 6


def test_batched_map_keeps_nested_values_of_other_columns():
    records = [{"call": {"city": "Oslo"}}, {"call": {"minutes": 5}}]
    source = Records(records).map(lambda table: table.append_column("id", [[1, 2]]), version=1, batched=True)
    rows = read_rows(source.map(lambda record: {"text": json.dumps(record)}, version=1))
    assert [json.loads(row[0]) for row in rows] == [records[0] | {"id": 1}, records[1] | {"id": 2}]


def test_function_cannot_modify_data_in_memory():
    records = [{"text": ["a"]}]
    source = Records(records).map(lambda record: record["text"].append("b") or record, version=1)
    assert (read_rows(source)[0][0], records) == (["a", "b"], [{"text": ["a"]}])


def test_build_is_cached_by_version_and_stores_dropped_count():
    Path("a.txt").write_text("a\nb\nc\n")
    calls = []

    def is_kept(record):
        calls.append(record)
        return record["text"] != "b"

    for version, call_count in ((1, 3), (1, 3), (2, 6)):
        data = SequenceDataModule(Files("a.txt").filter(is_kept, version=version), cache_dir="cache")
        (store,) = data.loader("train").dataset.stores
        assert (len(store), store.info["filtered"], len(calls)) == (2, 1, call_count)


def test_different_functions_with_equal_version_have_different_cache_keys():
    def has_word(word, record):
        return record["word"] == word

    def create_predicate(word):
        return lambda record: has_word(word, record)

    @dataclass
    class HasWord:
        word: str

        def __call__(self, record):
            return has_word(self.word, record)

    functions = [lambda record: record["word"] == "a", lambda record: record["word"] == "b"]
    functions += [
        *map(create_predicate, "ab"),
        *map(HasWord, "ab"),
        *(partial(has_word, word) for word in "ab"),
    ]
    keys = {json.dumps(Records(RECORDS).filter(function, version=1).get_settings()) for function in functions}
    assert len(keys) == len(functions)


@pytest.mark.parametrize(
    ("function", "batched", "message"),
    [
        (lambda record: {"text": record["note"].upper()}, False, r"record at a\.parquet, line 2"),
        (lambda record: record["note"] and {}, False, "line 2: `function` must return a dict"),
        (lambda table: {"text": table["note"]}, True, r"a\.parquet, line 2: 'text' has a missing value"),
        (lambda table: table[:1], True, "must return 3 rows, got 1"),
    ],
)
def test_invalid_function_raises_with_line(files, function, batched, message):
    with pytest.raises((ValueError, AttributeError), match=message):
        read_rows(Files("a.parquet").map(function, version=1, batched=batched))


def test_map_after_hold_out_raises():
    with pytest.raises(ValueError, match="must precede `hold_out`"):
        read_rows(hold_out(Records(RECORDS), {"val": 0.5})["val"].map(dict, version=1))


def test_dropped_record_gets_empty_prediction_line():
    class Lengths(L.LightningModule):
        def predict_step(self, batch):
            return batch["text"]["attention_mask"].sum(1)

    Path("a.txt").write_text("a\nb b\n\nc c c\nb b\n")
    source = Files("a.txt").filter(lambda record: "b" not in record["text"], version=1)
    trainer = L.Trainer(
        accelerator="cpu", logger=False, enable_progress_bar=False, callbacks=PredictionWriter("out.txt")
    )
    trainer.predict(Lengths(), SequenceDataModule("a.txt", predict=source))
    assert Path("out.txt").read_text() == "1\n\n\n3\n\n"


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        ({"a.fasta": ">one two\nACG\n"}, ["description", "id", "sequence"]),
        ({"a.conll": "Oslo B-LOC\n"}, ["form", "tag"]),
        ({"de": "Hund\n", "en": "dog\n"}, ["de", "en"]),
    ],
)
def test_function_gets_all_columns_of_format(contents, expected):
    for name, text in contents.items():
        Path(name).write_text(text)
    source = as_source({name: name for name in contents} if len(contents) > 1 else list(contents))
    assert read_rows(source.map(lambda record: {"text": sorted(record)}, version=1)) == [(expected, 0, 1)]
