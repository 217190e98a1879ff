import pyarrow as pa
import pytest
from building import encode_split, fit_fields, read_rows

from lit_seq.fields import Label, Text


def create_records(labels, **others):
    return {"text": ["a"] * len(labels), "y": labels, **others}


def fit_label(field, labels, **others):
    encoders, store = fit_fields({"text": Text(), "y": field}, create_records(labels, **others))
    return encoders["y"], read_rows(store, "y")


@pytest.mark.parametrize(
    ("labels", "classes", "ids"),
    [
        (["pos", " neg", "pos"], ["neg", "pos"], [1, 0, 1]),
        ([10, 2, -1], ["-1", "2", "10"], [2, 1, 0]),
        ([True, False], ["false", "true"], [1, 0]),
    ],
)
def test_vocabulary_contains_only_sorted_classes(labels, classes, ids):
    encoder, actual = fit_label(Label(), labels)
    assert (list(encoder.vocab), actual) == (classes, ids)
    assert encoder.decode(ids) == [classes[index] for index in ids]


def test_fixed_classes_keep_their_order():
    encoder, ids = fit_label(Label(classes=["z", "unused", 3]), ["3", "z", "z"])
    assert (ids, encoder.vocab.counts.tolist()) == ([2, 0, 0], [2, 0, 1])
    with pytest.raises(ValueError, match=r"line 2: .* 'q' is not among the 1 classes of `classes` \('z'\)"):
        fit_label(Label(classes=["z"]), ["z", "q"])


def test_unseen_validation_label_raises_with_line():
    encoders, _ = fit_fields({"text": Text(), "y": Label()}, create_records(["a", "b"]))
    with pytest.raises(ValueError, match="line 2: in the field 'y', 'c' is not among"):
        encode_split(encoders, create_records(["a", "c"]))


@pytest.mark.parametrize("labels", [[["b", "a"], [], ["c"]], ["b, a", "", "c,"]])
def test_multiple_labels_become_multi_hot_floats(labels):
    encoder, dense = fit_label(Label(multiple=True), labels)
    assert dense == [[1, 1, 0], [0, 0, 0], [0, 0, 1]]
    assert encoder.decode(dense) == [["a", "b"], [], ["c"]]


def test_scores_in_any_order_are_stored_in_class_order():
    expected = [[0.25, 0.5, 1.0], [3.0, 2.0, 0.0]]
    orders, scores = [["c", "a", "b"], ["b", "c", "a"]], [[1.0, 0.25, 0.5], [2, 0, 3]]
    encoder, dense = fit_label(Label(scores="p"), orders, p=scores)
    assert dense == expected
    assert encoder.decode(dense)[0] == {"a": 0.25, "b": 0.5, "c": 1.0}
    mappings = [dict(zip(*pair, strict=True)) for pair in zip(orders, scores, strict=True)]
    assert fit_label(Label(), mappings)[1] == expected
    maps = pa.array([list(each.items()) for each in mappings], pa.map_(pa.string(), pa.float64()))
    assert (
        read_rows(fit_fields({"text": Text(), "y": Label()}, pa.table(create_records(maps)))[1], "y")
        == expected
    )


@pytest.mark.parametrize(
    ("field", "labels", "others", "message"),
    [
        (Label(), ["a", " "], {}, "line 2: .* the label is empty"),
        (Label(), [["a"]], {}, "line 1: .* Set multiple=True"),
        (Label(multiple=True), ["a", "['a', 'b']"], {}, "line 2: .* a list that was saved as text"),
        (Label(), [{"a": 1, "b": 2}, {"b": 1}], {}, r"line 2: .* missing: \['a'\]"),
        (
            Label(scores="p"),
            [["a", "b"], ["a", "a"]],
            {"p": [[1, 2], [1, 2]]},
            "line 2: .* exactly one score",
        ),
        (Label(scores="p"), [["a", "b"]], {"p": [[1]]}, "line 1: .* 1 scores for 2 labels"),
    ],
)
def test_invalid_label_raises_with_line(field, labels, others, message):
    with pytest.raises(ValueError, match=message):
        fit_label(field, labels, **others)


def test_labelled_record_without_text_is_never_dropped():
    records = {"text": ["a", "", ""], "y": ["p", "", "n"]}
    with pytest.raises(ValueError, match="line 3: the field 'text' has no tokens"):
        fit_fields({"text": Text(), "y": Label()}, records)
    _, store = fit_fields({"text": Text(eos=True), "y": Label()}, records)
    assert (read_rows(store, "y"), store.blanks.tolist()) == ([1, 0], [1])


def test_real_csv_matches_known_counts(corpora):
    encoders, store = fit_fields({"text": Text(), "category": Label()}, corpora / "banking77/train.csv")
    assert (len(store), len(encoders["category"].vocab), len(encoders["text"].vocab) - 3) == (
        10_003,
        77,
        4_518,
    )
