"""`Frames` through the DataModule, compared with the arrays that it was given."""

from pathlib import Path

import lightning as L
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from resume.runs import QUIET_OPTIONS
from support import load_steps
from torch.nn import functional as F

from lit_seq import Buckets, Encoder, Frames, Numbers, Packing, SequenceDataModule, Text, Windows
from lit_seq.augment import MaskFeatures, MaskTime
from lit_seq.fields.frames import FramesEncoder

LENGTHS = [5, 1, 9, 3, 7, 2, 8, 4]
ARRAYS = [np.random.default_rng(length).random((length, 3), np.float32) for length in LENGTHS]
RECORDS = [{"audio": array.tolist(), "text": "a " * (len(array) % 3 + 1)} for array in ARRAYS]


def create_data(records=RECORDS, field=None, **options):
    return SequenceDataModule(records, records, fields={"audio": field or Frames()}, **options)


def assert_frames_equal(data, expected):
    (batch,) = data.loader("train")
    assert batch["audio"].keys() == {"input_features", "attention_mask"}
    frames, mask = batch["audio"].values()
    assert frames.dtype == torch.float32
    assert not frames[~mask].any()
    assert sorted(batch["index"].tolist()) == list(range(len(expected)))
    for row, index in enumerate(batch["index"].tolist()):
        np.testing.assert_array_equal(frames[row, mask[row]], expected[index], strict=True)


@pytest.mark.parametrize("convert", [np.ndarray.tolist, np.asarray, torch.from_numpy])
def test_records_in_memory_yield_their_frames(convert):
    assert_frames_equal(create_data([{"audio": convert(array)} for array in ARRAYS]), ARRAYS)


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
@pytest.mark.parametrize("from_file", [False, True])
def test_arrow_tensors_yield_their_frames(axes, from_file):
    tensors = np.arange(24, dtype=np.float32).reshape(4, 3, 2).transpose(axes)
    table = pa.table({"audio": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)})
    pq.write_table(table, "a.parquet")
    assert_frames_equal(create_data("a.parquet" if from_file else table), tensors)


def test_fraction_of_arrow_tensors_is_held_out():
    tensors = np.arange(120, dtype=np.float32).reshape(20, 3, 2)
    table = pa.table({"audio": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)})
    data = SequenceDataModule(table, 0.5, fields={"audio": Frames()})
    parts = [data.store(split).columns["audio"].values for split in ("train", "val")]
    assert sorted(np.concatenate(parts).ravel()) == list(range(120))


@pytest.mark.slow
def test_datasets_arrays_yield_their_frames():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"audio": datasets.Array2D((None, 3), "float32")})
    assert_frames_equal(create_data(datasets.Dataset.from_dict({"audio": ARRAYS}, features)), ARRAYS)


def test_flat_list_has_one_feature_and_empty_record_is_skipped():
    data = create_data([{"audio": []}, {"audio": [1, 2]}])
    assert_frames_equal(data, [np.float32([[1], [2]])])


def test_float16_store_yields_rounded_float32():
    data = create_data(field=Frames(dtype="float16", pad_left=True))
    assert_frames_equal(data, [array.astype(np.float16).astype(np.float32) for array in ARRAYS])
    assert data.store("train").columns["audio"].values.dtype == np.float16


@pytest.mark.parametrize(
    ("cells", "field", "message"),
    [
        ([[[1, 2]], [[1, 2], [3]]], Frames(), "line 2: .*'audio'.* must have 2 numbers, got 1"),
        ([[[1, 2]]], Frames(features=3), "line 1: .* must have 3 numbers, got 2"),
        ([[[1.0]], [[np.inf]]], Frames(), "line 2: .* finite in float32, got inf"),
        ([[[1e6]]], Frames(dtype="float16"), "line 1: .* finite in float16, got 1000000"),
        ([[["a"]]], Frames(), "line 1: .* expected a vector of numbers"),
        ([[[[1]]]], Frames(), "line 1: .* expected a vector of numbers"),
        ([1.5], Frames(), "line 1: .* expected a list of vectors"),
    ],
)
def test_invalid_record_raises_with_its_line(cells, field, message):
    with pytest.raises(ValueError, match=message):
        create_data([{"audio": cell} for cell in cells], field).setup("fit")


