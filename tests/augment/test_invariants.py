"""Properties that every transform must have."""

import pickle
import random

import numpy as np
import pytest
import torch
from augment.batches import (
    EOS,
    FIRST_ID,
    MASK,
    PAD,
    UNK,
    VOCAB,
    build_batch,
    build_pipeline,
    count_tokens,
    generate_texts,
    get_labels,
    move_batch,
    repeat_id_range,
    split_segments,
)
from torch.utils._pytree import tree_leaves

from lit_seq.augment import (
    CausalLM,
    Chain,
    CorruptSpans,
    DeleteTokens,
    DetectReplaced,
    InfillSpans,
    MaskSpans,
    MaskTokens,
    MaskWords,
    OneOf,
    RandomizeTokens,
    Schedule,
    SeqToSeq,
    ShuffleTokens,
    SwapField,
    WordDropout,
)
from lit_seq.core.types import IGNORE

PACKABLE = {
    "mask": MaskTokens(0.3),
    "mask-range": MaskTokens((0.2, 0.9)),
    "mask-schedule": MaskTokens(Schedule(0.6, 0.2, steps=10)),
    "words": MaskWords(0.4),
    "spans": MaskSpans(0.4),
    "spans-poisson": MaskSpans(0.4, distribution="poisson"),
    "randomize": RandomizeTokens(),
    "randomize-unigram": RandomizeTokens(0.5, "unigram"),
    "randomize-range": RandomizeTokens(0.5, (0, FIRST_ID + 9)),
    "dropout": WordDropout(0.3),
    "dropout-frequency": WordDropout(alpha=100),
    "delete": DeleteTokens(0.3),
    "shuffle": ShuffleTokens(),
    "causal": CausalLM(),
    "electra": DetectReplaced(0.3),
    "noise-mask": Chain([WordDropout(0.3), ShuffleTokens(p=0.5), MaskTokens(0.3, p=0.7), RandomizeTokens()]),
    "delete-causal": Chain([DeleteTokens(0.3, p=0.5), ShuffleTokens(), CausalLM()]),
    "delete-words": Chain([DeleteTokens(0.3), MaskWords(0.3)]),
    "one-of": OneOf([MaskTokens(0.2), MaskSpans(0.5), DeleteTokens(0.5)], weights=[2, 2, 1]),
}
SEQ_TO_SEQ = {
    "t5": CorruptSpans(0.3),
    "bart": Chain([InfillSpans(0.4), ShuffleTokens(), DeleteTokens()]),
    "copy": Chain([SeqToSeq(target="text", field="text"), DeleteTokens(0.3)]),
    "denoisers": OneOf([CorruptSpans(0.15), CorruptSpans(0.5, 8), InfillSpans()]),
}
BATCH_INDEPENDENT = PACKABLE | SEQ_TO_SEQ
ALL_TRANSFORMS = BATCH_INDEPENDENT | {"swap": SwapField(p=0.5)}
REPLAYED = {"words", "delete-causal", "delete-words", "t5", "denoisers"}


def list_layout_cases(names):
    cases = [(name, layout) for name in names for layout in ("padded", "left", "packed")]
    return [(name, layout) for name, layout in cases if layout != "packed" or name in PACKABLE]


def transform_rows(name, rows, layout="padded", **options):
    """Return the transformed ids and labels of each segment."""
    batch = build_pipeline(ALL_TRANSFORMS[name], layout=layout)(build_batch(rows, layout, **options))
    return list(zip(split_segments(batch), get_labels(batch, name in SEQ_TO_SEQ), strict=True))


def are_trees_equal(actual, expected):
    pairs = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
    return all(torch.equal(a.cpu(), b.cpu()) if isinstance(a, torch.Tensor) else a == b for a, b in pairs)


@pytest.mark.parametrize(("name", "layout"), list_layout_cases(BATCH_INDEPENDENT))
def test_example_result_is_independent_of_batch(name, layout):
    rows = generate_texts(24)
    single_results = [
        transform_rows(name, [row], index=[i], step=3, prompt_length=2)[0] for i, row in enumerate(rows)
    ]
    order = np.random.default_rng(0).permutation(24).tolist()
    batched_results = transform_rows(
        name, [rows[i] for i in order], layout, index=order, step=3, prompt_length=2, extra_width=5
    )
    assert batched_results == [single_results[i] for i in order]
    assert any(ids != row or labels for (ids, labels), row in zip(single_results, rows, strict=True))


@pytest.mark.parametrize("name", sorted(BATCH_INDEPENDENT.keys() - {"causal", "delete-causal"}))
def test_identical_lines_and_new_keys_give_distinct_results(name):
    results = transform_rows(name, repeat_id_range(64, 200)) + transform_rows(
        name, repeat_id_range(64, 200), seed=2
    )
    assert len(set(map(repr, results))) == 128


@pytest.mark.parametrize(("name", "layout"), list_layout_cases(ALL_TRANSFORMS))
def test_input_batch_and_global_rng_states_are_unchanged(name, layout):
    def get_rng_states():
        return random.getstate(), np.random.get_state()[1:3][0].tobytes(), torch.get_rng_state()  # noqa: NPY002

    batch, before = build_batch(generate_texts(9), layout, prompt_length=2), get_rng_states()
    build_pipeline(ALL_TRANSFORMS[name], layout=layout)(batch)
    assert are_trees_equal(batch, build_batch(generate_texts(9), layout, prompt_length=2))
    assert are_trees_equal(before, get_rng_states())


