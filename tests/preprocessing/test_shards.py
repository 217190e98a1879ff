"""A store does not depend on its shards, and a build repeats only the work for what has changed."""

import json
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from building import create_source, describe_store, fit_fields, read_rows
from s3_server import fail_first_attempts

from lit_seq import Buckets, Mixture, Packing, SequenceDataModule, Windows
from lit_seq.build import Builder, get_cache_dir, list_cache
from lit_seq.fields import Chars, FieldEncoders, Frames, Label, Numbers, Tags, Text
from lit_seq.preprocessing import file_hashes, sharded_build, tasks
from lit_seq.sources import (
    Conllu,
    Fasta,
    JsonLines,
    Parquet,
    PlainText,
    as_source,
    base,
    hold_out,
    partitioning,
)
from lit_seq.store import ShardedArray, shard_readers

FIELDS = {"text": Text(min_count=2, bos=True, eos=True)}


def create_lines(seed, count=30):
    rng = random.Random(seed)
    return [" ".join(f"w{rng.randrange(40 + seed)}" for _ in range(rng.randrange(20))) for _ in range(count)]


def write_text_files(count, line_count=30):
    for index in range(count):
        Path(f"{index:03}.txt").write_text("\n".join(create_lines(index, line_count)) + "\n")


def create_records(count):
    return [
        {"text": f"a{n} {line}", "tags": ["x", *(word[-1] for word in line.split())], "y": f"c{n % 3}"}
        | {"n": n / 2 if n > 50 else n, "frames": [[n, 0.5, i] for i in range(1 + n % 4)]}
        for n, line in enumerate(create_lines(0, count))
    ]


def write_json_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def encoded_counts(monkeypatch):
    """A list that gets the number of records of each encoded chunk."""
    counts, encode = [], FieldEncoders.encode
    monkeypatch.setattr(
        FieldEncoders,
        "encode",
        lambda self, table, options: counts.append(len(table)) or encode(self, table, options),
    )
    return counts


@pytest.fixture
def small_shards(monkeypatch):
    """A function that makes later builds use small ranges, chunks and shards."""

    def use_small_shards():
        monkeypatch.setattr(partitioning, "PARTITION_BYTES", 900)
        monkeypatch.setattr(tasks, "MAX_SHARD_BYTES", 700)
        monkeypatch.setattr(sharded_build, "MERGED_PART_COUNT", 3)
        monkeypatch.setattr(sharded_build, "MIN_MERGED_BYTES", 0)
        monkeypatch.setattr(sharded_build, "FINALIZED_BYTES", 2500)
        monkeypatch.setattr(base, "CHUNK_BYTES", 300)

    monkeypatch.setattr(os, "fsync", lambda _: None)
    return use_small_shards


@pytest.mark.parametrize("field", [Text(min_count=2), Text(tokenizer="bytes")])
@pytest.mark.parametrize(
    ("change", "expected_count"),
    [
        (lambda: Path("999.txt").write_text("new new\n" * 7), 7),
        (lambda: Path("001.txt").write_text("new new\n" * 5), 5),
        (lambda: Path("000.txt").unlink(), 0),
    ],
    ids=["add", "change", "remove"],
)
def test_only_a_changed_file_is_encoded(encoded_counts, field, change, expected_count):
    write_text_files(4)
    Path("val").write_text("new w1\n")

    def build(cache_dir):
        builder = Builder({"text": field}, cache_dir)
        encoders, (store,) = builder.fit([PlainText("*.txt")])
        return (
            encoders.state(),
            describe_store(store),
            describe_store(builder.encode(PlainText("val"), encoders)),
        )

    before = build("cache")
    encoded_counts.clear()
    change()
    after = build("cache")
    assert sum(encoded_counts) == expected_count
    assert before != after == build("scratch")


