"""A checkpoint of format version 1, from the middle of an epoch, which every later release must resume."""

from pathlib import Path

import torch
from resume.runs import EXAMPLE_COUNT, RunConfig

from lit_seq import SequenceDataModule

VERSION_1 = Path(__file__).with_name("version-1.ckpt")


def get_example_indices(model):
    return [index for event in model.events if event[0] == "batch" for index in event[3]]


def save_version_1(directory):
    """Write `VERSION_1`. Only a release that saves format version 1 reproduces the file."""
    trainer, model, data = RunConfig(directory, optimizer="sgd", trainer={"max_steps": 4}).create_components()
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(seen=get_example_indices(model))
    trainer.fit(model, datamodule=data)
    trainer.save_checkpoint(VERSION_1)


def test_resume_from_v1_checkpoint_yields_remaining_examples(tmp_path):
    trainer, model, data = RunConfig(tmp_path, optimizer="sgd", trainer={"max_epochs": 1}).create_components()
    trainer.fit(model, datamodule=data, ckpt_path=VERSION_1, weights_only=True)
    earlier_indices = torch.load(VERSION_1, weights_only=True)["seen"]
    assert earlier_indices
    assert sorted(earlier_indices + get_example_indices(model)) == list(range(EXAMPLE_COUNT))


def test_v1_checkpoint_provides_vocabulary_without_corpus():
    vocab = SequenceDataModule.from_checkpoint(VERSION_1).vocab("text")
    assert (len(vocab), vocab.encode(["w0", "w29", "unseen"])) == (33, [14, 28, 0])
