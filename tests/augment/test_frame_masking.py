"""SpecAugment through the DataModule."""

from collections import Counter

import numpy as np
import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from support import load_steps

from lit_seq import Buckets, Frames, Packing, SequenceDataModule, Text
from lit_seq.augment import CausalLM, MaskFeatures, MaskTime, MaskTokens, OneOf

SPEC_AUGMENT = [MaskTime(4, max_ratio=0.5, value=-1), MaskFeatures(3, max_ratio=1, value=-1, p=0.7)]
LENGTHS = [length for length in range(1, 13) for _ in range(3)]


def create_data(augment, lengths=LENGTHS, batching=None, pad_left=False, **fields):
    records = [{"audio": np.ones((length, 6)), "text": "a b c"} for length in lengths]
    fields = {"audio": Frames(pad_left=pad_left), **fields}
    return SequenceDataModule(records, records, fields=fields, batching=batching, augment=augment)


def load_masks(data, split="train", **options):
    """Return which elements of each example are masked."""
    masks = {}
    for batch in (batch for step in load_steps(data, split, **options) for batch in step):
        frames = data.on_after_batch_transfer(batch, 0)["audio"]["input_features"]
        original, is_real = batch["audio"]["input_features"], batch["audio"]["attention_mask"]
        assert (original[is_real] == 1).all()
        assert not frames[~is_real].any()
        segments = (frames[is_real] != 1).split(batch["meta"]["lengths"]["audio"].tolist())
        masks |= {index: mask.tolist() for index, mask in zip(batch["index"].tolist(), segments, strict=True)}
    return [masks[index] for index in sorted(masks) if index >= 0]


@pytest.mark.parametrize(
    ("transform", "axis"), [(MaskTime(2, 1, max_ratio=1), 1), (MaskFeatures(9, 1, max_ratio=0.4), 0)]
)
def test_width_and_start_are_uniform(transform, axis):
    masks = np.array(load_masks(create_data([transform], [6] * 1500)))
    assert (masks.any(axis + 1) == masks.all(axis + 1)).all()
    counts = Counter(tuple(np.flatnonzero(mask).tolist()) for mask in masks.any(axis + 1))
    expected = {(): 500} | {
        tuple(range(start, start + width)): 500 / (7 - width)
        for width in (1, 2)
        for start in range(7 - width)
    }
    assert counts.keys() == expected.keys()
    assert all(abs(counts[key] - mean) < 4 * mean**0.5 for key, mean in expected.items())


def test_masks_depend_on_the_epoch_but_not_on_the_batch():
    expected = load_masks(create_data(SPEC_AUGMENT))
    assert load_masks(create_data(SPEC_AUGMENT, batching=Buckets(24), pad_left=True), ranks=2) == expected
    assert load_masks(create_data(SPEC_AUGMENT, batching=Packing(20, 40)), ranks=2) == expected
    assert load_masks(create_data(SPEC_AUGMENT), epoch=1) != expected
    assert not any(map(np.any, load_masks(create_data(SPEC_AUGMENT), "val")))


def test_frames_are_masked_when_text_transforms_are_stacked():
    data = create_data([*SPEC_AUGMENT, CausalLM()], batching=Buckets(24), text=Text())
    expected = load_masks(create_data(SPEC_AUGMENT))
    for batch in data.iterate_batches("train"):
        frames, is_real = batch["audio"].values()
        assert "labels" in batch["text"]
        for row, index in enumerate(batch["index"]):
            assert (frames[row, is_real[row]] == -1).tolist() == expected[index]


def test_one_of_masks_one_axis_of_each_example():
    masks = np.array(
        load_masks(create_data([OneOf([MaskTime(2, max_ratio=1), MaskFeatures(2, max_ratio=1)])], [6] * 60))
    )
    has_time, has_features = masks.all(2).any(1), masks.all(1).any(1)
    assert min(has_time.sum(), has_features.sum()) > 10
    assert not (has_time & has_features).any()


def test_masking_reads_no_value_from_the_device():
    data = create_data(SPEC_AUGMENT)
    (batch,) = data.loader("train")
    frames = data.pipeline.transforms(move_data_to_device(batch, torch.device("meta")))["audio"][
        "input_features"
    ]
    assert frames.is_meta
    assert frames.shape == batch["audio"]["input_features"].shape


def test_invalid_field_or_argument_raises():
    with pytest.raises(ValueError, match=r"`MaskTime.field` must be one of the Frames fields \['audio'\]"):
        create_data([MaskTime(field="text")], text=Text()).setup("fit")
    with pytest.raises(ValueError, match=r"`MaskTokens.field` must be one of the text fields \[\]"):
        create_data([MaskTokens()]).setup("fit")
    with pytest.raises(ValueError, match=r"`MaskFeatures.max_width` must be an integer"):
        MaskFeatures(0.1)
