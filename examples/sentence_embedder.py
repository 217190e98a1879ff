"""Train a sentence embedder with in-batch and hard negatives, on one device or several.

python examples/sentence_embedder.py train.csv test.csv --devices 2
"""

import argparse
import csv
import random
from collections import defaultdict
from difflib import get_close_matches
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F

from lit_seq import Buckets, Label, SequenceDataModule, Text, TextList

NEGATIVE_COUNT = 3
SCALE = 10


class Embedder(L.LightningModule):
    def __init__(self, vocab_size, hidden_size=128):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, hidden_size)
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, input_ids, attention_mask):
        return F.normalize((self.embedding(input_ids) * attention_mask[..., None]).sum(-2), dim=-1)

    def training_step(self, batch):
        queries = self(**batch["text"])
        positives = self.all_gather(self(**batch["positive"]), sync_grads=True).flatten(end_dim=-2)
        is_padding = self.all_gather(batch["index"]).flatten() < 0
        in_batch = (queries @ positives.T).masked_fill(is_padding, -1e4)
        hard = (self(**batch["negatives"]) @ queries[..., None]).squeeze(-1)
        hard = hard.masked_fill(~batch["negatives"]["attention_mask"].any(-1), -1e4)
        targets = torch.arange(len(queries), device=self.device) + self.global_rank * len(queries)
        losses = F.cross_entropy(SCALE * torch.cat([in_batch, hard], 1), targets, reduction="none")
        is_real = batch["index"] >= 0
        return (losses * is_real).sum() / is_real.sum().clamp(min=1) * batch["loss_weight"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def read_triplets(path):
    """Pair each text with another of its category, and with texts of categories that have similar names."""
    texts, generator = defaultdict(list), random.Random(0)
    with Path(path).open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            texts[row["category"]].append(row["text"])
    records = []
    for category, members in texts.items():
        similar = get_close_matches(category, texts.keys() - {category}, NEGATIVE_COUNT, cutoff=0)
        generator.shuffle(members)
        for text, positive in zip(members, members[1:] + members[:1], strict=True):
            negatives = [generator.choice(texts[other]) for other in similar]
            records.append({"text": text, "positive": positive, "negatives": negatives, "category": category})
    return records


@torch.no_grad()
def compute_accuracy(model, data):
    """Return the fraction of test texts whose nearest training text has their category."""
    embeddings, categories = {}, {}
    for split in ("train", "test"):
        batches = list(data.loader(split, rank=0, ranks=1))
        is_real = torch.cat([batch["index"] for batch in batches]) >= 0
        embeddings[split] = torch.cat([model(**batch["text"]) for batch in batches])[is_real]
        categories[split] = torch.cat([batch["category"] for batch in batches])[is_real]
    nearest = (embeddings["test"] @ embeddings["train"].T).argmax(-1)
    return (categories["train"][nearest] == categories["test"]).float().mean().item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", help="CSV with the columns text and category")
    parser.add_argument("test", help="CSV with the same columns")
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--unique-by", nargs="*", default=["category"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    L.seed_everything(args.seed)
    data = SequenceDataModule(
        train=read_triplets(args.train),
        test=read_triplets(args.test),
        fields={
            "text": Text(tokenizer="bpe", max_size=2000, lowercase=True),
            "positive": Text(vocab="text", lowercase=True),
            "negatives": TextList(vocab="text", lowercase=True, max_texts=NEGATIVE_COUNT),
            "category": Label(),
        },
        batching=Buckets(
            None, 32, unique_by=args.unique_by, equal_rows=True, batches_per_gather=args.devices
        ),
    )
    model = Embedder(len(data.vocab("text")))
    accuracies = {"untrained": compute_accuracy(model, data)}
    trainer = L.Trainer(
        max_epochs=args.epochs,
        accelerator=args.accelerator,
        devices=args.devices,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, data)
    accuracies["trained"] = compute_accuracy(model.cpu(), data)
    trainer.print(f"nearest-neighbor accuracy: {accuracies['untrained']:.3f} -> {accuracies['trained']:.3f}")
    return accuracies


if __name__ == "__main__":
    main()
