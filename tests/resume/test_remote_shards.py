"""A sharded strategy saves to a bucket and resumes from it."""

import os
import tempfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from resume.processes import run_on_ranks, values_of
from resume.runs import Model, RunConfig, ShardedModel, assert_tensors_close
from s3_server import BUCKET, fail_first_attempts
from torch.distributed.fsdp import FullyShardedDataParallel

from lit_seq import SequenceDataModule

URL = f"s3://{BUCKET}/run"


class CPUFSDPStrategy(FSDPStrategy):
    """Lightning accepts a subclass on the CPU, where FSDP needs an explicit device."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


class FSDPModel(Model):
    def on_train_batch_end(self, *_):
        """Keep no moving average, because a rank has only its shard of the bias."""


def fit_in_bucket(run, environment, is_sharded, max_steps, ckpt_path=None, uses_fsdp=False):
    os.environ.update(environment)
    os.chdir(run.directory)
    tempfile.tempdir = str(run.directory / "temporary")
    if uses_fsdp:
        strategy = CPUFSDPStrategy(state_dict_type="sharded" if is_sharded else "full")
        # FSDP gathers Adam's two moments into one buffer, and copies them only by moving them from a GPU.
        run = run.replace(optimizer="adam" if is_sharded else "sgd")
    else:
        strategy = ModelParallelStrategy(2, 1, is_sharded, process_group_backend="gloo")
    run = run.replace(trainer={"max_steps": max_steps, "strategy": strategy})
    callback = ModelCheckpoint(URL, "{step}", every_n_train_steps=2, enable_version_counter=False)
    trainer, model, data = run.create_components(callback, model=FSDPModel if uses_fsdp else ShardedModel)
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
    steps = [step for hook, _, step, *_ in model.events if hook == "batch"]
    assert steps == list(range(2 if ckpt_path else 0, max_steps))
    if uses_fsdp:
        with FullyShardedDataParallel.summon_full_params(strategy.model):
            return {name: value.detach().clone() for name, value in model.named_parameters()}
    return {name: value.full_tensor() for name, value in model.state_dict().items() if name != "average"}


@pytest.fixture
def arguments(tmp_path, s3_server):
    """The first arguments of `fit_in_bucket`. The fork server may be older than the S3 server's variables."""
    (tmp_path / "temporary").mkdir()
    return RunConfig(tmp_path, world_size=2), dict(os.environ)


@pytest.mark.parametrize("uses_fsdp", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_sharded", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_run_resumes_from_bucket_despite_corrupt_replies(s3_server, arguments, is_sharded, uses_fsdp):
    def fit(max_steps, ckpt_path=None):
        return values_of(2, fit_in_bucket, *arguments, is_sharded, max_steps, ckpt_path, uses_fsdp)[0]

    fit(2)
    assert len(SequenceDataModule.from_checkpoint(f"{URL}/step=2.ckpt").vocab()) > 30

    s3_server.select_fault = fail_first_attempts(["corrupt"], path_part=".distcp")
    assert_tensors_close(fit(4, f"{URL}/step=2.ckpt"), fit(4))
    # The callback has removed step 2, and the second save of step 4 has replaced the first.
    paths = s3_server.filesystem.find(BUCKET)
    assert all("step=4" in path for path in paths)
    assert sum(path.endswith(".distcp") for path in paths) == (2 if is_sharded else 0)
    assert not [*Path("temporary").glob("lit_seq-*"), *Path().glob("s3:*")]


@pytest.mark.slow
def test_failed_upload_keeps_previous_checkpoint(s3_server, arguments):
    expected = values_of(2, fit_in_bucket, *arguments, True, 3)[0]
    s3_server.select_fault = lambda method, path, _: 403 if method == "PUT" and "__1_0" in path else None
    assert all(result.error for result in run_on_ranks(2, fit_in_bucket, *arguments, True, 3))

    s3_server.select_fault = lambda *request: None
    assert_tensors_close(values_of(2, fit_in_bucket, *arguments, True, 3, f"{URL}/step=2.ckpt")[0], expected)


@pytest.mark.slow
def test_shard_name_outside_checkpoint_directory_raises(s3_server, arguments):
    with s3_server.filesystem.open(f"{URL}/edited.ckpt", "wb") as file:
        torch.save({"lit_seq_shards": {"version": "0", "checksums": {"../other": 0}}}, file)
    for result in run_on_ranks(2, fit_in_bucket, *arguments, True, 1, f"{URL}/edited.ckpt"):
        assert "must be inside its directory, got '../other'" in result.error