def test_new_file_reuses_the_merged_tables_of_the_others(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    write_text_files(7)
    expected = describe_store(Builder(FIELDS, "scratch").fit([PlainText("*.txt")])[1][0])
    monkeypatch.setattr(sharded_build, "MERGED_PART_COUNT", 3)
    monkeypatch.setattr(sharded_build, "MIN_MERGED_BYTES", 0)
    fit_fields(FIELDS, "00[0-5].txt")
    monkeypatch.setattr(tasks.MergeTask, "__call__", None)
    assert describe_store(fit_fields(FIELDS, "*.txt")[1]) == expected


@pytest.mark.slow
def test_tables_merged_in_s3_give_the_local_store_and_are_reused_by_another_machine(s3_server, monkeypatch):
    def build(cache_dir):
        encoders, (store,) = Builder(FIELDS, cache_dir).fit([PlainText("*.txt")])
        return encoders.state(), describe_store(store)

    write_text_files(7)
    expected = build("scratch")
    monkeypatch.setattr(sharded_build, "MERGED_PART_COUNT", 3)
    monkeypatch.setattr(sharded_build, "MIN_MERGED_BYTES", 0)
    merge = mock.create_autospec(tasks.MergeTask.__call__, side_effect=tasks.MergeTask.__call__)
    monkeypatch.setattr(tasks.MergeTask, "__call__", merge)
    s3_server.select_fault = fail_first_attempts(["corrupt"], path_part="/shards/")
    Builder(FIELDS, "s3://corpus/cache").fit([PlainText("00[0-3].txt")])
    assert merge.call_count == 1

    monkeypatch.setenv("LIT_SEQ_CACHE", "other-machine")
    assert build("s3://corpus/cache") == expected
    assert merge.call_count == 2


def test_small_files_are_grouped_and_a_new_one_encodes_one_group(encoded_counts, monkeypatch):
    monkeypatch.setattr(partitioning, "_GROUP_BYTES", 2000)
    write_text_files(80, 5)
    moved = Path("040.txt").rename("moved")
    assert 3 < len(PlainText("*.txt").split_into_partitions()) < 20
    fit_fields(FIELDS, "*.txt")
    encoded_counts.clear()
    moved.rename("040.txt")
    _, store = fit_fields(FIELDS, "*.txt")
    assert 0 < sum(encoded_counts) < 150
    expected = [sum(map(bool, create_lines(index, 5))) for index in range(80)]
    assert store.count_examples_by_file(80).tolist() == expected


def test_appended_file_is_the_only_large_one_hashed(monkeypatch):
    monkeypatch.setattr(file_hashes, "_LARGE_FILE_BYTES", 1)
    monkeypatch.setattr(file_hashes, "_is_stable", lambda *_: True)
    write_text_files(3)
    builder, hashed, hash_file = Builder(FIELDS), [], file_hashes._hash_file
    before = builder.describe_inputs(hold_out(PlainText("00[01].txt"), {"val": 0.1})["train"])
    monkeypatch.setattr(file_hashes, "_hash_file", lambda path: hashed.append(path.name) or hash_file(path))
    after = builder.describe_inputs(hold_out(PlainText("*.txt"), {"val": 0.1})["train"])
    assert (hashed, after[:2], len(set(after))) == (["002.txt"], before, 3)


def test_failed_build_keeps_its_finished_shards(encoded_counts):
    write_text_files(3)
    Path("003.txt").write_bytes(b"\xff\n")
    with pytest.raises(ValueError, match=r"003\.txt, line 1"):
        fit_fields(FIELDS, "*.txt")
    encoded_counts.clear()
    Path("003.txt").write_text("repaired\n")
    fit_fields(FIELDS, "*.txt")
    assert encoded_counts == [1]


@pytest.mark.parametrize("fields", [FIELDS, FIELDS | {"y": Label()}], ids=["text", "label"])
def test_held_out_splits_read_the_corpus_once(monkeypatch, fields):
    write_json_lines("a.jsonl", create_records(100))
    read_file, read_counts = JsonLines.read_file, []

    def count_reads(*arguments):
        yield from read_file(*arguments)
        read_counts.append(1)

    monkeypatch.setattr(JsonLines, "read_file", count_reads)
    data = SequenceDataModule("a.jsonl", val=0.1, test=0.1, fields=fields)
    data.setup()
    assert sum(read_counts) == 1
    for split, source in hold_out(create_source("a.jsonl"), {"val": 0.1, "test": 0.1}).items():
        expected = [line for chunk in source.read(list(fields)) for line in chunk.line.tolist()]
        assert data.store(split).origins(np.arange(len(expected)))[1].tolist() == expected
        assert len(data.store(split)) == len(expected)


def test_held_out_records_of_mixed_types_do_not_depend_on_byte_ranges(small_shards, monkeypatch):
    rng = random.Random(0)
    labels = rng.choices([1, 2, "other"], [2, 2, 1], k=400)
    write_json_lines("a.jsonl", [{"y": label, "text": f"w{n * n}"} for n, label in enumerate(labels)])
    small_shards()

    def build_store(cache_dir):
        source = hold_out(JsonLines("a.jsonl"), {"val": 0.5})["train"]
        return describe_store(Builder({"text": Text(), "y": Label()}, cache_dir).fit([source])[1][0])

    assert len(JsonLines("a.jsonl").split_into_partitions()) > 10
    actual = build_store("ranges")
    monkeypatch.setattr(partitioning, "PARTITION_BYTES", 1 << 30)
    assert actual == build_store("whole")


def test_classes_include_those_of_every_held_out_split():
    records = [{"text": "a", "y": f"c{n:02}"} for n in range(40)]
    parts = hold_out(create_source(records), {"val": 0.2, "predict": 0.2, "test": 0.2})
    encoders, _ = Builder(FIELDS | {"y": Label()}).fit([parts["train"]])
    assert encoders["y"].classes == [record["y"] for record in records]


def test_shards_of_numbers_depend_on_their_dtype():
    stores = [
        fit_fields({"text": Text(), "n": Numbers(dtype=each)}, [{"text": "a", "n": [1]}])[1]
        for each in ("int", "float")
    ]
    assert [store.columns["n"].values.dtype for store in stores] == [np.int32, np.float32]


def test_input_tags_are_padded_with_the_fitted_pad_id():
    encoders, store = fit_fields(
        {"text": Text(bos=True), "tags": Tags(target=False)}, [{"text": "a b", "tags": "X Y"}]
    )
    assert read_rows(store, "tags") == [[encoders["tags"].pad, 0, 1]] == [[3, 0, 1]]


def write_parquet():
    pq.write_table(pa.Table.from_pylist(create_records(90)), "a.parquet", row_group_size=7)
    return Parquet("a.parquet")


def write_file(content, source_class, **options):
    Path("a").write_bytes(content.encode())
    return source_class("a", **options)


def write_parallel_files():
    for index in range(3):
        for language in ("en", "de"):
            Path(f"{index}.{language}").write_text("".join(f"{language} {n + index}\n" for n in range(99)))
    return as_source({"text": "*.en", "de": "*.de"})


def write_all_fields():
    write_json_lines("a.jsonl", create_records(90))
    return JsonLines("a.jsonl")


LINES = create_lines(0, 150)
CONLLU = "".join(f"# id\n1\tw{n}" + "\t_" * 8 + "\n\n" for n in range(150))
ALL_FIELDS = FIELDS | {
    "tags": Tags(),
    "chars": Chars(),
    "y": Label(multiple=True),
    "n": Numbers(per_token=False),
}
SOURCES = {
    "lines": (lambda: write_file("\n".join(LINES), PlainText), FIELDS),
    "bom and crlf": (
        lambda: write_file("\ufeff" + "\r\n".join(f"\ufeff{x}\ufeffz" for x in LINES), PlainText),
        FIELDS,
    ),
    "blank ranges": (lambda: write_file("\n" * 2000 + "a a" + "\n" * 2000 + "a", PlainText), FIELDS),
    "paragraphs": (
        lambda: write_file("\r\n".join(x[:-9] for x in LINES), PlainText, unit="paragraph"),
        FIELDS,
    ),
    "fasta": (
        lambda: write_file("".join(f">{n}\nAC\n{'GT' * n}\n" for n in range(60)), Fasta),
        {"sequence": Text(tokenizer="chars")},
    ),
    "conllu": (lambda: write_file(CONLLU, Conllu), {"form": Text()}),
    "json lines": (write_all_fields, ALL_FIELDS),
    "parquet": (write_parquet, FIELDS | {"frames": Frames()}),
    "filtered parquet": (lambda: write_parquet().filter(lambda x: x["n"] % 2, version=1), FIELDS),
    "parallel": (write_parallel_files, FIELDS | {"de": Text()}),
    "in memory": (lambda: create_source(create_records(90)), ALL_FIELDS),
    "map and filter": (
        lambda: (
            write_all_fields()
            .map(lambda x: {"text": x["y"]}, version=1)
            .filter(lambda x: x["n"] % 2, version=1)
        ),
        FIELDS,
    ),
    "held out": (lambda: hold_out(write_all_fields(), {"val": 0.05})["val"], FIELDS),
}


@pytest.mark.parametrize(("create", "fields"), SOURCES.values(), ids=SOURCES)
def test_store_is_independent_of_its_shards(small_shards, create, fields):
    source = create()
    expected_encoders, (expected,) = Builder(fields, "large").fit([source])
    small_shards()
    encoders, (store,) = Builder(fields, "small").fit([source])
    assert isinstance(store.columns[next(iter(fields))].values, ShardedArray)
    assert (encoders.state(), describe_store(store)) == (expected_encoders.state(), describe_store(expected))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"\xff", "is not text in UTF-8"),
        (b'{"text": ', "invalid JSON"),
        (b'{"text": "a", "y": ""}', "the label is empty"),
        (b'{"text": "a", "y": "other"}', "'other' is not among the 3 classes"),
    ],
)
def test_error_in_a_byte_range_names_the_line_of_the_file(small_shards, line, message):
    small_shards()
    write_json_lines("a.jsonl", create_records(40))
    Path("b.jsonl").write_bytes(Path("a.jsonl").read_bytes() + line + b"\n" + Path("a.jsonl").read_bytes())
    with pytest.raises(ValueError, match=rf"^b\.jsonl, line 41\b.*{message}"):
        fit_fields(FIELDS | {"y": Label(classes=["c0", "c1", "c2"])}, "*.jsonl")


