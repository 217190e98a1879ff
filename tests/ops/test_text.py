import pytest

from lit_seq.ops import is_digits, is_full_width, is_latin, is_punctuation, to_half_width, to_nfkc


@pytest.mark.parametrize(
    ("predicate", "accepted", "rejected"),
    [
        (is_punctuation, ["...", "，", "("], ["a.", "$", "+", "``"]),
        (is_full_width, ["中文", "Ａ"], ["A", "é", "α", "я", "中a"]),
        (is_latin, ["café", "cafe\u0301", "Ａ", "ß", "ª"], ["a1", "a b", "✝", "\u0301", "™", "é\u0e31", "я"]),
        (is_digits, ["123", "１２", "٣"], ["1.5", "-1", "三", "①", "⒈", "²"]),
    ],
)
def test_predicate_accepts_only_its_character_class(predicate, accepted, rejected):
    assert list(filter(predicate, [*accepted, *rejected, "", "\n", "\t", "é\n", "\ue000"])) == accepted


def test_is_punctuation_uses_tag_if_provided():
    assert is_punctuation("x", "PUNCT")
    assert is_punctuation("``", "``")
    assert not is_punctuation("(", "-LRB-")
    assert is_punctuation("(", "-LRB-", tags={"-LRB-"})
    assert not is_punctuation("", "PUNCT")


def test_is_full_width_accepts_ambiguous_width_if_enabled():
    assert is_full_width("éαя", ambiguous=True)


def test_to_half_width_converts_only_ascii_forms_unlike_nfkc():
    assert to_half_width("！Ａ１，\u3000～。x²ﬁ…ｶ") == "!A1, ~。x²ﬁ…ｶ"
    assert to_nfkc("x²ﬁ…ｶ") == "x2fi...カ"
