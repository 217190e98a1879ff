"""How labels and tags get their classes."""

import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from building import encode_split, fit_fields, read_rows

from lit_seq import Buckets, Label, Mixture, Numbers, SequenceDataModule, Tags, Text
from lit_seq.build import Builder, list_cache
from lit_seq.inspection import inspect
from lit_seq.sources import as_source, hold_out
from lit_seq.store.arrays import read_manifest

datasets = pytest.importorskip("datasets")

LABEL_FIELDS = {"text": Text(), "y": Label()}
TAG_FIELDS = {"text": Text(), "y": Tags()}
MULTI_LABEL_FIELDS = {"text": Text(), "y": Label(multiple=True)}


def create_records(labels):
    return {"text": [["a"] * len(each) if isinstance(each, list) else ["a"] for each in labels], "y": labels}


def create_dataset(labels, names):
    feature = datasets.ClassLabel(names=names)
    feature = datasets.List(feature) if isinstance(labels[0], list) else feature
    features = datasets.Features({"text": datasets.List(datasets.Value("string")), "y": feature})
    return datasets.Dataset.from_dict(create_records(labels), features)


def save_dataset(dataset, path):
    table = dataset.data.table
    if path == "table":
        return table
    if path.endswith(".arrow"):
        pyarrow.feather.write_feather(table, path)
    elif path.endswith(".parquet"):
        dataset.to_parquet(path)
    return path if "." in path else dataset


@pytest.mark.parametrize("path", ["dataset", "table", "a.parquet", "a.arrow"])
def test_class_label_keeps_names_and_ids(path):
    dataset = create_dataset([0, 1, 3, -1], ["pos", "neg", "absent", "mixed"])
    encoders, store = fit_fields(LABEL_FIELDS, save_dataset(dataset, path))
    assert (list(encoders["y"].vocab), read_rows(store, "y")) == (
        dataset.features["y"].names,
        [0, 1, 3, -100],
    )
    reordered = create_dataset([0, 1, -1], ["absent", "pos"])
    assert read_rows(encode_split(encoders, save_dataset(reordered, path)), "y") == [2, 0, -100]
    assert read_rows(encode_split(encoders, create_records([3, 2, -1])), "y") == [3, 2, -100]
    assert read_rows(encode_split(encoders, create_records(["neg"])), "y") == [1]


@pytest.mark.parametrize("fields", [TAG_FIELDS, MULTI_LABEL_FIELDS])
def test_shards_with_shuffled_class_names_match_int2str(fields):
    rng, expected = random.Random(0), []
    for shard in range(4):
        names = rng.sample(["O", "B", "I", "X", "Y"], 4)
        rows = [rng.sample(range(4), rng.randint(1, 3)) for _ in range(10)]
        dataset = create_dataset(rows, names)
        dataset.to_parquet(f"{shard}.parquet")
        expected += map(dataset.features["y"].feature.int2str, rows)
    encoders, store = fit_fields(fields, "*.parquet")
    actual = encoders["y"].decode(read_rows(store, "y"))
    assert actual == expected if fields is TAG_FIELDS else list(map(set, actual)) == list(map(set, expected))


def test_class_names_are_in_the_cache_key():
    for names in (["a", "b"], ["b", "a"]):
        encoders, store = fit_fields(LABEL_FIELDS, create_dataset([0, 1], names))
        assert encoders["y"].decode(read_rows(store, "y")) == names


@pytest.mark.parametrize(("classes", "ids"), [(["b", "a"], [1, 0, -100]), ([1, 0], [1, 0, -100])])
def test_classes_may_list_names_or_ids_of_class_label(classes, ids):
    fields = {"text": Text(), "y": Label(classes=classes), "n": Numbers(column="y", per_token=False)}
    _, store = fit_fields(fields, create_dataset([0, 1, -1], ["a", "b"]))
    assert (read_rows(store, "y"), read_rows(store, "n")) == (ids, [0, 1, -1])


def test_class_label_id_without_name_raises_with_line():
    schema = create_dataset([0], ["a", "b"]).data.schema
    with pytest.raises(
        ValueError, match="line 2: in the field 'y', a ClassLabel id must be from -1 to 1, got 2"
    ):
        fit_fields(LABEL_FIELDS, pa.table(create_records([0, 2]), schema))


