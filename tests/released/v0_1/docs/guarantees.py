from pathlib import Path

import lightning as L
import torch
from torch.nn import functional as F

from lit_seq import Buckets, SequenceDataModule
from lit_seq.augment import MaskTokens
from lit_seq.callbacks import set_seed

Path("train.txt").write_text("".join(f"line {n} of {'a ' * (n % 5)}text\n" for n in range(40)))


class Model(L.LightningModule):
    def __init__(self, size):
        super().__init__()
        self.embed, self.out = torch.nn.Embedding(size, 8), torch.nn.Linear(8, size)

    def training_step(self, batch, batch_idx):
        logits = self.out(F.dropout(self.embed(batch["text"]["input_ids"]), 0.1))
        loss = F.cross_entropy(logits.flatten(0, 1), batch["text"]["labels"].flatten())
        return loss * batch["loss_weight"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def train(steps, checkpoint=None):
    data = SequenceDataModule("train.txt", batching=Buckets(max_tokens=32), augment=[MaskTokens()])
    set_seed(0)  # for the initial weights
    model = Model(len(data.vocab("text")))
    trainer = L.Trainer(max_steps=steps, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
    trainer.save_checkpoint("last.ckpt")
    return model.out.weight


unbroken = train(12)
train(5)
assert torch.equal(train(12, "last.ckpt"), unbroken)

Path("more.txt").write_text("a line of new text\n" * 8)
data = SequenceDataModule.from_checkpoint(
    "last.ckpt", train="more.txt", augment=[MaskTokens()], allow_changes=["train"]
)
trainer = L.Trainer(max_steps=14, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(Model(len(data.vocab("text"))), datamodule=data, ckpt_path="last.ckpt")
