import itertools
import json
import re

import numpy as np
import pytest
import torch
from support import (
    create_datamodule,
    create_tagged_lines,
    decode_segments,
    load_steps,
    measure_padding,
    to_comparable,
    write_corpus,
)

from lit_seq import Buckets, Mixture, Packing, SequenceDataModule, Text, Windows


def get_shapes(loader):
    return [tuple(batch["text"]["input_ids"].shape) for batch in loader]


def test_fixed_seed_yields_pinned_order():
    data = create_datamodule([2, 3, 2, 3, 2, 3, 2, 3, 6, 6], Buckets(6), seed=7)
    assert [batch["index"].tolist() for batch in data.train_dataloader()] == [
        [3, 5],
        [7, 1],
        [9],
        [8],
        [2, 6, 4],
        [0],
    ]


def test_fixed_batch_size_yields_one_partial_batch():
    data = create_datamodule(range(1, 101), Buckets(max_tokens=None, max_rows=32))
    assert sorted(rows for rows, _ in get_shapes(data.train_dataloader())) == [4, 32, 32, 32]


def test_by_length_false_evaluates_in_file_order():
    data = create_datamodule([5, 1, 9, 2, 7], Buckets(None, 2, by_length=False))
    assert [batch["index"].tolist() for batch in data.val_dataloader()] == [[0, 1], [2, 3], [4]]
    assert get_shapes(data.val_dataloader()) == [(2, 5), (2, 9), (1, 7)]


def test_pad_to_multiple_of_respects_max_tokens():
    actual = get_shapes(create_datamodule(range(1, 60), Buckets(50, pad_to_multiple_of=8)).train_dataloader())
    assert {width % 8 for _, width in actual} == {0}
    assert max(rows * width for rows, width in actual) == 48


@pytest.mark.parametrize("num_buckets", [None, 2])
def test_pad_to_multiple_of_stops_at_max_length(num_buckets):
    batching = Buckets(16, num_buckets=num_buckets, pad_to_multiple_of=8)
    data = create_datamodule([13, 3], batching, fields={"text": Text(max_length=13)})
    assert sorted(get_shapes(data.val_dataloader())) == [(1, 8), (1, 13)]


def test_num_buckets_minimizes_padding():
    lengths = [1, 1, 1, 2, 5, 5, 6, 9, 9, 9, 9, 14, 20, 21]
    actual = get_shapes(create_datamodule(lengths, Buckets(42, num_buckets=3)).train_dataloader())
    min_area = min(
        sum(min(width for width in (*widths, 21) if width >= length) for length in lengths)
        for widths in itertools.combinations(set(lengths), 2)
    )
    assert len({width for _, width in actual}) == 3
    assert sum(rows * width for rows, width in actual) == min_area


def test_kmeans_boundaries_yield_optimal_clusters():
    data = create_datamodule(
        [15, 10, 17, 11, 18, 13, 17, 19, 18, 14], Buckets(num_buckets=3, boundaries="kmeans")
    )
    assert sorted(get_shapes(data.train_dataloader())) == [(2, 11), (3, 15), (5, 19)]


def test_static_shapes_compile_one_graph_per_bucket():
    graphs = []
    embed = torch.compile(
        torch.nn.Embedding(2000, 2), dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph
    )
    data = create_datamodule(
        [1 + n * 7 % 31 for n in range(100)], Buckets(128, num_buckets=4, static_shapes=True)
    )
    for epoch in range(2):
        for step in load_steps(data, epoch=epoch, ranks=3):
            for batch in step:
                embed(batch["text"]["input_ids"])
    assert len(graphs) == 4


def test_max_tokens_applies_to_each_field():
    source, target = [1 + n * 5 % 17 for n in range(200)], [1 + n * 3 % 29 for n in range(200)]
    files = {
        "src": write_corpus(create_tagged_lines(source)),
        "tgt": write_corpus(create_tagged_lines(target)),
    }
    data = SequenceDataModule(files, fields={"src": Text(), "tgt": Text()}, batching=Buckets(64))
    indices = []
    for batch in data.train_dataloader():
        indices += batch["index"].tolist()
        for field, lengths in (("src", source), ("tgt", target)):
            assert batch[field]["input_ids"].numel() <= 64
            assert [" ".join(row) for row in decode_segments(data, batch, field)] == [
                create_tagged_lines(lengths)[index] for index in batch["index"]
            ]
    assert sorted(indices) == list(range(200))


def test_pairs_are_grouped_by_their_longer_field():
    files = {
        "src": write_corpus(create_tagged_lines([8, 2] * 4)),
        "tgt": write_corpus(create_tagged_lines([2, 8] * 4)),
    }
    data = SequenceDataModule(files, files, fields={"src": Text(), "tgt": Text()}, batching=Buckets(32))
    assert measure_padding(data.val_dataloader(), "src") == measure_padding(data.val_dataloader(), "tgt") == 0


