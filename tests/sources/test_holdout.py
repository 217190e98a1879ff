import json

import pytest
from sources.sample_files import read_rows_once, read_values, write_file

from lit_seq.sources import HashSplitSource, as_source, hold_out

TEXTS = [f"line {number}" for number in range(20_000)]


def read_holdout(data, *columns, seed=0):
    return [row[2] for row in read_rows_once(HashSplitSource(as_source(data), 0, 0.1, seed), *columns)]


def test_splits_are_disjoint_complete_and_proportional():
    parts = hold_out(as_source(write_file("a.txt", "\n".join(TEXTS))), {"val": 0.1, "test": 0.2})
    rows = {name: read_rows_once(part) for name, part in parts.items()}
    assert [row[2] for row in sorted(row for part in rows.values() for row in part)] == TEXTS
    fractions = {name: len(part) / len(TEXTS) for name, part in rows.items()}
    assert fractions == pytest.approx({"train": 0.7, "val": 0.1, "test": 0.2}, abs=0.01)
    assert len({json.dumps(part.get_settings()) for part in parts.values()}) == 3


def test_split_matches_pinned_records():
    assert read_values(HashSplitSource(as_source(TEXTS[:40]), 0, 0.1)) == [
        "line 0",
        "line 3",
        "line 7",
        "line 18",
        "line 25",
        "line 38",
    ]


def test_assignment_is_independent_of_other_records():
    assert read_holdout(TEXTS[::-1] * 2) == read_holdout(TEXTS)[::-1] * 2
    assert read_holdout(write_file("a.txt", "\ufeff" + "\r\n".join(TEXTS)), "other name") == read_holdout(
        TEXTS
    )


def test_assignment_is_independent_of_column_order():
    data = {"text": TEXTS, "n": list(range(len(TEXTS)))}
    assert read_holdout(data, "text", "n") == [TEXTS[n] for n in read_holdout(data, "n", "text")]


def test_different_seeds_select_independently():
    assert len(set(read_holdout(TEXTS)) & set(read_holdout(TEXTS, seed=1))) == pytest.approx(200, abs=50)


@pytest.mark.parametrize(
    "value",
    [
        lambda n: n,
        lambda n: n / 4,
        lambda n: "x" * 30 + str(n),
        lambda n: list(str(n)),
        lambda n: [int(bit) for bit in f"{n:b}"],
        lambda n: [{"role": "user", "content": str(n)}],
    ],
)
def test_every_column_type_splits_proportionally(value):
    assert len(read_holdout([{"text": value(n)} for n in range(5_000)])) == pytest.approx(500, abs=70)


def test_type_promotion_does_not_change_assignment():
    records = [{"text": {"score": number}} for number in range(200)]
    widened = [record for item in records for record in (item, {"text": {"score": 0.5, "note": "x"}})]
    scores = [value["score"] for value in read_holdout(widened) if value["note"] is None]
    assert scores == [value["score"] for value in read_holdout(records)]


@pytest.mark.parametrize("fractions", [{"val": 0}, {"val": 1.0}, {"val": 0.5, "test": 0.5}], ids=str)
def test_invalid_fractions_raise(fractions):
    with pytest.raises(ValueError, match="must be a fraction above 0"):
        hold_out(as_source("a.txt"), fractions)


def test_empty_split_error_names_fraction():
    with pytest.raises(ValueError, match=r"None of the 2 records of a\.txt .* 0\.001"):
        read_values(hold_out(as_source(write_file("a.txt", "a\nb\n")), {"val": 0.001})["val"])
