import numpy as np
import pytest
from building import encode_split, fit_fields, read_rows

from lit_seq.build import Builder
from lit_seq.fields import Chars, Numbers, Tags, Text

BERT, ROBERTA, T5 = "google-bert/bert-base-uncased", "FacebookAI/roberta-base", "google-t5/t5-small"
SENTENCES = [
    {"text": ["We", "saw", "Reykjavik's"], "tags": ["O", "O", "B"], "head": [2, 0, 2]},
    {"text": [], "tags": [], "head": []},
    {"text": ["Go"], "tags": ["A"], "head": [0]},
]


def test_aligned_values_are_at_word_positions_and_special_tokens_are_padded():
    fields = {
        "text": Text(bos=True, eos=True),
        "tags": Tags(),
        "head": Numbers(),
        "chars": Chars(max_chars=3),
    }
    encoders, store = fit_fields(fields, SENTENCES)
    assert list(encoders["tags"].vocab) == ["A", "B", "O"]
    assert read_rows(store, "tags") == [[-100, 2, 2, 1, -100], [-100, 0, -100]]
    assert read_rows(store, "head") == [[-100, 2, 0, 2, -100], [-100, 0, -100]]
    assert [list(map(len, row)) for row in read_rows(store, "chars")] == [[0, 2, 3, 3, 0], [0, 2, 0]]
    assert encoders["chars"].decode(read_rows(store, "chars")) == [["We", "saw", "Rey"], ["Go"]]
    assert encoders["tags"].decode(read_rows(store, "tags")) == [["O", "O", "B"], ["A"]]
    assert encoders["head"].decode(read_rows(store, "head")) == [[2, 0, 2], [0]]
    assert store.info["fields"]["chars"]["truncated_words"] == 1
    assert not store.columns["text"].layers
    assert [(each.role, each.follows, each.pad) for each in encoders.values()] == [
        ("text", None, 1),
        ("target", "text", -100),
        ("target", "text", -100),
        ("input", "text", 1),
    ]


@pytest.mark.parametrize("name", [BERT, ROBERTA, T5])
def test_first_subword_of_each_word_gets_the_tag(load_tokenizer, name):
    _, store = fit_fields({"text": Text(tokenizer=load_tokenizer(name)), "tags": Tags()}, SENTENCES)
    reference = load_tokenizer(name, add_prefix_space=True) if name == ROBERTA else load_tokenizer(name)
    expected = reference(SENTENCES[0]["text"], is_split_into_words=True)
    words = expected.word_ids()
    assert read_rows(store)[0] == expected["input_ids"]
    assert read_rows(store, layer="word_ids")[0] == [-1 if word is None else word for word in words]
    first = [word is not None and word not in words[:index] for index, word in enumerate(words)]
    assert len(words) > 5
    assert read_rows(store, "tags")[0] == [
        [2, 2, 1][w] if f else -100 for w, f in zip(words, first, strict=True)
    ]


def test_text_ids_are_unchanged_when_tags_are_absent(load_tokenizer):
    encoders, store = fit_fields({"text": Text(tokenizer=load_tokenizer(ROBERTA)), "tags": Tags()}, SENTENCES)
    served = encode_split(encoders, ["We saw Reykjavik's", "Go"], predict=True)
    assert (read_rows(served), read_rows(served, layer="word_ids")) == (
        read_rows(store),
        read_rows(store, layer="word_ids"),
    )
    assert list(served.columns["text"].layers) == ["word_ids"]


def test_word_without_subwords_keeps_its_tag(load_tokenizer):
    _, store = fit_fields(
        {"text": Text(tokenizer=load_tokenizer(BERT)), "tags": Tags()},
        [{"text": "a \ufe0f b", "tags": "x y z"}],
    )
    assert (read_rows(store), read_rows(store, "tags")) == (
        [[101, 1037, 100, 1038, 102]],
        [[-100, 0, 1, 2, -100]],
    )
    assert store.info["fields"]["text"]["words_without_tokens"] == 1


def test_character_tokens_get_one_tag_each():
    fields = {"text": Text(tokenizer="chars"), "shape": Tags(separator="")}
    assert read_rows(fit_fields(fields, [{"text": "MKV", "shape": "HHE"}])[1], "shape") == [[1, 1, 0]]


def test_value_count_mismatch_raises_with_line():
    records = [*SENTENCES, {"text": ["a", "b"], "tags": ["O"], "head": [0, 1]}]
    with pytest.raises(
        ValueError, match="line 4: in the field 'tags', expected one value for each of 2 words, got 1"
    ):
        fit_fields({"text": Text(), "tags": Tags()}, records)
    with pytest.raises(ValueError, match=r"each of 2 words, got 1\. .* per_token=False"):
        fit_fields({"text": Text(), "stars": Numbers()}, [{"text": "a b", "stars": 3}])