@pytest.mark.parametrize(
    ("create_mode", "message"),
    [
        (lambda: Buckets(0), "`Buckets.max_tokens` must be an integer of at least 1 or None, got 0"),
        (lambda: Buckets(max_rows=2.5), "`Buckets.max_rows` must be an integer"),
        (lambda: Buckets(None), "`Buckets.max_rows` must be set, got None for both"),
        (lambda: Buckets(static_shapes=True), "`Buckets.num_buckets` must be set when static_shapes=True"),
        (lambda: Buckets(num_buckets=2, boundaries="even"), "got 'even'"),
        (lambda: Buckets(4, pad_to_multiple_of=8), "increase max_tokens to at least 8"),
        (lambda: Packing(512, 256), "`Packing.length` must be at most max_tokens=256, got 512"),
        (lambda: Packing(attention="none"), "got 'none'"),
        (lambda: Packing(first_position=1.5), "`Packing.first_position` must be an integer of at least 0"),
        (lambda: Packing(causal="false"), "`Packing.causal` must be one of True, False, None, got 'false'"),
        (lambda: Buckets(by_length="no"), "`Buckets.by_length` must be one of True, False, got 'no'"),
        (lambda: Windows(concatenate=None), "`Windows.concatenate` must be one of True, False, got None"),
        (lambda: Mixture({"a": "a"}, 1), "one value for each of ['a']"),
        (lambda: Windows(512, 256), "increase max_tokens to at least 512"),
        (lambda: Windows(stride=0), "`Windows.stride` must be"),
        (
            lambda: Mixture({"a": "a", "b": "b"}, [1, -1]),
            "`Mixture.weights['b']` must be a finite number above 0",
        ),
        (lambda: Mixture({"a": "a"}, {"b": 1}), "one value for each of ['a']"),
        (lambda: Mixture({"a": "a"}, [1], temperature=2), "must be None when `weights` is set, got 2"),
        (lambda: Mixture({"a": "a"}, temperature=0), "`Mixture.temperature` must be a finite number above 0"),
    ],
)
def test_invalid_setting_raises_at_construction(create_mode, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        create_mode()


@pytest.mark.parametrize(
    "create_mode",
    [lambda n: Buckets(n(12), n(3), n(2)), lambda n: Packing(n(6)), lambda n: Windows(n(4), stride=n(2))],
)
def test_numpy_integers_yield_same_state_and_batches(create_mode):
    path = write_corpus(create_tagged_lines([2, 5, 3, 9]))

    def load_epoch(to_integer, weights):
        train = Mixture({"a": path, "b": path}, weights)
        data = SequenceDataModule(
            train, 0.3, batching=create_mode(to_integer), seed=to_integer(3), split_seed=to_integer(2)
        )
        loader = data.loader("train", rank=to_integer(1), ranks=to_integer(2))
        loader.set_epoch(to_integer(2))
        return json.dumps(
            [data.state_dict()["settings"], loader.rank_sampler.get_state(to_integer(2), 0)]
        ), to_comparable(list(loader))

    assert load_epoch(np.int64, np.array([1, 3])) == load_epoch(int, [1, 3])


@pytest.fixture(scope="module")
def create_novels_loader(corpora, tmp_path_factory):
    cache, files = tmp_path_factory.mktemp("cache"), corpora / "english-novels" / "*.txt.gz"
    return lambda batching, **text: SequenceDataModule(
        files, fields={"text": Text(**text)}, batching=batching, cache_dir=cache
    ).train_dataloader()


@pytest.mark.slow
def test_padding_on_novels_is_within_bounds(create_novels_loader):
    assert measure_padding(create_novels_loader(Buckets(4096))) <= 0.02
    assert measure_padding(create_novels_loader(Buckets(4096, num_buckets=32), max_length=510)) <= 0.056
    assert measure_padding(create_novels_loader(Packing(512))) <= 0.005


def test_most_example_pairs_change_between_epochs(create_novels_loader):
    loader = create_novels_loader(Buckets(4096))
    first, second = (
        {i: n for n, batch in enumerate(loader) for i in batch["index"].tolist()} for _ in range(2)
    )

    def count_pairs(groups):
        sizes = torch.tensor(groups).unique(dim=0, return_counts=True)[1]
        return int((sizes * (sizes - 1)).sum())

    assert count_pairs([(first[i], second[i]) for i in first]) < 0.4 * count_pairs(list(first.values()))


@pytest.mark.parametrize(
    ("example_count", "split", "max_padding"), [(2_000, "val", 0.1), (40_000, "train", 0.08)]
)
def test_shorter_field_is_sorted_within_bands(example_count, split, max_padding):
    generator = torch.Generator().manual_seed(0)
    long_lengths = torch.randint(30, 60, (example_count,), generator=generator).tolist()
    short_lengths = torch.randint(1, 30, (example_count,), generator=generator).tolist()
    pairs = {"src": ["a " * n for n in short_lengths], "tgt": ["b " * n for n in long_lengths]}
    data = SequenceDataModule(pairs, pairs, fields={"src": Text(), "tgt": Text()}, batching=Buckets(1024))
    assert measure_padding(data.loader(split), "src") < max_padding
    assert measure_padding(data.loader(split), "tgt") < 0.05
