"""`Numbers` with vectors and missing targets, through the DataModule."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from support import load_steps

from lit_seq import Buckets, Frames, Numbers, Packing, SequenceDataModule, Text, Windows

NAN = float("nan")


def generate_records(per_token, size):
    rng, records = np.random.default_rng(0), []
    for length in rng.integers(1, 9, 25):
        targets = rng.normal(size=(length,) * per_token + (size,) * bool(size))
        records.append(
            {"x": [1.0] * length, "y": np.where(rng.random(targets.shape) < 0.4, NAN, targets).tolist()}
        )
    return records


@pytest.mark.parametrize("size", [None, 3])
@pytest.mark.parametrize(
    ("per_token", "batching"),
    [
        (False, Buckets(16)),
        (False, Packing(8, 16)),
        (True, Buckets(16)),
        (True, Packing(8, 16)),
        (True, Windows(4, 8, 2)),
    ],
)
def test_loss_weight_counts_observed_elements_on_two_ranks(per_token, batching, size):
    records = generate_records(per_token, size)
    fields = {"x": Frames(), "y": Numbers(per_token=per_token, size=size)}
    data = SequenceDataModule(records, records, fields=fields, batching=batching)
    for step in load_steps(data, ranks=2):
        counts = [int((batch["y"] != -100).sum()) for batch in step]
        assert [batch["meta"]["targets"] for batch in step] == counts
        expected = [2 * count / max(sum(counts), 1) for count in counts]
        assert [batch["loss_weight"].item() for batch in step] == pytest.approx(expected)
    batches = [batch for step in load_steps(data, "val", ranks=2) for batch in step]
    observed = torch.cat([batch["y"][batch["y"] != -100] for batch in batches])
    targets = np.concatenate([np.ravel(record["y"]) for record in records], dtype=np.float32)
    np.testing.assert_array_equal(np.sort(observed), np.sort(targets[~np.isnan(targets)]))
    assert sum(batch["meta"]["targets"] for batch in batches) == len(observed)


def write_json_lines(records):
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "a.jsonl"


@pytest.mark.parametrize("convert", [list, pd.DataFrame, pa.Table.from_pylist, write_json_lines])
@pytest.mark.parametrize("missing", [NAN, None])
def test_nan_and_null_become_ignored_targets(convert, missing):
    records = [
        {"text": "a", "y": missing, "v": [missing, missing]},
        {"text": "b", "y": 1.5, "v": [2.5, missing]},
    ]
    fields = {"text": Text(), "y": Numbers(per_token=False), "v": Numbers(per_token=False, size=2)}
    (batch,) = SequenceDataModule(test=convert(records), train=records, fields=fields).loader("test")
    order = batch["index"].argsort()
    assert batch["y"][order].tolist() == [-100, 1.5]
    assert batch["v"][order].tolist() == [[-100, -100], [2.5, -100]]
    assert batch["meta"]["targets"] == 1


def test_word_vectors_skip_special_tokens_and_decode_without_padding():
    records = [{"text": "a b", "y": [[1, None], [3, 4]]}]
    data = SequenceDataModule(records, fields={"text": Text(bos=True), "y": Numbers(size=2)})
    (batch,) = data.loader("train")
    assert batch["y"].dtype == torch.int64
    assert batch["y"].tolist() == [[[-100, -100], [1, -100], [3, 4]]]
    assert data.decode(batch["y"], "y") == [[[1, -100], [3, 4]]]


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        ([1.0], {}, "line 2: .* must have 2 numbers, got 1"),
        ([1.0, np.inf], {}, "line 2: .* finite, got inf"),
        ([1.0, 0.5], {"dtype": "int"}, "line 2: .* 32-bit integers, got 0.5"),
        ([1.0, NAN], {"target": False}, "line 2: .* finite, got nan"),
        ([1.0, None], {"target": False}, "record 2: 'y' has a missing value"),
        (None, {}, "record 2: 'y' has a missing value"),
    ],
)
def test_invalid_vector_raises_with_its_line(value, options, message):
    table = pa.table({"text": ["a", "b"], "y": [[1.0, 2.0], value]})
    fields = {"text": Text(), "y": Numbers(per_token=False, size=2, **options)}
    with pytest.raises(ValueError, match=message):
        SequenceDataModule(table, fields=fields).setup("fit")
