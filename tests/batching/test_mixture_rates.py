"""The token fractions and the repeats of a mixture, counted from its batches."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
from support import load_steps, to_comparable

from lit_seq import Buckets, Ids, Mixture, Packing, Phase, Preference, SequenceDataModule, Windows

MODES = {
    "buckets": Buckets(256),
    "fixed_widths": Buckets(256, num_buckets=4),
    "by_source": Buckets(256, by_source=True),
    "packing": Packing(64, 256),
    "one_row": Packing(128, 128),
    "varlen": Packing(64, 256, attention="varlen"),
    "windows": Windows(32, 256, concatenate=True),
}
all_modes = pytest.mark.parametrize("batching", MODES.values(), ids=MODES)


def create_data(batching, *shapes, phases=(), **settings):
    """Return a mixture with a corpus for each (example count, minimum length, maximum length)."""
    rng = np.random.default_rng(0)
    corpora = {
        name: {"text": [[1] * length for length in rng.integers(low, high + 1, count)]}
        for name, (count, low, high) in zip("abc", shapes, strict=False)
    }
    return SequenceDataModule(
        Mixture(corpora, **settings), fields={"text": Ids(size=2)}, batching=batching, phases=phases
    )


def count_tokens(batches, corpus_count):
    """Return [batches, corpora]."""
    metas = [batch["meta"] for batch in batches]
    return np.array([np.bincount(each["source"], each["lengths"]["text"], corpus_count) for each in metas])


def list_segments(batches, source):
    return [
        (index, start)
        for batch in batches
        for index, start, corpus in zip(
            batch["index"].tolist(),
            batch["meta"]["start"].tolist(),
            batch["meta"]["source"].tolist(),
            strict=True,
        )
        if corpus == source and index >= 0
    ]


@all_modes
def test_any_100_steps_have_token_weights(batching):
    weights = np.array([0.5, 0.3, 0.2])
    data = create_data(batching, (1500, 2, 10), (700, 30, 60), (300, 2, 60), weights=weights, unit="tokens")
    totals = count_tokens([*data.train_dataloader(), *data.train_dataloader()], 3).cumsum(axis=0)
    windows = totals[100:] - totals[:-100]
    assert len(windows) > 500
    assert np.abs(windows / windows.sum(axis=1, keepdims=True) - weights).max() < 0.02


@pytest.mark.parametrize(
    ("first", "second"), [("one_row", "windows"), ("windows", "one_row"), ("buckets", "packing")]
)
def test_token_weights_hold_after_phase_changes_mode(first, second):
    phases = [Phase(start_step=40, weights=[1, 3], batching=MODES[second])]
    data = create_data(
        MODES[first], (2500, 2, 12), (200, 30, 60), weights=[1, 1], unit="tokens", phases=phases
    )
    batches = list(islice(data.train_dataloader(), 40, 140))
    token_counts = count_tokens(batches, 2)
    assert len(batches) == 100
    assert token_counts[:, 0].sum() / token_counts.sum() == pytest.approx(0.25, abs=0.02)
    assert [batch["meta"]["step_tokens"] for batch in batches] == list(map(tuple, token_counts))


def test_max_passes_holds_over_epoch_with_phases():
    phases = [Phase(start_step=30, weights=[1, 9], batching=MODES["packing"])]
    data = create_data(
        MODES["buckets"],
        (2500, 2, 12),
        (90, 30, 60),
        weights=[1, 1],
        unit="tokens",
        max_passes=3,
        phases=phases,
    )
    counts = Counter(list_segments(data.train_dataloader(), 1))
    assert counts.total() / 90 == pytest.approx(3, abs=0.05)
    assert max(counts.values()) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("batching", [Buckets(8), Packing(8, 8)], ids=["buckets", "packing"])
def test_token_order_has_each_example_once_across_blocks_and_ranks(batching):
    data = create_data(batching, (3000, 5, 8), (3000, 1, 8), unit="tokens")
    steps = load_steps(data, ranks=3)
    batches = [batch for step in steps for batch in step]
    assert len(batches) > 4096
    for source in range(2):
        assert sorted(list_segments(batches, source)) == [(index, 0) for index in range(3000)]
    assert to_comparable(load_steps(data, accumulation=3, first=3 * (len(steps) - 9))) == to_comparable(
        steps[-9:]
    )


@all_modes
@pytest.mark.parametrize("unit", ["segments", "tokens"])
def test_repeats_stay_within_two_in_equally_long_epochs(batching, unit):
    data = create_data(batching, (100, 2, 60), (145, 2, 60), weights=[1, 1], unit=unit)
    loader, counts, keys = data.train_dataloader(), [Counter(), Counter()], []
    for epoch in range(1, 13):
        batches = list(loader)
        assert len(batches) == len(loader)
        assert max(batch["text"]["input_ids"].numel() for batch in batches) <= batching.max_tokens
        keys += [key for batch in batches for key in batch["meta"]["key"].tolist()]
        for source, counter in enumerate(counts):
            counter.update(list_segments(batches, source))
        assert max(counts[0].values()) - min(counts[0].values()) <= (
            2 if isinstance(batching, Buckets) else 1
        )
        assert set(counts[1].values()) == {epoch}
    assert counts[0].total() / len(counts[0]) == pytest.approx(12 * 1.45, rel=0.1)
    assert len(set(keys)) == len(keys)


def test_token_weights_exhaust_corpus_evenly_within_packed_epoch():
    data = create_data(Packing(64, 256), (60, 20, 30), (1200, 2, 60), weights=[1, 1], unit="tokens")
    counts = np.zeros(60, int)
    for index, _ in list_segments(data.train_dataloader(), 0):
        counts[index] += 1
        assert np.ptp(counts) <= 3
    assert counts.min() > 20


def test_later_epoch_resumes_with_order_of_its_state():
    data = create_data(Packing(64, 256), (100, 2, 60), (145, 2, 60), weights=[1, 1])
    loader = data.train_dataloader()
    list(loader)
    state, expected = loader.state_dict(), to_comparable(list(loader))
    loader.load_state_dict({key: value for key, value in state.items() if key != "fair_repeats"})
    assert to_comparable(list(loader)) != expected
    assert "fair_repeats" not in loader.state_dict()
    loader.load_state_dict(state)
    assert to_comparable(list(loader)) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"unit": "tokens"}, [40, 400, 800]),
        ({"unit": "tokens", "temperature": 1e9}, [800, 800, 800]),
        ({"unit": "tokens", "weights": [1, 1, 1], "max_passes": 2.5}, [100, 800, 800]),
        ({"unit": "tokens", "weights": [1, 1, 1], "max_passes": {"b": 1}}, [800, 400, 800]),
        ({"weights": [1, 1, 1], "max_passes": 2}, [80, 400, 800]),
    ],
)
def test_settings_determine_tokens_of_epoch(settings, expected):
    data = create_data(Buckets(64), (20, 2, 2), (100, 4, 4), (100, 8, 8), **settings)
    assert count_tokens(data.train_dataloader(), 3).sum(axis=0).tolist() == expected


def test_token_weights_count_both_sequences_of_pair():
    corpora = {
        "a": [{"prompt": "p", "chosen": "a " * 9, "rejected": "b"}] * 50,
        "b": [{"prompt": "p", "chosen": "a " * 9, "rejected": "b " * 9}] * 50,
    }
    data = SequenceDataModule(Mixture(corpora, [1, 1], unit="tokens"), fields={"text": Preference()})
    first, second = count_tokens(data.train_dataloader(), 2).sum(axis=0)
    assert first == pytest.approx(second, rel=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"unit": "token"}, "`Mixture.unit` must be one of 'segments', 'tokens', got 'token'"),
        ({"max_passes": 0.5}, "`Mixture.max_passes` must be a finite number of at least 1"),
        ({"max_passes": [2]}, "`Mixture.max_passes` must be a finite number of at least 1"),
        ({"max_passes": {"b": 2}}, r"`Mixture.max_passes` must have only the keys \['a'\]"),
    ],
)
def test_invalid_setting_raises(settings, message):
    with pytest.raises(ValueError, match=message):
        Mixture({"a": "a.txt"}, **settings)


@pytest.mark.parametrize("settings", [{"unit": "tokens"}, {"max_passes": 2}])
def test_new_setting_is_reported_as_change(settings):
    shapes = (4, 2, 2), (8, 2, 2)
    state = create_data(Buckets(), *shapes).state_dict()
    with pytest.raises(ValueError, match=f"train.mixture.{next(iter(settings))}"):
        create_data(Buckets(), *shapes, **settings).load_state_dict(state)


@pytest.mark.parametrize("phases", [[], [Phase(start_step=9, weights=[13, 2])]], ids=["epochs", "rounds"])
def test_widths_and_equal_rows_are_fixed_within_a_phase(phases):
    for batching, dimension, expected in (
        (Buckets(240, num_buckets=3), 1, 3),
        (Buckets(240, equal_rows=True), 0, 1),
    ):
        data = create_data(batching, (33, 2, 60), (100, 2, 20), weights=[13, 7], phases=phases)
        loader = data.train_dataloader()
        sizes = [batch["text"]["input_ids"].size(dimension) for _ in range(4) for batch in loader]
        assert len(set(sizes[9:])) == expected


@pytest.mark.parametrize(
    ("batching", "shapes", "weights"),
    [
        (Buckets(None, 10), [(9, 12, 5), (1, 7, 60), (6, 145, 30)], [140, 217, 145]),
        pytest.param(
            Buckets(128, by_source=True), [(0, 3, 60), (8, 1000, 60)], [3230, 1000], marks=pytest.mark.slow
        ),
    ],
    ids=["more_batches", "fewer_batches"],
)
def test_repeats_stay_within_two_if_even_rates_need_another_batch_count(batching, shapes, weights):
    corpora = {
        str(seed): {"text": [[1] * length for length in np.random.default_rng(seed).integers(1, stop, count)]}
        for seed, count, stop in shapes
    }
    data = SequenceDataModule(Mixture(corpora, weights), fields={"text": Ids(size=2)}, batching=batching)
    loader, counts = data.train_dataloader(), Counter()
    for _ in range(7):
        batches = list(loader)
        counts.update(list_segments(batches, 0))
        assert len(batches) == len(loader)
    assert np.ptp(list(counts.values())) <= 2
