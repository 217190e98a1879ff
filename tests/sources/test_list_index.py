import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lit_seq import Label, SequenceDataModule, Text
from lit_seq.sources import as_source

RECORDS = [
    {"instances": [{"output": "a b"}, {"output": "c"}], "grid": [[1, 2]], "keys": {"0": "x"}},
    {"instances": [{"output": "d"}], "grid": [[3, 4], [5]], "keys": {"0": "y"}},
]


@pytest.fixture(params=["a.jsonl", "a.json", "a.parquet", "records", "table"])
def source(request):
    table = pa.Table.from_pylist(RECORDS)
    Path("a.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    Path("a.json").write_text(json.dumps(RECORDS))
    pq.write_table(table, "a.parquet")
    return as_source({"records": RECORDS, "table": table}.get(request.param, request.param))


def test_number_in_path_indexes_list(source):
    expected = {"instances.0.output": ["a b", "d"], "grid.0.1": [2, 4], "keys.0": ["x", "y"]}
    (chunk,) = source.read(list(expected))
    assert chunk.table.to_pydict() == expected
    fields = {"text": Text(column="instances.0.output"), "label": Label(column="grid.0.1")}
    data = SequenceDataModule(source, fields=fields)
    assert data.decode([0, 1], "label") == ["2", "4"]


def test_index_beyond_list_raises_with_line(source):
    with pytest.raises(ValueError, match=r"(line|record) 2.*'instances\.1\.output'"):
        list(source.read(["instances.1.output"]))


def test_string_is_not_indexed():
    with pytest.raises(ValueError, match=r"record 2 has no column 'text\.0'"):
        list(as_source([{"text": ["a"]}, {"text": "bc"}]).read(["text.0"]))
