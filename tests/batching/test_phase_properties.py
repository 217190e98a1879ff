"""Random schedules, with kills and changes of the world size, against references that count tokens."""

import json
import random
from collections import Counter
from itertools import repeat

import numpy as np
import pytest
from batching.phased_runs import SimulatedRun, create_fields, read_tokens, write_corpora
from support import to_comparable

from lit_seq import Buckets, Mixture, Packing, Phase, SequenceDataModule, Windows
from lit_seq.batching import EpochSharding
from lit_seq.batching.phases.prefix_draws import EpochPrefix

SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))]
PARALLEL_CONFIGS = [(1, 1), (2, 1), (1, 2), (3, 1), (2, 2), (4, 1)]


def sample_batching(rng):
    """Return a mode whose rows are often shorter than the examples, which have up to 20 tokens."""
    length = rng.choice([6, 9, 16, 24])
    return rng.choice(
        [
            Buckets(length * rng.randint(1, 3)),
            Buckets(length * 2, num_buckets=2, static_shapes=True),
            Buckets(length * 3, by_length=False),
            Buckets(length * 2, by_source=True),
            Packing(length, length * 2),
            Packing(length, length * 3, attention="varlen"),
            Windows(length, length * 3),
            Windows(length, length * 3, concatenate=True),
        ]
    )


def sample_settings(rng, paths, has_weights):
    """Return the arguments of a DataModule with one to four phases."""
    phases, step, token_count = [], 0, 0
    for _ in range(rng.randint(1, 4)):
        step, token_count = step + rng.randint(1, 6), token_count + rng.randint(30, 300)
        start = {"start_step": step} if rng.random() < 0.7 else {"start_tokens": token_count}
        weights = [rng.choice([0, 1, 1, 3]) for _ in paths] if has_weights else []
        weights = weights if any(weights) and rng.random() < 0.7 else None
        batching = sample_batching(rng) if weights is None or rng.random() < 0.5 else None
        phases.append(Phase(**start, weights=weights, batching=batching))
    weights = [rng.choice([1, 2]) for _ in paths] if has_weights else None
    return {
        "train": Mixture(paths, weights, unit=rng.choice(["segments", "tokens"])),
        "fields": create_fields(paths.values(), **rng.choice([{}, {"bos": True, "eos": True}])),
        "batching": sample_batching(rng),
        "phases": phases,
        "seed": rng.randrange(100),
    }


def write_random_corpora(rng):
    return write_corpora(
        {name: rng.randint(8, 50) for name in "abc"[: rng.randint(1, 3)]}, 20, rng.randrange(100)
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_killed_run_equals_uninterrupted_run(seed):
    rng = random.Random(seed)
    settings = sample_settings(rng, write_random_corpora(rng), has_weights=True)
    settings["skip_steps"] = [
        range(start, start + rng.randint(1, 9)) for start in rng.sample(range(30), seed % 3)
    ]
    configs = rng.choice([[(1, 1)], [(1, 2), (2, 1)], [(1, 4), (2, 2), (4, 1)]])
    expected = SimulatedRun(SequenceDataModule(**settings), *configs[0]).train(36)
    assert [batch["meta"]["step"] for batch, *_ in expected] == list(range(36))

    actual, checkpoint = [], None
    while len(actual) < 36:
        run = SimulatedRun(SequenceDataModule(**settings), *rng.choice(configs), checkpoint)
        actual += run.train(min(rng.choice([1, 2, 3, 9]), 36 - len(actual)))
        checkpoint = run.save()
    assert to_comparable(actual) == to_comparable(expected)
    positions = [
        (b["meta"]["epoch"], b["meta"]["position"]) for step in actual for b in step if b["meta"]["examples"]
    ]
    assert positions == sorted(set(positions))  # they seed the dropout


@pytest.mark.parametrize("seed", SEEDS)
def test_epoch_has_each_token_once_at_any_world_sizes(seed, monkeypatch):
    monkeypatch.setattr("lit_seq.batching.phases.draw_counts._CHUNK_SIZE", 2 ** (3 + seed % 4))
    rng = random.Random(seed)
    paths = write_random_corpora(rng)
    settings = sample_settings(rng, paths, has_weights=False)
    counts, checkpoint, epoch = Counter(), None, 0
    while epoch == 0:
        run = SimulatedRun(SequenceDataModule(**settings), *rng.choice(PARALLEL_CONFIGS), checkpoint)
        for _ in range(rng.randint(1, 8)):
            if (epoch := run.epoch) == 0:
                counts += run.count_tokens(run.train(1))
        checkpoint, epoch = run.save(), run.epoch
    assert counts == Counter(read_tokens(*paths.values()))


@pytest.mark.parametrize("seed", SEEDS)
def test_later_phase_repeats_nothing_while_its_corpus_has_unseen_tokens(seed):
    rng = random.Random(seed)
    paths = write_random_corpora(rng)
    settings = sample_settings(rng, paths, has_weights=True)
    unseen = {name: set(read_tokens(path)) for name, path in paths.items()}
    checkpoint, epoch = None, 0
    while epoch == 0:
        run = SimulatedRun(SequenceDataModule(**settings), *rng.choice(PARALLEL_CONFIGS), checkpoint)
        for _ in range(rng.randint(1, 12)):
            for batch in run.train(1)[0] if run.epoch == 0 else ():
                for token in run.list_tokens([batch]):
                    corpus = unseen[token[0]]
                    assert token in corpus or not corpus or batch["meta"]["phase"] == 0, token
                    corpus.discard(token)
        checkpoint, epoch = run.save(), run.epoch
    last_corpora = json.loads(checkpoint["loader"])["phases"][-1]["settings"]["corpora"]
    assert not any(unseen[corpus["name"]] for corpus in last_corpora)


@pytest.mark.parametrize("seed", SEEDS)
def test_bulk_counts_equal_those_of_the_sampled_batches(seed, monkeypatch):
    monkeypatch.setattr("lit_seq.ops.permutation._MIN_GRID_SIZE", 65)
    rng = random.Random(seed)
    paths = write_corpora({name: rng.randint(100, 900) for name in "abc"}, rng.choice([3, 20]), seed)
    mixture = Mixture(paths, [rng.randint(1, 4) for _ in paths], unit=rng.choice(["segments", "tokens"]))
    sampler = (
        SequenceDataModule(mixture, batching=sample_batching(rng)).loader("train").rank_sampler.batch_sampler
    )
    epoch, batch_count = (
        rng.randrange(3),
        rng.choice([sampler.batch_count, rng.randint(1, sampler.batch_count)]),
    )
    table = sampler.get_segments(
        epoch, EpochSharding(sampler, epoch, 1).get_micro_batches(np.arange(batch_count))
    )
    expected = Counter(
        map(tuple, np.column_stack([table.source, table.example, table.start])[table.is_real].tolist())
    )

    prefix, actual = EpochPrefix(sampler, epoch, batch_count, 0), Counter()
    for source, (index, counts) in enumerate(zip(sampler.planner.indexes, prefix.count_draws(), strict=True)):
        spans = index.get_spans(np.arange(len(counts)).repeat(counts), np.zeros(counts.sum(), np.int64))
        actual.update(zip(repeat(source), spans.example.tolist(), spans.start.tolist()))
    assert actual == expected
    assert prefix.count_tokens() == table.lengths["text"][table.is_real].sum()
