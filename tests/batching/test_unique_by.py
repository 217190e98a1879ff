import logging
import random
from collections import Counter

import pytest
from support import load_steps, to_comparable

from lit_seq import Buckets, Label, Mixture, SequenceDataModule, Text, TextList
from lit_seq.batching import assignment

FIELDS = {
    "query": Text(),
    "positive": Text(vocab="query"),
    "negatives": TextList(vocab="query", max_texts=2),
    "label": Label(),
}


def create_records(record_count, text_count=150, label_count=12, seed=0):
    generator = random.Random(seed)
    texts = [f"{n % 13} {n // 13}" + " x" * (n % 4) for n in range(text_count)]
    return [
        {
            "query": generator.choice(texts),
            "positive": generator.choice(texts),
            "negatives": generator.sample(texts, row % 3),
            "label": f"class{row % label_count}",
        }
        for row in range(record_count)
    ]


def create_data(records, unique_by, seed=0, **settings):
    batching = Buckets(**{"max_rows": 8, "unique_by": unique_by} | settings)
    val = None if isinstance(records, Mixture) else records
    return SequenceDataModule(records, val, fields=FIELDS, batching=batching, seed=seed)


def load_indices(data, split="train", epoch=0, ranks=1):
    batches = [batch for step in load_steps(data, split, epoch, ranks) for batch in step]
    return [[index for index in batch["index"].tolist() if index >= 0] for batch in batches]


def count_repeats(records, names):
    """Return the number of raw values that more than one of ``records`` has in the columns ``names``."""
    values = Counter()
    for record in records:
        values.update(
            {item for name in names for item in (record[name] if name == "negatives" else [record[name]])}
        )
    return sum(count > 1 for count in values.values())


@pytest.mark.parametrize("names", [["label"], ["positive"], ["query", "positive"], list(FIELDS)])
@pytest.mark.parametrize(
    "settings",
    [
        {"equal_rows": True},
        pytest.param({"max_tokens": 50, "num_buckets": 2}, marks=pytest.mark.slow),
        pytest.param({}, marks=pytest.mark.slow),
    ],
)
def test_every_epoch_yields_each_example_once_without_repeated_values(names, settings):
    records = create_records(203)
    data = create_data(records, names, **settings)
    for split, epoch, ranks in [("train", 0, 1), ("train", 1, 2), ("train", 7, 3), ("val", 0, 2)]:
        batches = load_indices(data, split, epoch, ranks)
        assert sorted(index for batch in batches for index in batch) == list(range(203))
        assert not any(count_repeats([records[index] for index in batch], names) for batch in batches)
        assert len(batches) == ranks * len(data.loader(split, rank=0, ranks=ranks))
    if "max_tokens" in settings:
        assert max(batch["negatives"]["input_ids"].numel() for batch in data.train_dataloader()) <= 50
    else:
        assert Counter(map(len, load_indices(data))) == {8: 21, 7: 5}


def test_fixed_seed_yields_pinned_order():
    data = create_data(create_records(10, 12, 4), ["label", "query", "positive"], max_rows=3, seed=7)
    assert load_indices(data, epoch=1) == [[9, 8], [3, 6, 0], [5, 4], [7, 1, 2]]


def test_epochs_and_seeds_group_examples_differently_only_in_training():
    first, second = (create_data(create_records(96), ["label"], seed=seed) for seed in (0, 1))
    epochs = [load_indices(first), load_indices(first, epoch=1), load_indices(second)]
    assert len({frozenset(batch) for batches in epochs for batch in batches}) == 3 * 12
    assert load_indices(first, "val") == load_indices(second, "val")


def test_batch_depends_only_on_its_position():
    records = create_records(100)
    data = create_data(records, list(FIELDS))
    expected = [load_steps(data, epoch=epoch, accumulation=2) for epoch in range(3)][2][3:]
    assert to_comparable(
        load_steps(create_data(records, list(FIELDS)), epoch=2, ranks=2, first=3)
    ) == to_comparable(expected)


def test_frequent_value_sets_batch_count_and_warns(caplog):
    with caplog.at_level(logging.WARNING, "lit_seq"):
        batches = load_indices(create_data(create_records(60, label_count=3), "label"))
    assert [len(batch) for batch in batches] == [3] * 20
    assert "needs 20 batches instead of 8, with 3.0 rows on average" in caplog.text


def test_pairwise_conflicts_need_more_batches_than_any_value_has_rows():
    records = [{"query": a, "positive": b, "negatives": [], "label": "c"} for a, b in ("ab", "bc", "ca")]
    assert sorted(load_indices(create_data(records, ["query", "positive"]), epoch=1)) == [[0], [1], [2]]


def test_failed_search_falls_back_to_valid_batches(monkeypatch):
    records = create_records(100)
    data = create_data(records, list(FIELDS))
    expected = sorted(load_indices(data))
    monkeypatch.setattr(assignment, "_MAX_STALLED_ROUNDS", 0)
    assert sorted(load_indices(data, epoch=1)) == expected


@pytest.mark.parametrize("by_source", [False, True])
def test_oversampled_mixture_has_quotas_distinct_values_and_new_keys(by_source):
    corpora = [create_records(70), create_records(27, label_count=4, seed=1)]
    data = create_data(Mixture(dict(zip("ab", corpora, strict=True)), [1, 1]), ["label"], by_source=by_source)
    keys = []
    for epoch in range(6):
        counts = Counter()
        for batch in data.loader("train").batches(epoch):
            rows = list(zip(batch["meta"]["source"].tolist(), batch["index"].tolist(), strict=True))
            assert not count_repeats([corpora[source][index] for source, index in rows], ["label"])
            counts.update(rows)
            keys += batch["meta"]["key"].tolist()
        assert Counter(source for source, _ in counts.elements()) == {0: 70, 1: 70}
        assert len(counts) == 97
    assert len(set(keys)) == len(keys)


def test_prediction_ignores_unique_by():
    batching = Buckets(unique_by=["label", "text"])
    fields = {"text": Text(), "label": Label()}
    data = SequenceDataModule(
        [{"text": "a", "label": "b"}], predict=[{"text": "a"}] * 3, fields=fields, batching=batching
    )
    assert load_indices(data, "predict") == [[0, 1, 2]]


def test_invalid_unique_by_raises():
    with pytest.raises(ValueError, match=r"`Buckets.unique_by` must list fields among \['query'.*got 'typo'"):
        create_data(create_records(5), ["typo"]).train_dataloader()
    with pytest.raises(ValueError, match=r"`Buckets.unique_by` must be a list of field names, got True"):
        Buckets(unique_by=True)
