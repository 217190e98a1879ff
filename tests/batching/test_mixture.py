from collections import Counter

import numpy as np
import pytest
from support import create_tagged_lines, decode_segments, write_corpus

from lit_seq import Buckets, Mixture, SequenceDataModule
from lit_seq.augment import MaskTokens
from lit_seq.batching.sampling import _multiply_divide


def create_mixture(small, large, batching=None, augment=None, **rates):
    corpora = {
        "small": write_corpus(create_tagged_lines(small, "s")),
        "large": write_corpus(create_tagged_lines(large, "l")),
    }
    return SequenceDataModule(Mixture(corpora, **rates), batching=batching or Buckets(64), augment=augment)


def load_samples(data):
    """Return the (source, example) of each row of the next epoch."""
    return [
        pair
        for batch in data.train_dataloader()
        for pair in zip(batch["meta"]["source"].tolist(), batch["index"].tolist(), strict=True)
    ]


def test_equal_weights_yield_equal_counts_and_every_example():
    data = create_mixture(range(1, 11), [1 + n % 13 for n in range(1000)], weights={"large": 1, "small": 1})
    assert Counter(load_samples(data)) == {(0, n): 100 for n in range(10)} | {(1, n): 1 for n in range(1000)}
    for batch in data.train_dataloader():
        assert [row[0][0] for row in decode_segments(data, batch)] == [
            "sl"[n] for n in batch["meta"]["source"]
        ]


@pytest.mark.parametrize(("temperature", "small_count"), [(None, 10), (1, 10), (2, 100), (1e9, 1000)])
def test_temperature_determines_sample_counts(temperature, small_count):
    counts = Counter(
        source for source, _ in load_samples(create_mixture([4] * 10, [4] * 1000, temperature=temperature))
    )
    assert counts == {0: small_count, 1: 1000}


def test_small_corpus_is_exhausted_before_repeating_across_epochs():
    data = create_mixture([4] * 10, [4] * 64, weights=[25, 64])
    order = [example for _ in range(2) for source, example in load_samples(data) if source == 0]
    passes = [order[start : start + 10] for start in range(0, 50, 10)]
    assert [sorted(single_pass) for single_pass in passes] == [list(range(10))] * 5
    assert len({tuple(single_pass) for single_pass in passes}) == 5


def test_fractional_rate_is_distributed_over_lengths():
    data = create_mixture(range(1, 41), [1 + n % 50 for n in range(100)], weights=[1, 1])
    repeats = Counter(example for source, example in load_samples(data) if source == 0)
    assert (len(repeats), repeats.total(), set(repeats.values())) == (40, 100, {2, 3})


def test_each_batch_contains_corpora_in_proportion():
    data = create_mixture([4] * 10, [4] * 120, weights=[1, 3])
    assert {batch["meta"]["source"].tolist().count(0) for batch in data.train_dataloader()} == {4}


def test_repeats_of_example_are_in_different_batches():
    small, large = [100 + n % 20 for n in range(40)], [100 + n % 20 for n in range(800)]
    batches = [
        batch["index"][batch["meta"]["source"] == 0].tolist()
        for batch in create_mixture(small, large, Buckets(2400), weights=[1, 1]).train_dataloader()
    ]
    assert sum(len(set(batch)) for batch in batches) > 0.75 * sum(map(len, batches))


def test_small_corpus_of_many_lengths_is_distributed_over_epoch():
    lengths = [4, 6, 9, 13, 20, 30]
    counts = [0] * 120
    for source, example in load_samples(
        create_mixture(lengths * 20, lengths * 1200, Buckets(60), weights=[1, 1])
    ):
        if source == 0:
            counts[example] += 1
            assert counts[example] - min(counts) <= 2


def test_repeated_example_gets_new_mask():
    data = create_mixture([40], [40] * 30, Buckets(400), [MaskTokens(ratio=0.5)], weights=[1, 1])
    masks = set()
    for batch in data.train_dataloader():
        labels = data.on_after_batch_transfer(batch, 0)["text"]["labels"]
        masks |= {tuple(row) for row in labels[batch["meta"]["source"] == 0].tolist()}
    assert len(masks) == 30


def test_val_fraction_is_held_out_of_each_corpus():
    corpora = {
        "a": write_corpus(create_tagged_lines([2] * 200, "a")),
        "b": write_corpus(create_tagged_lines([2] * 100, "b")),
    }
    data = SequenceDataModule(Mixture(corpora), val=0.2)
    assert list(data.val_dataloader()) == ["a", "b"]
    assert [len(data.store("train", name)) + len(data.store("val", name)) for name in "ab"] == [200, 100]


def test_multiply_divide_is_exact_when_product_overflows():
    count, total = 2**41 + 1, 3 * 2**41 + 3
    samples = np.arange(total - 3000, total)
    assert _multiply_divide(samples, np.array(count), np.array(total)).tolist() == (samples // 3).tolist()
    assert (
        _multiply_divide(np.array([49]), np.array(1), np.array(49)) == 1
    )  # 49 * (1 / 49) < 1 in floating point


def test_extreme_weights_raise():
    with pytest.raises(ValueError, match="Use more similar weights"):
        create_mixture([4], [4] * 10, weights=[1, 1e-15]).setup("fit")
