"""The repeats of a mixture's examples over a run: across phase boundaries, and under `max_passes`."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from batching.phased_runs import SimulatedRun, create_fields, read_tokens, write_corpora
from support import to_comparable

from lit_seq import Buckets, Mixture, Packing, Phase, SequenceDataModule, Windows

MODES = [Buckets(40), Packing(8, 32), Windows(8, 32), Windows(8, 32, concatenate=True)]
SEEDS = [4, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(30) if seed != 4)]


@pytest.fixture
def paths():
    return write_corpora({"a": 60, "b": 35, "c": 16})


def get_count_range(counts, path):
    values = [counts[token] for token in read_tokens(path)]
    return min(values), max(values)


@pytest.mark.parametrize("seed", SEEDS)
def test_repeats_stay_within_two_over_many_boundaries(paths, seed):
    rng = random.Random(seed)
    phases = [
        Phase(
            start_step=start + rng.randrange(30),
            weights=[rng.uniform(1, 2) for _ in paths],
            batching=rng.choice(MODES) if seed % 2 else None,
        )
        for start in range(20, 600, 70)
    ]
    mixture = Mixture(paths, [1, 1, 1], unit=rng.choice(["segments", "tokens"]))
    settings = {"train": mixture, "batching": rng.choice(MODES), "phases": phases, "seed": seed}
    counts, checkpoint, step_count = Counter(), None, 0
    while step_count < 700:
        run = SimulatedRun(SequenceDataModule(**settings), checkpoint=checkpoint)
        steps = run.finish_epoch()
        counts, checkpoint, step_count = counts + run.count_tokens(steps), run.save(), step_count + len(steps)
        for path in paths.values():
            low, high = get_count_range(counts, path)
            assert high - low <= 2


@pytest.mark.parametrize("seed", SEEDS)
def test_repeats_stay_within_two_after_several_modes_in_one_epoch(paths, seed, monkeypatch):
    monkeypatch.setattr("lit_seq.batching.phases.draw_counts._CHUNK_SIZE", 8)
    rng = random.Random(seed)
    modes = [MODES[3], rng.choice(MODES), MODES[3], rng.choice(MODES[:3])]
    phases = [Phase(start_step=9 * n + rng.randrange(9), batching=mode) for n, mode in enumerate(modes, 1)]
    phases[-1] = replace(phases[-1], weights=[1, 0, 0.1])
    run = SimulatedRun(
        SequenceDataModule(Mixture(paths, [1, 1, 3]), batching=MODES[1], phases=phases, seed=seed)
    )
    low, high = get_count_range(run.count_tokens(run.finish_epoch()), paths["c"])
    assert high - low <= 2


@pytest.mark.parametrize("weights", [[20, 1], None])
def test_epoch_evens_out_interrupted_passes_after_weight_is_reduced(weights):
    paths = write_corpora({"a": 300, "b": 15})
    settings = {"batching": Packing(8, 32), "allow_changes": ["train"]}
    run = SimulatedRun(SequenceDataModule(Mixture(paths, [1, 1]), **settings))
    counts, checkpoint = run.count_tokens(run.train(70)), run.save()
    low, high = get_count_range(counts, paths["b"])
    assert high - low > 5
    run = SimulatedRun(SequenceDataModule(Mixture(paths, weights), **settings), checkpoint=checkpoint)
    for epoch in range(2):
        counts += run.count_tokens(run.finish_epoch())
        assert get_count_range(counts, paths["b"])[0] >= high - 2 + epoch
        assert get_count_range(counts, paths["b"])[1] == high


@pytest.mark.parametrize("seed", SEEDS[:12])
def test_removing_a_corpus_in_a_later_epoch_equals_excluding_it(paths, seed):
    rng = random.Random(seed)
    unit, modes = rng.choice(["segments", "tokens"]), rng.choices(MODES, k=2)
    start_step, step_count = rng.choice([0, 15, 45]), rng.randint(70, 100)
    settings = {"fields": create_fields(paths.values()), "allow_changes": ["train", "batching", "phases"]}
    phases = [
        Phase(start_step=start_step, weights=[1, 2, 1], batching=modes[1]),
        Phase(start_step=step_count, weights=[2, 3, 0]),
    ]
    data = SequenceDataModule(
        Mixture(paths, [1, 1, 1], unit=unit), batching=modes[0], phases=phases, **settings
    )
    run = SimulatedRun(data)
    run.train(step_count)
    checkpoint, expected = run.save(), list(map(run.list_tokens, run.train(50)))
    del paths["c"]
    data = SequenceDataModule(Mixture(paths, [2, 3], unit=unit), batching=modes[1], **settings)
    assert list(map(run.list_tokens, SimulatedRun(data, checkpoint=checkpoint).train(50))) == expected


def test_oversampled_corpus_repeats_evenly_before_the_epoch_ends():
    paths = write_corpora({"a": 2000, "b": 100}, max_length=4)
    phases = [Phase(start_step=3, weights=[1, 1])]
    run = SimulatedRun(SequenceDataModule(Mixture(paths), batching=Packing(8, 8), phases=phases))
    counts = Counter()
    for _ in range(12):
        counts += run.count_tokens(run.train(50))
        low, high = get_count_range(counts, paths["b"])
        assert high - low <= 2
    assert (run.epoch, low > 5) == (0, True)


@pytest.mark.parametrize("batching", MODES[:2], ids=repr)
@pytest.mark.parametrize("phases", [[], [Phase(start_step=40, weights=[1, 2, 1], batching=MODES[3])]])
def test_max_passes_limits_the_run(paths, batching, phases, caplog):
    mixture = Mixture(paths, [1, 1, 1], max_passes=5)
    run = SimulatedRun(SequenceDataModule(mixture, batching=batching, phases=phases))
    epochs = [list(run.loaders[0]) for _ in range(7)]
    assert run.count_tokens(epochs) == dict.fromkeys(read_tokens(*paths.values()), 5)
    assert {source for batch in epochs[4] for source in batch["meta"]["source"].tolist()} == {0}
    assert epochs[-1] == []
    assert "Every corpus has reached `Mixture.max_passes`" in caplog.text


def test_corpus_without_max_passes_continues_after_the_others(paths):
    mixture = Mixture(paths, [1, 1, 1], max_passes={"b": 2.5, "c": 4})
    run = SimulatedRun(SequenceDataModule(mixture, batching=Buckets(40)))
    expected = run.train(110)
    counts = run.count_tokens(expected + run.finish_epoch())
    assert [get_count_range(counts, path) for path in paths.values()] == [(run.epoch,) * 2, (2, 3), (4, 4)]

    actual, checkpoint = [], None
    for _ in range(5):
        run = SimulatedRun(SequenceDataModule(mixture, batching=Buckets(40)), checkpoint=checkpoint)
        actual, checkpoint = actual + run.train(22), run.save()
    assert to_comparable(actual) == to_comparable(expected)


def test_finished_run_continues_with_a_higher_limit_and_with_appended_records(paths):
    settings = {"fields": create_fields(paths.values()), "batching": Buckets(40), "allow_changes": ["train"]}
    counts, checkpoint = Counter(), None
    for files, limit in (("a.txt", 2), ("a.txt", 3), (["a.txt", "b.txt"], 3)):
        data = SequenceDataModule(Mixture({"a": files}, max_passes=limit), **settings)
        run = SimulatedRun(data, checkpoint=checkpoint)
        counts += run.count_tokens([list(run.loaders[0]) for _ in range(4)])
        checkpoint = run.save()
        assert get_count_range(counts, "a.txt") == (limit, limit)
    assert get_count_range(counts, "b.txt") == (1, 1)
