import itertools

import pytest
from omegaconf import OmegaConf
from sources.sample_files import read_rows, read_values, write_file

from lit_seq.sources import PlainText, Tsv, as_source


def test_parallel_files_align_by_line():
    de = write_file("a.de", "\ufeffeins\u2028zwei\x85drei\rvier\r\n\r\nsehr " + "lang " * 9)
    en = write_file("a.en", "one\ntwo\nlong\n\n \n")
    assert read_rows({"de": de, "en": en}, "en", "de") == [
        ("a.de + a.en", 1, "one", "eins\u2028zwei\x85drei\rvier"),
        ("a.de + a.en", 2, "two", ""),
        ("a.de + a.en", 3, "long", "sehr " + "lang " * 9),
    ]


def test_parallel_shards_from_omegaconf_align():
    for name in "1.de", "2.de", "1.en", "2.en":
        write_file(name, f"{name}\n" + "\n" * (name == "1.de"))
    spec = OmegaConf.create({"de": "*.de", "en": ["1.en", "2.en"]})
    assert read_rows(spec, "de", "en") == [
        ("1.de + 1.en", 1, "1.de", "1.en"),
        ("2.de + 2.en", 1, "2.de", "2.en"),
    ]


def test_columns_with_different_shard_counts_align():
    spec = {
        "de": [write_file("1.de", "a\n"), write_file("2.de", "b\n")],
        "en": write_file("all.en", "A\nB\n"),
    }
    assert read_rows(spec, "de", "en") == [("1.de", 1, "a", "A"), ("2.de", 1, "b", "B")]


def test_unequal_line_counts_raise_with_counts():
    spec = {"de": write_file("a.de", "a\n\nb\n"), "en": write_file("a.en", "A\nB\n")}
    with pytest.raises(ValueError, match=r"a.de has 3 and a.en has 2\. .*blank lines.*a.de, line 2"):
        read_values(spec, "de", "en")


def test_misaligned_shards_with_equal_totals_raise():
    for name, content in {"1.de": "a\nb\n", "2.de": "c\n", "1.en": "A\n", "2.en": "B\nC\n"}.items():
        write_file(name, content)
    with pytest.raises(ValueError, match=r"1.de has 2 and 1.en has 1"):
        read_values({"de": "*.de", "en": "*.en"}, "de", "en")


def test_missing_column_error_lists_parallel_columns():
    source = as_source({"de": write_file("a.de", "a"), "en": write_file("a.en", "A")})
    assert source.has_column("de")
    assert not source.has_column("fr")
    with pytest.raises(ValueError, match=r"no column 'text', only \['de', 'en'\]"):
        read_values(source)


def test_list_of_mixed_formats_and_sources_is_concatenated():
    spec = [
        write_file("a.txt", "a"),
        write_file("b.csv", "n,text\n1,b"),
        Tsv(write_file("c.txt", "1\tc"), ["n", "text"]),
        PlainText(write_file("d.csv", "d,e")),
    ]
    assert read_rows(spec) == [("a.txt", 1, "a"), ("b.csv", 2, "b"), ("c.txt", 1, "c"), ("d.csv", 1, "d,e")]
    assert read_values(spec[:2]) == ["a", "b"]


def test_settings_depend_on_assignment_of_files_to_columns():
    a, b, c = (write_file(name, "x") for name in "abc")
    assert (
        as_source({"de": [a, b], "en": c}).get_settings() != as_source({"de": a, "en": [b, c]}).get_settings()
    )


@pytest.mark.parametrize("template", ["{name}.{side}", "{side}/{name}.{side}.txt"])
def test_parallel_globs_pair_files_by_name(template):
    names, sides = ["news", "news.dev", "web"], ["de", "en"]
    for name, side in itertools.product(names, sides):
        write_file(template.format(name=name, side=side), name)
    spec = {side: template.format(name="*", side=side) for side in sides}
    assert sorted(read_values(spec, *sides)) == [(name, name) for name in names]
    contents = [path.read_text() for path in as_source(spec).get_files()]  # part of the cache key
    assert contents[:3] == contents[3:]


def test_parallel_lists_keep_their_order():
    for name in "a.de", "b.de", "a.en", "b.en":
        write_file(name, name)
    spec = {"de": ["a.de", "b.de"], "en": ["b.en", "a.en"]}
    assert read_values(spec, "de", "en") == [("a.de", "b.en"), ("b.de", "a.en")]


def test_parallel_globs_with_shifted_names_raise():
    for name in "a.de", "b.de", "b.en", "c.en":
        write_file(name, "x")
    with pytest.raises(ValueError, match=r"b.de would be paired with c.en instead of b.en"):
        read_values({"de": "*.de", "en": "*.en"}, "de", "en")
