import json
import os
import shutil
import time
from pathlib import Path

import pytest
from building import create_source, encode_split, fit_fields, read_rows, read_tokens

from lit_seq.build import Builder, get_cache_dir, list_cache
from lit_seq.fields import Chars, Ids, Label, Numbers, Tags, Text
from lit_seq.fields.tokenization import pretrained
from lit_seq.preprocessing import file_hashes, spill_buffer, token_counter
from lit_seq.preprocessing.tasks import EncodeTask
from lit_seq.sources import Records, base, hold_out
from lit_seq.store.arrays import read_manifest


@pytest.fixture
def source_reads(monkeypatch):
    """A list that gets one item whenever a source is read."""
    calls, encode_source = [], EncodeTask._encode
    monkeypatch.setattr(
        EncodeTask, "_encode", lambda *arguments: calls.append(1) or encode_source(*arguments)
    )
    return calls


@pytest.fixture
def corpus():
    Path("a.txt").write_text("b a\n\nb c\n")
    time.sleep(0.03)  # the hash of a file that was just modified is not cached
    return Path("a.txt")


def test_warm_start_reads_and_hashes_nothing(corpus, source_reads, monkeypatch):
    encoders, store = fit_fields({"text": Text()}, corpus)
    monkeypatch.delattr(file_hashes, "_hash_file")
    warm_encoders, warm = fit_fields({"text": Text()}, corpus)
    assert (warm.path, warm_encoders.state(), len(source_reads)) == (store.path, encoders.state(), 1)
    assert encode_split(encoders, corpus).key == store.key
    assert len(source_reads) == 1


