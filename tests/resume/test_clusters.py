"""Launchers, nodes, sharded models, SLURM's requeue, and ranks that fail or disagree."""

import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from resume.processes import run_on_ranks, values_of
from resume.runs import (
    EXAMPLE_COUNT,
    QUIET_OPTIONS,
    KilledDuringSaveModel,
    ManualOptimizationModel,
    Model,
    RunConfig,
    ShardedModel,
    assert_tensors_close,
    create_datamodule,
    fit_run,
)
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from lit_seq.data_pipeline import DataPipeline
from lit_seq.lightning_patches import atomic_saves

slow = pytest.mark.slow

SCRIPT = """
import os, sys
from pathlib import Path
import torch
from resume.runs import RunConfig

if __name__ == "__main__":
    directory, strategy, nodes, steps = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    cache = {"cache_dir": directory / f"cache{os.environ.get('GROUP_RANK', '')}"}
    options = {"strategy": strategy, "num_nodes": nodes, "max_steps": steps}
    run = RunConfig(directory, world_size=2 // nodes, trainer=options, data=cache)
    trainer, model, data = run.create_components(run.create_checkpoint_callback())
    path = run.last_checkpoint
    trainer.fit(model, datamodule=data, ckpt_path=path if path.exists() else None)
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_script(environment, *arguments):
    """Run `python *arguments` in this process, which has done the imports already."""
    os.environ.update(environment)
    sys.argv[:] = map(str, arguments)
    runpy.run_path(sys.argv[0], run_name="__main__")


@slow  # each rank imports torch; test_stock_trainer.py has "ddp_fork", and tests/cli has "ddp"
@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "torchrun"])
def test_run_resumes_exactly_under_each_launcher(tmp_path, launcher):
    run = RunConfig(tmp_path, world_size=2, trainer={"max_steps": 9})
    expected = run.replace(name="uninterrupted").run_to_completion()
    run.run_until_killed("on_train_batch_start", 3)
    (tmp_path / "train.py").write_text(SCRIPT)
    port = find_free_port()
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if launcher == "torchrun":
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        commands = [
            [*torchrun, f"--node-rank={node}", "train.py", tmp_path, "ddp", "2", "9"] for node in (0, 1)
        ]
        processes = [subprocess.Popen([sys.executable, *command], env=environment) for command in commands]
        try:
            assert [process.wait(300) for process in processes] == [0] * len(processes)
        finally:
            for process in processes:
                process.terminate()
    else:
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        values_of(1, run_script, environment, tmp_path / "train.py", tmp_path, launcher, 1, 9, timeout=300)
    assert_tensors_close(torch.load(run.last_checkpoint, weights_only=True)["state_dict"], expected)
    if launcher == "torchrun":
        assert all(any((tmp_path / f"cache{node}").iterdir()) for node in (0, 1))


def fit_sharded(run, tensor_parallel):
    strategy = ModelParallelStrategy(
        run.world_size // tensor_parallel, tensor_parallel, process_group_backend="gloo"
    )
    weights = fit_run(run.replace(trainer=run.trainer | {"strategy": strategy}), ShardedModel)
    return {name: value.full_tensor() for name, value in weights.items() if name != "average"}


@pytest.mark.parametrize(("world_size", "tensor_parallel"), [(4, 2), pytest.param(3, 1, marks=slow)])
def test_sharded_model_resumes_and_tensor_parallel_group_shares_batches(
    tmp_path, world_size, tensor_parallel
):
    run = RunConfig(tmp_path, world_size=world_size, schedule="one_cycle", trainer={"max_epochs": 1})
    uninterrupted = run.replace(name="uninterrupted")
    expected = values_of(world_size, fit_sharded, uninterrupted, tensor_parallel)[0]
    logs = [
        (uninterrupted.last_checkpoint.parent / f"{rank}.jsonl").read_text() for rank in range(world_size)
    ]
    assert logs == [log for log in logs[::tensor_parallel] for _ in range(tensor_parallel)]
    indices = [index for *_, rows, _ in uninterrupted.read_events("batch") for index in rows]
    assert sorted(indices) == sorted([*range(EXAMPLE_COUNT)] * tensor_parallel)

    assert run_on_ranks(
        world_size, fit_sharded, run.replace(kill=("on_train_batch_start", 2)), tensor_parallel
    )[0].killed
    assert_tensors_close(
        values_of(world_size, fit_sharded, run.replace(save="epoch"), tensor_parallel)[0], expected
    )


class SparseModel(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.embed.sparse = True
        self.mix.bias.requires_grad = False

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class SpareLayerModel(Model):
    """Has an unused parameter, and uses a layer twice under reentrant checkpointing."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.spare = torch.nn.Linear(2, 2)

    def forward(self, text):
        hidden = self.embed(text["input_ids"])
        for _ in range(2):
            hidden = checkpoint(self.mix, hidden, use_reentrant=True)
        return self.out(hidden)


