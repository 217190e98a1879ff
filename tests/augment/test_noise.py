from collections import Counter

import numpy as np
import pytest
import torch
from augment.batches import (
    BOS,
    EOS,
    FIRST_ID,
    PAD,
    SPECIAL_TOKENS,
    UNK,
    VOCAB,
    VOCAB_SIZE,
    FakeFieldSpec,
    build_batch,
    build_pipeline,
    collate_values,
    generate_texts,
    passes_chi_squared,
    repeat_id_range,
    split_segments,
)
from hypothesis import given
from hypothesis import strategies as st

from lit_seq.augment import (
    DeleteTokens,
    RandomizeTokens,
    Schedule,
    ShuffleTokens,
    SwapField,
    TransformPipeline,
    WordDropout,
)
from lit_seq.core.types import IGNORE
from lit_seq.vocab import Vocabulary

LAYOUTS = ["padded", "left", "packed"]


def transform_ids(transform, rows, **options):
    return build_pipeline(transform)(build_batch(rows, **options))["text"]["input_ids"]


@pytest.mark.parametrize(
    ("transform", "replacement_id"), [(RandomizeTokens(0.15, (900, 901)), 900), (WordDropout(0.15), UNK)]
)
def test_noise_on_short_lines_has_requested_ratio_and_uniform_positions(transform, replacement_id):
    changed = transform_ids(transform, repeat_id_range(8000, 5)) == replacement_id
    assert passes_chi_squared(changed.sum(1).bincount(), [0.25, 0.75])
    assert passes_chi_squared(changed.sum(0), 1)


@pytest.mark.parametrize(
    ("ids", "probabilities"),
    [
        ("uniform", np.ones(VOCAB_SIZE - FIRST_ID)),
        ("unigram", VOCAB.counts[FIRST_ID:]),
        ((0, FIRST_ID + 3), np.ones(3)),
    ],
)
def test_replacements_follow_distribution(ids, probabilities):
    counts = transform_ids(RandomizeTokens(1.0, ids), repeat_id_range(200, 500)).flatten().bincount()
    assert not counts[:FIRST_ID].any()
    assert passes_chi_squared(counts[FIRST_ID:], probabilities)


@given(st.lists(st.sampled_from([0, 1, 1, 2, 3, 7, 1000, 10**12]), min_size=1, max_size=30).filter(any))
def test_alias_tables_match_unigram_probabilities(counts):
    vocab = Vocabulary([*SPECIAL_TOKENS, *map(str, range(len(counts)))], [9] * FIRST_ID + counts)
    tables = RandomizeTokens(ids="unigram").prepare(build_pipeline(vocab=vocab).fields["text"])
    thresholds, aliases = tables["thresholds"].double() / 2**31, tables["aliases"]
    assert ((thresholds >= 0) & (thresholds <= 1)).all()
    probabilities = thresholds.index_add(0, aliases, 1 - thresholds) / len(thresholds)
    assert not probabilities[:FIRST_ID].any()
    assert probabilities[FIRST_ID:].tolist() == pytest.approx(np.array(counts) / sum(counts), abs=1e-8)


def test_word_dropout_with_alpha_drops_rare_words_more_often():
    row = [FIRST_ID, FIRST_ID + 99, VOCAB_SIZE - 1]
    rates = (transform_ids(WordDropout(alpha=20), [row] * 10_000) == UNK).float().mean(0)
    assert rates.tolist() == pytest.approx(20 / (20 + VOCAB.counts[row]), abs=0.015)


def test_deletion_removes_ratio_uniformly_and_preserves_order():
    rows = split_segments(build_pipeline(DeleteTokens(0.25))(build_batch(repeat_id_range(2000, 20))))
    assert all(len(row) == 15 and row == sorted(set(row)) for row in rows)
    assert passes_chi_squared(2000 - torch.tensor(rows).flatten().bincount()[FIRST_ID:], 1)


