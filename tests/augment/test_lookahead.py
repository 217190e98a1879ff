"""Batches that are transformed ahead, in stacks, equal batches that are transformed separately."""

import copy
import gc
import pickle
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from augment.batches import FakeFieldSpec, build_batch, build_pipeline, generate_texts, repeat_id_range
from augment.test_invariants import ALL_TRANSFORMS, list_layout_cases
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_leaves

from lit_seq.augment import CausalLM, Lookahead, MaskTokens, SeqToSeq, ShuffleTokens, Transform, lookahead
from lit_seq.loading.transfer import copy_through_buffer

BATCH_COUNT = 12


@pytest.fixture(autouse=True)
def use_accelerator_limits(monkeypatch):
    for name in ("_CPU_LIMITS", "_MEMORY_BOUND_CPU_LIMITS"):
        monkeypatch.setattr(lookahead, name, lookahead._ACCELERATOR_LIMITS)


def build_batches(layout="padded", count=BATCH_COUNT):
    """Return batches of several shapes and steps. Some have a loss mask, a padding row or no targets."""
    batches = []
    for number in range(count):
        rows = generate_texts(1 + number % 5, 12 + 7 * (number % 4), seed=number)
        index = [*range(10 * number, 10 * number + len(rows) - 1), -1 if number % 3 else 999]
        batch = build_batch(rows, layout, index=index, step=number, prompt_length=(0, 2, 99)[number % 3])
        batch["meta"]["targets"] = int(number % 3 != 2)
        batch["text"]["token_type_ids"] = batch["text"]["input_ids"] % 2
        batch["text"]["position_ids"] = batch["text"]["attention_mask"].cumsum(1)
        batches.append(batch)
    return batches


def assert_batches_equal(actual, expected):
    (actual, actual_structure), (expected, expected_structure) = tree_flatten(actual), tree_flatten(expected)
    assert actual_structure == expected_structure
    for left, right in zip(actual, expected, strict=True):
        if isinstance(right, torch.Tensor):
            assert_close(left.cpu(), right, rtol=0, atol=0)
            assert left.is_contiguous()
        else:
            assert left == right


def transform_ahead(pipeline, batches, device=None, before_transfer=None, after_transfer=None):
    """Return the transformed ``batches``, and the number of times that the transforms ran."""
    transforms, results, calls = Lookahead(pipeline), [], []
    transform_texts = pipeline.transform_texts
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "transform_texts", lambda *args: calls.append(1) or transform_texts(*args))
        for number, batch in enumerate(transforms.track_batches(iter(batches), "train")):
            if before_transfer and number == 6:
                before_transfer(batch)
            if device:
                batch = transforms.transfer_batch(batch, torch.device(device), copy_through_buffer)
            if after_transfer and number == 6:
                after_transfer(batch)
            results.append(transforms.apply_transforms(batch))
    return results, len(calls)


