"""Checkpoints of the real DeepSpeed engine, on the CPU. These tests run if `deepspeed` is installed."""

import os
from importlib.util import find_spec

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from resume.processes import run_on_ranks, values_of
from resume.runs import KilledDuringSaveModel, Model, RunConfig, assert_tensors_close
from s3_server import BUCKET

from lit_seq import SequenceDataModule

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")]


class CPUDeepSpeedStrategy(DeepSpeedStrategy):
    """Omits Lightning's check for CUDA. DeepSpeed itself supports the CPU."""

    setup_environment = DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)  # DeepSpeed needs an index

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def fit_with_deepspeed(run, stage, model=Model, callback=None, ckpt_path="last"):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # optional, and takes minutes to compile
    strategy = CPUDeepSpeedStrategy(
        stage=stage, process_group_backend="gloo", allgather_bucket_size=4096, reduce_bucket_size=4096
    )
    run = run.replace(trainer={"max_steps": 5, "strategy": strategy})
    trainer, model, data = run.create_components(callback or run.create_checkpoint_callback(), model=model)
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
    weights = [deepspeed.utils.safe_get_full_fp32_param(each).detach().clone() for each in model.parameters()]
    return model.events[0][2], weights, data.vocab().fingerprint


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_kill_during_save_resumes_exactly_from_previous_checkpoint(tmp_path, stage):
    run = RunConfig(tmp_path, world_size=2, accumulate_grad_batches=2)
    _, expected, fingerprint = values_of(2, fit_with_deepspeed, run.replace(name="uninterrupted"), stage)[0]
    assert run_on_ranks(2, fit_with_deepspeed, run, stage, KilledDuringSaveModel)[0].killed
    assert SequenceDataModule.from_checkpoint(run.last_checkpoint).vocab().fingerprint == fingerprint
    first_step, weights, _ = values_of(2, fit_with_deepspeed, run, stage)[0]
    assert (first_step, list(run.last_checkpoint.parent.iterdir())) == (2, [run.last_checkpoint])
    assert_tensors_close(weights, expected)


def fit_in_bucket(run, environment, ckpt_path):
    os.environ.update(environment)
    callback = ModelCheckpoint(f"s3://{BUCKET}/run", "{step}", every_n_train_steps=3)
    return fit_with_deepspeed(run, 3, callback=callback, ckpt_path=ckpt_path)


def test_run_resumes_exactly_from_bucket(tmp_path, s3_server):
    arguments = 2, fit_in_bucket, RunConfig(tmp_path, world_size=2), dict(os.environ)
    _, expected, _ = values_of(*arguments, None)[0]
    first_step, weights, _ = values_of(*arguments, f"s3://{BUCKET}/run/step=3.ckpt")[0]
    assert first_step == 3
    assert_tensors_close(weights, expected)