def test_exception_of_a_function_in_a_byte_range_names_the_line_of_the_file(small_shards):
    small_shards()
    source = write_all_fields().map(lambda record: {"n": 1 / (record["n"] - 40)}, version=1)
    with pytest.raises(ZeroDivisionError, match=r"a\.jsonl, line 41\."):
        Builder(FIELDS).fit([source])


def convert_to_lists(value):
    if isinstance(value, dict):
        return {key: convert_to_lists(item) for key, item in value.items()}
    return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize(
    ("options", "max_mapped_shards"),
    [
        ({"fields": ALL_FIELDS, "batching": Buckets(128)}, 1000),
        ({"fields": ALL_FIELDS, "batching": Buckets(128)}, 0),
        (
            {
                "fields": {"text": Text(bos=True, eos=True, max_length=8, pad_left=True)},
                "batching": Buckets(64),
            },
            1000,
        ),
        ({"fields": {"text": Text(answer="y", eos=True)}, "batching": Packing(64, 128)}, 1000),
        ({"fields": {"text": Text(pad_left=True)}, "batching": Buckets(128, by_length=False)}, 1000),
        ({"fields": FIELDS, "batching": Windows(100, 200, concatenate=True)}, 1000),
        ({"fields": {"frames": Frames(), "y": Label()}, "batching": Buckets(32)}, 1000),
        (
            {
                "fields": FIELDS,
                "batching": Buckets(128),
                "train": Mixture({"a": "a.jsonl", "b": [{"text": "w1"}]}),
            },
            1000,
        ),
    ],
)
def test_batches_are_independent_of_the_shards(small_shards, monkeypatch, options, max_mapped_shards):
    write_all_fields()

    def load_batches(cache_dir):
        data = SequenceDataModule(**{"train": "a.jsonl"} | options, cache_dir=cache_dir)
        return [convert_to_lists(batch) for batch in data.train_dataloader()]

    expected = load_batches("large")
    small_shards()
    monkeypatch.setattr(shard_readers, "MAX_MAPPED_SHARDS", max_mapped_shards)
    monkeypatch.setattr("lit_seq.loading.segment_reader._BUFFER_BYTES", 300)
    assert load_batches("small") == expected
    assert len(expected) > 3


