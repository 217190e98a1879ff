"""Generate probes: short texts on which a faulty implementation of a tokenizer gives other ids."""

import random
import string
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any, Final

from lit_seq.fields.tokenization.pretrained import import_hf_module

_FRAGMENTS: Final = [
    *"      \n\n\t\r\u00a0\u3000\u200d\u0301\u0323\ufe0f,.!/'-_#▁aZ1éΣ中😀ｶﾞ\u1100\u1161\u11a8",
    *["the", "It", "HTTP", "'s", "'T", "'re", "'VE", "'m", "'ll", "'d", "2024", "\r\n", "##"],
]
_RANDOM_TEXT_COUNT: Final = 400
_VOCABULARY_SAMPLE_SIZE: Final = 300
# Hangul composes by one rule, which the fragments cover, and the higher planes have no compositions.
_COMPOSED_RANGES: Final = (range(0xAC00), range(0xD7A4, 0x20000))


def create_character_probes(characters: Sequence[str], *, normalizes: bool) -> list[str]:
    """Return a text for each of ``characters`` that has it at both ends and next to each character class.

    With ``normalizes``, the text also shows how it is reordered, composed and joined into a grapheme cluster.
    """
    if not normalizes:
        return [f"{each}A 1{each}a{each}. '{each}a {each}" for each in characters]
    compositions = _list_compositions()
    return [
        f"{each}A 1{each}a{each}. '{each}a ²{each}² \u0345{each}\u0334 {compositions.get(each, '')}{each}"
        for each in characters
    ]


def create_token_probes(tokens: Sequence[str]) -> list[tuple[str, str]]:
    """Return pairs of one of the added ``tokens`` and a text that contains it."""
    suffixes = defaultdict(list)
    for token in tokens:
        for length in range(1, len(token)):
            suffixes[token[:length]].append(token[length:])
    probes = []
    for token in tokens:
        texts = [token, f"a{token}{token}b \n {token}  a {token} {token.swapcase()}"]
        # Another token may start inside this one.
        overlaps = {suffix for start in range(len(token)) for suffix in suffixes.get(token[start:], ())}
        probes += [(token, text) for text in (*texts, *(token + suffix for suffix in sorted(overlaps)))]
    return probes


def create_general_probes(backend: Any) -> list[str]:
    """Return runs of one character, random sequences of fragments, and a sample of ``backend``'s tokens."""
    rng = random.Random(0)
    texts = ["", *("".join(rng.choices(_FRAGMENTS, k=rng.randint(1, 8))) for _ in range(_RANDOM_TEXT_COUNT))]
    texts += [" ".join(each * length for length in (2, 4, 7, 10)) for each in f"a0{string.punctuation}"]
    texts += [f"a{each * length}" for each in " \na0" for length in (99, 100, 101, 300)]
    ids = rng.choices(range(backend.get_vocab_size(with_added_tokens=False)), k=_VOCABULARY_SAMPLE_SIZE)
    return texts + [backend.decode([index]) for index in ids]


def create_boundary_tokenizer(backend: Any) -> Any:
    """Return the byte-level ``backend`` with a vocabulary whose ids show the word boundaries in a probe.

    Its own vocabulary hides a misplaced boundary unless one of its merges spans that position.
    """
    tokenizers = import_hf_module("tokenizers")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [(anchor, byte) for anchor in "aA1.'Ġ" for byte in alphabet]
    merges = list(dict.fromkeys(merges + [(byte, anchor) for anchor, byte in merges]))
    vocab = {token: index for index, token in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    tokenizer.normalizer, tokenizer.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    tokenizer.decoder = backend.decoder
    return tokenizer


@cache
def _list_compositions() -> dict[str, str]:
    """Return, by first character, the sequences that Unicode composes, each followed by a space."""
    compositions: dict[str, str] = defaultdict(str)
    for decomposition in map(unicodedata.decomposition, map(chr, chain(*_COMPOSED_RANGES))):
        if " " in decomposition and not decomposition.startswith("<"):
            sequence = "".join(chr(int(digits, 16)) for digits in decomposition.split())
            compositions[sequence[0]] += f"{sequence} "
    return dict(compositions)
