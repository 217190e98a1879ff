"""Train a small translation model with one BPE for both languages, and translate a file line by line.

python examples/translation.py train.de train.en --translate test.de --out test.en
"""

import argparse

import lightning as L
import torch
from transformers import T5Config, T5ForConditionalGeneration

from lit_seq import Buckets, SequenceDataModule, Text
from lit_seq.augment import SeqToSeq
from lit_seq.callbacks import PredictionWriter


class Translator(L.LightningModule):
    def __init__(self, vocab, hidden_size=128, num_heads=4, num_layers=2):
        super().__init__()
        config = T5Config(
            vocab_size=len(vocab),
            d_model=hidden_size,
            d_ff=2 * hidden_size,
            d_kv=hidden_size // num_heads,
            num_heads=num_heads,
            num_layers=num_layers,
            dropout_rate=0.0,  # increase it for a corpus that is too large to memorize
            pad_token_id=vocab.pad_id,
            eos_token_id=vocab.eos_id,
            decoder_start_token_id=vocab.pad_id,
        )
        self.model = T5ForConditionalGeneration(config)

    def training_step(self, batch):
        return self.model(**batch["source"]).loss * batch["loss_weight"]

    def predict_step(self, batch):
        ids = self.model.generate(**batch["source"], max_new_tokens=256)
        return self.trainer.datamodule.decode(ids, "target")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, max_lr=5e-3, total_steps=self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="text with a sentence on each line")
    parser.add_argument("target", help="its translation, line by line")
    parser.add_argument("--translate", help="the file to translate after training; by default, the source")
    parser.add_argument("--out", default="translations.txt")
    parser.add_argument("--epochs", type=int, default=80)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    L.seed_everything(args.seed)
    data = SequenceDataModule(
        train={"source": args.source, "target": args.target},
        predict={"source": args.translate or args.source},
        fields={
            "source": Text(tokenizer="bpe", max_size=2000, eos=True),
            "target": Text(vocab="source", eos=True),
        },
        batching=Buckets(max_tokens=512),
        augment=[SeqToSeq(field="source", target="target")],
    )
    model = Translator(data.vocab("source"))
    trainer = L.Trainer(
        max_epochs=args.epochs,
        gradient_clip_val=1.0,
        callbacks=PredictionWriter(args.out),  # writes the predictions in input order
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, data)
    trainer.predict(model, data)


if __name__ == "__main__":
    main()
