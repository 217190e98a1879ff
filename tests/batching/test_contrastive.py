from collections import Counter

import lightning as L
import pytest
import torch
from support import create_datamodule, create_tagged_lines, load_steps, to_comparable, write_corpus

from lit_seq import Buckets, Label, Mixture, SequenceDataModule, Text, TextList
from lit_seq.augment import MaskTokens


def load_epoch(data, split="train", epoch=0, ranks=1):
    return [batch for step in load_steps(data, split, epoch, ranks) for batch in step]


def count_examples(batches):
    pairs = (zip(batch["meta"]["source"].tolist(), batch["index"].tolist(), strict=True) for batch in batches)
    return Counter(pair for batch_pairs in pairs for pair in batch_pairs if pair[1] >= 0)


@pytest.mark.parametrize("settings", [{}, {"by_length": False}, {"num_buckets": 2}, {"equal_rows": True}])
def test_by_source_yields_each_quota_in_batches_of_one_corpus(settings):
    corpora = {
        name: write_corpus(create_tagged_lines([1 + n % 7 for n in range(size)]))
        for name, size in [("a", 60), ("b", 20), ("c", 30)]
    }
    data = SequenceDataModule(Mixture(corpora, [1, 1, 1]), batching=Buckets(40, by_source=True, **settings))
    for epoch in range(2):
        batches = load_epoch(data, epoch=epoch, ranks=2)
        sources = [batch["meta"]["source"].unique().item() for batch in batches]
        assert sources != sorted(sources)
        assert max(batch["text"]["input_ids"].numel() for batch in batches) <= 40
        assert count_examples(batches) == {
            (source, index): 60 // size for source, size in enumerate([60, 20, 30]) for index in range(size)
        }


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("ranks", [2, 3, 32])
@pytest.mark.parametrize(("max_tokens", "max_rows", "expected"), [(None, 8, 8), (50, None, 5), (50, 3, 3)])
def test_equal_rows_gives_all_ranks_one_row_count(split, ranks, max_tokens, max_rows, expected):
    data = create_datamodule([1 + n % 10 for n in range(29)], Buckets(max_tokens, max_rows, equal_rows=True))
    batches = load_epoch(data, split, ranks=ranks)
    assert {len(batch["text"]["input_ids"]) for batch in batches} == {expected}
    assert count_examples(batches) == {(0, index): 1 for index in range(29)}


def test_equal_rows_is_limited_by_longest_example_of_any_corpus():
    mixture = Mixture(
        {
            "short": write_corpus(create_tagged_lines([2] * 30)),
            "long": write_corpus(create_tagged_lines([10] * 9)),
        }
    )
    data = SequenceDataModule(mixture, batching=Buckets(40, by_source=True, equal_rows=True))
    assert {len(batch["index"]) for batch in data.train_dataloader()} == {4}


class Recorder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.batches.append(to_comparable(batch))
        return self.weight * batch["loss_weight"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit_steps(batching, step_count, checkpoint=None):
    """Train on a mixture with hard negatives, and return the batches."""
    records = [{"text": f"a{n}", "negatives": [f"b{n} c", "d"][: n % 3], "label": n % 5} for n in range(23)]
    fields = {"text": Text(), "negatives": TextList(vocab="text", max_texts=2), "label": Label()}
    mixture = Mixture({"large": records, "small": records[:9]}, temperature=3)
    data = SequenceDataModule(mixture, fields=fields, batching=batching, augment=[MaskTokens(0.5)])
    model = Recorder()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_steps=step_count, accumulate_grad_batches=2, accelerator="cpu", **options)
    trainer.fit(model, data, ckpt_path=checkpoint)
    trainer.save_checkpoint("last.ckpt")
    return model.batches


@pytest.mark.parametrize("unique_by", [pytest.param([], marks=pytest.mark.slow), ["label", "text"]])
def test_resume_yields_batches_of_uninterrupted_run(unique_by):
    batching = Buckets(max_rows=4, by_source=True, equal_rows=True, unique_by=unique_by)
    expected = fit_steps(batching, 16)
    assert fit_steps(batching, 8) + fit_steps(batching, 16, "last.ckpt") == expected
