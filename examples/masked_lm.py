"""Continue pretraining a Hugging Face masked language model on your own text, masking whole words.

python examples/masked_lm.py corpus.txt
"""

import argparse

import lightning as L
import torch
from transformers import AutoModelForMaskedLM

from lit_seq import Buckets, SequenceDataModule, Text
from lit_seq.augment import MaskWords


class MaskedLM(L.LightningModule):
    def __init__(self, model_name):
        super().__init__()
        self.model = AutoModelForMaskedLM.from_pretrained(model_name).train()  # it loads in eval mode

    def training_step(self, batch):
        return self.model(**batch["text"]).loss * batch["loss_weight"]

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch["text"]).loss, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", help="text with a paragraph on each line: a path, a glob or a URL")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="Hub id or path")
    parser.add_argument("--val", type=float, default=0.04, help="the fraction of paragraphs to hold out")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    L.seed_everything(args.seed)
    data = SequenceDataModule(
        train=args.corpus,
        val=args.val,
        fields={"text": Text(tokenizer=args.model)},
        batching=Buckets(max_tokens=1024),
        augment=[MaskWords(ratio=0.15)],
    )
    model = MaskedLM(args.model)
    trainer = L.Trainer(
        max_steps=args.steps, num_sanity_val_steps=0, logger=False, enable_checkpointing=False
    )

    # Every validation uses the same masks, so the two losses differ only by the weights.
    initial_loss = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    trainer.fit(model, data)
    final_loss = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    trainer.print(f"validation loss: {initial_loss:.4f} before, {final_loss:.4f} after")
    return initial_loss, final_loss


if __name__ == "__main__":
    main()
