import pytest
from sources.sample_files import patch_chunk_bytes, read_line_numbers, read_rows_once, read_values, write_file

from lit_seq.sources import Conll


def format_word(number, form, head="0"):
    return f"{number}\t{form}\tlemma\tX\t_\t_\t{head}\tdep\t_\tEnd\n"


FIRST = "# text = du #x\n" + format_word("1-2", "du", "_") + format_word(1, "de", 3) + format_word(2, "le", 3)
CONLLU = (
    FIRST + format_word("2.1", "gone", "_") + format_word(3, "#x") + "\n" + format_word(1, "25 785") + "\n"
)
VARIANTS = {
    "clean": lambda text: text,
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "no final newline": str.rstrip,
    "more blank lines": lambda text: "\n" + text.replace("\n\n", "\n\t\n \n\n"),
    "trailing spaces": lambda text: text.replace("\n", " \n"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_conllu_skips_multiword_tokens_and_empty_nodes(variant):
    assert read_values(write_file("a.conllu", VARIANTS[variant](CONLLU)), "form", "HEAD", "misc") == [
        (["de", "le", "#x"], [3, 3, 0], ["End"] * 3),
        (["25 785"], [0], ["End"]),
    ]


def test_sentence_line_is_line_of_first_word():
    assert read_line_numbers(write_file("a.conllu", CONLLU), "form") == [3, 8]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (format_word(3, "a").replace("\t", " "), "a word must have 10 tab-separated columns"),
        (format_word(3, "a\tb"), "a word must have 10 tab-separated columns"),
        (format_word("x", "a"), "an ID must have the form 3"),
        (format_word(1, "a"), "word IDs must be consecutive from 1, and a blank line must end each sentence"),
        (format_word(3, "a", "_"), "HEAD must be a word index"),
        (format_word(3, "a", "9" * 30), "HEAD must be a word index"),
    ],
)
@pytest.mark.parametrize("size", [16, 1 << 20])
def test_invalid_conllu_line_raises_with_line_number(line, message, size):
    with patch_chunk_bytes(size), pytest.raises(ValueError, match=f"a.conllu, line 14: {message}"):
        read_rows_once(write_file("a.conllu", CONLLU + FIRST + line), "head")


def test_unannotated_head_is_valid_unless_requested():
    assert read_values(write_file("a.conllu", format_word(1, "a", "_")), "form") == [["a"]]


def test_missing_column_error_lists_conllu_columns():
    with pytest.raises(ValueError, match=r"a.conllu has no column 'text', only \['id', 'form', 'lemma'"):
        read_values(write_file("a.conllu", CONLLU))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("separator", ["\t", " ", "   ", " NN I-NP "])
def test_conll_yields_words_and_tags(variant, separator):
    content = "-DOCSTART-|O\n\n#|O\n#tag|B-X\n\nno\xa0break|O\n\n-DOCSTART-|O\n".replace("|", separator)
    assert read_values(write_file("a.conll.txt", VARIANTS[variant](content)), "form", "tag") == [
        (["#", "#tag"], ["O", "B-X"]),
        (["no\xa0break"], ["O"]),
    ]


def test_tab_separated_conll_allows_spaces_in_words_and_comments():
    path = write_file("a.iob2", "# id = 1\n\n# id = 2\nNew York\tB-LOC\n")
    assert read_values(path, "form") == [["New York"]]
    assert read_line_numbers(path, "form") == [4]


def test_word_index_column_requires_column_names():
    path = write_file("a.conll", "1 a X O\n2 b X O\n")
    with pytest.raises(ValueError, match="line 1: the first of the 4 columns contains word indices"):
        read_values(path, "form")
    assert read_values(Conll(path, ["n", "word", "pos", "ner"]), "word", "ner") == [(["a", "b"], ["O", "O"])]


def test_missing_tag_raises_with_line_number():
    with pytest.raises(
        ValueError, match=r"a.conll, line 4: a word must have 2 columns separated by tabs.*got 'c"
    ):
        read_values(write_file("a.conll", "a\tO\n\nb\tO\nc\t\n"), "form")


@pytest.mark.parametrize("comment", ["# id 0d88\tdomain=en", "# id = 7", "# text = a # b c d"])
def test_space_separated_conll_skips_comments(comment):
    name = write_file("a.conll", f"{comment}\n# _ _ O\nb _ _ B\n\n{comment}\nc _ _ O\n")
    assert read_values(name, "form", "tag") == [(["#", "b"], ["O", "B"]), (["c"], ["O"])]


def test_spaces_around_tabs_are_trimmed():
    name = write_file("a.conll", "# id 1\na \tO\n# \tO\nNew York\t B\n")
    assert read_values(name, "form", "tag") == [(["a", "#", "New York"], ["O", "O", "B"])]


@pytest.mark.parametrize("separator", [" ", "\t"])
@pytest.mark.parametrize("indices", [(1, 1, 2), (0, 0, 1), (1, 2, 3)])
def test_three_columns_with_word_indices_yield_words(separator, indices):
    path = write_file("a.conll", "{} Hi O\n\n{} a B\n{} b I\n".format(*indices).replace(" ", separator))
    assert read_values(path, "form", "tag") == [(["Hi"], ["O"]), (["a", "b"], ["B", "I"])]


@pytest.mark.parametrize("content", ["1 Hi\n\n1 a\n2 b\n", "1 Hi O\n\n1-2 ab _\n1 a O\n2 b O\n"])
def test_other_layouts_with_word_indices_raise(content):
    with pytest.raises(ValueError, match="contains word indices"):
        read_values(write_file("a.conll", content), "form")


def test_numbers_as_first_words_are_not_word_indices():
    path = write_file("a.conll", "1 CD O\n2 CD O\ngo VB O\n")
    assert read_values(path, "form") == [["1", "2", "go"]]
