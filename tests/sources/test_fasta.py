import pytest
from sources.sample_files import read_line_numbers, read_values, write_file

CANONICAL = ">a first one\nACG\ntn\n>empty\n>c\nMK*\n"


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL,
        CANONICAL[:-1],
        "\ufeff" + CANONICAL.replace("\n", "\r\n"),
        "\n;a comment\n" + CANONICAL.replace("\n", " \n\n"),
        CANONICAL.replace("ACG", "A C\tG").replace(">c", "> c"),
    ],
)
def test_file_variants_yield_same_records(content):
    assert read_values(write_file("a.fa", content), "id", "description", "sequence") == [
        ("a", "first one", "ACGtn"),
        ("empty", "", ""),
        ("c", "", "MK*"),
    ]


def test_record_line_is_header_line():
    assert read_line_numbers(write_file("a.fasta", CANONICAL), "sequence") == [1, 4, 5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nACG\n>a\nT\n", "line 2: a sequence must follow a header"),
        (">a\nAC\nGT>b\nTT\n", "line 3: a header's '>' must start its line"),
    ],
)
def test_invalid_line_raises_with_line_number(content, message):
    with pytest.raises(ValueError, match=f"a.fasta, {message}"):
        read_values(write_file("a.fasta", content), "sequence")
