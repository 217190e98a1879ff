"""Word ids are stored only when something reads them."""

import pytest
from subword_cases import tokenizers

from lit_seq import SequenceDataModule, Text
from lit_seq.augment import MaskTokens, MaskWords, OneOf


def create_datamodule(*, word_ids=False, **options):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, "a": 1, "b": 2, "##b": 3}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["[UNK]", "[MASK]", "[PAD]"])
    fields = {"text": Text(tokenizer=tokenizer, word_ids=word_ids)}
    data = SequenceDataModule(["ab a", "b ab"], fields=fields, seed=0, **options)
    data.setup("fit")
    return data


def load_word_ids(data):
    (batch,) = data.train_dataloader()
    return sorted(batch["meta"]["word_ids"]["text"].tolist()) if "word_ids" in batch["meta"] else None


@pytest.mark.parametrize(
    "options",
    [
        {"word_ids": True},
        {"augment": [MaskWords()]},
        {"augment": {"mask": OneOf([MaskTokens(), MaskWords()])}},
    ],
)
def test_request_adds_word_ids_although_the_corpus_is_cached_without(options):
    assert load_word_ids(create_datamodule(augment=[MaskTokens()])) is None
    assert load_word_ids(create_datamodule(**options)) == [[0, 0, 1], [0, 1, 1]]
    assert load_word_ids(create_datamodule()) is None


def test_request_is_not_a_change_on_resume():
    data = create_datamodule(word_ids=True)
    data.load_state_dict(create_datamodule().state_dict())
    assert load_word_ids(data) == [[0, 0, 1], [0, 1, 1]]
