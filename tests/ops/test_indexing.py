import itertools
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from lit_seq.ops import batch_ranges, expand_index, map_chunks, shard


def test_importing_ops_and_vocab_does_not_import_lightning():
    code = (
        "import sys, lit_seq.ops, lit_seq.vocab; sys.exit(any('lightning' in name for name in sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_batch_ranges_keeps_short_last_range_unless_drop_last():
    assert list(batch_ranges(10, 4)) == [(0, 4), (4, 8), (8, 10)]
    assert list(batch_ranges(10, 4, drop_last=True)) == list(batch_ranges(8, 4)) == [(0, 4), (4, 8)]
    assert (list(batch_ranges(3, 4)), list(batch_ranges(0, 4))) == ([(0, 3)], [])


@pytest.mark.parametrize(("n", "expected_sizes"), [(5, [2, 2, 1]), (0, [0])])
def test_map_chunks_calls_function_once_per_chunk(n, expected_sizes):
    chunk_sizes = []

    def double_chunk(chunk):
        chunk_sizes.append(len(chunk))
        return 2 * chunk

    assert map_chunks(double_chunk, torch.arange(n), 2).tolist() == list(range(0, 2 * n, 2))
    assert chunk_sizes == expected_sizes


def test_shard_yields_strided_items_lazily():
    assert list(shard(range(10), 1, 4, remainder="drop")) == [1, 5]
    assert list(shard(range(10), 1, 4, remainder="uneven")) == [1, 5, 9]
    assert list(itertools.islice(shard(itertools.count(), 1, 4, remainder="repeat"), 2)) == [1, 5]


@given(st.integers(0, 12), st.integers(1, 7))
def test_shard_matches_slicing_and_distributed_sampler(n, world_size):
    items = range(n)
    for rank in range(world_size):
        assert list(shard(iter(items), rank, world_size, remainder="uneven")) == list(items[rank::world_size])
        for policy in ("drop", "repeat"):
            sampler = DistributedSampler(items, world_size, rank, shuffle=False, drop_last=policy == "drop")
            assert list(shard(iter(items), rank, world_size, remainder=policy)) == list(sampler)


@given(st.lists(st.integers(0, 3), max_size=3))
def test_expand_index_matches_gather(shape):
    generator = torch.Generator().manual_seed(0)
    x, index = torch.rand([*shape, 4], generator=generator), torch.randint(4, shape, generator=generator)
    assert torch.equal(x[expand_index(index, 4)], x.gather(-1, index[..., None]).flatten())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: batch_ranges(3, 0), "`size` must be an integer of at least 1, got 0"),
        (lambda: map_chunks(abs, torch.ones(1), 0), "`size` must be an integer of at least 1, got 0"),
        (lambda: shard([], -1, 4, remainder="drop"), "`rank` .* got -1"),
        (lambda: shard([], 4, 4, remainder="drop"), "`rank` .* got 4"),
        (lambda: shard([], 0, 4, remainder="pad"), "`remainder` .* got 'pad'"),
        (lambda: expand_index(torch.tensor([3]), 3), r"`index` must be less than `size` \(3\), got 3"),
        (lambda: expand_index(torch.tensor([-1]), 3), "`index` must be non-negative"),
    ],
)
def test_invalid_argument_raises_before_iteration(call, message):
    with pytest.raises(ValueError, match=message):
        call()