@pytest.mark.parametrize("tags", [[-100, 0, 1, -100], [-100.0, 0.0, 1.0, -100.0], "-100 0 1 -100"])
@pytest.mark.parametrize("classes", [None, [0, 1]])
def test_ignore_index_is_not_a_class(tags, classes):
    fields = {"text": Text(), "y": Tags(classes=classes)}
    encoders, store = fit_fields(fields, [{"text": "a b c d", "y": tags}])
    assert (list(encoders["y"].vocab), read_rows(store, "y")) == (["0", "1"], [[-100, 0, 1, -100]])


@pytest.mark.parametrize("convert", [int, float, bool])
@pytest.mark.parametrize("width", [2, 4, 300])
def test_multi_hot_vectors_reach_the_batch_unchanged(convert, width):
    rng = random.Random(width)
    vectors = [[convert(rng.random() < 0.4) for _ in range(width)] for _ in range(12)]
    data = SequenceDataModule({"text": ["a b"] * 12, "y": vectors}, fields=MULTI_LABEL_FIELDS)
    (batch,) = data.loader("train")
    assert batch["y"][batch["index"].argsort()].tolist() == vectors


def test_lists_of_the_ids_0_and_1_are_not_vectors():
    _, store = fit_fields(MULTI_LABEL_FIELDS, create_records([[0], [0, 1], [1]]))
    assert read_rows(store, "y") == [[1, 0], [1, 1], [0, 1]]


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ([[0, 1, 0], [1, 0], [1, 1, 0]], r"line 2: .* must have 3 zeros or ones, got \['1', '0'\]"),
        ([[0.5, 1, 0], [0.25, 0, 0]], "vectors of fractions"),
        *(
            ([[1, 0, 0, 0], [0, 1, value, 1]], "line 2: .* must have 4 zeros or ones")
            for value in (-100, -1, 2)
        ),
    ],
)
def test_invalid_vector_raises(vectors, message):
    with pytest.raises(ValueError, match=message):
        fit_fields(MULTI_LABEL_FIELDS, create_records(vectors))


def test_many_classes_are_stored_sparsely_and_collated_densely():
    rng = random.Random(0)
    labels = [[f"c{n}" for n in rng.sample(range(3000), rng.randint(0, 6))] for _ in range(500)]
    corpora = {"a": labels[:301], "b": labels[301:]}
    train = Mixture({name: [{"text": "a b", "y": row} for row in rows] for name, rows in corpora.items()})
    data = SequenceDataModule(
        train, fields=MULTI_LABEL_FIELDS, batching=Buckets(128, num_buckets=1, static_shapes=True)
    )
    example_count = 0
    for batch in data.loader("train"):
        for vector, source, index in zip(batch["y"], batch["meta"]["source"], batch["index"], strict=True):
            if index < 0:
                assert vector.unique().tolist() == [-100]
                continue
            actual = data.vocab("y").decode(vector.nonzero()[:, 0])
            assert actual == sorted(corpora["ab"[source]][index])
            example_count += 1
    assert example_count == 500
    # The files that loading reads, and then also the first pass's shards, with their tables of class names.
    stores = [entry for entry in list_cache() if entry.kind == "store"]
    loaded_size = sum(
        entry.size
        - sum(entry.shard_files.values())
        + sum(map(entry.shard_files.get, read_manifest(entry.path)["meta"]["shards"]))
        for entry in stores
    )
    assert loaded_size < 2 * len(json.dumps(labels))
    assert sum(entry.size for entry in stores) < 4 * len(json.dumps(labels))
    assert sum(inspect(data).splits["train"].labels["y"].values()) == sum(map(len, labels))


@pytest.mark.parametrize(
    ("cells", "values", "classes"),
    [
        (["1.0", "0", "1"], [1, 0.0], ["0", "1"]),
        (["True", "FALSE", "true"], [True, False], ["false", "true"]),
    ],
)
def test_spellings_of_a_number_or_bool_are_one_class(cells, values, classes):
    Path("a.csv").write_text("text,y\n" + "".join(f"a,{cell}\n" for cell in cells))
    Path("b.jsonl").write_text("".join(json.dumps({"text": "a", "y": value}) + "\n" for value in values))
    encoders, (store,) = Builder(LABEL_FIELDS).fit([as_source(["a.csv", "b.jsonl"])])
    assert (list(encoders["y"].vocab), read_rows(store, "y")) == (classes, [1, 0, 1, 1, 0])
    encoders, _ = fit_fields(LABEL_FIELDS, "a.csv")
    assert read_rows(encode_split(encoders, "b.jsonl"), "y") == [1, 0]


