"""Tokenizers and texts for comparing lit_seq's ids with those of ``tokenizers``."""

import random

import pytest
from building import read_rows

from lit_seq.build import Builder, encode_in_memory
from lit_seq.fields import Text
from lit_seq.sources import Records

tokenizers = pytest.importorskip("tokenizers")

GPT2, BERT, T5 = "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"
ROBERTA, SMOL = "FacebookAI/roberta-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
FRAGMENTS = [
    *"     \n\t\r\u00a0\u3000\u2028\u0085\u200b\u0600\u0301\ufe0f\x00\x1f¨Σİ中文䷀の😀▁,.;:!?\"'-#1",
    *["the", "It", "'s", "'ll", "a", "b", "2024", "é", "<mask>", "[SEP]", "</s>", "<|endoftext|>", "x" * 101],
]


def generate_edge_cases(count, seed=0):
    rng = random.Random(seed)
    texts = ("".join(rng.choices(FRAGMENTS, k=rng.randint(1, 14))) for _ in range(count))
    return [text for text in texts if text.strip()]


def assert_matches_tokenizer(tokenizer, texts, *, word_ids=True):
    """Assert that every id, and optionally every word id, equals the tokenizer's. Return the encoder."""
    encoders, _ = Builder({"text": Text(tokenizer=tokenizer, word_ids=word_ids)}).fit([])
    store = encode_in_memory(Records(texts), encoders)
    expected = getattr(tokenizer, "backend_tokenizer", tokenizer).encode_batch(texts)
    for text, ids, encoding in zip(texts, read_rows(store), expected, strict=True):
        assert ids == encoding.ids, ascii(text)
    if word_ids:
        for text, actual, encoding in zip(texts, read_rows(store, layer="word_ids"), expected, strict=True):
            assert actual == [-1 if word is None else word for word in encoding.word_ids], ascii(text)
    return encoders["text"]


def train_tokenizer(normalizer, pre_tokenizer, added=()):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, special_tokens=["<unk>"], show_progress=False)
    tokenizer.train_from_iterator(generate_edge_cases(1500, seed=1), trainer)
    tokenizer.add_tokens(list(added))
    return tokenizer