def test_sharded_array_indexes_like_numpy(small_shards):
    small_shards()
    values = Builder({"frames": Frames()}).fit([write_all_fields()])[1][0].columns["frames"].values
    expected = np.array([frame for record in create_records(90) for frame in record["frames"]], np.float32)
    indices = np.random.default_rng(0).integers(-len(expected), len(expected), (5, 7))
    for key in (
        3,
        -1,
        slice(5, 200),
        slice(9, 2),
        slice(None, None, -3),
        indices,
        expected[:, 2] > 0,
        (slice(9), 1),
    ):
        np.testing.assert_array_equal(values[key], expected[key], strict=True)
    np.testing.assert_array_equal(values.ravel()[4:500], expected.ravel()[4:500])
    assert (values == expected).all()
    with pytest.raises(IndexError):
        values[len(expected)]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux")
def test_open_store_has_no_file_descriptor_for_a_shard(small_shards, monkeypatch):
    small_shards()
    monkeypatch.setattr(sharded_build, "FINALIZED_BYTES", 0)
    source, descriptor_count = write_all_fields(), len(list(Path("/proc/self/fd").iterdir()))
    _, (store,) = Builder(FIELDS).fit([source])
    assert store.columns["text"].values.reader.shard_count > 30
    assert len(list(Path("/proc/self/fd").iterdir())) < descriptor_count + 10


