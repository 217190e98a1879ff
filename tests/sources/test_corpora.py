"""Compare real corpora with counts that were computed without this package."""

import csv
import gzip
import json

import numpy as np
import pytest
from sources.sample_files import read_table

from lit_seq.sources import Conll, HashSplitSource, Tsv, as_source


def read_column(spec, column):
    return read_table(spec, column)[column].to_pylist()


def count_tokens(texts):
    tokens = [token for text in texts for token in text.split()]
    return len(texts), len(tokens), len(set(tokens))


def count_words(sentences):
    words = [word for sentence in sentences for word in sentence]
    return len(sentences), len(words), len(set(words))


@pytest.mark.parametrize(
    ("name", "expected", "longest", "with_space"),
    [
        ("ud-english-ewt/*-dev.*", (2001, 25147, 5494), 75, 0),
        ("ud-english-ewt/*-test.*", (2077, 25094, 5629), 81, 0),
        ("ud-french-gsd/*-dev.*", (1476, 35721, 9274), 114, 21),
        ("ud-french-gsd/*-test.*", (416, 10018, 3279), 91, 2),
        ("ud-vietnamese-vtb/*-train.*", (1400, 20215, 3870), 25, 4535),
        ("ud-vietnamese-vtb/*-dev.*", (1123, 26162, 4818), 96, 5497),
        ("ud-vietnamese-vtb/*-test.*", (800, 11692, 2475), 25, 2079),
        ("ud-chinese-gsdsimp/*-dev.*", (500, 12663, 4305), 84, 0),
        ("ud-chinese-gsdsimp/*-test.*", (500, 12012, 4044), 97, 0),
        ("ud-valid-cases/empty-nodes.conllu", (1, 6, 6), 6, 0),
        ("ud-valid-cases/layered-features.conllu", (1, 1, 1), 1, 0),
        ("ud-valid-cases/maximal-empty-node.conllu", (1, 2, 2), 2, 0),
        ("ud-valid-cases/minimal-empty-node.conllu", (1, 2, 2), 2, 0),
        ("ud-valid-cases/multiple-features.conllu", (1, 1, 1), 1, 0),
        ("ud-valid-cases/nmod-obl.conllu", (1, 5, 5), 5, 0),
        ("ud-valid-cases/tanl.conllu", (3, 12, 9), 5, 0),
        ("ud-valid-cases/whitespace.conllu", (1, 3, 3), 3, 2),
    ],
)
def test_conllu_matches_reference_counts(corpora, name, expected, longest, with_space):
    sentences = read_column(corpora / name, "form")
    assert count_words(sentences) == expected
    assert max(map(len, sentences)) == longest
    assert sum(" " in word for sentence in sentences for word in sentence) == with_space


def test_empty_conllu_file_has_no_records(corpora):
    assert list(as_source(corpora / "ud-valid-cases/empty-file.conllu").read(["form"])) == []


def test_conllu_matches_conllu_package(corpora):
    conllu = pytest.importorskip("conllu")
    path = corpora / "ud-french-gsd/fr_gsd-ud-test.conllu"
    sentences = [
        [word for word in item if isinstance(word["id"], int)]
        for item in conllu.parse(path.read_text("utf-8"))
    ]
    for column in "id", "form", "lemma", "upos", "head", "deprel":
        assert read_column(path, column) == [[word[column] for word in sentence] for sentence in sentences]


@pytest.mark.parametrize(
    ("name", "expected", "tags", "hashes"),
    [
        ("wnut17/wnut17train.conll", (3394, 62730, 14878), 13, 828),
        ("wnut17/emerging.dev.conll", (1009, 15733, 4102), 13, 22),
        ("wnut17/emerging.test.annotated", (1287, 23394, 6348), 13, 247),
        ("wnut17/emerging.test.conll", (1287, 23394, 6348), 82, 247),
        ("wikigold/wikigold.conll.txt", (1696, 39007, 8504), 5, 39),
    ],
)
def test_conll_matches_reference_counts(corpora, name, expected, tags, hashes):
    source = Conll(corpora / name)
    sentences = read_column(source, "form")
    assert count_words(sentences) == expected
    assert count_words(read_column(source, "tag")) == (*expected[:2], tags)
    assert sum(word.startswith("#") for sentence in sentences for word in sentence) == hashes


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("english-novels/*.txt.gz", (178230, 5894135, 185309)),
        ("state-of-the-union/*.txt.gz", (233, 1794884, 60471)),
        ("wikitext-2/valid.txt.gz", (3760, 213886, 13776)),
        ("wikitext-2/test.txt.gz", (4358, 241211, 14142)),
        ("tiny-shakespeare/input.txt.gz", (40000, 202651, 25670)),
        ("ntrex/newstest2019-src.eng.txt", (1997, 42034, 10599)),
        ("ntrex/newstest2019-ref.deu.txt", (1997, 42725, 12317)),
        ("ntrex/newstest2019-ref.fra.txt", (1997, 48791, 11406)),
        ("ntrex/newstest2019-ref.arb.txt", (1997, 38683, 14567)),
        ("ntrex/newstest2019-ref.vie.txt", (1997, 59475, 6714)),
        ("ntrex/newstest2019-ref.tha.txt", (1997, 10763, 7859)),
        ("ntrex/newstest2019-ref.zho-CN.txt", (1997, 3403, 3102)),
        ("ntrex/misaligned/newstest2019-ref.vie.txt", (2042, 59475, 6714)),
        ("ntrex/misaligned/newstest2019-ref.zul.txt", (1998, 29206, 17073)),
        ("tatoeba/tatoeba.deu-eng.deu", (1000, 9129, 3261)),
        ("tatoeba/tatoeba.deu-eng.eng", (1000, 9062, 2892)),
        ("tatoeba/tatoeba.jpn-eng.jpn", (1000, 1016, 1016)),
        ("tatoeba/tatoeba.jpn-eng.eng", (1000, 7460, 2364)),
        ("banking77/train.csv", (10003, 119530, 4518)),
        ("banking77/test.csv", (3080, 33734, 2581)),
    ],
)
def test_text_matches_reference_counts(corpora, name, expected):
    assert count_tokens(read_column(corpora / name, "text")) == expected


