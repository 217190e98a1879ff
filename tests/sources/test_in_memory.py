import itertools

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sources.sample_files import read_line_numbers, read_table, read_values, write_file

from lit_seq.sources import Reader, Records, TextColumn, as_source

RECORDS = [{"text": "a b", "ids": [1, 2], "label": 0}, {"text": "NA", "ids": [3], "label": 1}]
CONTAINERS = {
    "records": lambda records: records,
    "columns": lambda records: pa.Table.from_pylist(records).to_pydict(),
    "arrays": lambda records: [record | {"ids": np.array(record["ids"])} for record in records],
    "frame": lambda records: pd.DataFrame(records, index=[7, 3]),
    "frame with objects": lambda records: pd.DataFrame(records).assign(other=[object(), 1]),
    "categorical frame": lambda records: pd.DataFrame(records).astype({"text": "category"}),
    "table": pa.Table.from_pylist,
    "dataset": datasets.Dataset.from_list,
    "reordered dataset": lambda records: datasets.Dataset.from_list(records[::-1]).select([1, 0]),
    "streamed dataset": lambda records: datasets.Dataset.from_list(records).to_iterable_dataset(),
    "function": lambda records: lambda: iter(records),
    "function of tables": lambda records: lambda: (pa.RecordBatch.from_pylist([item]) for item in records),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_each_container_yields_records(container):
    data = CONTAINERS[container](RECORDS)
    assert read_values(data, "label", "text", "ids") == [(0, "a b", [1, 2]), (1, "NA", [3])]
    assert read_line_numbers(data) == [1, 2]


@pytest.mark.parametrize("container", CONTAINERS)
def test_settings_depend_only_on_content(container):
    def get_settings(records):
        return as_source(CONTAINERS[container](records)).get_settings()

    assert get_settings(RECORDS) == get_settings([dict(record) for record in RECORDS])
    for change in {"text": "a c"}, {"ids": [2, 1]}, {"label": 2}:
        assert get_settings([RECORDS[0] | change, RECORDS[1]]) != get_settings(RECORDS)
    assert get_settings(RECORDS[::-1]) != get_settings(RECORDS)


def test_reused_source_detects_changed_data():
    source = Records(["a b"])
    before = as_source(source, "cache").get_settings()
    source.data.append("c")
    assert as_source(source, "cache").get_settings() != before


def test_record_numbers_continue_across_batches():
    assert read_line_numbers([{"text": "a"}] * 100) == list(range(1, 101))


def test_strings_are_text_only_if_they_cannot_be_paths():
    assert read_values(["Hello there.", "hi"], "any") == ["Hello there.", "hi"]
    assert read_values({"text": ["a b", "c"], "label": ["x", "y"]}, "label") == ["x", "y"]
    assert read_values([write_file("my notes", "in the file")]) == ["in the file"]
    assert read_values(Records(["a.txt"])) == ["a.txt"]
    for mistyped_path in ["my data/a.txt"], {"text": ["my data/train"]}, ["train"], ["my notes", "my note"]:
        with pytest.raises(FileNotFoundError):
            read_values(mistyped_path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"text": "a"}, {"body": "b"}], r"record 2 has no column 'text', only \['body'\]"),
        (pd.DataFrame({"text": ["a", None]}), "record 2: 'text' has a missing value"),
        (pd.DataFrame({"text": ["a", 1, np.nan]}), "record 3: 'text' has a missing value"),
        ({"text": ["a b"], "label": [1, 2]}, "columns must be lists of equal length"),
        ([("a", 1)], "record 1: a record must map names to values"),
    ],
)
def test_invalid_data_raises_with_record_number(data, message):
    with pytest.raises(ValueError, match=message):
        read_values(data)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (iter(RECORDS), "Pass a generator function uncalled"),
        (3, "A split must be a path.*got int"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)), r"got the splits \['train'\]"),
    ],
)
def test_unsupported_split_type_raises(spec, message):
    with pytest.raises(TypeError, match=message):
        as_source(spec)


def test_versioned_reader_settings_read_only_first_items():
    def get_settings(text, version):
        return Reader(lambda: itertools.repeat(text), version=version).get_settings()

    assert get_settings("train", 1) == get_settings("train", 1)
    assert get_settings("train", 2) != get_settings("train", 1) != get_settings("val", 1)
    assert [path.name for path in Reader(list, paths=write_file("a.zip", "x")).get_files()] == ["a.zip"]


def test_dataset_transform_is_applied():
    dataset = datasets.Dataset.from_dict({"text": ["a", "b"]})
    uppercased = dataset.with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    assert read_values(uppercased) == ["A", "B"]
    assert as_source(uppercased).get_settings() != as_source(dataset).get_settings()


def test_duplicate_dataframe_column_raises_only_if_requested():
    frame = pd.DataFrame([["a", "b", "x"]], columns=["text", "text", "label"])
    assert read_values(frame, "label") == ["x"]
    with pytest.raises(ValueError, match="several columns that match 'text'"):
        read_values(frame)


def test_unordered_set_raises():
    with pytest.raises(TypeError, match="sorted"):
        as_source({"a b", "c d"})


@pytest.mark.parametrize(
    "texts",
    [
        ["今天天气很好。", "我喜欢猫"],
        ["สวัสดีครับ"],
        ["MKV", "GAVL"] * 5,
        ["ACGT", "GGCA"],
        ["MKTAYIAKQR*"],
        ["acgtac", "ggca"],
        ["CC(=O)O", "C=C"],
    ],
)
def test_strings_without_spaces_are_texts(texts):
    assert read_values(texts) == read_values({"text": texts, "other": texts}) == texts


@pytest.mark.parametrize(
    "paths",
    [
        ["训练.txt", "测试.txt"],
        ["数据/训练", "数据/测试"],
        ["TRAIN"],
        ["MNLI", "MRPC"],
        ["SENTIMENT-TRAIN"],
        ["TRAIN", "README"],
        ["WIKI", "VALIDATION"],
        ["a.txt", "训练"],
    ],
)
def test_missing_paths_in_other_scripts_raise(paths):
    with pytest.raises(FileNotFoundError):
        read_values({"text": paths})


@pytest.mark.parametrize("container", ["records", "columns", "frame", "table", "dataset"])
def test_whole_number_in_text_column_has_no_exponent(container):
    data = CONTAINERS[container]([{"text": 12000000000}, {"text": 2.5}])
    assert read_table(data, TextColumn("text"))["text"].to_pylist() == ["12000000000", "2.5"]


@pytest.mark.parametrize("storage", ["memory", "parquet"])
def test_json_feature_yields_its_text(storage):
    texts, json_feature = ['a "b"\né', "c\\d"], datasets.Json()
    features = {"text": json_feature, "words": datasets.List(json_feature), "pair": {"de": json_feature}}
    columns = {"text": texts, "words": [texts, texts[:1]], "pair": [{"de": text} for text in texts]}
    data = datasets.Dataset.from_dict(columns, features=datasets.Features(features))
    if storage == "parquet":
        data.to_parquet("a.parquet")
        data = "a.parquet"
    for name, expected in (columns | {"pair.de": texts}).items():
        assert read_values(data, name) == expected
