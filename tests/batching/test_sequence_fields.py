"""Fields that have a length but are not text, such as audio features."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from lit_seq import Buckets, Packing, Windows
from lit_seq.augment import TransformPipeline
from lit_seq.batching import BatchSampler, DistributedBatchSampler, DistributedConfig
from lit_seq.loading import SequenceDataLoader, SplitDataset
from lit_seq.store import Column, Store

LENGTHS = [5, 1, 9, 3, 7, 2]
FRAMES = [np.random.default_rng(length).random((length, 3), np.float32) for length in LENGTHS]
FRAME_COLUMN = Column(np.concatenate(FRAMES), np.cumsum([0, *LENGTHS]))
TEXT_COLUMN = Column(np.arange(12).astype(np.uint8), np.arange(0, 13, 2))


@dataclass
class Spec:
    role: str = "input"
    has_length: bool = True
    pad_left: bool = False
    follows = max_length = overflow = target_size = None
    supports_packing = truncate_left = is_joined = is_multi_label = False
    prefix = suffix = special_ids = ()
    pad = first_position = 0

    def collate(self, values, mask):
        return {"values": values, "mask": mask}


def load_batches(batching, split="train", **fields):
    """Return an epoch of ``fields``, each a (spec, column) pair."""
    store = Store({name: column for name, (_, column) in fields.items()})
    dataset = SplitDataset(
        [store], {name: spec for name, (spec, _) in fields.items()}, batching, [["memory"]]
    )
    sampler = DistributedBatchSampler(
        BatchSampler(dataset.dataset_lengths, batching, split, 0), DistributedConfig()
    )
    return list(SequenceDataLoader(dataset, sampler, TransformPipeline([], {}, {}), split))


@pytest.mark.parametrize("pad_left", [False, True])
@pytest.mark.parametrize("batching", [Buckets(18), Buckets(4), Windows(4, 8)])
def test_float_sequence_yields_each_frame_once_within_max_tokens(batching, pad_left):
    frames_by_offset = {}
    for batch in load_batches(batching, audio=(Spec(pad_left=pad_left), FRAME_COLUMN)):
        assert batch["audio"].keys() == {"values", "mask"}
        values, mask = batch["audio"].values()
        assert values.dtype == torch.float32
        assert mask.numel() <= batching.max_tokens
        assert mask[:, -1 if pad_left else 0].all()
        assert not values[~mask].any()
        assert batch["meta"]["targets"] == batch["meta"]["tokens"] == mask.sum()
        for row, offset in enumerate(
            zip(batch["index"].tolist(), batch["meta"]["start"].tolist(), strict=True)
        ):
            assert offset not in frames_by_offset
            frames_by_offset[offset] = values[row, mask[row]]
    actual = np.concatenate([frames for _, frames in sorted(frames_by_offset.items())])
    np.testing.assert_array_equal(actual, FRAME_COLUMN.values)


def test_float_sequence_with_text_counts_only_tokens_as_targets():
    batches = load_batches(Buckets(18), audio=(Spec(), FRAME_COLUMN), text=(Spec("text"), TEXT_COLUMN))
    assert sorted(index for batch in batches for index in batch["index"].tolist()) == list(range(6))
    for batch in batches:
        values, mask = batch["audio"].values()
        assert mask.numel() <= 18
        assert batch["meta"]["targets"] == 2 * len(mask)
        for row, index in enumerate(batch["index"].tolist()):
            np.testing.assert_array_equal(values[row, mask[row]], FRAMES[index])
            assert batch["text"]["values"][row].tolist() == [2 * index, 2 * index + 1]


def test_overlapping_evaluation_windows_count_each_target_frame_once():
    (batch,) = load_batches(Windows(4, stride=2), "val", audio=(Spec("target"), FRAME_COLUMN))
    values = batch["audio"]["values"][batch["audio"]["mask"]]
    assert batch["meta"]["targets"] == sum(LENGTHS)
    np.testing.assert_array_equal(values[values[:, 0] != -100], FRAME_COLUMN.values)


def test_field_without_length_is_collated_without_mask():
    fields = {"text": (Spec("text"), TEXT_COLUMN), "speaker": (Spec(has_length=False), Column(np.arange(6)))}
    (batch,) = load_batches(Buckets(), **fields)
    assert batch["speaker"]["mask"] is None
    assert batch["speaker"]["values"].tolist() == batch["index"].tolist()


@pytest.mark.parametrize(
    ("batching", "fields", "message"),
    [
        (Packing(), {"audio": (Spec(), FRAME_COLUMN)}, "must be Buckets or Windows for the field 'audio'"),
        (
            Windows(),
            {"audio": (Spec(), FRAME_COLUMN), "text": (Spec("text"), TEXT_COLUMN)},
            "exactly one field",
        ),
        (Buckets(), {"audio": (Spec(has_length=False), FRAME_COLUMN)}, "`has_length` .* must be True"),
        (Buckets(), {"speaker": (Spec(), Column(np.arange(6)))}, "`has_length` .* must be False"),
    ],
)
def test_unsupported_fields_raise(batching, fields, message):
    with pytest.raises(ValueError, match=message):
        load_batches(batching, **fields)