@pytest.mark.parametrize(("language", "count", "line"), [("vie", "2,042", 1), ("zul", "1,998", 462)])
def test_misaligned_parallel_files_raise_with_first_blank_line(corpora, language, count, line):
    english = corpora / "ntrex/newstest2019-src.eng.txt"
    assert (
        len(read_table({"en": english, "de": corpora / "ntrex/newstest2019-ref.deu.txt"}, "en", "de")) == 1997
    )
    other = corpora / f"ntrex/misaligned/newstest2019-ref.{language}.txt"
    with pytest.raises(
        ValueError, match=rf"eng.txt has 1,997 and .* has {count}\. .*{language}.txt, line {line}\.$"
    ):
        read_table({"en": english, "xx": other}, "en", "xx")


def test_csv_matches_python_csv_module(corpora):
    path = corpora / "banking77/train.csv"
    with path.open(encoding="utf-8") as stream:
        assert read_table(path, "text", "category").to_pylist() == list(csv.DictReader(stream))


def test_holdout_of_file_sorted_by_label_has_every_label(corpora):
    labels = read_table(
        HashSplitSource(as_source(corpora / "banking77/train.csv"), 0, 0.1), "text", "category"
    )["category"]
    assert len(labels) == pytest.approx(1000, abs=90)
    assert len(labels.unique()) == 77


@pytest.mark.parametrize(
    ("name", "expected"),
    [("imdb", (1000, 14355, 4250)), ("amazon", (1000, 10246, 2815)), ("yelp", (1000, 10894, 2969))],
)
def test_tsv_matches_reference_counts(corpora, name, expected):
    source = Tsv(corpora / f"sentiment-sentences/{name}_labelled.txt", ["text", "label"])
    assert count_tokens(read_column(source, "text")) == expected
    assert sorted(read_column(source, "label")) == ["0"] * 500 + ["1"] * 500


@pytest.mark.parametrize(
    ("name", "questions", "answers"),
    [
        ("gsm8k/train.jsonl.gz", (7473, 336977, 23966), (7473, 386442, 39363)),
        ("gsm8k/test.jsonl", (1319, 61005, 8643), (1319, 69622, 11301)),
        ("gsm8k-parquet/test.parquet", (1319, 61005, 8643), (1319, 69622, 11301)),
    ],
)
def test_json_lines_and_parquet_match_reference_counts(corpora, name, questions, answers):
    assert count_tokens(read_column(corpora / name, "question")) == questions
    assert count_tokens(read_column(corpora / name, "answer")) == answers


def test_json_lines_matches_python_json_module(corpora):
    path = corpora / "gsm8k/train.jsonl.gz"
    with gzip.open(path) as stream:
        assert read_table(path, "question", "answer").to_pylist() == list(map(json.loads, stream))


def test_fasta_matches_reference_counts(corpora):
    sequences = read_column(corpora / "ecoli-proteome/*.fasta.gz", "sequence")
    assert count_words(sequences) == (4401, 1354252, 22)
    assert np.percentile(list(map(len, sequences)), [0, 50, 100]).tolist() == [8, 271, 2339]


def test_megatron_matches_reference_counts(corpora):
    sequences = read_column(corpora / "megatron-indexed/*.idx", "ids")
    assert count_words(sequences) == (100, 244, 5)
    assert sequences[0] == [126148, 2]
    assert max(map(max, sequences)) == 199808
