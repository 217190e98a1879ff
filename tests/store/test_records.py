import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lit_seq.store import DamagedError, RecordFile, merge_records, write_records

LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
VALUES = st.recursive(
    LEAVES | st.lists(st.integers()),
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=6,
)


def read_records(file):
    return {key: list(records) for key, records in file.items()}


def test_written_records_are_readable_by_index_and_after_pickling():
    file = write_records("a", {"x": [[1, 2], [3]], "y": iter(["a"]), "none": [], "raw": [b"\x80\x04"]})
    assert file.path == Path("a").absolute()
    assert read_records(RecordFile("a")) == {"x": [[1, 2], [3]], "y": ["a"], "none": [], "raw": [b"\x80\x04"]}
    assert (file["x"][1], file["x"][-2], file["x"][np.int64(1)], file["x"][1:]) == ([3], [1, 2], [3], [[3]])
    assert {key: len(spans) for key, spans in file.index.items()} == {"x": 2, "y": 1, "none": 0, "raw": 1}
    offset, size = file.index["y"][0]
    assert Path("a").read_bytes()[offset : offset + size] == file["y"].undecoded(0) == b"a"
    assert read_records(pickle.loads(pickle.dumps(file))) == read_records(file)
    assert list(pickle.loads(pickle.dumps(file["x"]))) == [[1, 2], [3]]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(VALUES, max_size=4))
def test_plain_values_keep_their_types(values):
    assert repr(list(write_records("a", {"x": values})["x"])) == repr(values)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0), (2, 3)])
def test_arrays_and_tensors_keep_dtype_and_shape_and_are_writable(shape):
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    arrays = [numbers.astype(dtype).T for dtype in ("u2", "i1", "f4", "?", "c8", ">i4")]
    tensors = [torch.tensor(numbers).to(dtype) for dtype in (torch.int64, torch.bfloat16, torch.bool)]
    file = write_records("a", {"arrays": arrays, "tensors": tensors, "tree": [{"t": (tensors, b"b")}]})
    for actual, array in zip(file["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(actual, array.astype(array.dtype.newbyteorder("<")), strict=True)
        actual[...] = 1
    file["tensors"][0].fill_(9)
    torch.testing.assert_close(list(file["tensors"]), tensors)
    torch.testing.assert_close(file["tree"][0]["t"][0], tensors)


def test_tensor_view_writes_only_its_own_elements():
    file = write_records("a", {"x": [torch.arange(100_000)[5:11:2]]})
    assert (file["x"][0].tolist(), file.index["x"][0, 1]) == ([5, 7, 9], 24)


def test_version_1_file_loads():
    tree = b'{"dict":[["a",{"tuple":[{"array":[0,2,"<i2",[1]]}]}]]}'
    records = [(4, b"\x01\x00\x00\x01"), (13, b"\0\0\x80?"), (17, b"\x07\0\0\0"), (1, b"\xc3\xa9"), (0, b"b")]
    records.append((2, struct.pack("<Q", len(tree)) + tree + b"\x05\0"))
    body = entries = b""
    for type_code, data in records:
        entries += struct.pack("<3q", 40 + len(body), len(data), type_code)
        body += data
    ends = np.cumsum([40 + len(body), len(entries), 10])
    Path("a").write_bytes(struct.pack("<8s4Q", b"LITSEQRF", 1, *ends) + body + entries + b'[["x", 6]]')
    assert repr(list(RecordFile("a")["x"])) == (
        "[[1, 256], array([1.], dtype=float32), tensor([7], dtype=torch.int32), 'é', b'b', "
        "{'a': (array([5], dtype=int16),)}]"
    )


def test_truncated_or_corrupt_file_raises():
    content = write_records("a", {"x": [[1, 2]]}).path.read_bytes()
    for size in range(len(content)):
        Path("prefix").write_bytes(content[:size])
        with pytest.raises(DamagedError, match="prefix is truncated"):
            RecordFile("prefix")
    for data, message in [
        (pickle.dumps([1]), "not a record file"),
        (content[:8] + b"\2" + content[9:], "format version 1, got 2"),
        (content.replace(b'"x", 1', b'"x", 2'), "corrupt index"),
    ]:
        Path("other").write_bytes(data)
        with pytest.raises(ValueError, match=message):
            RecordFile("other")


def test_merge_concatenates_by_key_and_can_replace_an_input():
    original = write_records("a", {"x": [[1, 2], [3]], "none": []})
    write_records("b", {"y": [b"b"], "x": [[9]]})
    assert read_records(merge_records("a", ["a", "b"])) == {"x": [[1, 2], [3], [9]], "none": [], "y": [b"b"]}
    assert list(original["x"]) == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: merge_records("a", ["a", "absent"]), FileNotFoundError, "existing files, got absent"),
        (lambda: merge_records("a", ["a", __file__]), ValueError, "not a record file"),
        (lambda: merge_records("a", []), ValueError, "at least one file"),
        (lambda: write_records("a", {"x": [1, {2}]}), TypeError, r"records\['x'\]\[1\].*got set"),
        (lambda: write_records("a", {"x": "text"}), TypeError, "must map strings to lists"),
        (lambda: RecordFile("a")["x"][1], IndexError, "below 1, got 1"),
        (lambda: RecordFile("a")["y"], KeyError, r"one of \['x'\]"),
    ],
)
def test_invalid_argument_raises_and_leaves_file_unchanged(tmp_path, call, error, message):
    write_records("a", {"x": [1]})
    with pytest.raises(error, match=message):
        call()
    assert read_records(RecordFile("a")) == {"x": [1]}
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]
