import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sources.sample_files import (
    patch_chunk_bytes,
    read_line_numbers,
    read_rows_once,
    read_table,
    read_values,
    write_file,
)

from lit_seq.sources import Csv, Tsv, as_source

ROWS = [("NA", "007"), ('a, "b"\nc', "null"), (" d ", "")]
CANONICAL = 'text,label\nNA,007\n"a, ""b""\nc",null\n d ,\n'
VARIANTS = {
    "clean": CANONICAL,
    "BOM and CRLF": "\ufeff" + CANONICAL.replace("\n", "\r\n"),
    "CR": CANONICAL.replace("\n", "\r"),
    "no final newline": CANONICAL[:-1],
    "empty rows": "\n,\n" + CANONICAL.replace("007\n", '007\n\n  \n,\n"",""\n') + ",\n\n",
    "header's case and spaces": CANONICAL.replace("text,label", " Text ,LABEL "),
    "semicolons": 'text;label\nNA;007\n"a, ""b""\nc";null\n d ;\n',
    "sep line": 'sep=:\ntext:label\nNA:007\n"a, ""b""\nc":null\n d :\n',
    "tabs": 'text\tlabel\nNA\t007\n"a, ""b""\nc"\tnull\n d \t\n',
    "all quoted": '"text","label"\n"NA","007"\n"a, ""b""\nc","null"\n" d ",""\n',
    "spaces after commas": 'label, text\n007, NA\nnull, "a, ""b""\nc"\n,  d \n',
    "more columns": 'n,label,text,\n1,007,NA,\n2,null,"a, ""b""\nc",\n3,, d ,\n',
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ["a.CSV", "a.tsv"])
def test_file_variants_yield_same_records(variant, name):
    assert read_values(write_file(name, VARIANTS[variant]), "text", "label") == ROWS


def test_record_line_is_its_first_line():
    assert read_line_numbers(write_file("a.csv", VARIANTS["empty rows"])) == [4, 9, 11]


@pytest.mark.parametrize("content", ["a, b;1\n", "Label;Text\n1;a, b\n"])
def test_columns_option_reads_file_with_or_without_header(content):
    assert read_values(
        Csv(write_file("a.csv", content), ["text", "label"], delimiter=";"), "text", "label"
    ) == [("a, b", "1")]


def test_delimiter_is_detected_from_column_count():
    assert read_values(Csv(write_file("a.csv", "a;1\nb, c;2\n"), ["text", "label"])) == ["a", "b, c"]