def test_evaluation_split_needs_the_feature_count():
    with pytest.raises(ValueError, match="must have 3 numbers, got 2"):
        SequenceDataModule(RECORDS, [{"audio": [[1, 2]]}], fields={"audio": Frames()}).setup("fit")
    with pytest.raises(ValueError, match=r"`features` .* without a training split"):
        SequenceDataModule(test=RECORDS, fields={"audio": Frames()}).setup("test")


def test_windows_on_two_ranks_yield_each_frame_once():
    windows = {}
    for batch in (
        batch for step in load_steps(create_data(batching=Windows(4, 8)), ranks=2) for batch in step
    ):
        frames, mask = batch["audio"].values()
        for row in torch.nonzero(batch["index"] >= 0)[:, 0]:
            windows[int(batch["index"][row]), int(batch["meta"]["start"][row])] = frames[row, mask[row]]
    actual = np.concatenate([windows[key] for key in sorted(windows)])
    np.testing.assert_array_equal(actual, np.concatenate(ARRAYS))


def test_loss_weight_beside_a_text_counts_its_tokens():
    fields = {"audio": Frames(), "text": Text()}
    data = SequenceDataModule(RECORDS, predict=[{"audio": ARRAYS[0]}], fields=fields, batching=Buckets(12))
    for step in load_steps(data, ranks=2):
        counts = [sum(LENGTHS[index] % 3 + 1 for index in batch["index"] if index >= 0) for batch in step]
        weights = [batch["loss_weight"].item() for batch in step]
        assert weights == pytest.approx([2 * count / sum(counts) for count in counts])
    (batch,) = data.iterate_batches("predict")
    assert "text" not in batch


def write_arrays(arrays=ARRAYS):
    Path("arrays").mkdir(exist_ok=True)
    for index, array in enumerate(arrays):
        np.save(f"arrays/{index}.npy", array)
    Path("list.csv").write_text("audio\n" + "".join(f"{index}.npy\n" for index in range(len(arrays))))
    return "list.csv"


def test_npy_files_yield_their_frames_in_chunks_of_bounded_size(monkeypatch):
    monkeypatch.setattr("lit_seq.preprocessing.referenced_files._CHUNK_BYTES", 400)
    encode, row_counts = FramesEncoder.encode, []

    def record_row_count(self, table, options):
        row_counts.append(len(table))
        return encode(self, table, options)

    monkeypatch.setattr(FramesEncoder, "encode", record_row_count)
    path = write_arrays([np.asfortranarray(array, ">f8") for array in ARRAYS])
    assert_frames_equal(create_data(path, Frames(directory="arrays")), ARRAYS)
    assert max(row_counts) <= 3


@pytest.mark.parametrize("in_memory", [False, True])
def test_edited_npy_file_rebuilds_the_store_and_rejects_a_resume(in_memory):
    path = write_arrays()
    records = [{"audio": f"{index}.npy"} for index in range(len(ARRAYS))] if in_memory else path
    state = create_data(records, Frames(directory="arrays")).state_dict()
    Path("arrays").rename("moved")
    create_data(records, Frames(directory="moved")).load_state_dict(state)
    np.save("moved/3.npy", -ARRAYS[3])
    data = create_data(records, Frames(directory="moved"))
    assert_frames_equal(data, [*ARRAYS[:3], -ARRAYS[3], *ARRAYS[4:]])
    with pytest.raises(ValueError, match=r"train\.content"):
        data.load_state_dict(state)


def test_edited_npy_file_rebuilds_held_out_and_evaluation_splits():
    def load_values(sign):
        path = write_arrays([sign * array for array in ARRAYS])
        data = SequenceDataModule(path, 0.5, path, fields={"audio": Frames(directory="arrays")})
        return np.concatenate([data.store(split).columns["audio"].values for split in ("val", "test")])

    np.testing.assert_array_equal(load_values(1), -load_values(-1))


