"""Read sources through the DataModule."""

import logging
from pathlib import Path

import pytest
from hydra.utils import instantiate
from omegaconf import OmegaConf
from sources.sample_files import read_values, write_file, write_indexed

from lit_seq import Buckets, Ids, Label, Numbers, SequenceDataModule, Tags, Text
from lit_seq.sources import Tsv

TREEBANK = {"text": Text(column="form"), "upos": Tags(), "head": Numbers()}
ENTITIES = {"text": Text(column="form"), "tag": Tags()}
MATH_FIELDS = {"text": Text(column="question"), "answer": Text()}
PAIRS = {"text": Text(), "other": Text()}


def count_epoch(train, fields=None):
    """Return the number of examples and of tokens of the field ``text`` in one epoch."""
    data = SequenceDataModule(train, fields=fields, batching=Buckets(max_tokens=16_384))
    data.setup("fit")
    examples, tokens = set(), 0
    for batch in data.train_dataloader():
        examples.update(batch["index"].tolist())
        tokens += int(batch["text"]["attention_mask"].sum())
    return len(examples), tokens


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("ud-english-ewt/*-dev.conllu.gz", TREEBANK, (2001, 25147)),
        ("ud-french-gsd/*-test.conllu", TREEBANK, (416, 10018)),
        ("ud-vietnamese-vtb/*-train.conllu", TREEBANK, (1400, 20215)),
        ("ud-chinese-gsdsimp/*.conllu.gz", TREEBANK, (1000, 24675)),
        ("ud-valid-cases/*.conllu", TREEBANK, (10, 32)),
        ("wnut17/wnut17train.conll", ENTITIES, (3394, 62730)),
        ("wikigold/wikigold.conll.txt", ENTITIES, (1696, 39007)),
        ("wikitext-2/valid.txt.gz", None, (2461, 213886)),
        ("tiny-shakespeare/input.txt.gz", None, (32777, 202651)),
        ("english-novels/*.txt.gz", None, (108474, 5894135)),
        ("state-of-the-union/*.txt.gz", None, (233, 1794884)),
        ("banking77/train.csv", {"text": Text(), "category": Label()}, (10003, 119530)),
        ("gsm8k/train.jsonl.gz", MATH_FIELDS, (7473, 336977)),
        ("gsm8k-parquet/test.parquet", MATH_FIELDS, (1319, 61005)),
        ("ecoli-proteome/*.fasta.gz", {"text": Text(column="sequence", tokenizer="chars")}, (4401, 1354252)),
        ("megatron-indexed/*.idx", {"text": Ids(size=250_000)}, (100, 244)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_epoch_from_path_matches_reference_counts(corpora, name, fields, expected):
    assert count_epoch(corpora / name, fields) == expected


@pytest.mark.parametrize(
    ("text", "other", "expected"),
    [
        ("ntrex/newstest2019-src.eng.txt", "ntrex/newstest2019-ref.arb.txt", (1997, 42034)),
        ("tatoeba/*-eng.eng", "tatoeba/*-eng.[dj]*", (2000, 16522)),
    ],
)
def test_epoch_from_parallel_files_matches_reference_counts(corpora, text, other, expected):
    assert count_epoch({"text": corpora / text, "other": corpora / other}, PAIRS) == expected


def test_epoch_from_source_object_matches_reference_counts(corpora):
    source = Tsv(corpora / "sentiment-sentences/imdb_labelled.txt", ["text", "label"])
    assert count_epoch(source, {"text": Text(), "label": Label()}) == (1000, 14355)


def test_hydra_instantiates_source():
    config = {
        "_target_": "lit_seq.sources.Tsv",
        "path": [write_file("a.txt", "1\ta b")],
        "columns": ["n", "text"],
    }
    assert count_epoch(instantiate(OmegaConf.create(config))) == (1, 2)


@pytest.mark.parametrize("container", ["list", "parallel files"])
def test_sources_in_hydra_containers_need_no_convert_option(container):
    tsv = {"_target_": "lit_seq.sources.Tsv", "path": write_file("a.txt", "1\ta b"), "columns": ["n", "text"]}
    text = {"_target_": "lit_seq.sources.PlainText", "path": [write_file("b.txt", "c\nd")], "unit": "file"}
    train = [tsv, text] if container == "list" else {"text": text, "n": tsv}
    data = instantiate({"_target_": "lit_seq.SequenceDataModule", "train": train})
    assert {"c", "d"} <= set(data.vocab("text").decode(list(range(len(data.vocab("text"))))))
    assert read_values(instantiate({"train": train}).train) == ["a b", "c\nd"][container != "list" :]


def test_fairseq_data_decodes_with_its_dictionaries():
    train = {side: write_indexed(f"train.de-en.{side}", [[4, 2]]) for side in ("de", "en")}
    write_file("dict.de.txt", "Hund 1\n")
    write_file("dict.en.txt", "dog 1\n")
    data = SequenceDataModule(train, fields={"de": Ids(), "en": Ids()})
    data.setup("fit")
    (batch,) = data.train_dataloader()
    words = [data.vocab(side).decode(batch[side]["input_ids"][0].tolist())[0] for side in train]
    assert words == ["Hund", "dog"]


@pytest.mark.parametrize("path", ["/a.txt?key=SECRET", "/my corpus/a.txt?key=SECRET", "/a.txt?key=a SECRET"])
def test_credentials_are_absent_from_logs_store_and_state(server, caplog, path):
    caplog.set_level(logging.DEBUG)
    server.credentials = b"user:SECRET"
    server.add_page(path.replace(" S", "+S").replace(" ", "%20"), b"a b\n")
    url = server.add_page(path, b"a b\n").replace("//", "//user:SECRET@")
    data = SequenceDataModule(url, cache_dir="cache")
    data.setup("fit")
    cached_contents = [path.read_bytes() for path in Path("cache").rglob("*") if path.is_file()]
    assert "/a.txt" in caplog.text
    assert "SECRET" not in repr([cached_contents, caplog.text, data.state_dict(), data.hparams])
