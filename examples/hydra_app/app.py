"""Train a custom model in a custom Hydra app that uses lit_seq's config groups.

python examples/hydra_app/app.py data.train=corpus.txt trainer.devices=2 'augment=[word_dropout,mask]'
"""

import hydra
import lightning as L
import torch
from hydra.utils import instantiate
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn import functional as F

from lit_seq.batch import Batch
from lit_seq.callbacks import set_seed


class MaskedLM(L.LightningModule):
    """A model that predicts each masked word from the two words on either side."""

    def __init__(self, vocab_size: int, width: int, pad_id: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width, padding_idx=pad_id)
        self.conv = nn.Conv1d(width, width, kernel_size=5, padding="same")
        self.output = nn.Linear(width, vocab_size)

    def compute_loss(self, batch: Batch) -> Tensor:
        ids, labels = batch["text"]["input_ids"], batch["text"]["labels"]
        states = self.conv(self.embedding(ids).mT).mT.relu()
        is_target = labels >= 0
        return F.cross_entropy(self.output(states[is_target]), labels[is_target])

    def training_step(self, batch: Batch) -> Tensor:
        return self.compute_loss(batch) * batch["loss_weight"]

    def validation_step(self, batch: Batch) -> None:
        self.log("val/loss", self.compute_loss(batch), sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    data = instantiate(config.data)
    vocab = data.vocab("text")
    set_seed(config.seed)
    model = MaskedLM(len(vocab), config.width, vocab.pad_id)
    instantiate(config.trainer).fit(model, datamodule=data)


if __name__ == "__main__":
    main()
