from functools import cache
from itertools import product
from math import comb

import pytest
import torch


@cache
def enumerate_trees(word_count):
    """Return [tree_count, word_count]: the heads of every projective tree with one root word."""

    def is_projective_tree(heads):
        def is_descendant(word, ancestor):
            for _ in heads:
                word = word if word in (0, ancestor) else heads[word - 1]
            return word == ancestor

        return all(
            is_descendant(word, 0)
            and all(is_descendant(inner, head) for inner in range(min(word, head) + 1, max(word, head)))
            for word, head in enumerate(heads, 1)
        )

    candidates = product(range(word_count + 1), repeat=word_count)
    trees = [heads for heads in candidates if heads.count(0) == 1 and is_projective_tree(heads)]
    assert len(trees) == comb(3 * word_count - 2, word_count - 1) // word_count
    return torch.tensor(trees)


@pytest.fixture(scope="module")
def eisner(load_example):
    return load_example("dependency_parser").eisner


@pytest.mark.parametrize("max_length", [1, 2, 6])
def test_eisner_equals_brute_force_in_a_padded_batch(eisner, max_length):
    lengths = torch.arange(1, max_length + 1).repeat(40)
    scores = torch.randn(
        len(lengths), max_length + 1, max_length + 1, generator=torch.Generator().manual_seed(0)
    )
    for heads, arc_scores, word_count in zip(eisner(scores, lengths), scores, lengths.tolist(), strict=True):
        trees = enumerate_trees(word_count)
        expected = trees[arc_scores[torch.arange(1, word_count + 1), trees].sum(1).argmax()]
        assert heads.tolist() == [0, *expected.tolist(), *[0] * (max_length - word_count)]


def test_eisner_returns_valid_tree_for_tied_scores_in_inference_mode(eisner):
    with torch.inference_mode():
        scores = torch.zeros(2, 6, 6)
        scores[1, :, 4:] = -torch.inf
        heads = eisner(scores, torch.tensor([5, 3]))
    assert heads[0, 1:].tolist() in enumerate_trees(5).tolist()
    assert heads[1, 1:4].tolist() in enumerate_trees(3).tolist()
