import csv

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_corpus

from lit_seq import Ids, Label, Mixture, SequenceDataModule, Text
from lit_seq.inspection import hash_join, inspect


def find_duplicates(train, val, **fields):
    return inspect(SequenceDataModule(train, val, fields=fields or None), examples=0).splits["val"].duplicates


def get_line_pairs(stats):
    return [(each.origin.line, each.train.line) for each in stats.longest]


def test_duplicate_line_numbers_account_for_empty_records():
    train, val = (
        write_corpus(["", "a b", "", "", "c d e", "a b", "f"]),
        write_corpus(["f g", "", "a b", "c d e", "", "a b"]),
    )
    stats = find_duplicates(train, val)
    assert (stats.examples, stats.tokens, stats.same_ids) == (3, 7, 3)
    assert get_line_pairs(stats) == [(4, 5), (3, 2), (6, 2)]
    assert (stats.longest[0].text, stats.longest[0].train.file) == ("c d e", str(train))


def test_texts_differing_in_unknown_tokens_are_not_duplicates():
    train = write_corpus(["the cat", "", "the dog", "the"])
    stats = find_duplicates(train, write_corpus(["the owl", "the dog"]), text=Text(min_count=2))
    assert (stats.examples, stats.same_ids, get_line_pairs(stats)) == (1, 2, [(2, 3)])


def test_texts_differing_in_case_or_whitespace_are_not_duplicates():
    stats = find_duplicates(
        write_corpus(["a b"]), write_corpus(["A b", "a  b", "b a"]), text=Text(lowercase=True)
    )
    assert (stats.examples, stats.same_ids) == (0, 2)


def test_pair_is_duplicate_only_if_both_fields_match_one_example():
    train = {"de": write_corpus(["eins", "zwei"]), "en": write_corpus(["one", "two"])}
    val = {"de": write_corpus(["eins", "zwei", "zwei"]), "en": write_corpus(["two", "one", "two"])}
    stats = find_duplicates(train, val, de=Text(), en=Text())
    assert (stats.same_ids, get_line_pairs(stats)) == (1, [(3, 2)])


def test_word_lists_with_different_boundaries_are_not_duplicates():
    train = [{"text": ["ab", "c"]}, {"text": ["x", "y"]}, {"text": ["z", "z"]}]
    stats = find_duplicates(train, [{"text": ["a", "bc"]}, {"text": ["x", "y"]}], text=Text(min_count=2))
    assert (stats.same_ids, get_line_pairs(stats)) == (2, [(2, 2)])


def test_equal_pretokenized_ids_are_duplicates():
    stats = find_duplicates(
        [{"text": [1, 300]}, {"text": [1]}], [{"text": [1]}, {"text": [300]}], text=Ids(size=999)
    )
    assert get_line_pairs(stats) == [(1, 2)]


def test_hash_split_reports_same_text_with_different_labels():
    records = [{"text": f"w{index // 2}", "label": index % 2} for index in range(200)]
    data = SequenceDataModule(records, 0.3, fields={"text": Text(min_count=9), "label": Label()})
    val_records = set(data.store("val").origins(range(len(data.store("val"))))[1] - 1)
    expected = sum(index ^ 1 not in val_records for index in val_records)
    assert 0 < inspect(data).splits["val"].duplicates.examples == expected < len(val_records)


def test_test_split_is_compared_with_every_mixture_corpus():
    first, second = write_corpus(["a", "b"]), write_corpus(["b", "c c"])
    report = inspect(
        SequenceDataModule(Mixture({"x": first, "y": second}), test=write_corpus(["b", "c c", "d"]))
    )
    locations = [(each.train.file, each.train.line) for each in report.splits["test"].duplicates.longest]
    assert locations == [(str(second), 2), (str(first), 2)]


ROWS = st.lists(st.tuples(*[st.sampled_from([b"", b"a", b"ab"])] * 3), min_size=1, max_size=20)


@given(ROWS, ROWS, st.integers(1, 3), st.integers(1, 500), st.integers(1, 9))
def test_partitioned_join_matches_list_lookup(
    queries, references, column_count, hash_table_bytes, rows_per_probe
):
    queries, references = ([row[:column_count] for row in rows] for rows in (queries, references))
    tables = (
        [pa.array(each, pa.large_binary()) for each in zip(*rows, strict=True)]
        for rows in (queries, references)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hash_join, "_HASH_TABLE_BYTES", hash_table_bytes)
        patch.setattr(hash_join, "_ROWS_PER_PROBE", rows_per_probe)
        first_match, is_matched = hash_join.match_rows(*tables)
    assert first_match.tolist() == [references.index(row) if row in references else -1 for row in queries]
    assert is_matched.tolist() == [row in queries for row in references]


def test_real_corpus_counts_match_set_lookup(corpora):
    paths = [corpora / "banking77" / name for name in ("train.csv", "test.csv")]
    train, test = (
        [row["text"] for row in csv.DictReader(path.read_bytes().decode().splitlines(keepends=True))]
        for path in paths
    )
    stats = find_duplicates(*paths, text=Text(lowercase=True))
    train_texts, normalized_texts = set(train), {tuple(text.lower().split()) for text in train}
    assert stats.examples == sum(text in train_texts for text in test)
    assert (
        stats.same_ids
        == sum(tuple(text.lower().split()) in normalized_texts for text in test)
        > stats.examples
    )


@pytest.mark.slow
def test_conversations_match_regardless_of_key_order():
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "user": 1, "assistant": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    template += "{% if add_generation_prompt %}assistant {% endif %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    train = [{"text": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]}]
    val = [
        {"text": [{"content": "hi", "role": "user"}, {"content": answer, "role": "assistant"}]}
        for answer in ("ha", "ho")
    ]
    stats = find_duplicates(train, val, text=Text(tokenizer=tokenizer, chat=True))
    assert (stats.same_ids, get_line_pairs(stats)) == (2, [(2, 1)])