def test_deletion_at_ratio_one_leaves_texts_non_empty():
    rows = split_segments(
        build_pipeline(DeleteTokens(1.0))(build_batch([[FIRST_ID] * 3, [BOS, FIRST_ID, EOS]]))
    )
    assert rows == [[FIRST_ID], [BOS, EOS]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_deletion_realigns_per_token_tensors(layout):
    rows = [row[:length] for length, row in enumerate(repeat_id_range(20, 21), 2)]
    batch = build_batch(rows, layout, prompt_length=2)
    ids = batch["text"]["input_ids"]
    batch["chars"] = torch.stack([ids, -ids], 2)
    batch["text"] |= {"token_type_ids": ids % 2, "position_ids": torch.zeros_like(ids)}
    fields = {
        "chars": FakeFieldSpec("input", "text", pad=0),
        "text": FakeFieldSpec(pad_left=layout == "left", first_position=2),
    }
    batch = build_pipeline(DeleteTokens(0.5), layout=layout, **fields)(batch)

    text, meta = batch["text"], batch["meta"]
    ids, mask, lengths = text["input_ids"], text["attention_mask"], meta["lengths"]["text"].tolist()
    assert all(abs(length - len(row) / 2) < 1 for length, row in zip(lengths, rows, strict=True))
    assert batch["chars"].equal(torch.stack([ids, -ids], 2) * mask[..., None])
    assert text["token_type_ids"].equal(ids % 2 * mask)
    assert meta["scored"]["text"].equal(ids >= FIRST_ID + 2)
    assert meta["word_ids"]["text"].equal(torch.where(mask, (ids - FIRST_ID + 1) // 2, -1))
    assert split_segments(batch, text["position_ids"]) == [list(range(2, 2 + n)) for n in lengths]
    assert mask.equal(mask.sort(descending=layout != "left").values)
    if layout == "packed":
        assert split_segments(batch, meta["segment_ids"]) == [[s] * n for s, n in enumerate(lengths)]
        assert split_segments(batch, meta["positions"]) == [list(range(n)) for n in lengths]
        assert (meta["segment_ids"][~mask] == -1).all()


@pytest.mark.parametrize("distance", [0, 1, 3])
def test_shuffle_permutes_within_distance(distance):
    ids, row = (
        transform_ids(ShuffleTokens(distance), repeat_id_range(500, 30)),
        torch.tensor(repeat_id_range(1, 30)),
    )
    assert (ids.sort().values == row).all()
    assert (ids - row).unique().tolist() == list(range(-distance, distance + 1))


def test_shuffle_never_crosses_special_token_or_prompt_boundary():
    rows = transform_ids(ShuffleTokens(9), [[50, 51, 52, 53, EOS, 54, 55]] * 200, prompt_length=2)
    expected = [[50, 51], [50, 51], [52, 53], [52, 53], [EOS], [54, 55], [54, 55]]
    assert [column.unique().tolist() for column in rows.T] == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shuffle_moves_tags_with_tokens(layout):
    rows = generate_texts(30)
    batch = {**build_batch(rows, layout), "tags": collate_values(rows, IGNORE, layout)}
    shuffled = build_pipeline(
        ShuffleTokens(), layout=layout, tags=FakeFieldSpec("target", "text", pad=IGNORE)
    )(batch)
    assert split_segments(shuffled) != rows
    assert shuffled["tags"].equal(
        shuffled["text"]["input_ids"].masked_fill(~shuffled["text"]["attention_mask"], IGNORE)
    )


def apply_swap(rows, transform, seed=1):
    batch = build_batch(rows, seed=seed)
    batch["other"], batch["meta"]["lengths"]["other"] = batch["text"], batch["meta"]["lengths"]["text"]
    batch = TransformPipeline([transform], {"other": FakeFieldSpec(), "text": FakeFieldSpec()}, {})(batch)
    assert split_segments(batch, field="other") == rows
    assert (batch["text"]["input_ids"][~batch["text"]["attention_mask"]] == PAD).all()
    return [rows.index(row) for row in split_segments(batch)], batch["meta"]["swapped"]["text"].tolist()


def test_swap_is_derangement_with_uniform_source_rows():
    rows, pairs = [[FIRST_ID] * length for length in range(1, 6)], Counter()
    for seed in range(300):
        source_rows, flags = apply_swap(rows, SwapField(field="text"), seed)
        assert sorted(source_rows) == list(range(5))
        assert all(flags)
        pairs.update(enumerate(source_rows))
    assert set(pairs) == {(a, b) for a in range(5) for b in range(5) if a != b}
    assert passes_chi_squared(list(pairs.values()), 1)


def test_swap_reports_changed_rows():
    source_rows, flags = apply_swap(
        [[token] for token in range(FIRST_ID, VOCAB_SIZE)], SwapField(field="text", p=0.3)
    )
    assert flags == [source_row != row for row, source_row in enumerate(source_rows)]
    assert passes_chi_squared([sum(flags), flags.count(False)], [0.3, 0.7])
    assert apply_swap([[FIRST_ID]], SwapField(field="text")) == ([0], [False])


def test_shuffle_never_crosses_packed_segment_boundary():
    rows = [[token] * 3 for token in range(FIRST_ID, FIRST_ID + 40)]
    assert (
        split_segments(build_pipeline(ShuffleTokens(), layout="packed")(build_batch(rows, "packed"))) == rows
    )


def test_numpy_integer_arguments_convert_to_int():
    assert repr(RandomizeTokens(ids=np.array([5, 9]))) == repr(RandomizeTokens(ids=(5, 9)))
    assert repr(ShuffleTokens(np.int64(2))) == repr(ShuffleTokens(2))
    assert repr(Schedule(0.1, 0.2, np.int32(7))) == repr(Schedule(0.1, 0.2, 7))
