"""Classify and normalize the characters of a token. Every predicate is false for the empty string."""

import unicodedata
from collections.abc import Container
from functools import lru_cache

PUNCTUATION_TAGS = frozenset({"``", "''", ":", ",", ".", "PU", "PUNCT"})

_HALF_WIDTH_TABLE = {0x3000: " "} | {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}


def is_punctuation(text: str, tag: str | None = None, *, tags: Container[str] = PUNCTUATION_TAGS) -> bool:
    """Return whether every character of ``text`` is in one of Unicode's ``P`` categories.

    If a part-of-speech ``tag`` is provided, return whether it is in ``tags`` instead.
    The two tests can disagree: Unicode classifies the Penn Treebank's backtick quotes as symbols, and its
    bracket tags are not among the default ``tags``.

    >>> is_punctuation("..."), is_punctuation("$"), is_punctuation("x", "PUNCT")
    (True, False, True)
    """
    if tag is not None:
        return bool(text) and tag in tags
    return bool(text) and all(unicodedata.category(char)[0] == "P" for char in text)


def is_full_width(text: str, *, ambiguous: bool = False) -> bool:
    """Return whether every character of ``text`` is East Asian Wide or Fullwidth.

    ``ambiguous=True`` also accepts East Asian Ambiguous characters, such as é and α.

    >>> is_full_width("中Ａ"), is_full_width("é")
    (True, False)
    """
    widths = {"W", "F", "A"} if ambiguous else {"W", "F"}
    return bool(text) and widths.issuperset(map(unicodedata.east_asian_width, text))


def is_latin(text: str) -> bool:
    """Return whether ``text`` consists of Latin letters, each optionally followed by combining accents.

    >>> is_latin("café"), is_latin("a1")
    (True, False)
    """
    if text.isascii():
        return text.isalpha()
    return _is_latin_letter(text[0]) and all(_is_latin_letter(char) or _is_accent(char) for char in text)


def is_digits(text: str) -> bool:
    """Return whether every character of ``text`` is a decimal digit, in any script.

    >>> is_digits("１٣"), is_digits("²"), is_digits("1.5")
    (True, False, False)
    """
    return text.isdecimal()


def to_half_width(text: str) -> str:
    """Convert only the full-width ASCII forms and the ideographic space in ``text`` to half width.

    >>> to_half_width("Ａ１，x²。")
    'A1,x²。'
    """
    return text.translate(_HALF_WIDTH_TABLE)


def to_nfkc(text: str) -> str:
    """Return ``text`` in NFKC, which narrows full-width ASCII, expands ligatures and widens kana.

    >>> to_nfkc("Ａx²ﬁｶ")
    'Ax2fiカ'
    """
    return unicodedata.normalize("NFKC", text)


@lru_cache(maxsize=4096)
def _is_latin_letter(char: str) -> bool:
    # Some letters, such as ª, have the script in their Unicode name only after decomposition.
    return char.isalpha() and "LATIN" in unicodedata.name(unicodedata.normalize("NFKD", char)[0], "").split()


def _is_accent(char: str) -> bool:
    return unicodedata.category(char) == "Mn" and unicodedata.name(char, "").startswith("COMBINING")
