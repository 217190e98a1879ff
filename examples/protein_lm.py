"""Train a masked language model of dilated convolutions on random crops of proteins.

python examples/protein_lm.py proteome.fasta.gz
"""

import argparse

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F

from lit_seq import Buckets, SequenceDataModule, Text
from lit_seq.augment import MaskTokens


class ProteinLM(L.LightningModule):
    def __init__(self, vocab, hidden_size=48, dilations=(1, 2, 4, 8)):
        super().__init__()
        self.embedding = nn.Embedding(len(vocab), hidden_size)
        self.norm = nn.LayerNorm(hidden_size, elementwise_affine=False)
        self.layers = nn.ModuleList(
            nn.Conv1d(hidden_size, hidden_size, 5, padding="same", dilation=d) for d in dilations
        )
        self.output = nn.Linear(hidden_size, len(vocab))
        # The baseline predicts from the residue frequencies of the training split.
        self.register_buffer("unigram_logits", torch.tensor(vocab.counts + 1.0).log().float())

    def forward(self, input_ids, attention_mask):
        states = self.embedding(input_ids)
        for layer in self.layers:
            states = states + F.gelu(layer((self.norm(states) * attention_mask[..., None]).mT)).mT
        return self.output(self.norm(states))

    def compute_loss(self, input_ids, attention_mask, labels):
        return F.cross_entropy(self(input_ids, attention_mask).flatten(0, 1), labels.flatten())

    def training_step(self, batch):
        return self.compute_loss(**batch["sequence"]) * batch["loss_weight"]

    def test_step(self, batch):
        labels = batch["sequence"]["labels"].flatten()
        baseline = F.cross_entropy(self.unigram_logits.expand(len(labels), -1), labels)
        self.log("loss", self.compute_loss(**batch["sequence"]), sync_dist=True)
        self.log("unigram_loss", baseline, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, max_lr=3e-3, total_steps=self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", help="proteins in FASTA")
    parser.add_argument("--crop", type=int, default=256, help="the maximum number of residues per row")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    L.seed_everything(args.seed)
    data = SequenceDataModule(
        train=args.corpus,
        test=0.1,
        fields={"sequence": Text(tokenizer="chars", max_length=args.crop, overflow="crop")},
        batching=Buckets(max_tokens=4096),
        # Mask every target. BERT leaves 10% unchanged, and copying those would beat the baseline.
        augment=[MaskTokens(ratio=0.15, mask_share=1.0)],
    )
    model = ProteinLM(data.vocab("sequence"))
    trainer = L.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    return trainer.test(model, data)[0]


if __name__ == "__main__":
    main()