@pytest.mark.parametrize(
    "texts",
    [
        ['"opens', "between", 'closes"'],
        ['"Whole"', "plain"],
        ['"Quoted," he said', 'a ""pair""'],
        ["plain"] * 9 + ['"never closed'],
    ],
)
def test_tsv_quotes_are_literal_by_default(texts):
    path = write_file("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert read_values(path) == texts


@pytest.mark.parametrize("text", ['he said "no"', "a\tb", "a\nb"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_spreadsheet_tsv_is_unquoted(text, quoting):
    rows = [("text", "label"), *[("plain", "0")] * 9, (text, "1")]
    assert (
        read_values(write_file("a.tsv", format_csv(rows, delimiter="\t", quoting=quoting)), "text", "label")
        == rows[1:]
    )


def test_fully_quoted_tsv_without_header_is_unquoted():
    assert read_values(Tsv(write_file("a.tsv", '"a"\t"1"\n"b"\t"2"\n'), ["text", "label"])) == ["a", "b"]


def test_quoting_option_overrides_detection():
    assert read_values(Tsv(write_file("a.tsv", 'text\n"a"\n'), quoting=True)) == ["a"]
    assert read_values(Csv(write_file("a.csv", 'text\n"a\n'), quoting=False)) == ['"a']


@pytest.mark.parametrize("title", ["My export\n\n", "My export,\n,\n"])
def test_title_row_raises_unless_skipped(title):
    path = write_file("a.csv", title + CANONICAL)
    with pytest.raises(ValueError, match=r"a.csv, line 1 .*Line 3 looks like the header.*skip_lines=2"):
        read_values(path, "text", "label")
    assert read_values(Csv(path, skip_lines=2), "text", "label") == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("body,label\na,1\n", r"line 1 has no column 'text', only \['body', 'label'\].*no header"),
        ("Text,TEXT\na,1\n", "line 1 has several columns that match 'text'"),
        ("text,label\na,1\nb,c,2\n", "line 3: expected 2 cells, got 3 in 'b,c,2'"),
        ("text,label\na,1\nb\n", "line 3: expected 2 cells, got 1"),
        ('text,label\n"a\nb",1\n"c,2\nd,3\n', "line 4: a quote is not closed"),
        ('text,label\na,1\n"b" c,2\n', "line 3: a quoted cell must end at its closing quote"),
        ("text,label\na,1\ntext,label\nb,2\n", "line 3 repeats the header"),
    ],
)
@pytest.mark.parametrize("size", [5, 1 << 20])
def test_malformed_file_raises_with_line_and_cause(content, message, size):
    with patch_chunk_bytes(size), pytest.raises(ValueError, match=f"a.csv, {message}"):
        read_rows_once(write_file("a.csv", content))


@pytest.mark.parametrize("content", ["", "\n\n", "text,label\n"])
def test_file_without_records_yields_nothing(content):
    assert read_values(write_file("a.csv", content)) == []


def test_has_column_matches_header():
    source = as_source(write_file("a.csv", CANONICAL))
    assert source.has_column("Label")
    assert not source.has_column("answer")


@pytest.mark.parametrize(
    "options", [{"delimiter": "ab"}, {"delimiter": '"'}, {"skip_lines": -1}, {"columns": "text"}], ids=str
)
def test_invalid_option_raises_at_construction(options):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(options))}` must be"):
        Csv("a.csv", **options)


def format_csv(rows, **options):
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n", **options).writerows(rows)
    return stream.getvalue()


cells = st.text('aé ,;\t"\n', max_size=6)


@given(st.lists(st.tuples(cells, cells.map("x".__add__))), st.sampled_from(",;"), st.booleans())
def test_python_csv_output_round_trips(rows, delimiter, quote_all):
    content = format_csv([("text", "label"), *rows], delimiter=delimiter, quoting=int(quote_all))
    assert read_values(write_file("a.csv", content), "text", "label") == rows


@settings(max_examples=200)
@given(st.lists(st.text('a,""\n', max_size=7)))
def test_arbitrary_quoting_matches_strict_python_csv(texts):
    content = "".join(f"x,{text}\n" for text in texts)
    source = Csv(write_file("a.csv", content), ["n", "text"], delimiter=",")
    try:
        rows = [tuple(row) for row in csv.reader(io.StringIO(content), strict=True) if any(row)]
    except csv.Error:
        rows = [()]
    if all(len(row) == 2 for row in rows):
        assert read_values(source, "n", "text") == rows
    else:
        with pytest.raises(ValueError, match=r"a.csv, line \d+"):
            read_values(source)


def test_cr_cr_lf_line_endings_are_normalized():
    # The output of Python's csv module on Windows without newline="".
    name = write_file("a.csv", 'label,text\r\r\nx,a\r\r\n\r\r\ny,"b\r\nc"\r\r\n')
    assert read_values(name, "text", "label") == [("a", "x"), ("b\nc", "y")]


@pytest.mark.parametrize("content", ["text,label\ra,x\rb,y\n", 'text,label\r"a\nb",x\r'])
def test_mixed_cr_and_lf_line_endings_raise(content):
    with pytest.raises(ValueError, match=r"a\.csv, line 1: .* both CR and LF"):
        read_values(write_file("a.csv", content))


@pytest.mark.parametrize("header", ["\ufefftext,label\r\n", "text,label\n"])
def test_repeated_header_raises(header):
    with pytest.raises(ValueError, match="line 3 repeats the header"):
        read_values(write_file("a.csv", f"\ufefftext,label\r\na,x\r\n{header}b,y\n"))


def test_quoted_empty_string_in_single_column_is_record():
    # pandas writes an empty string this way, and predictions must align with the DataFrame.
    assert read_values(write_file("a.csv", 'text\na\n""\n\nb\n')) == ["a", "", "b"]


@pytest.mark.parametrize("character", ["\r", "\0"])
@pytest.mark.parametrize("template", ["{}", '"{}"'])
def test_control_characters_in_cells_are_preserved(character, template):
    texts = [character + "x" * (20 + index % 9) + character + "y" * (index % 7) for index in range(20_000)]
    path = write_file("a.csv", "text,n\n" + "".join(template.format(text) + ",1\n" for text in texts))
    assert read_table(path, "text")["text"].to_pylist() == texts
    assert (
        read_values(write_file("b.csv", f"text,n\nfirst,1\n{template.format(texts[0])},1\n"))[1] == texts[0]
    )


def test_space_after_closing_quote_is_not_part_of_cell():
    assert read_values(write_file("a.csv", 'text,n\n"a" ,"1" \r\n'), "text", "n") == [("a", "1")]


def test_one_column_can_be_requested_under_two_names():
    assert read_values(write_file("a.csv", "text,n\na,1\n"), "text", "Text") == [("a", "a")]


def test_zero_width_no_break_space_within_row_is_preserved():
    path = write_file("a.csv", 'n,text\n1,\ufeffa\ufeff\n2,"\ufeffb"\n')
    assert read_values(path) == ["\ufeffa\ufeff", "\ufeffb"]


@pytest.mark.parametrize("content", ["sehr gut;4,5\n", "sehr gut;4,5\nschlecht;1,0\n", "a, b\t1\n"])
def test_ambiguous_delimiter_without_header_raises(content):
    with pytest.raises(ValueError, match=r"a.csv has an ambiguous delimiter.*Set `delimiter`"):
        read_values(Csv(write_file("a.csv", content), ["text", "label"]))


@pytest.mark.parametrize(
    ("source_class", "content", "expected"),
    [
        (Csv, "sehr gut;4,5\nschlecht;1\n", ["sehr gut", "schlecht"]),
        (Csv, "a; b,1\nc,2\n", ["a; b", "c"]),
        (Csv, '"a,b";1\n', ["a,b"]),
        (Tsv, "a, b\t1\n", ["a, b"]),
    ],
)
def test_later_rows_and_quotes_resolve_delimiter(source_class, content, expected):
    assert read_values(source_class(write_file("a.txt", content), ["text", "label"])) == expected


def test_quotation_over_rows_of_single_column_tsv_is_literal():
    texts = ['"opens', "between", 'closes"']
    assert read_values(write_file("a.tsv", "\n".join(["text", *texts]))) == texts
    assert read_values(Tsv(write_file("b.tsv", "\n".join(texts)), ["text"])) == texts


def test_fully_quoted_single_column_tsv_keeps_multiline_cells():
    assert read_values(write_file("a.tsv", '"text"\n"a\nb\nc"\n"d"\n')) == ["a\nb\nc", "d"]