@pytest.mark.parametrize("delay", [0, 0.03])
def test_edit_with_same_size_and_mtime_rebuilds(corpus, delay):
    corpus.write_text("b a\n\nb c\n")
    time.sleep(delay)
    _, before = fit_fields({"text": Text()}, corpus)
    stat = corpus.stat()
    with corpus.open("r+") as file:
        file.write("z")
    os.utime(corpus, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    encoders, after = fit_fields({"text": Text()}, corpus)
    assert read_tokens(encoders, after) == [["z", "a"], ["b", "c"]]
    assert after.key != before.key


def test_moved_file_and_loader_settings_reuse_store(corpus, source_reads):
    _, store = fit_fields({"text": Text()}, corpus)
    Path("moved").mkdir()
    moved = Path(shutil.move(corpus, "moved/b.txt"))
    encoders, again = fit_fields({"text": Text(max_length=2, overflow="truncate", pad_left=True)}, moved)
    assert (again.key, len(source_reads)) == (store.key, 1)
    assert (encoders["text"].max_length, encoders["text"].overflow, encoders["text"].pad_left) == (
        2,
        "truncate",
        True,
    )
    assert fit_fields({"text": Text(min_count=2)}, moved)[1].key != store.key


def test_large_vocabularies_are_equal_after_a_warm_start():
    fields = {"a": Text(), "b": Text()}
    Path("a.tsv").write_text("a\tb\n" + "".join(f'é"{n}\tw\\{n}中\n' for n in range(20_000)))
    cold, warm = (fit_fields(fields, "a.tsv")[0] for _ in range(2))
    assert warm.state() == cold.state()
    assert (warm["a"].vocab.decode(3), warm["b"].vocab.decode(3)) == ('é"0', "w\\0中")


def test_edited_vocabulary_file_rebuilds(corpus):
    actual = []
    for order in ("a 1\nb 1\n", "b 1\na 1\n"):
        Path("dict.txt").write_text(order)
        actual.append(read_rows(fit_fields({"text": Text(vocab="dict.txt")}, corpus)[1])[0])
    assert actual == [[5, 4], [4, 5]]


def test_max_length_change_rebuilds_truncated_pairs():
    def get_row_length(length):
        field = Text(column=["a", "b"], max_length=length, overflow="truncate")
        return len(read_rows(fit_fields({"text": field}, [{"a": "x x x", "b": "y y y"}])[1])[0])

    assert [get_row_length(3), get_row_length(5)] == [3, 5]


def test_mixture_corpora_share_vocabulary_and_are_read_once(source_reads):
    encoders, stores = Builder({"text": Text(min_count=2)}).fit([Records(["a b"]), Records(["b c c"])])
    assert [read_tokens(encoders, store) for store in stores] == [[["<unk>", "b"]], [["b", "c", "c"]]]
    assert [store.info["fields"]["text"]["unknown"] for store in stores] == [1, 0]
    assert len(source_reads) == 2


def test_held_out_records_are_excluded_from_training_and_bpe(monkeypatch):
    pytest.importorskip("tokenizers")
    seen, train_bpe = [], pretrained.train_bpe
    monkeypatch.setattr(
        pretrained, "train_bpe", lambda texts, *rest: train_bpe((seen.extend(t) or t for t in texts), *rest)
    )
    records = Records([{"q": f"q{n}", "a": f"a{n}", "y": "k"} for n in range(60)])
    parts = hold_out(records, {"predict": 0.5})
    builder = Builder({"text": Text(column="q", answer="a", tokenizer="bpe", max_size=256), "y": Label()})
    encoders, (train,) = builder.fit([parts["train"]])
    held = builder.encode(parts["predict"], encoders, predict=True)
    trained, predicted = (
        [text.split()[0] for text in encoders["text"].decode(read_rows(s))] for s in (train, held)
    )
    assert sorted(trained + predicted) == sorted(record["q"] for record in records.data)
    assert [text for text in seen if text.startswith("q")] == trained


@pytest.mark.parametrize(
    ("fields", "record", "empty"),
    [
        ({"text": Text(tokenizer="bpe", eos=True)}, {"text": "a"}, {"text": " "}),
        ({"text": Text(tokenizer="bpe"), "t": Tags()}, {"text": ["a"], "t": ["x"]}, {"text": [], "t": []}),
        ({"text": Text(tokenizer="bpe", column=["a", "b"])}, {"a": "x", "b": "y"}, {"a": "", "b": ""}),
        ({"text": Text(tokenizer="bpe", answer="a")}, {"text": "x", "a": "y"}, {"text": "", "a": ""}),
        ({"text": Text(tokenizer="chars"), "y": Label()}, {"text": "a", "y": 1}, {"text": "", "y": ""}),
        ({"text": Ids(size=3), "n": Numbers()}, {"text": [1], "n": [2]}, {"text": [], "n": []}),
    ],
)
def test_chunk_of_only_empty_records_is_skipped(monkeypatch, fields, record, empty):
    monkeypatch.setattr(base, "CHUNK_BYTES", 64)
    Path("a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in [*[empty] * 40, record]))
    _, store = fit_fields(fields, "a.jsonl")
    _, expected = fit_fields(fields, [record])
    assert len(store.blanks) == 40
    assert [read_rows(store, name) for name in fields] == [read_rows(expected, name) for name in fields]


def test_store_records_file_and_line_of_each_example():
    for name, text in {"a.txt": "\nx\n", "b.txt": " \n", "c.txt": "y\n\nz"}.items():
        Path(name).write_text(text)
    _, store = fit_fields({"text": Text()}, "*.txt")
    assert [each.tolist() for each in store.origins([0, 1, 2])] == [[0, 2, 2], [2, 1, 3]]
    assert store.blanks.tolist() == [0, 2, 4]


def test_store_is_independent_of_chunking_merging_and_spilling(monkeypatch):
    lines = [
        f'{{"text": "w{n % 97} é{n % 13}x{n}", "tags": "t{n % 5} u", "y": "c{n % 7}", '
        f'"n": {n / 2 if n > 700 else n}}}'
        if n % 50 > 5 or n > 700
        else '{"text": "", "tags": "", "y": "", "n": ""}'
        for n in range(800)
    ]
    Path("a.jsonl").write_text("\n".join(lines))
    fields = {"text": Text(min_count=2, bos=True), "tags": Tags(), "chars": Chars()}
    fields |= {"y": Label(multiple=True), "n": Numbers(per_token=False)}

    def build_manifest(cache):
        (store,) = Builder(fields, cache).fit([create_source("a.jsonl")])[1]
        return read_manifest(store.path)["arrays"]  # these include the checksums of the shards

    expected = build_manifest("unchunked")
    monkeypatch.setattr(base, "CHUNK_BYTES", 200)
    monkeypatch.setattr(spill_buffer, "MEMORY_BYTES", 3000)
    monkeypatch.setattr(token_counter, "_MIN_PENDING_TOKENS", 10)
    assert len(list(create_source("a.jsonl").read(["text"]))) > 50
    assert build_manifest("chunked") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "no examples in a.txt"), (b" \n\n", "no examples in a.txt"), (b"ok\n\xff\n", "a.txt, line 2")],
)
def test_invalid_input_leaves_no_store(content, message):
    Path("a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        fit_fields({"text": Text()}, "a.txt")
    assert not [*get_cache_dir().glob("stores/*"), *get_cache_dir().glob("codecs/*")]


def test_default_cache_dir_follows_environment(monkeypatch, tmp_path):
    assert Builder({"text": Text()}).cache_dir == tmp_path / "default-cache"
    monkeypatch.delenv("LIT_SEQ_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Builder({"text": Text()}).cache_dir == tmp_path / "lit_seq"


def test_entries_can_be_listed_verified_and_removed(corpus):
    _, store = fit_fields({"text": Text()}, corpus)
    entries = {entry.kind: entry for entry in list_cache()}
    entry = entries["store"]
    assert (entry.key, entry.origin, entry.fields, entry.examples) == (store.key, ("a.txt",), ("text",), 2)
    files = [*store.path.iterdir(), *get_cache_dir().glob("shards/*/*"), *get_cache_dir().glob("tasks/*/*")]
    assert entry.size == sum(file.stat().st_size for file in files)
    assert [each.verify() for each in entries.values()] == [None, None]
    (store.path / "0.bin").write_bytes(bytes(8))
    assert "does not match its checksum" in entry.verify()
    entry.remove()
    assert [each.kind for each in list_cache()] == ["codecs"]


def test_extracted_archive_is_a_cache_entry(corpus):
    shutil.make_archive("corpus", "zip", base_dir=corpus)
    key = fit_fields({"text": Text()}, "corpus.zip::a.txt")[1].key
    (entry,) = (entry for entry in list_cache() if entry.kind == "archive")
    assert (entry.origin, entry.size, entry.has_checksums) == (("a.txt",), corpus.stat().st_size, False)
    entry.remove()
    assert not entry.path.exists()
    assert fit_fields({"text": Text()}, "corpus.zip::a.txt")[1].key == key