def test_npy_file_edited_during_the_build_raises(monkeypatch):
    write_arrays()
    encode = FramesEncoder.encode

    def edit_and_encode(self, table, options):
        np.save("arrays/0.npy", -ARRAYS[0])
        return encode(self, table, options)

    monkeypatch.setattr(FramesEncoder, "encode", edit_and_encode)
    with pytest.raises(ValueError, match=r"0\.npy changed while it was being read"):
        create_data([{"audio": "0.npy"}], Frames(directory="arrays")).setup("fit")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (Path.unlink, "readable .npy file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4]), "readable .npy file"),
        (lambda path: np.save(path, np.array([{}])), "readable .npy file"),
        (lambda path: np.save(path, np.ones((3, 9))), r"shape \[time, 3\], got float64 of shape \[3, 9\]"),
    ],
)
def test_invalid_npy_file_raises_even_if_it_was_cached(corrupt, message):
    create_data(write_arrays(), Frames(directory="arrays")).setup("fit")
    corrupt(Path("arrays/2.npy"))
    with pytest.raises(ValueError, match=f"list.csv, line 4: .*2.npy.* {message}"):
        create_data("list.csv", Frames(directory="arrays")).setup("fit")


def test_path_without_directory_raises():
    with pytest.raises(ValueError, match=r"line 2: .*got '0.npy' with directory=None"):
        create_data(write_arrays()).setup("fit")


@pytest.mark.parametrize("causal", [False, True])
def test_packed_attention_equals_attention_within_each_example(causal):
    data = create_data(batching=Packing(12, 24, causal=causal))
    indices = []
    for batch in (batch for step in load_steps(data, ranks=2) for batch in step):
        batch = data.on_after_batch_transfer(batch, 0)
        frames, mask = batch["audio"]["input_features"][:, None], batch["audio"]["attention_mask"]
        outputs = F.scaled_dot_product_attention(frames, frames, frames, mask)[:, 0]
        for segment, index in enumerate(batch["index"].tolist()):
            if index >= 0:
                is_segment = batch["meta"]["segment_ids"] == segment
                inputs = [torch.from_numpy(ARRAYS[index])[None]] * 3
                expected = F.scaled_dot_product_attention(*inputs, is_causal=causal)[0]
                torch.testing.assert_close(outputs[is_segment], expected)
                assert batch["audio"]["position_ids"][is_segment].tolist() == list(range(LENGTHS[index]))
                indices.append(index)
    assert sorted(indices) == list(range(len(ARRAYS)))


def test_varlen_packing_flattens_frames_with_their_targets():
    records = [{"audio": array, "next": -array} for array in ARRAYS]
    fields = {"audio": Frames(), "next": Numbers(size=3)}
    data = SequenceDataModule(records, fields=fields, batching=Packing(12, 120, attention="varlen"))
    (batch,) = data.iterate_batches("train")
    expected = np.concatenate([ARRAYS[index] for index in batch["index"]])[None]
    np.testing.assert_array_equal(batch["audio"]["input_features"], expected)
    np.testing.assert_array_equal(batch["next"], -expected)
    assert batch["audio"]["cu_seq_lens_q"].diff().tolist() == [LENGTHS[index] for index in batch["index"]]


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))

    def training_step(self, batch):
        errors = batch["audio"]["input_features"] * self.weight - batch["target"]
        return (
            errors[batch["target"] != -100].square().sum()
            / max(batch["meta"]["targets"], 1)
            * batch["loss_weight"]
        )

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


@pytest.mark.parametrize("batching", [Buckets(12), Windows(4, 8), Packing(10, 10)])
def test_resumed_run_equals_uninterrupted_run_and_checkpoint_serves(batching):
    write_arrays()
    records = [
        {"audio": f"{index}.npy", "target": np.where(array < 0.2, np.nan, 2 * array)}
        for index, array in enumerate(ARRAYS)
    ]
    fields = {"audio": Frames(directory="arrays"), "target": Numbers(size=3)}

    def train_model(step_count, checkpoint=None):
        augment = [MaskTime(max_ratio=0.5), MaskFeatures(max_ratio=0.5)]
        data = SequenceDataModule(records, fields=fields, batching=batching, augment=augment)
        model, trainer = (
            Regressor(),
            L.Trainer(max_steps=step_count, enable_checkpointing=False, **QUIET_OPTIONS),
        )
        trainer.fit(model, data, ckpt_path=checkpoint)
        trainer.save_checkpoint("last.ckpt")
        return model.weight

    expected = train_model(9)
    train_model(2)
    assert train_model(9, "last.ckpt").equal(expected)
    served = Encoder.from_checkpoint("last.ckpt")([{"audio": "0.npy"}])
    np.testing.assert_array_equal(served["audio"]["input_features"][0], ARRAYS[0])
