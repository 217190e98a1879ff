from collections import Counter
from itertools import groupby, pairwise
from math import factorial

import pytest
import torch
from augment.batches import (
    BOS,
    EOS,
    FIRST_ID,
    MASK,
    UNK,
    VOCAB,
    FakeFieldSpec,
    build_batch,
    build_pipeline,
    collate_values,
    count_tokens,
    generate_texts,
    get_labels,
    passes_chi_squared,
    repeat_id_range,
    split_segments,
)

from lit_seq.augment import (
    CausalLM,
    CorruptSpans,
    DeleteTokens,
    DetectReplaced,
    InfillSpans,
    MaskTokens,
    RandomizeTokens,
    SeqToSeq,
    WordDropout,
)
from lit_seq.core.types import IGNORE

SENTINELS = VOCAB.sentinel_ids


@pytest.mark.parametrize("layout", ["padded", "left", "packed"])
def test_causal_labels_skip_first_token_and_keep_eos_equal_to_pad(layout):
    rows = generate_texts(20)
    transform = build_pipeline(
        CausalLM(), layout=layout, text=FakeFieldSpec(pad=EOS, pad_left=layout == "left")
    )
    batch = transform(build_batch(rows, layout, pad=EOS))
    assert get_labels(batch) == [[IGNORE, *row[1:]] for row in rows]
    assert (batch["text"]["labels"] == EOS).sum() == 20
    assert split_segments(batch) == rows


def test_prompt_tokens_have_no_labels():
    batch = build_pipeline(CausalLM())(build_batch([[BOS, 50, 51, 52, EOS]], prompt_length=3))
    assert get_labels(batch) == [[IGNORE, IGNORE, IGNORE, 52, EOS]]


def test_causal_flag_reflects_objective():
    flags = [build_pipeline(transform).causal for transform in (CausalLM(), MaskTokens(), WordDropout())]
    assert flags == [True, False, None]


@pytest.mark.parametrize("objective", [CausalLM(), MaskTokens(0.5)])
@pytest.mark.parametrize("order", [1, -1])
def test_labels_are_original_ids_with_noise_before_or_after_objective(objective, order):
    batch = build_batch(generate_texts(30))
    clean, noisy = (
        build_pipeline(objective)(batch),
        build_pipeline(*[RandomizeTokens(1.0), objective][::order])(batch),
    )
    assert noisy["text"]["labels"].equal(clean["text"]["labels"])
    assert (noisy["text"]["input_ids"] == MASK).equal(clean["text"]["input_ids"] == MASK)
    assert not noisy["text"]["input_ids"].equal(clean["text"]["input_ids"])


@pytest.mark.parametrize(
    ("objective", "row"), [(CausalLM(), [FIRST_ID]), (MaskTokens(), [UNK, UNK]), (CorruptSpans(), [UNK])]
)
def test_training_batch_without_targets_gets_dummy_label(objective, row):
    def compute_labels(split, rows):
        batch = build_batch(rows, split=split, extra_width=1)
        batch["meta"]["targets"] = 0
        return build_pipeline(objective)(batch)["text"]["labels"]

    # A causal model drops the first column.
    assert (compute_labels("train", [row] * 3) != IGNORE).nonzero().tolist() == [
        [0, int(objective == CausalLM())]
    ]
    assert (compute_labels("val", [row] * 3) == IGNORE).all()
    # A dummy batch reports no targets, but keeps its labels.
    assert compute_labels("train", repeat_id_range(1, 9)).equal(compute_labels("val", repeat_id_range(1, 9)))


@pytest.mark.parametrize("layout", ["padded", "left"])
def test_seq_to_seq_labels_are_right_padded_target_ids(layout):
    sources, targets = generate_texts(20, 30), generate_texts(20, 9, seed=1)
    batch, other = build_batch(sources), build_batch(targets, layout)
    batch["tgt"], batch["meta"]["lengths"]["tgt"] = other["text"], other["meta"]["lengths"]["text"]
    transform = build_pipeline(
        DeleteTokens(0.5, field="text"), SeqToSeq(), tgt=FakeFieldSpec(pad_left=layout == "left")
    )
    result = transform(batch)
    assert result["text"]["labels"].equal(collate_values(targets, IGNORE))
    assert "labels" not in result["tgt"]
    key, counts = batch["meta"]["key"], {"text": count_tokens(sources), "tgt": count_tokens(targets)}
    assert transform.count_targets("train", counts, key, key * 0).tolist() == list(map(len, targets))


