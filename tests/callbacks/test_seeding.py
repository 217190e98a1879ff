import random

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from resume.processes import values_of
from resume.runs import QUIET_OPTIONS, Model, RunConfig, assert_tensors_close
from torch.utils.data import DataLoader

from lit_seq.callbacks import RNGCheckpoint, Seeding, set_seed


def sample_generators():
    return random.random(), np.random.rand(), torch.rand(1).item()  # noqa: NPY002


class SamplingModel(Model):
    def training_step(self, batch, batch_idx):
        self.record_event("sample", sample_generators())
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.record_event("val_sample", sample_generators())
        super().validation_step(batch, batch_idx)


def fit_and_collect_events(run, *callbacks):
    trainer, model, data = run.create_components(*callbacks, model=SamplingModel)
    torch.seed()
    trainer.fit(model, datamodule=data)
    return {
        hook: [event[3:] for event in model.events if event[0] == hook]
        for hook in ("sample", "val_sample", "batch")
    }


def test_datamodule_seed_determines_order_masks_and_dropout(tmp_path):
    run = RunConfig(tmp_path, trainer={"max_epochs": 2, "limit_train_batches": 4})
    first, repeated, other = (
        fit_and_collect_events(run),
        fit_and_collect_events(run),
        fit_and_collect_events(run.replace(data={"seed": 4})),
    )
    assert first == repeated
    assert first["batch"] != other["batch"]
    assert len(set(np.ravel([first["sample"], other["sample"]]))) == 2 * 8 * 3
    assert first["val_sample"] == 2 * first["val_sample"][: len(first["val_sample"]) // 2]


def test_callback_seed_changes_dropout_but_not_data(tmp_path):
    run = RunConfig(tmp_path, trainer={"max_steps": 3})
    default, custom = fit_and_collect_events(run), fit_and_collect_events(run, Seeding(seed=11))
    assert custom["batch"] == default["batch"]
    assert custom["sample"] != default["sample"]


def test_fit_restores_global_generators(tmp_path):
    trainer, model, data = RunConfig(tmp_path, trainer={"max_steps": 2}).create_components()
    set_seed(9)
    expected = sample_generators()
    set_seed(9)
    trainer.fit(model, datamodule=data)
    assert sample_generators() == expected


def test_checkpoint_saved_after_fit_has_rng_state_of_run(tmp_path):
    def fit_and_save(steps, checkpoint=None):
        trainer, model, data = RunConfig(tmp_path, trainer={"max_steps": steps}).create_components(
            Seeding(per_batch=False)
        )
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
        trainer.save_checkpoint("last.ckpt")
        return model.state_dict()

    uninterrupted, _ = fit_and_save(4), fit_and_save(2)
    assert_tensors_close(fit_and_save(4, "last.ckpt"), uninterrupted)


class TransferSamplingModel(Model):
    def on_train_start(self):
        sample_generators()

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.record_event("transfer", sample_generators())
        return batch


def test_random_numbers_in_transfer_hook_resume_exactly(tmp_path):
    """The reason for `FetchObserver`: no callback hook runs between the two hooks of this model."""

    def collect_samples(max_steps, checkpoint=None):
        run = RunConfig(tmp_path, trainer={"max_steps": max_steps, "limit_val_batches": 0})
        trainer, model, data = run.create_components(model=TransferSamplingModel)
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
        trainer.save_checkpoint("last.ckpt")
        return [event[3] for event in model.events if event[0] == "transfer"]

    assert collect_samples(4) == collect_samples(2) + collect_samples(4, "last.ckpt")


def collect_transfer_samples(run):
    trainer, model, data = run.create_components(model=TransferSamplingModel)
    trainer.fit(model, datamodule=data)
    return [event[3] for event in model.events if event[0] == "transfer"]


def test_random_numbers_in_transfer_hook_are_independent_of_world_size(tmp_path):
    run = RunConfig(tmp_path, trainer={"max_steps": 2})
    expected = collect_transfer_samples(run.replace(accumulate_grad_batches=2))
    assert values_of(2, collect_transfer_samples, run.replace(world_size=2)) == [
        expected[::2],
        expected[1::2],
    ]
    assert len(set(map(str, expected))) == 4


def fit_twice_without_batch_seeding(run):
    return fit_and_collect_events(run, Seeding(per_batch=False))["sample"], fit_and_collect_events(
        run, Seeding(per_batch=False)
    )["sample"]


def test_seeding_once_is_reproducible_and_differs_by_rank(tmp_path):
    (first, repeated), (second, _) = values_of(
        2, fit_twice_without_batch_seeding, RunConfig(tmp_path, world_size=2, trainer={"max_steps": 2})
    )
    assert first == repeated != second


def test_invalid_seed_or_generator_raises_at_construction():
    with pytest.raises(ValueError, match=r"`seed` must be from 0 to 2\*\*32 - 1.* -1"):
        Seeding(seed=-1)
    with pytest.raises(TypeError, match=r"must be a torch\.Generator.* got 7"):
        RNGCheckpoint({"noise": 7})


class StockLoaderModel(BoringModel):
    """Has a stock loader, and generators of every type."""

    def __init__(self, callback):
        super().__init__()
        self.generators = {
            "torch": torch.Generator().manual_seed(1),
            "pcg": np.random.default_rng(1),
            "philox": np.random.Generator(np.random.Philox(1)),
            "twister": np.random.Generator(np.random.MT19937(1)),
            "legacy": np.random.RandomState(1),
            "python": random.Random(1),
        }
        self.callback, self.samples = callback, []

    def on_train_start(self):
        sample_generators()
        if isinstance(self.callback, RNGCheckpoint):
            for name, generator in self.generators.items():
                self.callback.register(name, generator)

    def train_dataloader(self):
        return DataLoader(torch.ones(6, 32), generator=torch.Generator())

    def training_step(self, batch, batch_idx):
        custom = [
            torch.rand(1, generator=generator).item() if name == "torch" else generator.random()
            for name, generator in self.generators.items()
        ]
        self.samples.append((*sample_generators(), *custom))
        return super().training_step(batch, batch_idx)


def fit_with_stock_loader(callback, directory, ckpt_path=None):
    checkpoint_callback = ModelCheckpoint(directory, "{step}", every_n_train_steps=2, save_top_k=-1)
    model = StockLoaderModel(callback)
    trainer = L.Trainer(
        max_epochs=1, limit_val_batches=0, callbacks=[callback, checkpoint_callback], **QUIET_OPTIONS
    )
    trainer.fit(model, ckpt_path=ckpt_path, weights_only=True)
    return model.samples


def test_rng_checkpoint_restores_registered_generators_without_datamodule(tmp_path):
    uninterrupted = fit_with_stock_loader(RNGCheckpoint(), tmp_path)
    assert fit_with_stock_loader(RNGCheckpoint(), tmp_path, tmp_path / "step=2.ckpt") == uninterrupted[2:]


def test_seeding_works_with_stock_loader(tmp_path):
    first, repeated = ([row[:3] for row in fit_with_stock_loader(Seeding(5), tmp_path)] for _ in range(2))
    assert first == repeated
    assert len(set(first)) == 6


class EpochEndSamplingModel(Model):
    def on_train_epoch_end(self):
        self.record_event("epoch_sample", sample_generators())


def test_random_numbers_after_validation_differ_between_epochs(tmp_path):
    run = RunConfig(tmp_path, trainer={"max_epochs": 3, "limit_train_batches": 2})
    trainer, model, data = run.create_components(model=EpochEndSamplingModel)
    trainer.fit(model, datamodule=data)
    assert len({event[3] for event in model.events if event[0] == "epoch_sample"}) == 3
