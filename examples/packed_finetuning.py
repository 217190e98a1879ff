"""Fine-tune a Hugging Face decoder on packed questions and answers, with a loss on the answers only.

python examples/packed_finetuning.py train.jsonl --ask "Tom has 3 apples and buys 4. How many has he now?"
"""

import argparse

import lightning as L
import torch
from transformers import AutoModelForCausalLM

from lit_seq import Buckets, Packing, SequenceDataModule, Text
from lit_seq.augment import CausalLM


class Decoder(L.LightningModule):
    def __init__(self, model_name, max_new_tokens):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(model_name).train()  # it loads in eval mode
        self.max_new_tokens = max_new_tokens

    def training_step(self, batch):
        return self.model(**batch["text"]).loss * batch["loss_weight"]

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch["text"]).loss, sync_dist=True)

    def predict_step(self, batch):
        ids = self.model.generate(**batch["text"], max_new_tokens=self.max_new_tokens, do_sample=False)
        return self.trainer.datamodule.decode(ids)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", help="JSON Lines, CSV or Parquet with the columns question and answer")
    parser.add_argument("--ask", nargs="+", default=[], help="questions to answer after training")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="Hub id or path")
    parser.add_argument("--val", type=float, default=0.005, help="the fraction of examples to hold out")
    parser.add_argument("--length", type=int, default=512, help="the number of tokens per row")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--max-new-tokens", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    L.seed_everything(args.seed)
    text = Text(tokenizer=args.model, column="question", answer="answer", eos=True)
    packed, unpacked = (
        SequenceDataModule(args.corpus, args.val, fields={"text": text}, batching=mode, augment=[CausalLM()])
        for mode in (Packing(length=args.length, max_tokens=args.length), Buckets(max_tokens=args.length))
    )
    model = Decoder(args.model, args.max_new_tokens)
    trainer = L.Trainer(
        max_steps=args.steps, num_sanity_val_steps=0, logger=False, enable_checkpointing=False
    )

    # No example attends to another in its row, so packing does not change the loss.
    losses = {"unpacked": trainer.validate(model, unpacked, verbose=False)[0]["val_loss"]}
    losses["packed"] = trainer.validate(model, packed, verbose=False)[0]["val_loss"]
    trainer.fit(model, packed)
    losses["trained"] = trainer.validate(model, packed, verbose=False)[0]["val_loss"]
    trainer.print("validation loss:", ", ".join(f"{loss:.5f} {name}" for name, loss in losses.items()))

    if args.ask:
        questions = SequenceDataModule(predict={"question": args.ask}, fields={"text": text})
        for answers in trainer.predict(model, questions):
            print(*answers, sep="\n\n")
    return losses


if __name__ == "__main__":
    main()