def fit_with_ddp_options(run, options, model=Model):
    return fit_run(run.replace(trainer=run.trainer | {"strategy": DDPStrategy(**options)}), model)


@slow
@pytest.mark.parametrize(
    ("options", "model"),
    [
        ({"find_unused_parameters": True}, Model),
        ({"gradient_as_bucket_view": True, "bucket_cap_mb": 0.001}, Model),
        ({"static_graph": True}, SpareLayerModel),
        ({"static_graph": True, "bucket_cap_mb": 0.001}, ManualOptimizationModel),
        ({}, SparseModel),
        ({}, ManualOptimizationModel),
    ],
)
def test_three_ranks_resume_exactly_with_ddp_options(tmp_path, options, model):
    run = RunConfig(tmp_path, world_size=3)
    expected = values_of(3, fit_with_ddp_options, run.replace(name="uninterrupted"), options, model)[0]
    assert run_on_ranks(
        3, fit_with_ddp_options, run.replace(kill=("on_train_batch_start", 2)), options, model
    )[0].killed
    assert_tensors_close(values_of(3, fit_with_ddp_options, run, options, model)[0], expected)


def list_reduced_buckets(run):
    """Return the size and the parameter names of each bucket in each step, in the order of reduction."""
    buckets = [[] for _ in range(4)]

    def record_bucket(state, bucket):
        members = [names[parameter] for parameter in bucket.parameters()]
        buckets[trainer.global_step].append((bucket.buffer().numel(), members))
        return allreduce_hook(state, bucket)

    strategy = DDPStrategy(static_graph=True, bucket_cap_mb=0.001)
    callback = LambdaCallback(on_fit_start=lambda *_: strategy.model.register_comm_hook(None, record_bucket))
    run = run.replace(trainer={"max_steps": 4, "strategy": strategy})
    trainer, model, data = run.create_components(callback, model=SpareLayerModel)
    names = {parameter: name for name, parameter in model.named_parameters()}
    trainer.fit(model, datamodule=data)
    return buckets


def test_static_graph_has_one_bucket_layout_that_ends_with_first_layer(tmp_path):
    steps = values_of(2, list_reduced_buckets, RunConfig(tmp_path, world_size=2))[0]
    assert len({tuple(size for size, _ in buckets) for buckets in steps}) == 1
    (_, first_names), *_, (_, last_names) = steps[-1]
    assert ("out.weight" in first_names, "embed.weight" in last_names) == (True, True)


class PreemptedModel(Model):
    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 2 and self.global_rank == 1:
            signal.raise_signal(signal.SIGUSR1)


def run_slurm_task(run, model):
    rank = os.environ["LOCAL_RANK"]
    os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_JOB_ID="17", SLURM_JOB_NAME="job")
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", PATH=str(run.directory))
    options = {"default_root_dir": run.directory, "plugins": [SLURMEnvironment()]}
    trainer, model, data = run.replace(trainer=run.trainer | options).create_components(model=model)
    trainer.fit(model, datamodule=data)  # under SLURM, Lightning finds its own checkpoint
    return model.state_dict(), model.events[0][:3]


