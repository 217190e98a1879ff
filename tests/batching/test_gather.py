"""`Buckets.batches_per_gather`: the rules for a batch hold across the ranks that gather their rows."""

from collections import Counter

import pytest
from support import group_by_step, load_steps, to_comparable

from lit_seq import Buckets, Label, Mixture, SequenceDataModule, Text


def create_records(count, label_count=40):
    return [{"text": f"w{n}" + " x" * (n % 3), "label": n % label_count} for n in range(count)]


def create_data(train=None, **settings):
    train = train or Mixture({"a": create_records(101), "b": create_records(37)})
    defaults = {"max_rows": 3, "by_source": True, "equal_rows": True, "batches_per_gather": 4}
    fields = {"text": Text(), "label": Label()}
    return SequenceDataModule(
        train, create_records(45), predict=["a b"], fields=fields, batching=Buckets(**defaults | settings)
    )


def read_gathered_rows(steps, world_size):
    """Return the corpus, index and label of the real rows that each ``all_gather`` joins."""
    return [
        [
            row
            for batch in step[start : start + world_size]
            for row in zip(
                *(x.tolist() for x in (batch["meta"]["source"], batch["index"], batch["label"])), strict=True
            )
            if row[1] >= 0
        ]
        for step in steps
        for start in range(0, len(step), world_size)
    ]


def check_gathers(gathers):
    for rows in gathers:
        assert len({source for source, _, _ in rows}) <= 1
        assert len({label for _, _, label in rows}) == len(rows)


@pytest.mark.parametrize("settings", [{"unique_by": "label"}, {"unique_by": "label", "num_buckets": 2}, {}])
@pytest.mark.parametrize(("world_size", "accumulation"), [(4, 1), (4, 3), (2, 5)])
def test_gathered_rows_have_one_corpus_and_distinct_values(world_size, accumulation, settings):
    steps = load_steps(create_data(**settings), epoch=1, ranks=world_size, accumulation=accumulation)
    gathers = read_gathered_rows(steps, world_size)
    if settings:
        check_gathers(gathers)
    assert all(len({source for source, _, _ in rows}) <= 1 for rows in gathers)
    assert Counter(row[:2] for rows in gathers for row in rows) == {
        (source, index): 1 for source, size in enumerate([101, 37]) for index in range(size)
    }
    assert {len(batch["index"]) for step in steps for batch in step} == {3}


def test_steps_do_not_depend_on_world_size():
    data = create_data(unique_by="label")
    assert to_comparable(load_steps(data, ranks=4)) == to_comparable(load_steps(data, accumulation=4))


def test_validation_gathers_distinct_values_and_prediction_ignores_the_setting():
    data = create_data(unique_by="label")
    gathers = read_gathered_rows(load_steps(data, "val", ranks=4), 4)
    check_gathers(gathers)
    assert sorted(index for rows in gathers for _, index, _ in rows) == list(range(45))
    assert len(data.loader("predict", rank=0, ranks=3)) == 1


@pytest.mark.parametrize("batch_count", [5, 6, 7, 49])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_resume_within_a_gather_on_more_ranks_keeps_the_rules(batch_count, accumulation):
    data = create_data(unique_by="label")
    before = read_gathered_rows(load_steps(data)[:batch_count], 1)
    state = data.loader("train").rank_sampler.get_state(0, batch_count)
    loaders = [data.loader("train", rank=rank, ranks=4, accumulation=accumulation) for rank in range(4)]
    for loader in loaders:
        loader.load_state_dict(state)
    after = read_gathered_rows(group_by_step(list(map(list, loaders)), accumulation), 4)
    check_gathers(after)
    rows = [row for each in before + after for row in each]
    assert len(rows) == len(set(rows)) == 138


def test_world_size_that_does_not_divide_the_setting_raises():
    with pytest.raises(ValueError, match="must be a multiple of the world size 3, got 4"):
        create_data().loader("train", rank=0, ranks=3)


def test_fewer_distinct_values_than_ranks_raises():
    with pytest.raises(ValueError, match=r"`Buckets.batches_per_gather` must be at most 3, .* got 4"):
        create_data(create_records(60, label_count=3), unique_by="label").loader("train")
