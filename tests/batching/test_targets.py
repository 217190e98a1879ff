"""The positions that count towards the loss, and their number in ``meta["targets"]``."""

import pytest
from support import create_datamodule, create_tagged_lines, load_steps, write_corpus

from lit_seq import Buckets, Label, Mixture, SequenceDataModule, Tags, Text, Windows
from lit_seq.augment import MaskTokens, MaskWords


def count_labels(data, batch):
    return int((data.on_after_batch_transfer(batch, 0)["text"]["labels"] != -100).sum())


def test_padding_rows_have_no_tags_or_labels():
    records = [{"text": "a b", "tags": "X Y", "label": "p"}]
    fields = {"text": Text(), "tags": Tags(), "label": Label()}
    data = SequenceDataModule(records, fields=fields, batching=Buckets(4, num_buckets=1, static_shapes=True))
    (batch,) = data.train_dataloader()
    assert (batch["index"].tolist(), batch["label"].tolist()) == ([0, -1], [0, -100])
    assert (batch["tags"].tolist(), batch["meta"]["targets"]) == ([[0, 1], [-100, -100]], 2)


def test_strided_evaluation_scores_each_tag_once():
    records = [{"text": line, "tags": line} for line in create_tagged_lines([9])]
    fields = {"text": Text(), "tags": Tags()}
    (batch,) = SequenceDataModule(records, records, fields=fields, batching=Windows(4, stride=1)).loader(
        "val"
    )
    assert batch["tags"][batch["tags"] != -100].tolist() == list(range(9))
    assert batch["meta"]["targets"] == 9


def test_dummy_batch_has_zero_weight_when_targets_are_replayed():
    (step,) = load_steps(create_datamodule([5], augment=[MaskWords()]), ranks=2)
    assert [float(batch["loss_weight"]) for batch in step] == [2, 0]


@pytest.mark.parametrize("chunk_size", [64, 2**20])
def test_unknown_tokens_are_not_targets_in_any_corpus(chunk_size, monkeypatch):
    monkeypatch.setattr("lit_seq.loading.prefix_counts._TOKENS_PER_CHUNK", chunk_size)
    corpora = {
        name: write_corpus(
            f"{line} a a {line}x" for line in create_tagged_lines([1 + n % period for n in range(40)], name)
        )
        for name, period in (("a", 3), ("b", 5))
    }
    data = SequenceDataModule(
        Mixture(corpora), fields={"text": Text(min_count=2)}, batching=Buckets(40), augment=[MaskTokens(1.0)]
    )
    for batch in data.train_dataloader():
        assert batch["meta"]["targets"] == count_labels(data, batch) < batch["meta"]["tokens"]