def test_slurm_signal_saves_between_steps_and_requeued_job_resumes(tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/called\n')
    scontrol.chmod(0o755)
    run = RunConfig(tmp_path, world_size=2, accumulate_grad_batches=2)
    expected, _ = values_of(2, run_slurm_task, run, PreemptedModel, timeout=60)[0]
    assert (tmp_path / "called").read_text() == "requeue 17\n"
    weights, first_event = values_of(2, run_slurm_task, run, Model)[0]
    assert first_event == ["batch", 0, 3]
    assert_tensors_close(weights, expected)


def fit_on_nodes(run, nodes, options_by_node, vocab_size=33):
    """Let the Trainer build the data, with a separate cache and separate DataModule options per node."""
    node = int(os.environ["NODE_RANK"])
    data = create_datamodule(
        run.directory, cache_dir=run.directory / f"cache{node}", **options_by_node.get(node, {})
    )
    trainer = L.Trainer(
        max_steps=1,
        devices=run.world_size // nodes,
        num_nodes=nodes,
        enable_checkpointing=False,
        **QUIET_OPTIONS,
    )
    trainer.fit(Model(vocab_size), datamodule=data)


@pytest.mark.parametrize("nodes", [1, 2])
def test_build_error_on_one_rank_is_raised_on_all(tmp_path, nodes):
    create_datamodule(tmp_path)
    (tmp_path / "bad.txt").write_bytes(b"fine\nnot \xff fine\n")
    options_by_node = {nodes - 1: {"train": tmp_path / "bad.txt"}}
    for result in run_on_ranks(
        2, fit_on_nodes, RunConfig(tmp_path, world_size=2), nodes, options_by_node, nodes=nodes, timeout=60
    ):
        assert "bad.txt, line 2" in result.error.splitlines()[-1]


@pytest.mark.parametrize("name", ["seed", "train"])
def test_ranks_with_different_data_raise(tmp_path, name):
    create_datamodule(tmp_path)
    options_by_node = {1: {name: 4 if name == "seed" else tmp_path / "val.txt"}}
    for result in run_on_ranks(
        2, fit_on_nodes, RunConfig(tmp_path, world_size=2), 2, options_by_node, nodes=2, timeout=60
    ):
        assert re.search(rf"(?s)Every rank must have the same data.*{name}", result.error)


def fit_with_slow_build(run):
    get_stores = DataPipeline.get_stores
    if os.environ["LOCAL_RANK"] == "0":
        delays = [3]
        DataPipeline.get_stores = lambda *arguments: (
            time.sleep(delays.pop() if delays else 0) or get_stores(*arguments)
        )

    class ShortTimeoutModel(Model):
        def setup(self, stage):
            torch.distributed.barrier()
            torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=2))

        def on_fit_start(self):
            torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=90))

    L.Trainer(max_steps=1, devices=2, **QUIET_OPTIONS).fit(
        ShortTimeoutModel(33), datamodule=create_datamodule(run.directory)
    )


@slow
def test_build_may_exceed_process_group_timeout(tmp_path):
    create_datamodule(tmp_path)
    values_of(2, fit_with_slow_build, RunConfig(tmp_path))


class KilledShardedModel(KilledDuringSaveModel, ShardedModel):
    pass


def fit_sharded_without_top_k(run, model, can_exchange):
    if not can_exchange:
        atomic_saves._exchange_paths = lambda *_: False
    strategy = ModelParallelStrategy(run.world_size, 1, process_group_backend="gloo")
    run = run.replace(trainer={"max_steps": 4, "strategy": strategy})
    trainer, model, data = run.create_components(run.create_checkpoint_callback(), model=model)
    trainer.fit(model, datamodule=data, ckpt_path="last")
    return model.events[0][2], model.out.weight.full_tensor()


@slow
@pytest.mark.parametrize("can_exchange", [True, False])
def test_kill_during_sharded_save_keeps_previous_checkpoint(tmp_path, can_exchange):
    run = RunConfig(tmp_path, world_size=2)
    _, expected = values_of(
        2, fit_sharded_without_top_k, run.replace(name="uninterrupted"), ShardedModel, can_exchange
    )[0]
    assert run_on_ranks(2, fit_sharded_without_top_k, run, KilledShardedModel, can_exchange)[0].killed
    first_step, weights = values_of(2, fit_sharded_without_top_k, run, ShardedModel, can_exchange)[0]
    assert (first_step, list(run.last_checkpoint.parent.iterdir())) == (2, [run.last_checkpoint])
    assert_tensors_close(weights, expected)


def test_resume_finds_checkpoint_that_kill_between_two_renames_left(tmp_path):
    run = RunConfig(tmp_path, trainer={"max_steps": 2})
    trainer, model, data = run.create_components(run.create_checkpoint_callback())
    trainer.fit(model, datamodule=data)
    run.last_checkpoint.rename(run.last_checkpoint.with_name(".last.ckpt.previous"))
    (other_file := run.last_checkpoint.with_name(".notes.previous")).touch()
    run = run.replace(trainer={"max_steps": 3})
    trainer, model, data = run.create_components(run.create_checkpoint_callback())
    trainer.fit(model, datamodule=data, ckpt_path="last")
    assert [event[:3] for event in model.events] == [["batch", 0, 2]]
    assert other_file.exists()
