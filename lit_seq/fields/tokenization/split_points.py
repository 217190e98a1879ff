"""Find where a tokenizer's input can be split without changing any id.

A tokenizer extracts its added tokens, normalizes the text between them, splits that into words, and passes
each word to its model separately. So a split point is safe if no added token spans it, if the normalizer
processes both sides independently, and if the pre-tokenizer splits there in any context. Only pipelines whose
every step is known to have these properties are split.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

UNSAFE_END_PATTERN: Final = r"[\pZ\pC\x{0D4E}]$"
"""Characters that may combine with a following space: other spaces, and prefixes of a grapheme cluster."""

_PUNCTUATION: Final = b',.;:!?"'
_SPACE_PRESERVING_NORMALIZERS: Final = {"NFC", "NFD", "Lowercase"}
_CONTEXT_FREE_NORMALIZERS: Final = {"NFKC", "NFKD", "StripAccents", "BertNormalizer", "Precompiled"}
# The patterns of Llama 3 and Qwen: no match extends from a visible character into a space.
_SAFE_SPLIT_PATTERNS: Final = {
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in ("{1,3}", "")
}


@dataclass(frozen=True)
class SplitRules:
    """Rules that split before each space that follows a visible character.

    Attributes:
        punctuation: Also split between an ASCII letter and punctuation, for far fewer distinct substrings.
        ideographs: Also split before each common Chinese character, which BERT surrounds with spaces.
    """

    punctuation: bool
    ideographs: bool = False

    def find_starts(self, data: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """Return a mask [bytes + 1] that is true for each byte of ``data`` that starts a substring."""
        is_start = np.zeros(len(data) + 1, bool)
        before, after = data[:-1], data[1:]
        is_start[1:-1] = (after == 32) & (before > 32)
        if self.punctuation:
            is_punctuation = np.zeros(len(after), bool)
            for byte in _PUNCTUATION:
                is_punctuation |= after == byte
            is_start[1:-1] |= is_punctuation & ((before | 32) - np.uint8(ord("a")) < 26)
        if self.ideographs:  # U+4E00 to U+9FFF
            is_start[:-2] |= (before - np.uint8(0xE5) < 5) | ((before == 0xE4) & (after >= 0xB8))
        return is_start


def infer_split_rules(tokenizer: Any) -> SplitRules | None:
    """Return the rules that are safe for a ``tokenizers.Tokenizer``, or None if none are known to be."""
    normalizers = _list_steps(tokenizer.normalizer, "normalizers")
    normalizer_types = {step["type"] for step in normalizers}
    first, *later = _list_steps(tokenizer.pre_tokenizer, "pretokenizers") or [{"type": None}]
    if first["type"] == "Digits" and later:  # it splits around digits in any context
        first, *later = later
    if any(step.get("prepend_scheme") == "first" for step in (first, *later)):
        return None
    allowed = _SPACE_PRESERVING_NORMALIZERS
    match first:
        case {"type": "Whitespace" | "WhitespaceSplit" | "BertPreTokenizer" as step_type}:
            allowed, punctuation = allowed | _CONTEXT_FREE_NORMALIZERS, step_type != "WhitespaceSplit"
        case {"type": "Metaspace", "split": True}:
            punctuation = False
        case {"type": "ByteLevel", "use_regex": True}:
            punctuation = not first["add_prefix_space"]
        case {"type": "Split", "behavior": "Isolated"} if (
            first["pattern"].get("Regex") in _SAFE_SPLIT_PATTERNS
        ):
            punctuation = True
        case _:
            return None
    added_tokens = tokenizer.get_added_tokens_decoder().values()
    # A single-word token that starts with a space depends on the character before that space.
    spans_space = any(
        token.rstrip or re.search(r"^\s|\S\s" if token.single_word else r"\S\s", token.content)
        for token in added_tokens
    )
    if spans_space or not normalizer_types <= allowed:
        return None
    if any(token.single_word for token in added_tokens):  # such a token depends on adjacent characters
        return SplitRules(punctuation=False)
    added_text = "".join(token.content for token in added_tokens)
    punctuation &= "Precompiled" not in normalizer_types and set(added_text.encode()).isdisjoint(_PUNCTUATION)
    isolates_ideographs = len(normalizers) == 1 and normalizers[0].get("handle_chinese_chars", False)
    return SplitRules(punctuation, isolates_ideographs and not re.search("[\u4e00-\u9fff]", added_text))


def is_byte_level(tokenizer: Any) -> bool:
    """Return whether the model of a ``tokenizers.Tokenizer`` receives bytes instead of characters."""
    return tokenizer.pre_tokenizer is not None and b'"ByteLevel"' in tokenizer.pre_tokenizer.__getstate__()


def _list_steps(component: Any, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    return list(state.get(key, [state]))
