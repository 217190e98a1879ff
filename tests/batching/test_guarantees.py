"""The properties that every batching mode must have."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    create_datamodule,
    create_tagged_lines,
    decode_segments,
    group_by_step,
    load_steps,
    to_comparable,
    write_corpus,
)

from lit_seq import Buckets, Mixture, Packing, SequenceDataModule, Windows
from lit_seq.augment import MaskTokens
from lit_seq.batching.batch_order import BatchOrder

MAX_TOKENS = 24
MODES = {
    "buckets": Buckets(MAX_TOKENS),
    "max_rows": Buckets(MAX_TOKENS, max_rows=3),
    "multiple": Buckets(MAX_TOKENS, pad_to_multiple_of=8),
    "fixed": Buckets(MAX_TOKENS, num_buckets=3),
    "kmeans": Buckets(MAX_TOKENS, num_buckets=3, boundaries="kmeans"),
    "static": Buckets(MAX_TOKENS, num_buckets=2, static_shapes=True),
    "unsorted": Buckets(MAX_TOKENS, by_length=False),
    "packing": Packing(12, MAX_TOKENS),
    "windows": Windows(6, MAX_TOKENS),
    "sliding": Windows(6, MAX_TOKENS, stride=2),
    "concatenated": Windows(6, MAX_TOKENS, concatenate=True, static_shapes=True),
}
LENGTHS = st.lists(st.integers(1, 8) | st.integers(1, 60), min_size=1, max_size=40)


def compute_expected_segments(lengths, batching, name="e"):
    """Return the segments of an epoch, by a naive reference implementation."""
    texts = [line.split() for line in create_tagged_lines(lengths, name)]
    if getattr(batching, "concatenate", False):
        texts = [[token for text in texts for token in text]]
    width = getattr(batching, "length", MAX_TOKENS)
    stride = getattr(batching, "stride", None) or width
    return [
        tuple(text[start : start + width])
        for text in texts
        for start in range(0, len(text), stride)
        if start == 0 or start - stride + width < len(text)
    ]


def count_segments(data, loaded_steps):
    return Counter(
        segment for step in loaded_steps for batch in step for segment in decode_segments(data, batch)
    )


def create_case(lengths, batching, use_mixture):
    """Return a DataModule, and the expected count of each segment in a training epoch."""
    single_pass = compute_expected_segments(lengths, batching)
    if not use_mixture:
        return create_datamodule(lengths, batching, augment=[MaskTokens()]), Counter(single_pass)
    oversampled = compute_expected_segments([3, 30, 5], batching, "m")
    corpora = {
        "e": write_corpus(create_tagged_lines(lengths)),
        "m": write_corpus(create_tagged_lines([3, 30, 5], "m")),
    }
    train = Mixture(corpora, weights=[len(single_pass), 3 * len(oversampled)])
    data = SequenceDataModule(train, corpora["e"], batching=batching, augment=[MaskTokens()])
    return data, Counter(single_pass + 3 * oversampled)


def parametrize_modes(test):
    test = given(
        lengths=LENGTHS, ranks=st.integers(1, 4), accumulation=st.integers(1, 3), use_mixture=st.booleans()
    )(test)
    test = settings(max_examples=8, suppress_health_check=list(HealthCheck))(test)
    return pytest.mark.parametrize("batching", MODES.values(), ids=MODES)(test)


@parametrize_modes
def test_epoch_yields_each_segment_once_with_equal_batch_counts(
    batching, lengths, ranks, accumulation, use_mixture
):
    data, expected = create_case(lengths, batching, use_mixture)
    length = len(data.loader("train", ranks=ranks, accumulation=accumulation))
    for epoch in (0, 1):
        epoch_steps = load_steps(data, "train", epoch, ranks, accumulation)
        batches = [batch for step in epoch_steps for batch in step]
        assert count_segments(data, epoch_steps) == expected
        assert len(batches) == length * ranks
        assert length % accumulation == 0
        assert all(batch["text"]["input_ids"].numel() <= MAX_TOKENS for batch in batches)
        real_batches = [batch for batch in batches if batch["meta"]["examples"]]
        assert len({batch["meta"]["position"] for batch in real_batches}) == len(real_batches)
        if len(real_batches) < len(batches):  # dummy batches are added only if no batch can be split
            assert len(real_batches) == data.loader("train").rank_sampler.batch_sampler.row_count
    assert count_segments(data, load_steps(data, "val", 0, ranks)) == Counter(
        compute_expected_segments(lengths, batching)
    )


@parametrize_modes
def test_loss_weights_average_over_targets_of_step(batching, lengths, ranks, accumulation, use_mixture):
    data, _ = create_case(lengths, batching, use_mixture)
    for step in load_steps(data, "train", 1, ranks, accumulation):
        label_counts = [
            int((data.on_after_batch_transfer(batch, 0)["text"]["labels"] != -100).sum()) for batch in step
        ]
        targets = [
            count if batch["meta"]["examples"] else 0 for count, batch in zip(label_counts, step, strict=True)
        ]
        assert min(label_counts) > 0  # even in a dummy batch, whose mean loss would otherwise be NaN
        assert [batch["meta"]["targets"] for batch in step] == targets
        weights = [float(batch["loss_weight"]) for batch in step]
        assert weights == pytest.approx([len(step) * count / sum(targets) for count in targets])


@parametrize_modes
def test_steps_are_independent_of_parallel_config_and_start(
    batching, lengths, ranks, accumulation, use_mixture
):
    data, _ = create_case(lengths, batching, use_mixture)
    epoch_steps = to_comparable(load_steps(data, "train", 2, ranks, accumulation))
    assert to_comparable(load_steps(data, "train", 2, ranks * accumulation, 1)) == epoch_steps
    assert to_comparable(load_steps(data, "train", 2, 1, ranks * accumulation)) == epoch_steps
    skipped_count = len(epoch_steps) // 2
    assert (
        to_comparable(load_steps(data, "train", 2, ranks, accumulation, first=skipped_count * accumulation))
        == epoch_steps[skipped_count:]
    )


@parametrize_modes
def test_resume_with_other_parallel_config_yields_remaining_segments(
    batching, lengths, ranks, accumulation, use_mixture
):
    data, expected = create_case(lengths, batching, use_mixture)
    actual, state = Counter(), data.loader("train").rank_sampler.get_state(1, 0)
    configs = [(ranks, accumulation), (accumulation, ranks), (5, 1), (1, 2)]
    for config_number, (ranks, accumulation) in enumerate(configs, 1):
        loaders = [data.loader("train", rank=r, ranks=ranks, accumulation=accumulation) for r in range(ranks)]
        (first,) = {loader.rank_sampler.load_state(state) for loader in loaders}
        remaining = group_by_step([list(loader) for loader in loaders], accumulation)
        assert first + len(remaining) * accumulation == len(loaders[0])
        consumed = remaining if config_number == len(configs) else remaining[: (len(remaining) + 1) // 2]
        actual += count_segments(data, consumed)
        state = loaders[0].rank_sampler.get_state(1, first + len(consumed) * accumulation)
    assert actual == expected


@pytest.mark.parametrize("batching", MODES.values(), ids=MODES)
def test_only_training_order_depends_on_epoch_and_seed(batching):
    def load_epochs(seed, split, epochs=1):
        data = create_datamodule([1 + n % 9 for n in range(90)], batching, seed=seed)
        return [[decode_segments(data, batch) for batch in data.loader(split)] for _ in range(epochs)]

    first, second = load_epochs(1, "train", epochs=2)
    assert [first] == load_epochs(1, "train") != load_epochs(2, "train")
    assert {frozenset(batch) for batch in first} != {frozenset(batch) for batch in second}
    assert load_epochs(1, "val", epochs=2) == 2 * load_epochs(2, "val")


@pytest.mark.parametrize("batching", MODES.values(), ids=MODES)
def test_evaluation_dummy_batch_has_one_token_and_no_labels(batching):
    data = create_datamodule([5], batching, augment=[MaskTokens()])
    ((real_batch, dummy),) = load_steps(data, "val", ranks=2)
    assert (float(real_batch["loss_weight"]), float(dummy["loss_weight"])) == (1, 0)
    assert set(dummy["index"].tolist()) == {-1}
    assert set(dummy["text"]["attention_mask"].sum(1).tolist()) == {1}
    assert (data.on_after_batch_transfer(dummy, 0)["text"]["labels"] == -100).all()


def test_epoch_of_several_blocks_is_complete_and_seekable():
    data = create_datamodule([1 + n % 3 for n in range(14_000)], Buckets(3))
    loader = data.loader("train", rank=0, ranks=1)
    order = [batch["index"].tolist() for batch in loader.batches(3)]
    assert sorted(index for batch in order for index in batch) == list(range(14_000))
    assert next(loader.batches(3, 9_001))["index"].tolist() == order[9_001]


def test_rare_buckets_are_distributed_over_epoch():
    buckets, _ = BatchOrder(np.array([40_000] + [1] * 100), key=0, pass_count=1).locate_batches(
        np.arange(20_000)
    )
    assert 30 < np.count_nonzero(buckets) < 70


def test_last_batches_are_split_evenly():
    (step,) = load_steps(create_datamodule([2] * 18, Buckets(18)), ranks=6)
    assert [len(batch["index"]) for batch in step] == [3] * 6


def test_step_counts_from_start_of_run():
    epoch_steps = load_steps(create_datamodule([2] * 6, Buckets(2)), epoch=2, accumulation=2)
    assert [[batch["meta"]["step"] for batch in step] for step in epoch_steps] == [[6, 6], [7, 7], [8, 8]]


def test_each_segment_of_each_corpus_has_distinct_key():
    path = write_corpus(create_tagged_lines([8, 8]))
    data = SequenceDataModule(Mixture({"a": path, "b": path}), batching=Buckets(4))
    assert len({int(batch["meta"]["key"]) for batch in data.train_dataloader()}) == 8


def test_cached_index_is_keyed_by_batching_settings(monkeypatch):
    monkeypatch.setattr("lit_seq.loading.dataset._CACHE_THRESHOLD", 0)
    lengths = [3, 30, 5, 14]
    path = write_corpus(create_tagged_lines(lengths))
    for batching in 2 * list(MODES.values()):
        data = SequenceDataModule(path, batching=batching)
        assert count_segments(data, load_steps(data)) == Counter(compute_expected_segments(lengths, batching))
