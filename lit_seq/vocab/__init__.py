"""Vocabularies: special tokens, counting, lookup, and readers for other tools' files."""

from lit_seq.vocab.builder import VocabularyBuilder, build_vocabulary
from lit_seq.vocab.embeddings import read_embeddings
from lit_seq.vocab.files import read_tokens, read_vocabulary
from lit_seq.vocab.special import (
    BOS,
    BYTE_END,
    BYTE_SPACE,
    BYTE_START,
    EOS,
    LIST_END,
    LIST_START,
    MASK,
    PAD,
    UNK,
    Special,
    special_tokens,
)
from lit_seq.vocab.unknown_tokens import UnknownStats, unknown_stats
from lit_seq.vocab.vocabulary import Vocabulary

__all__ = [
    "BOS",
    "BYTE_END",
    "BYTE_SPACE",
    "BYTE_START",
    "EOS",
    "LIST_END",
    "LIST_START",
    "MASK",
    "PAD",
    "UNK",
    "Special",
    "UnknownStats",
    "Vocabulary",
    "VocabularyBuilder",
    "build_vocabulary",
    "read_embeddings",
    "read_tokens",
    "read_vocabulary",
    "special_tokens",
    "unknown_stats",
]
