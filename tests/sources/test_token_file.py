from pathlib import Path

import numpy as np
import pytest

from lit_seq.sources import TokenFile, as_source


def read_records(source):
    chunks = list(as_source(source).read(["ids"]))
    records = [record for chunk in chunks for record in chunk.table["ids"].to_pylist()]
    assert [line for chunk in chunks for line in chunk.line] == list(range(1, len(records) + 1))
    return records


@pytest.mark.parametrize("chunk_bytes", [2, 6, 1 << 20])
def test_flat_array_is_split_independently_of_chunk_size(chunk_bytes, monkeypatch):
    monkeypatch.setattr("lit_seq.sources.base.CHUNK_BYTES", chunk_bytes)
    ids = np.array([1, 2, 3, 60000, 9, 9, 5, 9, 6], "<u2")
    Path("ids.bin").write_bytes(b"HEAD" + ids.tobytes())
    np.save("ids.npy", ids.astype(">i4"))
    for path, options in (("ids.bin", {"dtype": np.uint16, "header_bytes": 4}), ("ids.npy", {})):
        assert read_records(TokenFile(path, separator=9, **options)) == [
            [1, 2, 3, 60000, 9],
            [9],
            [5, 9],
            [6],
        ]
        assert read_records(TokenFile(path, length=4, **options)) == [[1, 2, 3, 60000], [9, 9, 5, 9], [6]]


def test_matrix_rows_are_records_and_only_outer_padding_is_removed():
    rows = [[0, 1, 0, 2, 0], [0, 0, 0, 0, 0], [3, 4, 5, 6, 7]]
    np.save("rows.npy", np.asfortranarray(rows))
    assert read_records("rows.npy") == rows
    assert read_records(TokenFile("rows.npy", pad=0)) == [[1, 0, 2], [], rows[2]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("flat.npy", "`separator` or `length` must be set"),
        ("floats.npy", "must contain integers"),
        ("objects.npy", "corrupt or in another format"),
        (TokenFile("flat.npy", dtype="uint16", length=2), "must contain uint16"),
        (TokenFile("odd.bin", separator=0), "`dtype` must be set"),
        (TokenFile("odd.bin", dtype="uint16", separator=0), "truncated"),
        ("odd.bin", "use TokenFile"),
    ],
)
def test_invalid_file_or_option_raises(source, message):
    np.save("flat.npy", np.arange(4))
    np.save("floats.npy", np.ones((2, 2)))
    np.save("objects.npy", np.array([[1], [1, 2]], object))
    Path("odd.bin").write_bytes(b"abc")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_records(source)