@pytest.mark.parametrize("earlier_transforms", [[], [WordDropout(0.2)]])
def test_detect_replaced_labels_changed_tokens_one_and_others_zero(earlier_transforms):
    rows = generate_texts(100)
    batch = build_pipeline(*earlier_transforms, DetectReplaced(0.5, (FIRST_ID, FIRST_ID + 2)))(
        build_batch([*rows, [FIRST_ID] * 40])
    )
    for row, ids, labels in zip(
        [*rows, [FIRST_ID] * 40], split_segments(batch), get_labels(batch), strict=True
    ):
        assert labels == [int(new != old) for new, old in zip(ids, row, strict=True)]
    assert 0 < sum(labels) < 20 + 8 * len(earlier_transforms)  # some replacements equal the original


@pytest.mark.parametrize("layout", ["padded", "left"])
@pytest.mark.parametrize(("ratio", "mean"), [(0.15, 3), (0.5, 1), (0.9, 2), (1.0, 3), ((0.0, 1.0), 1)])
@pytest.mark.parametrize("suffix", [(EOS,), ()])
def test_t5_input_and_labels_reconstruct_original(layout, ratio, mean, suffix):
    rows = [*generate_texts(100, 120), [FIRST_ID, UNK] * 60]
    spec = FakeFieldSpec(suffix=suffix, pad_left=layout == "left")
    batch = build_pipeline(CorruptSpans(ratio, mean), text=spec)(build_batch(rows, layout))
    for row, ids, labels in zip(rows, split_segments(batch), get_labels(batch, decoder=True), strict=True):
        if max(row) < FIRST_ID:
            assert (ids, labels) == (row, [])
            continue
        sentinel_indices = [position for position, token in enumerate(labels[:-1]) if token in SENTINELS]
        spans = [labels[start + 1 : stop] for start, stop in pairwise([*sentinel_indices, len(labels) - 1])]
        cycle = list(SENTINELS * 4)
        assert (
            [token for token in ids if token in SENTINELS]
            == [labels[index] for index in sentinel_indices]
            == cycle[: len(spans)]
        )
        assert labels[-1] == (EOS if suffix else cycle[len(spans)])
        assert [
            token_id for token in ids for token_id in (spans.pop(0) if token in SENTINELS else [token])
        ] == row


def test_t5_removes_ratio_in_spans_of_mean_length():
    labels = build_pipeline(CorruptSpans(0.15, 3))(build_batch([[FIRST_ID] * 4000] * 20))["text"]["labels"]
    assert (labels == FIRST_ID).sum(1).unique().tolist() == [600]
    assert 20 * 600 / torch.isin(labels, torch.tensor(SENTINELS)).sum() == pytest.approx(3, abs=0.12)


def get_span_lengths(ids, length):
    """Return the number of tokens that each mask replaces in a text from `repeat_id_range`."""
    ids = [FIRST_ID - 1, *ids, FIRST_ID + length]
    assert all(b - a == 1 for a, b in pairwise(ids) if MASK not in (a, b))
    assert all(len(list(group)) == 1 for _, group in groupby(ids))
    return [ids[position + 1] - ids[position - 1] - 1 for position, token in enumerate(ids) if token == MASK]


@pytest.mark.parametrize("layout", ["padded", "left"])
@pytest.mark.parametrize("mean", [1, 3])
def test_bart_labels_original_text_and_replaces_each_span_with_one_mask(layout, mean):
    rows = [repeat_id_range(1, length)[0] for length in range(10, 101, 10)] * 20
    batch = build_pipeline(InfillSpans(0.3, mean), layout=layout)(build_batch(rows, layout))
    assert batch["text"]["labels"].equal(collate_values(rows, IGNORE))
    for row, ids in zip(rows, split_segments(batch), strict=True):
        assert sum(get_span_lengths(ids, len(row))) == len(row) * 3 // 10
        assert len(ids) <= len(row)


def test_bart_span_lengths_are_poisson_including_zero():
    batch = build_pipeline(InfillSpans())(build_batch(repeat_id_range(10, 10_000)))
    lengths = Counter(length for ids in split_segments(batch) for length in get_span_lengths(ids, 10_000))
    assert passes_chi_squared([lengths[n] for n in range(9)], [3**n / factorial(n) for n in range(9)])


def test_bart_preserves_special_tokens():
    batch = build_pipeline(InfillSpans(1.0))(build_batch([[BOS, 50, 51, UNK, 52, EOS]]))
    assert split_segments(batch) == [[BOS, MASK, UNK, MASK, EOS]]