@pytest.mark.parametrize("device", [None, "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("name", "layout"), list_layout_cases(ALL_TRANSFORMS))
def test_stacked_results_equal_separate_results(name, layout, device):
    pipeline = build_pipeline(ALL_TRANSFORMS[name], layout=layout)
    results, call_count = transform_ahead(pipeline, build_batches(layout), device)
    assert call_count == 3  # two batches before the window is filled, then one stack
    assert_batches_equal(results, [pipeline(batch) for batch in build_batches(layout)])


def test_stacked_fields_of_different_widths_equal_separate_results():
    transforms = ShuffleTokens(field="text"), SeqToSeq(field="text", target="other"), CausalLM(field="other")
    pipeline = build_pipeline(*transforms, other=FakeFieldSpec(pad_left=True))
    batches = build_batches()
    for number, batch in enumerate(batches):
        other = build_batch(generate_texts(len(batch["index"]), 40 - 2 * number), "left")
        batch["other"], batch["meta"]["lengths"]["other"] = other["text"], other["meta"]["lengths"]["text"]
    results, call_count = transform_ahead(pipeline, batches)
    assert call_count == 3
    assert_batches_equal(results, [pipeline(batch) for batch in batches])


def replace_ids(convert):
    return lambda batch: batch["text"].update(input_ids=convert(batch["text"]["input_ids"]))


EDITS = {
    "replace": replace_ids(lambda ids: ids + 1),
    "cast": replace_ids(lambda ids: ids.int()),
    "in place": lambda batch: batch["text"]["input_ids"].add_(1),
    "mask": lambda batch: batch["text"]["attention_mask"][:, 1:3].fill_(False),
    "key": lambda batch: batch["meta"]["key"].add_(1),
    "step": lambda batch: batch["meta"].update(step=0),
    "split": lambda batch: batch["meta"].update(split="predict"),
    "loss mask": lambda batch: batch["meta"].update(scored={"text": batch["text"]["input_ids"] % 2 == 0}),
}
UNRECORDED_EDITS = {
    "numpy": lambda batch: np.add(ids := batch["text"]["input_ids"].numpy(), 1, out=ids),
    "data": lambda batch: batch["text"]["input_ids"].data.add_(1),
}


@pytest.mark.parametrize("inference_mode", [False, True])
@pytest.mark.parametrize(
    ("name", "device", "stage"),
    [(name, device, "before_transfer") for name in EDITS | UNRECORDED_EDITS for device in (None, "cpu")]
    + [(name, "cpu", "after_transfer") for name in EDITS],
)
def test_edited_batch_is_transformed_anew(name, device, stage, inference_mode):
    pipeline, edit = build_pipeline(ALL_TRANSFORMS["mask-schedule"]), (EDITS | UNRECORDED_EDITS)[name]
    edited = build_batches()
    edit(edited[6])
    with torch.inference_mode(inference_mode):
        results, _ = transform_ahead(pipeline, build_batches(), device, **{stage: edit})
    assert_batches_equal(results, [pipeline(batch) for batch in edited])


def test_delayed_repeated_and_reordered_batches_equal_separate_results():
    pipeline = build_pipeline(MaskTokens(0.5))
    transforms, expected, kept = Lookahead(pipeline), [pipeline(batch) for batch in build_batches()], []
    for number, batch in enumerate(transforms.track_batches(iter(build_batches()), "train")):
        kept.append(batch)
        transforms.apply_transforms(batch)["text"]["labels"].zero_()
        assert_batches_equal(transforms.apply_transforms(batch), expected[number])
        if number > 5:
            assert_batches_equal(transforms.apply_transforms(kept[number - 2]), expected[number - 2])
    assert_batches_equal([transforms.apply_transforms(batch) for batch in kept[::-1]], expected[::-1])


def test_batches_of_a_stack_that_raised_are_transformed_separately(monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    pipeline = build_pipeline(MaskTokens())
    transforms = Lookahead(pipeline)
    for number, batch in enumerate(transforms.track_batches(iter(build_batches()), "train")):
        if number == 1:
            with monkeypatch.context() as patch:
                patch.setattr(pipeline, "transform_texts", raise_out_of_memory)
                with pytest.raises(torch.OutOfMemoryError):
                    transforms.apply_transforms(batch)
        assert_batches_equal(transforms.apply_transforms(batch), pipeline(batch))


def test_one_edited_batch_does_not_disable_stacking():
    _, call_count = transform_ahead(
        build_pipeline(MaskTokens()), build_batches(), before_transfer=EDITS["key"]
    )
    assert call_count == 4


@pytest.mark.parametrize(
    ("transform", "row_count", "expected_call_count"),
    [(MaskTokens(), 4, 3), (MaskTokens(), 40, BATCH_COUNT), (CausalLM(), 4, BATCH_COUNT)],
)
def test_cpu_stacks_only_small_batches_of_costly_transforms(
    monkeypatch, transform, row_count, expected_call_count
):
    monkeypatch.undo()
    batches = [build_batch(repeat_id_range(row_count, 256), step=step) for step in range(BATCH_COUNT)]
    assert transform_ahead(build_pipeline(transform), batches)[1] == expected_call_count


def test_second_transform_of_a_batch_raises():
    transforms = Lookahead(build_pipeline(CausalLM()))
    for batch in transforms.track_batches(iter(build_batches()), "train"):
        transformed = transforms.apply_transforms(batch)
        if batch["meta"]["step"] == 6:
            with pytest.raises(ValueError, match="already transformed"):
                transforms.apply_transforms(transformed)


def test_user_transform_receives_each_batch_separately():
    shapes = []

    @dataclass(frozen=True)
    class RecordShape(Transform):
        def apply(self, tokens, context):
            shapes.append((tokens.ids.shape, context.step))
            return tokens

    transform_ahead(build_pipeline(RecordShape(), MaskTokens()), build_batches())
    assert shapes == [(batch["text"]["input_ids"].shape, batch["meta"]["step"]) for batch in build_batches()]


def test_batches_are_read_ahead_only_once_they_are_transformed():
    source, transforms = iter(build_batches()), Lookahead(build_pipeline(MaskTokens()))
    batches = transforms.track_batches(source, "train")
    transforms.apply_transforms([next(batches) for _ in range(3)][-1])
    assert source.__length_hint__() == BATCH_COUNT - 3
    next(batches)
    assert source.__length_hint__() == 0


def test_stacks_are_released_and_results_own_their_memory(monkeypatch):
    stacks, create_stack = weakref.WeakSet(), lookahead.BatchStack
    monkeypatch.setattr(lookahead, "BatchStack", lambda *args: stacks.add(new := create_stack(*args)) or new)
    transforms, templates, stack_counts = Lookahead(build_pipeline(MaskTokens())), build_batches(), []
    gc.disable()  # Reference counting alone must free device memory.
    try:
        for batch in transforms.track_batches((copy.copy(each) for each in templates * 40), "train"):
            batch = transforms.transfer_batch(batch, torch.device("meta"), copy_through_buffer)
            for value in tree_leaves(transforms.apply_transforms(batch)):
                assert not torch.is_tensor(value) or value.untyped_storage().nbytes() == value.nbytes
            stack_counts.append(len(stacks))
        assert 1 <= max(stack_counts) <= 3
        assert not stacks
    finally:
        gc.enable()


def test_pickle_during_iteration_omits_the_window():
    pipeline = build_pipeline(MaskTokens())
    transforms = Lookahead(pipeline)
    size = len(pickle.dumps(transforms))
    for batch in transforms.track_batches(iter(build_batches()), "train"):
        transforms.apply_transforms(batch)
        assert len(pickle.dumps(transforms)) == size
