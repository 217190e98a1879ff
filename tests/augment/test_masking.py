from collections import Counter
from itertools import groupby
from math import exp, factorial

import pytest
import torch
from augment.batches import (
    BOS,
    EOS,
    FIRST_ID,
    MASK,
    UNK,
    VOCAB_SIZE,
    FakeFieldSpec,
    build_batch,
    build_pipeline,
    generate_texts,
    get_labels,
    passes_chi_squared,
    repeat_id_range,
)

from lit_seq.augment import MaskSpans, MaskTokens, MaskWords, Schedule
from lit_seq.core.types import IGNORE

MASKING_CLASSES = [MaskTokens, MaskWords, MaskSpans]


def get_target_mask(transform, rows, **options):
    return build_pipeline(transform)(build_batch(rows, **options))["text"]["labels"] != IGNORE


def test_fixed_key_gives_pinned_mask():
    """Guard the random streams: changing them breaks exact resume from existing checkpoints."""
    text = build_pipeline(MaskTokens(0.5, 0.4, 0.4))(build_batch([[BOS, *range(100, 112), EOS]]))["text"]
    assert text["input_ids"].tolist() == [[2, 100, 932, 597, 103, 4, 105, 106, 107, 108, 4, 110, 111, 3]]
    assert text["labels"][text["labels"] != IGNORE].tolist() == [101, 102, 104, 106, 109, 111]


@pytest.mark.parametrize("masking_class", [MaskTokens, MaskSpans])
def test_target_count_is_exact(masking_class):
    assert get_target_mask(masking_class(0.15), repeat_id_range(200, 100)).sum(1).unique().tolist() == [15]
    assert passes_chi_squared(
        get_target_mask(masking_class(0.15), repeat_id_range(2000, 22)).sum(1).bincount()[3:], [0.7, 0.3]
    )


@pytest.mark.parametrize("masking_class", MASKING_CLASSES)
def test_ratio_one_masks_all_non_special_tokens_in_loss_mask(masking_class):
    batch = build_batch(generate_texts(50), prompt_length=4)
    ids, text = batch["text"]["input_ids"], build_pipeline(masking_class(1.0, 1.0))(batch)["text"]
    expected = (ids >= FIRST_ID) & batch["meta"]["scored"]["text"]
    assert text["input_ids"].equal(ids.masked_fill(expected, MASK))
    assert text["labels"].equal(ids.masked_fill(~expected, IGNORE))


@pytest.mark.parametrize("masking_class", MASKING_CLASSES)
def test_short_line_has_target_unless_all_tokens_are_special(masking_class):
    rows = [[BOS, FIRST_ID, EOS], [FIRST_ID] * 3, [BOS, UNK, EOS]] * 30
    assert get_target_mask(masking_class(0.01), rows).any(1).tolist() == [True, True, False] * 30
    assert not get_target_mask(masking_class(0), rows).any()


@pytest.mark.parametrize("masking_class", MASKING_CLASSES)
def test_target_positions_are_uniform_at_requested_ratio(masking_class):
    selected = get_target_mask(masking_class(0.15), repeat_id_range(3000, 40))
    assert passes_chi_squared(selected.sum(0), 1)
    assert selected.float().mean() == pytest.approx(0.15, abs=0.002)


def test_default_targets_are_80_percent_masked_10_random_10_unchanged():
    batch = build_batch(repeat_id_range(500, 200))
    text = build_pipeline(MaskTokens(0.5))(batch)["text"]
    selected = text["labels"] != IGNORE
    input_ids, labels = text["input_ids"][selected], text["labels"][selected]
    assert labels.equal(batch["text"]["input_ids"][selected])
    assert text["input_ids"][~selected].equal(batch["text"]["input_ids"][~selected])
    replaced = input_ids[(input_ids != MASK) & (input_ids != labels)]
    assert passes_chi_squared(
        [(input_ids == MASK).sum(), len(replaced), (input_ids == labels).sum()], [80, 10, 10]
    )
    assert (replaced.min(), replaced.max()) == (FIRST_ID, VOCAB_SIZE - 1)
    assert passes_chi_squared(replaced.bincount()[FIRST_ID:], 1)


