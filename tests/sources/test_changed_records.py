"""`has_changed_records` identifies exactly the inputs whose cache entries release 0.1 wrote wrongly."""

import pyarrow as pa
import pytest
from sources.sample_files import COMPRESSORS, write_file

from lit_seq.sources import TextColumn, as_source, hold_out

TEXT = TextColumn("text")


@pytest.mark.parametrize(
    ("name", "column", "changed", "unchanged"),
    [
        ("a.txt", TEXT, "a\n\ufeffb\n", "\ufeffa\uff0c\nb\n"),
        ("a.txt.gz", TEXT, "\ufeffa \ufeffb\n", "a \ufeffb\n"),
        ("a.jsonl", TEXT, '{"text": 12000000000}\n{"text": 2.5}', '{"text": 12}\n{"text": 2.5}'),
        ("a.jsonl", "text", '{"text": "a"}\n{"text": 2.50}', '{"text": 12000000000}\n{"text": 2.50}'),
        ("a.tsv", TEXT, 'text\n"a\nb"\n', 'text\tn\n"a\nb"\t1\n'),
        ("a.conll", "form", "1 a O\n\n1 b O\n2 c O\n", "1 CD O\n\nb X O\n"),
    ],
)
def test_only_misread_files_have_changed_records(name, column, changed, unchanged):
    compress = COMPRESSORS["gz"] if name.endswith(".gz") else bytes
    for content in changed, unchanged:
        path = write_file(name, compress(f"{content.rstrip()}\n".encode()))
        specs = [
            path,
            [as_source(path)],
            {str(column): path},
            hold_out(as_source(path), {"val": 0.1})["train"],
        ]
        assert {as_source(spec).has_changed_records([column]) for spec in specs} == {content == changed}


def test_only_requested_json_feature_has_changed_records():
    source = as_source(pa.table({"text": pa.array(['"a"'], pa.json_()), "other": ["a"]}))
    assert source.has_changed_records(["text"])
    assert not source.has_changed_records(["other"])


@pytest.mark.parametrize(("path", "expected"), [("/a b.txt?key=1", True), ("/a%20b.txt?key=1", False)])
def test_url_whose_token_was_stored_has_changed_records(server, path, expected):
    url = server.add_page("/a%20b.txt?key=1", b"a").replace("/a%20b.txt?key=1", path)
    assert as_source(url, "cache").has_changed_records([TEXT]) == expected
