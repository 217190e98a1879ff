"""Transcribe synthetic spectrograms with CTC, float frames beside a text, and SpecAugment.

python examples/ctc_recognizer.py --epochs 4
"""

import argparse
import string

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from lit_seq import Buckets, Frames, SequenceDataModule, Text
from lit_seq.augment import MaskFeatures, MaskTime

FEATURE_COUNT = 24
LETTER_SPECTRA = np.random.default_rng(0).normal(size=(26, FEATURE_COUNT))


def generate_utterances(count, seed):
    """Return records in which each letter is a noisy spectrum for 3 to 6 frames, followed by silence."""
    rng, records = np.random.default_rng(seed), []
    for length in rng.integers(3, 13, count):
        letters = rng.integers(26, size=length)
        spectra = np.stack([LETTER_SPECTRA[letters], np.zeros((length, FEATURE_COUNT))], axis=1)
        durations = rng.integers([3, 1], [7, 4], (length, 2))
        frames = spectra.reshape(-1, FEATURE_COUNT).repeat(durations.ravel(), axis=0)
        text = "".join(string.ascii_lowercase[letter] for letter in letters)
        records.append({"audio": rng.normal(frames, 0.7), "text": text})
    return records


class Recognizer(L.LightningModule):
    def __init__(self, vocab_size, hidden_size=64):
        super().__init__()
        self.blank_id = vocab_size
        sizes = (FEATURE_COUNT, hidden_size)
        self.convs = nn.ModuleList(nn.Conv1d(size, hidden_size, 5, padding=2) for size in sizes)
        self.output = nn.Linear(hidden_size, vocab_size + 1)

    def forward(self, input_features, attention_mask):
        states = input_features.mT
        for conv in self.convs:
            states = conv(states).relu() * attention_mask[:, None]
        return self.output(states.mT).log_softmax(-1)

    def training_step(self, batch):
        log_probs, lengths = self(**batch["audio"]).transpose(0, 1), batch["meta"]["lengths"]
        labels = batch["text"]["input_ids"]
        total = F.ctc_loss(log_probs, labels, lengths["audio"], lengths["text"], self.blank_id, "sum")
        # `loss_weight` counts the text's tokens, so the loss must be their mean.
        return total / lengths["text"].sum() * batch["loss_weight"]

    def test_step(self, batch):
        audio, text = batch["audio"], batch["text"]
        paths = self(**audio).argmax(-1)
        is_new = paths != F.pad(paths[:, :-1], (1, 0), value=self.blank_id)
        is_emitted = is_new & (paths != self.blank_id) & audio["attention_mask"]
        rows = zip(paths, is_emitted, text["input_ids"], text["attention_mask"], strict=True)
        is_correct = [path[emitted].equal(ids[mask]) for path, emitted, ids, mask in rows]
        self.log("exact_match", sum(is_correct) / len(is_correct), batch_size=len(is_correct))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    L.seed_everything(args.seed)
    data = SequenceDataModule(
        train=generate_utterances(1000, seed=1),
        test=generate_utterances(200, seed=2),
        fields={"audio": Frames(), "text": Text(tokenizer="chars")},
        batching=Buckets(max_tokens=512),
        augment=[MaskTime(max_width=2), MaskFeatures(max_width=4)],
    )
    model = Recognizer(len(data.vocab("text")))
    trainer = L.Trainer(
        max_epochs=args.epochs,
        accelerator=args.accelerator,
        devices=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, data)
    return trainer.test(model, data)[0]


if __name__ == "__main__":
    main()
