"""`LightningCLI` creates the DataModule, and its saved config resumes the run."""

from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from resume.runs import QUIET_OPTIONS, Model, assert_tensors_close, write_corpus

from lit_seq import Buckets, Packing, SequenceDataModule, Windows

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter", "ignore:No seed found")

CONFIG = """
trainer: {default_root_dir: run}
data:
  train:
    class_path: lit_seq.Mixture
    init_args: {corpora: {news: news.txt, web: web.txt}, temperature: 2}
  val: web.txt
  fields:
    text: {class_path: lit_seq.Text, init_args: {lowercase: true}}
  batching: {class_path: lit_seq.Buckets, init_args: {max_tokens: 4096}}
  augment:
    - {class_path: lit_seq.augment.MaskTokens, init_args: {ratio: 0.3}}
"""


class LateModel(L.LightningModule):
    """Creates its layers once the DataModule has the vocabulary of the corpus or of the checkpoint."""

    def __init__(self, lr: float = 0.02):
        super().__init__()
        self.save_hyperparameters()

    def configure_model(self):
        self.network = Model(len(self.trainer.datamodule.vocab()))

    def training_step(self, batch, batch_idx):
        return self.network.compute_loss(batch) * batch["loss_weight"]

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.network.compute_loss(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


def run_cli(*arguments, **options):
    options |= {"trainer_defaults": QUIET_OPTIONS, "save_config_kwargs": {"overwrite": True}}
    return LightningCLI(LateModel, SequenceDataModule, args=list(arguments), **options)


def test_saved_config_resumes_exactly_and_checkpoint_validates_without_training_data():
    write_corpus(Path("news.txt"))
    write_corpus(Path("web.txt"), 11, seed=1)
    Path("config.yaml").write_text(CONFIG)
    arguments = ["fit", "--config=config.yaml", "--data.batching.max_tokens=48", "--seed_everything=5"]
    expected = run_cli(*arguments, "--trainer.max_steps=5", "--trainer.default_root_dir=uninterrupted")
    assert (expected.datamodule.batching, expected.datamodule.seed) == (Buckets(48), 5)

    path = run_cli(*arguments, "--trainer.max_steps=2").trainer.checkpoint_callback.best_model_path
    resumed = run_cli("fit", "--config=run/config.yaml", "--trainer.max_steps=5", f"--ckpt_path={path}")
    assert_tensors_close(resumed.model.state_dict(), expected.model.state_dict())

    path = resumed.trainer.checkpoint_callback.best_model_path
    options = ["--data.val=web.txt", "--data.augment=[lit_seq.augment.MaskTokens]"]
    evaluated = run_cli("validate", *options, f"--ckpt_path={path}")
    assert evaluated.datamodule.vocab().fingerprint == expected.datamodule.vocab().fingerprint
    assert evaluated.trainer.callback_metrics["val_loss"] > 0


@pytest.mark.parametrize("mode", [Buckets, Packing, Windows])
def test_batching_mode_keeps_its_class_in_arguments_and_in_saved_config(mode):
    value = {"class_path": f"lit_seq.{mode.__name__}", "init_args": {"max_tokens": 1024}}
    Path("config.yaml").write_text(yaml.safe_dump({"data": {"train": "config.yaml", "batching": value}}))
    cli = run_cli("--config=config.yaml", run=False)
    assert cli.datamodule.batching == mode(max_tokens=1024)
    Path("saved.yaml").write_text(cli.parser.dump(cli.config, skip_none=False))
    assert run_cli("--config=saved.yaml", run=False).datamodule.batching == mode(max_tokens=1024)