@pytest.mark.parametrize(("name", "layout"), list_layout_cases(BATCH_INDEPENDENT))
def test_padding_and_special_tokens_are_never_modified_or_sampled(name, layout):
    rows = generate_texts(100)
    batch = build_pipeline(ALL_TRANSFORMS[name], layout=layout)(build_batch(rows, layout))
    text = batch["text"]
    assert (text["input_ids"][~text["attention_mask"]] == PAD).all()
    if "labels" in text and name not in SEQ_TO_SEQ:
        assert (text["labels"][~text["attention_mask"]] == IGNORE).all()
    inserted_ids = {MASK, *VOCAB.sentinel_ids, *([UNK] if "dropout" in name or name == "noise-mask" else [])}
    for row, ids in zip(rows, split_segments(batch), strict=True):
        assert (ids[0], ids[-1]) == (row[0], row[-1])
        special_ids = [
            [token for token in tokens if token < FIRST_ID and token not in inserted_ids]
            for tokens in (ids, row)
        ]
        assert special_ids[0] == special_ids[1]
        if len(ids) == len(row) and name not in SEQ_TO_SEQ:
            assert all(new == old for new, old in zip(ids, row, strict=True) if old < FIRST_ID)


@pytest.mark.parametrize("prompt_length", [0, 3])
@pytest.mark.parametrize(("name", "layout"), list_layout_cases(ALL_TRANSFORMS))
def test_predicted_target_counts_equal_label_counts(name, layout, prompt_length):
    rows, transform = generate_texts(100), build_pipeline(ALL_TRANSFORMS[name], layout=layout)
    batch = build_batch(rows, layout, step=4, prompt_length=prompt_length)
    actual_counts = [
        sum(label != IGNORE for label in row) for row in get_labels(transform(batch), name in SEQ_TO_SEQ)
    ]
    counts = {"text": count_tokens(rows, prompt_length)}
    predicted_counts = transform.count_targets("train", counts, batch["meta"]["key"], torch.full((100,), 4))
    assert transform.count_targets_by_replay(batch) == sum(actual_counts)
    assert transform.has_objective("train") == any(actual_counts)
    assert predicted_counts is None if name in REPLAYED else predicted_counts.tolist() == actual_counts


@pytest.mark.parametrize(("name", "layout"), list_layout_cases(ALL_TRANSFORMS))
@pytest.mark.parametrize("rows", [[[FIRST_ID]], [[UNK], [UNK]], [[FIRST_ID, FIRST_ID + 1], [EOS]]], ids=str)
def test_minimal_texts_remain_non_empty(name, layout, rows):
    assert all(ids for ids, _ in transform_rows(name, rows, layout))


@pytest.mark.parametrize("name", ALL_TRANSFORMS)
def test_unpickled_pipeline_gives_same_result(name):
    transform, batch = build_pipeline(ALL_TRANSFORMS[name]), build_batch(generate_texts(9))
    expected = transform(batch)
    assert are_trees_equal(pickle.loads(pickle.dumps(transform))(batch), expected)


@pytest.mark.parametrize(("name", "layout"), list_layout_cases(ALL_TRANSFORMS))
def test_meta_device_gives_same_shapes_and_dtypes(name, layout):
    transform, batch = (
        build_pipeline(ALL_TRANSFORMS[name], layout=layout),
        build_batch(generate_texts(9), layout, prompt_length=2),
    )
    batch["meta"]["targets"] = 0
    for expected, actual in zip(
        tree_leaves(transform(batch)), tree_leaves(transform(move_batch("meta", batch))), strict=True
    ):
        if isinstance(expected, torch.Tensor):
            assert (actual.is_meta, actual.shape, actual.dtype) == (True, expected.shape, expected.dtype)


def check_compiled(name, backend, sizes):
    torch.compiler.reset()
    layout = "packed" if name in PACKABLE and name != "mask" else "left"
    transform = build_pipeline(ALL_TRANSFORMS[name], layout=layout)
    compiled = torch.compile(transform, fullgraph=True, backend=backend)
    for step, size in enumerate(sizes):
        batch = build_batch(generate_texts(size, 3 * size), layout, prompt_length=2, step=step)
        assert are_trees_equal(compiled(batch), transform(batch))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("noise-mask", "t5") else pytest.mark.slow)
        for name in ALL_TRANSFORMS
    ],
)
def test_fullgraph_trace_matches_numpy_path(name):
    check_compiled(name, "eager", [9])


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL_TRANSFORMS)
def test_inductor_matches_eager(name):
    check_compiled(name, "inductor", [9])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mask", "mask-schedule", "t5"])
def test_inductor_matches_eager_when_shapes_and_steps_change(name):
    check_compiled(name, "inductor", [9, 14, 20])


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "layout"), list_layout_cases(ALL_TRANSFORMS))
def test_cuda_matches_cpu_without_synchronization(name, layout):
    transform, batch = (
        build_pipeline(ALL_TRANSFORMS[name], layout=layout),
        build_batch(generate_texts(200, 300), layout, prompt_length=2),
    )
    batch["meta"]["targets"] = 0
    cuda_batch = move_batch("cuda", batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = transform(cuda_batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert are_trees_equal(result, transform(batch))