def test_distinct_names_are_not_merged():
    assert len(fit_fields(LABEL_FIELDS, create_records(["1.1", "1.10", "01", "1"]))[0]["y"].vocab) == 4
    fields = {"text": Text(), "y": Label(classes=["250.0", "250"])}
    assert read_rows(fit_fields(fields, create_records(["250", "250.0"]))[1], "y") == [1, 0]


@pytest.mark.parametrize("field", [Label(), Label(multiple=True), Tags()])
def test_class_that_only_a_held_out_fraction_has_gets_an_id(field):
    names = [f"c{number:02}" for number in range(40)]
    splits = hold_out(as_source([{"text": name, "y": name} for name in names]), {"val": 0.2, "test": 0.2})
    builder = Builder({"text": Text(), "y": field})
    encoders, _ = builder.fit([splits["train"]])
    assert list(encoders["y"].vocab) == names
    for split in ("val", "test"):
        assert builder.encode(splits[split], encoders).info["fields"]["y"]["unknown"] == 0


def test_rare_unseen_tag_takes_no_loss_and_is_reported(caplog):
    train, val = create_records([["O", "B-PER"]]), create_records([["O", "I-NEW", "B-PER", "O"]])
    (batch,) = SequenceDataModule(train, val, fields=TAG_FIELDS).loader("val")
    assert (batch["y"].tolist(), batch["meta"]["targets"]) == ([[1, -100, 0, 1]], 3)
    assert "in the field 'y', 1 labels take no loss" in caplog.text
    assert "{'I-NEW': 1}" in caplog.text


@pytest.mark.parametrize("unseen", [["b_per"], ["PERSON"] * 6])
def test_respelled_or_frequent_unseen_tag_raises(unseen):
    encoders, _ = fit_fields(TAG_FIELDS, create_records([["O", "B-PER"]]))
    with pytest.raises(ValueError, match=f"line 2: .* '{unseen[0]}' is not among"):
        encode_split(encoders, create_records([["O"] * 100, unseen]))


def test_unlabeled_example_is_not_counted_as_a_target():
    (batch,) = SequenceDataModule(create_dataset([0, -1, 1], ["a", "b"]), fields=LABEL_FIELDS).loader("train")
    assert batch["meta"]["targets"] == 2


@pytest.mark.parametrize("batched", [False, True])
def test_map_of_other_column_preserves_class_label(batched):
    def create_source(labels, names):
        source = as_source(create_dataset(labels, names))
        return source.map(lambda record: {"text": record["text"]}, version=1, batched=batched)

    builder = Builder(LABEL_FIELDS)
    encoders, (store,) = builder.fit([create_source([0, 2, -1], ["z", "y", "x"])])
    assert (list(encoders["y"].vocab), read_rows(store, "y")) == (["z", "y", "x"], [0, 2, -100])
    assert read_rows(builder.encode(create_source([0, 1], ["x", "z"]), encoders), "y") == [2, 0]


def test_map_of_class_label_discards_names_or_raises_after_first_batch():
    def create_source(labels):
        source = as_source(create_dataset(labels, ["a", "b", "c"]))
        return source.map(lambda record: {"y": min(record["y"], 1)}, version=1)

    assert list(Builder(LABEL_FIELDS).fit([create_source([0, 2])])[0]["y"].vocab) == ["0", "1"]
    with pytest.raises(ValueError, match="line 5001: `function` must preserve the ClassLabel 'y'"):
        Builder(LABEL_FIELDS).fit([create_source([0] * 5000 + [2])])


@pytest.mark.parametrize("labels", [[[1], [0, 2]], [[0, 1, 0], [1, 0, 1]], [[1], [0, *range(2, 300)]]])
def test_unlabeled_list_is_ignored_for_every_class(labels):
    data = SequenceDataModule({"text": ["a b"] * 3, "y": [[-100], *labels]}, fields=MULTI_LABEL_FIELDS)
    (batch,) = data.loader("train")
    unlabeled, first, _ = batch["y"][batch["index"].argsort()]
    assert (unlabeled.unique().tolist(), first[:3].tolist()) == ([-100], [0, 1, 0])
    assert batch["meta"]["targets"] == 2
    assert min(inspect(data).splits["train"].labels["y"].values()) == 1


def test_float_and_text_with_trailing_zero_raises():
    Path("a.csv").write_text("text,y\na,0.50\n")
    pyarrow.parquet.write_table(pa.table({"text": ["a"], "y": [0.5]}), "b.parquet")
    with pytest.raises(ValueError, match=r"one spelling of each number, got '0\.5' and '0\.50'"):
        Builder(LABEL_FIELDS).fit([as_source(["a.csv", "b.parquet"])])
