import json

import pyarrow as pa
import pytest
from sources.sample_files import (
    patch_chunk_bytes,
    read_line_numbers,
    read_rows_once,
    read_table,
    read_values,
    write_file,
)

from lit_seq.sources import TextColumn


def write_jsonl(*records):
    return write_file("a.jsonl", "".join(json.dumps(record) + "\n" for record in records))


CANONICAL = '{"text": "2020-01-01", "n": 1}\n{"text": "é\\u2028\u2028\\n", "n": 2}\n'


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL,
        "\ufeff" + CANONICAL.replace("}\n", "} \r\n")[:-2],
        "\n" + CANONICAL.replace("}\n", "}\n \n"),
        CANONICAL.replace('"text"', '"Text"', 1),
        CANONICAL.replace('"n": 2', '"other": [NaN, "x", {}], "n": 2'),
        "[\n" + CANONICAL.replace("}\n", "},\n", 1) + "]",
    ],
    ids=["clean", "BOM and CRLF", "blank lines", "key's case", "odd other key", "one array"],
)
def test_file_variants_yield_same_records(content):
    assert read_values(write_file("a.json", content), "text", "n") == [
        ("2020-01-01", 1),
        ("é\u2028\u2028\n", 2),
    ]


def test_line_numbers_count_blank_lines():
    assert read_line_numbers(write_file("a.jsonl", "\n" + CANONICAL.replace("}\n", "}\n \n"))) == [2, 4]


def test_dotted_name_matches_nested_or_literal_key():
    path = write_jsonl(*[{"pair": {"de": "Hund", "en": "dog"}, "a.b": 1}] * 20)
    assert read_values(path, "pair.en", "a.b", "pair.de") == [("dog", 1, "Hund")] * 20


def test_lists_and_structs_have_normalized_types():
    path = write_jsonl({"words": ["a"], "ids": [1], "chat": [{"content": "hi", "role": "user"}]})
    text = pa.large_string()
    assert read_table(path, "words", "ids", "chat").schema.types == [
        pa.large_list(text),
        pa.large_list(pa.int64()),
        pa.large_list(pa.struct({"content": text, "role": text})),
    ]


@pytest.mark.parametrize(
    ("early", "late"), [(1, 2.5), ([], ["a"]), ([1], [0.5]), ({"a": 1}, {"a": 1, "b": "2020-01-01"})], ids=str
)
def test_later_record_promotes_column_type(early, late):
    path = write_jsonl(*[{"text": early}] * 50, {"text": late})
    assert read_rows_once(path)[-1][2] == late


def test_number_in_string_column_becomes_string():
    assert [row[2] for row in read_rows_once(write_jsonl({"text": "a"}, {"text": 42}))] == ["a", "42"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', ", character 13: invalid JSON"),
        ('{"text": "a"} {"text": "b"}', ", character 15: invalid JSON"),
        ('{"body": {"x": 1}}', r" has no column 'text', only \['body', 'body.x'\]"),
        ('{"text": null}', ": 'text' has a missing value"),
        ('{"text": ' + "9" * 5000 + "}", ": an integer has too many digits"),
        ("null", ": a record must map names to values"),
        ('{"text": "\\ud800"}', ": 'text' must have the same type"),
        ('{"text": ' + "[" * 100_000 + "]" * 100_000 + "}", ": the record is nested more than 32 levels"),
    ],
    ids=lambda value: value[:20],
)
@pytest.mark.parametrize("size", [64, 1 << 20])
def test_invalid_record_raises_with_line_number(line, message, size):
    path = write_file("a.jsonl", '{"text": "a"}\n\n' * 15 + line + '\n{"text": "z"}\n')
    with patch_chunk_bytes(size), pytest.raises(ValueError, match=f"a.jsonl, line 31{message}"):
        read_rows_once(path)


def test_list_in_string_column_raises_with_line_number():
    with pytest.raises(ValueError, match=r"a.jsonl, line 21: 'text' must have the same type"):
        read_values(write_jsonl(*[{"text": "a"}] * 20, {"text": ["a"]}, {"text": "b"}))


def test_null_list_item_raises():
    with pytest.raises(ValueError, match=r"a.jsonl, line 2: 'text' has a missing value"):
        read_values(write_jsonl({"text": ["a"]}, {"text": ["b", None]}))


def test_nesting_above_limit_raises():
    def build_nested_list(depth):
        return json.loads("[" * depth + "1" + "]" * depth)

    assert read_values(write_jsonl({"text": build_nested_list(32)})) == [build_nested_list(32)]
    with pytest.raises(ValueError, match="line 1: 'text' is nested more than 32 levels"):
        read_values(write_jsonl({"text": build_nested_list(33)}))


@pytest.mark.parametrize("others", [[], ['"a"']])
@pytest.mark.parametrize("template", ["{}\n", "[{}]"])
def test_numbers_in_text_column_keep_their_spelling(others, template):
    literals = ["12000000000", "2.5", "2.50", "1.0", "1e3", "9007199254740993"] * 9 + others
    separator = "," if "[" in template else "\n"
    path = write_file("a.json", template.format(separator.join(f'{{"text": {each}}}' for each in literals)))
    expected = [literal.strip('"') for literal in literals]
    assert [row[2] for row in read_rows_once(path, TextColumn("text"))] == expected
    assert [row[2] for row in read_rows_once({"text": path}, TextColumn("text"))] == expected


def test_numbers_in_other_columns_stay_numbers():
    assert read_values(write_jsonl({"n": 12000000000}, {"n": 2.5}), "n") == [1.2e10, 2.5]


def test_json_file_with_one_object_of_lists_raises():
    content = '{"text": ["a b", "c d", "e f"]}'
    with pytest.raises(ValueError, match=r"a.json contains one object of lists"):
        read_values(write_file("a.json", content))
    expected = [["a b", "c d", "e f"]]
    assert (
        read_values(write_file("a.jsonl", content))
        == read_values(write_file("b.json", f"[{content}]"))
        == expected
    )
    assert read_values(write_file("c.json", f"{content}\n{content}")) == expected * 2
