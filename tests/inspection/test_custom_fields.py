"""Reports on user-defined fields, which need not be text or have a vocabulary."""

import io
from dataclasses import dataclass

import numpy as np
import pytest

from lit_seq import Buckets, SequenceDataModule, Text, Windows
from lit_seq.fields import EncodedChunk, FieldEncoder, SequenceField
from lit_seq.inspection import inspect, replay


class FramesEncoder(FieldEncoder):
    pad = 0

    def encode(self, table, options):
        rows = self.read_column(table).to_pylist()
        frames = np.array([frame for row in rows for frame in row], np.float32).reshape(-1, 2)
        return EncodedChunk(frames, np.cumsum([0, *map(len, rows)]))

    def collate(self, values, mask):
        return values, mask


@dataclass(frozen=True, kw_only=True)
class Frames(SequenceField):
    def create_encoder(self, name, vocab, state):
        return FramesEncoder(name, self, vocab, state)


LENGTHS = [3, 1, 4, 2, 5]
TRAIN = [{"audio": [[length, 0.5]] * length, "text": "a b"} for length in LENGTHS]
# The first record differs from a training example only in its last value.
VAL = [{"audio": [[2, 0.5], [2, 0.25]], "text": "a b"}, TRAIN[2]]


def render_text(report):
    report.print(file := io.StringIO(), width=200)
    return " ".join(file.getvalue().split())


@pytest.mark.parametrize("text_fields", [{}, {"text": Text()}], ids=["frames", "frames and text"])
def test_inspect_reports_lengths_and_duplicates_of_float_frames(text_fields):
    report = inspect(SequenceDataModule(TRAIN, VAL, fields={"audio": Frames(), **text_fields}))
    train, duplicates = report.splits["train"], report.splits["val"].duplicates
    assert (train.lengths["audio"].shortest, train.lengths["audio"].longest) == (1, 5)
    assert train.corpora[0].tokens == sum(LENGTHS) + 2 * len(TRAIN) * len(text_fields)
    assert [(each.origin.line, each.train.line) for each in duplicates.longest] == [(2, 3)]
    assert "Lengths of audio" in render_text(report)
    assert "Lengths of audio" in report.to_html()


@pytest.mark.parametrize(
    "batching", [Buckets(None, 5, by_length=False), Windows(8, 64, static_shapes=True)], ids=repr
)
def test_replay_reports_shape_and_rows_of_float_frames(batching):
    report = replay(SequenceDataModule(TRAIN, fields={"audio": Frames()}, batching=batching), 0)
    (batch,) = report.batches
    frames, mask = batch.tensors()["audio"]
    assert batch.shapes == {"audio": mask.shape}
    assert sorted(segment.example for segment in batch.rows) == list(range(len(TRAIN)))
    for segment in batch.rows:
        length = LENGTHS[segment.example]
        assert (segment.texts, segment.values) == ({}, {"audio": f"length {length}"})
        assert (frames[segment.row, :, 0] == length).sum() == length
    assert "audio length 5" in render_text(report)