def test_repeated_unseen_tag_raises_for_target_and_is_unknown_for_input():
    other = [*SENTENCES, {"text": ["a", "b"], "tags": ["O", "NEW"]}]
    encoders, _ = fit_fields({"text": Text(), "tags": Tags()}, SENTENCES)
    with pytest.raises(
        ValueError, match=r"line 4: .* 'NEW' is not among the 3 classes of the training split"
    ):
        encode_split(encoders, [*other, other[-1]])
    assert read_rows(encode_split(encoders, other, predict=True), "tags")[-1] == [2, -100]
    encoders, _ = fit_fields({"text": Text(bos=True), "tags": Tags(target=False)}, SENTENCES)
    assert (encoders["tags"].role, read_rows(encode_split(encoders, other), "tags")[-1]) == (
        "input",
        [4, 2, 3],
    )


def test_prediction_needs_no_targets_but_keeps_inputs():
    encoders, _ = fit_fields({"text": Text(), "tags": Tags(), "head": Numbers(), "chars": Chars()}, SENTENCES)
    store = encode_split(encoders, ["We go"], predict=True)
    assert list(store.columns) == ["text", "chars"]
    assert read_rows(encode_split(encoders, [{"text": "a b", "head": "_ 1"}], predict=True), "head") == [
        [-100, 1]
    ]


@pytest.mark.parametrize(
    ("values", "dtype", "stored"),
    [([1, 2], None, np.int32), (["1", " 2.5 "], None, np.float32), ([1, 2], "float", np.float32)],
)
def test_per_example_numbers_get_inferred_or_explicit_dtype(values, dtype, stored):
    fields = {"text": Text(), "y": Numbers(per_token=False, dtype=dtype)}
    encoders, store = fit_fields(fields, {"text": ["a", "b"], "y": values})
    assert (read_rows(store, "y"), store.columns["y"].values.dtype) == (list(map(float, values)), stored)
    assert (encoders["y"].follows, encoders["y"].vocab) == (None, None)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [("x", None, "expected a number, got 'x'"), ("1.5", "int", "32-bit integers"), ("inf", None, "finite")],
)
def test_invalid_number_raises_with_line(value, dtype, message):
    fields = {"text": Text(), "y": Numbers(per_token=False, dtype=dtype)}
    with pytest.raises(ValueError, match=f"line 3: in the field 'y', .*{message}"):
        fit_fields(fields, {"text": ["a", "", "b"], "y": ["1", "", value]})


def test_ambiguous_follows_raises():
    with pytest.raises(ValueError, match=r"`follows` of the field 't' must name .* \['a', 'b'\], got None"):
        Builder({"a": Text(), "b": Text(), "t": Tags()})


def test_treebank_matches_known_counts(corpora):
    fields = {"form": Text(), "upos": Tags(), "head": Numbers(), "chars": Chars()}
    encoders, store = fit_fields(fields, corpora / "ud-vietnamese-vtb/vi_vtb-ud-train.conllu")
    assert (len(store), len(store.columns["upos"].values), len(encoders["form"].vocab) - 3) == (
        1400,
        20215,
        3870,
    )
    assert encoders["chars"].decode(read_rows(store, "chars")) == encoders["form"].vocab.decode(
        read_rows(store, "form")
    )
    assert all(heads.count(0) == 1 for heads in read_rows(store, "head"))


@pytest.mark.parametrize("list_repr", ["['O', 'B']", "['O' 'B']", '["O", "B"]', "[0, 1]"])
def test_list_saved_as_text_raises(list_repr):
    records = [{"text": "a", "tags": "[O]"}, {"text": "['a', 'b']", "tags": list_repr}]
    with pytest.raises(ValueError, match=r"line 2: .* a list that was saved as text"):
        fit_fields({"text": Text(), "tags": Tags()}, records)


def test_tags_in_list_are_stripped_and_empty_tag_raises():
    records = [{"text": ["a", "b"], "tags": ["O", " O"]}]
    encoders, _ = fit_fields({"text": Text(), "tags": Tags()}, records)
    assert list(encoders["tags"].vocab) == ["O"]
    with pytest.raises(ValueError, match=r"line 2: .* a tag is empty"):
        fit_fields({"text": Text(), "tags": Tags()}, [*records, {"text": ["a", "b"], "tags": ["O", ""]}])