def test_damaged_shard_is_the_only_one_encoded_again(encoded_counts):
    write_text_files(3)
    fields = {"text": Text(tokenizer="bytes")}
    _, store = fit_fields(fields, "*.txt")
    expected = describe_store(store)
    name = next(iter(json.loads((store.path / "manifest.json").read_text())["meta"]["shards"]))
    with (get_cache_dir() / name).open("r+b") as file:
        file.write(b"\xff")
    encoded_counts.clear()
    with pytest.warns(UserWarning, match="does not match its checksum; building it again"):
        assert describe_store(fit_fields(fields, "*.txt")[1]) == expected
    assert encoded_counts == [30]


def test_removing_a_store_deletes_only_its_own_shards():
    write_text_files(3)
    old, new = (fit_fields(FIELDS, pattern)[1] for pattern in ("00[01].txt", "*.txt"))
    entries, shard_count = (
        {each.key: each for each in list_cache()},
        len(list(get_cache_dir().glob("shards/*/*"))),
    )
    entries[old.key].remove()
    assert len(list(get_cache_dir().glob("shards/*/*"))) == shard_count - 1  # the ids of the old vocabulary
    assert entries[new.key].verify() is None
    shutil.rmtree(new.path)
    (unused,) = (entry for entry in list_cache() if entry.kind == "shards")
    files = [*get_cache_dir().glob("shards/*/*"), *get_cache_dir().glob("tasks/*/*")]
    assert unused.size == sum(path.stat().st_size for path in files)
    unused.remove()
    assert not any(map(Path.exists, files))
