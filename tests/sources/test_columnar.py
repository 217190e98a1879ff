from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sources.sample_files import read_line_numbers, read_rows_once, read_table, read_values, write_file

from lit_seq.sources import Parquet, base

TABLE = pa.table(
    {
        "Text": ["a", "b", "c"],
        "label": pa.array(["x", "y", "x"]).dictionary_encode(),
        "ids": pa.array([[1, 2], [], [3]], pa.list_(pa.int16())),
        "pair": [{"de": "Hund", "n": 1}] * 3,
        "unread": [b"\xff", None, b""],
    }
)


def write_columnar(name, data=TABLE):
    if name.endswith("parquet"):
        pq.write_table(data, name, row_group_size=2)
    else:
        with (pa.ipc.new_stream if "stream" in name else pa.ipc.new_file)(name, data.schema) as writer:
            writer.write_table(data, max_chunksize=2)
    return name


@pytest.fixture(params=["a.parquet", "a.feather", "stream.arrow"])
def name(request):
    return request.param


def test_columns_have_normalized_types(name):
    columns = "pair.de", "text", "label", "ids"
    assert read_values(write_columnar(name), *columns) == [
        ("Hund", "a", "x", [1, 2]),
        ("Hund", "b", "y", []),
        ("Hund", "c", "x", [3]),
    ]
    assert read_table(name, *columns).schema.types == [pa.large_string()] * 3 + [pa.large_list(pa.int16())]
    assert read_line_numbers(name) == [1, 2, 3]


def test_missing_column_error_lists_available_columns(name):
    with pytest.raises(
        ValueError, match=f"{name} has no column 'body', only .'Text', 'label', 'ids', 'pair'"
    ):
        read_values(write_columnar(name), "body")


@pytest.mark.parametrize(("value", "cause"), [(None, "has a missing value"), (b"\xff", "is not valid UTF-8")])
@pytest.mark.parametrize("data_type", [pa.binary(), pa.string()])
def test_invalid_value_error_names_record(name, value, cause, data_type):
    data = pa.table({"text": pa.array([b"a", b"b", b"c", value, b"e"]).view(data_type)})
    with pytest.raises(ValueError, match=f"{name}, record 4: 'text' {cause}"):
        read_values(write_columnar(name, data))


def test_truncated_file_raises(name):
    write_file(name, Path(write_columnar(name)).read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        read_values(name)


def test_arrow_stream_truncated_at_any_offset_raises():
    complete = Path(write_columnar("stream.arrow")).read_bytes()
    for size in range(8, len(complete), 8):  # messages are aligned, so this covers every message boundary
        with pytest.raises(ValueError, match=r"cut\.arrow is truncated"):
            read_rows_once(write_file("cut.arrow", complete[:size]))


def test_concatenated_arrow_streams_raise():
    with pytest.raises(ValueError, match="more bytes follow the end of its stream"):
        read_values(write_file("two.arrow", Path(write_columnar("stream.arrow")).read_bytes() * 2))


def test_columns_of_a_large_row_group_stay_aligned_on_their_threads(monkeypatch):
    monkeypatch.setattr(base, "CHUNK_BYTES", 2000)
    records = [{"a": "x" * (n % 90), "b": list(range(n % 7)), "c": {"d": str(n)}} for n in range(3000)]
    pq.write_table(pa.Table.from_pylist(records), "a.parquet", use_dictionary=False, data_page_size=500)
    chunks = list(Parquet("a.parquet").read(["b", "c.d", "a"]))
    assert len(chunks) > 20
    assert [row for chunk in chunks for row in chunk.table.to_pylist()] == [
        {"a": record["a"], "b": record["b"], "c.d": record["c"]["d"]} for record in records
    ]
