"""Classify short texts from a CSV file, on one device or two, and serve from the checkpoint alone.

python examples/intent_classifier.py train train.csv test.csv --devices 2
python examples/intent_classifier.py serve runs/intents/best.ckpt "Where is my new card?"
"""

import argparse

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F

from lit_seq import Buckets, Encoder, Label, SequenceDataModule, Text

BATCHES_PER_STEP = 2


class Classifier(L.LightningModule):
    def __init__(self, vocab_size, num_classes, hidden_size=128):
        super().__init__()
        self.save_hyperparameters()
        self.embedding = nn.Embedding(vocab_size, hidden_size)
        self.conv = nn.Conv1d(hidden_size, hidden_size, 3, padding=1)
        self.output = nn.Sequential(nn.Dropout(0.3), nn.Linear(hidden_size, num_classes))
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, input_ids, attention_mask):
        mask = attention_mask[:, None]
        features = self.conv(self.embedding(input_ids).mT * mask).relu() * mask
        return self.output(features.amax(-1))

    def training_step(self, batch):
        return F.cross_entropy(self(**batch["text"]), batch["category"]) * batch["loss_weight"]

    def validation_step(self, batch):
        is_correct = self(**batch["text"]).argmax(-1) == batch["category"]
        self.log("accuracy", is_correct.float().mean(), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def train_classifier(args):
    L.seed_everything(args.seed)
    data = SequenceDataModule(
        train=args.train,
        val=0.1,
        test=args.test,
        fields={"text": Text(tokenizer="bpe", max_size=2000, lowercase=True), "category": Label()},
        batching=Buckets(max_tokens=512),
    )
    model = Classifier(len(data.vocab("text")), len(data.vocab("category")))
    checkpoint = ModelCheckpoint(
        args.out, "best", monitor="accuracy", mode="max", enable_version_counter=False
    )
    trainer = L.Trainer(
        max_epochs=args.epochs,
        accelerator=args.accelerator,
        devices=args.devices,
        # With devices × accumulate_grad_batches fixed, every step has the same batches and the same dropout.
        accumulate_grad_batches=BATCHES_PER_STEP // args.devices,
        callbacks=checkpoint,
        logger=False,
    )
    trainer.fit(model, data)
    return trainer.test(model, data, ckpt_path="best")[0]


@torch.inference_mode()
def classify_texts(args):
    encoder = Encoder.from_checkpoint(args.checkpoint)
    model = Classifier.load_from_checkpoint(args.checkpoint, map_location="cpu").eval()
    categories = encoder.decode(model(**encoder(args.texts)["text"]).argmax(-1), "category")
    print(*categories, sep="\n")
    return categories


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)

    train_parser = commands.add_parser("train")
    train_parser.add_argument("train", help="CSV with the columns text and category")
    train_parser.add_argument("test", help="CSV with the same columns")
    train_parser.add_argument("--accelerator", default="auto")
    train_parser.add_argument("--devices", type=int, choices=[1, 2], default=1)
    train_parser.add_argument("--epochs", type=int, default=5)
    train_parser.add_argument("--seed", type=int, default=0)
    train_parser.add_argument("--out", default="runs/intents", help="the directory for the best checkpoint")
    train_parser.set_defaults(command=train_classifier)

    serve_parser = commands.add_parser("serve")
    serve_parser.add_argument("checkpoint")
    serve_parser.add_argument("texts", nargs="+")
    serve_parser.set_defaults(command=classify_texts)

    args = parser.parse_args(argv)
    return args.command(args)


if __name__ == "__main__":
    main()
