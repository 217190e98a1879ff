import sys
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from building import encode_split, fit_fields, read_rows, read_tokens
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lit_seq.build import Builder, encode_in_memory
from lit_seq.fields import Text
from lit_seq.sources import Records
from lit_seq.vocab import PAD, Vocabulary

SPACES = "".join(chr(point) for point in range(sys.maxunicode) if chr(point).isspace())
EDGE_CASE_TEXT = st.text(SPACES + "  abAB\x00\x08\x0e\x1b\u200b\ufeffΣİ¨ﬁé\u0301中😀", max_size=12)


def test_ids_after_special_tokens_are_ordered_by_count_then_token():
    encoders, store = fit_fields({"text": Text(bos=True, eos=True)}, ["c b b", "a c b"])
    encoder = encoders["text"]
    assert list(map(str, encoder.vocab)) == ["<unk>", "<pad>", "<s>", "</s>", "<mask>", "b", "c", "a"]
    assert encoder.vocab.counts.tolist() == [0, 0, 0, 0, 0, 3, 2, 1]
    assert read_rows(store) == [[2, 6, 5, 5, 3], [2, 7, 6, 5, 3]]
    assert (encoder.pad, encoder.prefix, encoder.suffix, encoder.special_ids) == (
        1,
        (2,),
        (3,),
        (0, 1, 2, 3, 4),
    )
    assert encoder.decode([[2, 6, 5, 3, 1], [2, 7, 3, 1, 1]]) == ["c b", "a"]


def test_special_token_string_in_text_is_not_special():
    encoders, store = fit_fields({"text": Text()}, ["<pad> <unk> <mask>"])
    assert min(read_rows(store)[0]) == 3
    assert encoders["text"].decode(read_rows(store)[0]) == "<pad> <unk> <mask>"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(EDGE_CASE_TEXT, max_size=6), st.booleans(), st.sampled_from([None, "NFKC", "NFD"]))
def test_words_match_str_split(texts, lowercase, form):
    texts = [*texts, "x"]
    encoders, store = fit_fields({"text": Text(lowercase=lowercase, normalize=form)}, texts)
    normalized = [unicodedata.normalize(form, text) if form else text for text in texts]
    expected = [(text.lower() if lowercase else text).split() for text in normalized]
    assert read_tokens(encoders, store) == [words for words in expected if words]
    assert store.blanks.tolist() == [index for index, words in enumerate(expected) if not words]
    vocab = encoders["text"].vocab
    assert dict(zip(list(vocab)[3:], vocab.counts[3:], strict=True)) == Counter(sum(expected, []))  # noqa: RUF017


def test_only_python_whitespace_separates_words():
    text = "".join(f"x{chr(point)}" for point in range(0x3100))
    encoders, store = fit_fields({"text": Text()}, [text])
    assert read_tokens(encoders, store) == [text.split()]


@pytest.mark.parametrize(("limits", "retained"), [({"min_count": 2}, ["a", "b"]), ({"max_size": 1}, ["a"])])
def test_rare_tokens_are_unknown_and_counted(limits, retained):
    encoders, store = fit_fields({"text": Text(**limits)}, ["a a a b b c"])
    assert list(encoders["text"].vocab)[3:] == retained
    unknown = [[token, count] for token, count in (("b", 2), ("c", 1)) if token not in retained]
    assert store.info["fields"]["text"] == {
        "tokens": 6,
        "unknown": sum(count for _, count in unknown),
        "commonest_unknown": unknown,
    }


def test_other_splits_add_nothing_to_the_vocabulary():
    encoders, _ = fit_fields({"text": Text()}, ["a b"])
    store = encode_split(encoders, ["z a y z"])
    assert read_rows(store) == [[0, 3, 0, 0]]
    assert store.info["fields"]["text"]["commonest_unknown"] == [["z", 2], ["y", 1]]


@pytest.mark.parametrize(("distinct", "dtype"), [(253, np.uint8), (254, np.uint16), (70_000, np.uint32)])
def test_ids_use_narrowest_dtype_and_round_trip(distinct, dtype):
    words = [f"w{index}" for index in range(distinct)]
    encoders, store = fit_fields({"text": Text()}, [" ".join(words)])
    assert store.columns["text"].values.dtype == dtype
    assert read_tokens(encoders, store) == [words]


def test_list_is_read_as_pretokenized_words():
    encoders, store = fit_fields({"text": Text(lowercase=True)}, [{"text": ["New York", "x"]}, {"text": []}])
    assert read_tokens(encoders, store) == [["new york", "x"]]
    assert store.blanks.tolist() == [1]


@pytest.mark.parametrize("texts", [["ab a", " ", "b"], ["añ 中😀", "\u3000", "a"]])
def test_chars_and_bytes_round_trip(texts):
    retained = [texts[0], texts[2]]
    encoders, store = fit_fields({"text": Text(tokenizer="chars")}, texts)
    assert read_tokens(encoders, store) == list(map(list, retained))
    assert len(encoders["text"].vocab) == 3 + len(set("".join(retained)))
    assert encoders["text"].decode(read_rows(store)) == retained
    encoders, store = fit_fields({"text": Text(tokenizer="bytes", eos=True)}, texts)
    assert read_rows(store) == [[byte + 4 for byte in text.encode()] + [2] for text in retained]
    assert encoders["text"].decode(read_rows(store)) == retained