def test_ratio_range_is_sampled_per_segment_and_reported():
    batch = build_pipeline(MaskTokens((0.2, 0.6)), layout="packed")(
        build_batch(repeat_id_range(1000, 100), "packed")
    )
    ratios = batch["meta"]["ratio"]["text"]
    counts = (torch.tensor(get_labels(batch)) != IGNORE).sum(1)
    assert ((counts - 100 * ratios).abs() < 1).all()
    assert ratios.histc(8, 0.2, 0.6).sum() == 1000
    assert passes_chi_squared(ratios.histc(8, 0.2, 0.6), 1)


@pytest.mark.parametrize("ratio", [Schedule(0.4, 0.1, 30), {"start": 0.4, "end": 0.1, "steps": 30}])
def test_scheduled_ratio_follows_step(ratio):
    counts = [
        int(get_target_mask(MaskTokens(ratio), repeat_id_range(1, 100), step=step).sum())
        for step in (0, 10, 30, 10**12)
    ]
    assert counts == [40, 30, 10, 10]


def test_mask_words_selects_all_subwords_or_none():
    selected = get_target_mask(MaskWords(0.25), [[BOS, *repeat_id_range(1, 40)[0], EOS]] * 100)
    words = selected[:, 1:-1].view(100, 20, 2)
    assert words.all(2).equal(words.any(2))
    assert words.all(2).sum(1).unique().tolist() == [5]


def test_word_starting_with_unknown_subword_is_maskable():
    assert get_target_mask(MaskWords(0.5), [[BOS, UNK, FIRST_ID, EOS]]).tolist() == [
        [False, False, True, False]
    ]


def test_word_ends_at_packed_segment_boundary():
    batch = build_pipeline(MaskWords(0.1), layout="packed")(build_batch([[50], [60, 61]] * 30, "packed"))
    assert set(map(tuple, get_labels(batch))) == {(50,), (60, IGNORE), (IGNORE, 61)}


def test_each_token_is_a_word_without_word_ids():
    batch = build_batch(repeat_id_range(10, 20))
    del batch["meta"]["word_ids"]
    assert (build_pipeline(MaskWords(0.25))(batch)["text"]["labels"] != IGNORE).sum(1).unique().tolist() == [
        5
    ]


@pytest.mark.parametrize(
    ("distribution", "probability"),
    [("geometric", lambda n: 0.75 ** (n - 1)), ("poisson", lambda n: exp(-4) * 4**n / factorial(n))],
)
def test_span_lengths_follow_distribution(distribution, probability):
    selected = get_target_mask(
        MaskSpans(0.3, mean_length=4, distribution=distribution), [[FIRST_ID] * 10_000] * 10
    )
    length_counts = Counter(
        len(list(span)) for row in selected.tolist() for masked, span in groupby(row) if masked
    )
    assert passes_chi_squared(
        [length_counts[n] for n in range(1, 11)], [probability(n) for n in range(1, 11)]
    )


def test_non_contiguous_special_ids_are_never_masked_or_sampled():
    spec = FakeFieldSpec(special_ids=(*FakeFieldSpec.special_ids, 100, 101, 500, VOCAB_SIZE - 1))
    batch = build_batch([list(range(VOCAB_SIZE))] * 20)
    text = build_pipeline(MaskTokens(1.0, 0, 1), text=spec)(batch)["text"]
    assert (text["labels"][0] == IGNORE).nonzero().flatten().tolist() == list(spec.special_ids)
    sampled_ids = text["input_ids"][text["labels"] != IGNORE]
    assert set(sampled_ids.tolist()) == set(range(VOCAB_SIZE)) - set(spec.special_ids)
