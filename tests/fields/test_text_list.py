import json
import logging
from pathlib import Path

import lightning as L
import pytest
import torch
from support import load_steps, to_comparable
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from lit_seq import Buckets, Encoder, Mixture, SequenceDataModule, Text, TextList
from lit_seq.augment import MaskTokens

RECORDS = [
    {
        "query": f"q{row}",
        "negatives": [
            " ".join(f"w{row + i}" for i in range(1 + (row + text) % 4)) for text in range(row % 5)
        ],
    }
    for row in range(30)
]


def create_data(records=RECORDS, batching=None, tokenizer=None, augment=(), **settings):
    fields = {
        "query": Text(tokenizer=tokenizer),
        "negatives": TextList(vocab="query", max_texts=3, **settings),
    }
    return SequenceDataModule(records, val=RECORDS, fields=fields, batching=batching, augment=augment)


def read_lists(batches):
    """Return the ids of each text of each real example, by index."""
    return {
        index: [ids[mask].tolist() for ids, mask in zip(rows, masks, strict=True)]
        for batch in batches
        for index, rows, masks in zip(batch["index"].tolist(), *batch["negatives"].values(), strict=True)
        if index >= 0
    }


def pad_list(items):
    return [*items, [], [], []][:3]


@pytest.mark.parametrize(
    "tokenizer", [None, "bytes", *(pytest.param(name, marks=pytest.mark.slow) for name in ("chars", "bpe"))]
)
@pytest.mark.parametrize(
    "batching", [Buckets(120), Buckets(200, num_buckets=2, pad_to_multiple_of=8, equal_rows=True)]
)
def test_each_text_decodes_to_its_list_item_within_max_tokens(tokenizer, batching):
    data = create_data(batching=batching, tokenizer=tokenizer, eos=True)
    batches = [batch for step in load_steps(data, "val", ranks=40) for batch in step]
    assert max(batch["negatives"]["input_ids"].numel() for batch in batches) <= batching.max_tokens
    actual = {
        index: [data.decode(ids, "negatives").strip() if ids else [] for ids in texts]
        for index, texts in read_lists(batches).items()
    }
    assert actual == {index: pad_list(record["negatives"]) for index, record in enumerate(RECORDS)}


def test_truncated_texts_equal_pretrained_tokenizer_output():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"w{n}" for n in range(20))]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "[UNK]"))
    tokenizer.add_special_tokens(tokens[:4])
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    data = create_data(tokenizer=tokenizer, max_length=5, overflow="truncate")
    actual = read_lists(data.val_dataloader())
    tokenizer.enable_truncation(5)
    expected = [pad_list([tokenizer.encode(text).ids for text in record["negatives"]]) for record in RECORDS]
    assert actual == dict(enumerate(expected))


def test_changed_max_length_rebuilds_cached_store():
    Path("train.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in RECORDS))
    for max_length in (2, 3):
        (batch,) = create_data("train.jsonl", max_length=max_length, overflow="truncate").train_dataloader()
        assert batch["negatives"]["input_ids"].shape == (30, 3, max_length)


def test_truncated_lists_are_logged(caplog):
    with caplog.at_level(logging.WARNING, "lit_seq"):
        create_data().train_dataloader()
    assert "truncated_lists = 6" in caplog.text


def test_corpus_of_empty_lists_mixes_with_corpus_of_strings():
    corpora = {"empty": [{"query": "a", "negatives": []}], "strings": [{"query": "b", "negatives": "c d"}]}
    (batch,) = create_data(Mixture(corpora)).train_dataloader()
    lengths = batch["negatives"]["attention_mask"].sum(-1)[batch["meta"]["source"].argsort()]
    assert lengths.tolist() == [[0, 0, 0], [2, 0, 0]]


def test_transforms_leave_list_unchanged():
    batches = list(create_data(augment=[MaskTokens(0.9)]).iterate_batches("train"))
    assert "labels" in batches[0]["query"]
    assert read_lists(batches) == read_lists(create_data().train_dataloader())


def test_encoder_from_checkpoint_equals_loader():
    class Model(L.LightningModule):
        def validation_step(self, batch):
            return None

    data = create_data(batching=Buckets(by_length=False))
    trainer = L.Trainer(logger=False, enable_progress_bar=False, accelerator="cpu")
    trainer.validate(Model(), data, verbose=False)
    trainer.save_checkpoint("last.ckpt")
    (expected,) = data.loader("val")
    actual = Encoder.from_checkpoint("last.ckpt")(RECORDS)["negatives"]
    assert actual["attention_mask"].dtype == torch.bool
    assert to_comparable(actual) == to_comparable(expected["negatives"])


@pytest.mark.parametrize(
    ("negatives", "message"),
    [
        (["a", "a b c d e"], "line 2: in the field 'negatives', a text must have at most 4 tokens, got 5"),
        (["a", None], "record 2: 'negatives' has a missing value"),
    ],
)
def test_invalid_list_raises_with_line(negatives, message):
    records = [{"query": "a", "negatives": ["a"]}, {"query": "b", "negatives": negatives}]
    with pytest.raises(ValueError, match=message):
        create_data(records, max_length=4).train_dataloader()


@pytest.mark.parametrize(
    "settings",
    [{"max_texts": 0}, {"overflow": "split"}, {"pad_left": True}, {"answer": "other"}, {"template": "{a}"}],
)
def test_unsupported_setting_raises(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        TextList(**{"max_texts": 2} | settings)


@pytest.mark.parametrize("tokenizer", [None, "chars", "bpe"])
def test_text_rejects_lists_of_sentences_unless_they_are_declared_words(tokenizer):
    def load_text(items, **settings):
        Path("train.jsonl").write_text(json.dumps({"text": items}))
        data = SequenceDataModule("train.jsonl", fields={"text": Text(tokenizer=tokenizer, **settings)})
        return next(iter(data.train_dataloader()))["meta"]["examples"]

    assert load_text(["top up", "a new card"], is_split_into_words=True) == 1
    with pytest.raises(ValueError, match=r"most items contain spaces. For separate texts, use TextList"):
        load_text(["top up", "a new card"])  # from the cache
    assert load_text(["in", "New York"]) == 1