def test_shared_vocabulary_counts_both_fields():
    fields = {"en": Text(vocab="de", bos=True), "de": Text(min_count=2)}
    encoders, store = fit_fields(fields, [{"de": "x ein", "en": "x a a"}])
    assert encoders["en"].vocab is encoders["de"].vocab
    assert read_tokens(encoders, store, "de") == [["x", "<unk>"]]
    assert read_tokens(encoders, store, "en") == [["<s>", "x", "a", "a"]]
    assert [store.info["fields"][name]["unknown"] for name in ("de", "en")] == [1, 0]


def test_vocabulary_file_keeps_its_ids_and_needs_no_corpus():
    Path("dict.txt").write_text("the 9\ncat 3\n")
    encoders, stores = Builder({"text": Text(vocab="dict.txt", eos=True)}).fit([])
    assert stores == []
    assert read_rows(encode_split(encoders, ["cat the dog"])) == [[5, 4, 3, 2]]
    assert encoders["text"].vocab.mask_id == 6
    fitted, _ = fit_fields({"text": Text(vocab="dict.txt", eos=True)}, ["cat cat dog"])
    assert fitted.fingerprint == encoders.fingerprint
    assert fitted["text"].vocab.counts.tolist() == [0, 0, 0, 0, 0, 2, 0]


def test_unseen_token_raises_if_vocabulary_has_no_unk():
    with pytest.raises(ValueError, match=r"line 2: in the field 'text', 'z' is not in the vocabulary"):
        fit_fields({"text": Text(vocab=Vocabulary([PAD, "a"]))}, ["a", "a z"])


def test_sentinels_are_added_to_special_tokens():
    encoders, _ = fit_fields({"text": Text(sentinels=2)}, ["a"])
    assert encoders["text"].vocab.sentinel_ids == (3, 4)


def test_record_with_one_empty_text_raises_unless_eos_is_set():
    records = [{"a": "x", "b": "y"}, {"a": " ", "b": ""}, {"a": "x", "b": " "}]
    with pytest.raises(ValueError, match=r"line 3: the field 'b' has no tokens.*eos=True"):
        fit_fields({"a": Text(), "b": Text()}, records)
    encoders, store = fit_fields({"a": Text(), "b": Text(eos=True)}, records)
    assert read_tokens(encoders, store, "b") == [["y", "</s>"], ["</s>"]]
    assert (store.blanks.tolist(), store.info["fields"]["b"]["empty"]) == ([1], 1)


def test_serving_keeps_empty_records():
    encoders, _ = fit_fields({"text": Text()}, ["a b"])
    store = encode_in_memory(Records(["b", "", "z a"]), encoders)
    assert (read_rows(store), store.path) == ([[4], [], [0, 3]], None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_count": 0}, "`min_count` must be an integer of at least 1, got 0"),
        ({"max_length": 1.5}, "`max_length` must be an integer"),
        ({"overflow": "cut"}, "`overflow` must be one of 'split', .* got 'cut'"),
        ({"normalize": "nfc"}, "`normalize` must be one of 'NFC'"),
        ({"column": ["a", "b", "c"]}, "`column` must be one name, or two"),
        ({"column": ["a", "b"], "overflow": "split"}, "`overflow` of a pair"),
        ({"column": ["a", "b"], "chat": True}, "mutually exclusive"),
        ({"tokenizer": "bytes", "max_size": 5}, "fixes the vocabulary"),
        ({"tokenizer": "gpt2", "sentinels": 5}, "`sentinels` must be 0"),
    ],
)
def test_invalid_settings_raise_at_construction(settings, message):
    with pytest.raises(ValueError, match=message):
        Text(**settings)


def test_list_of_integers_raises():
    with pytest.raises(ValueError, match=r"line 1: .* got a list of int64\. Use Ids"):
        fit_fields({"text": Text()}, [{"text": [1, 2]}])


@pytest.mark.parametrize(
    ("pattern", "counts"),
    [
        ("english-novels/*.txt.gz", (108_474, 5_894_135, 185_309)),
        ("state-of-the-union/*.txt.gz", (233, 1_794_884, 60_471)),
        ("wikitext-2/valid.txt.gz", (2_461, 213_886, 13_776)),
        ("ntrex/newstest2019-ref.fra.txt", (1_997, 48_791, 11_406)),
        ("tatoeba/tatoeba.jpn-eng.jpn", (1_000, 1_016, 1_016)),
    ],
)
def test_real_corpora_match_known_counts(corpora, pattern, counts):
    encoders, store = fit_fields({"text": Text()}, corpora / pattern)
    assert (len(store), len(store.columns["text"].values), len(encoders["text"].vocab) - 3) == counts
