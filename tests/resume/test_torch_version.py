"""A torch release that changes the attributes of DDP that exact resume uses is reported by version."""

import lightning as L
import torch
from resume.processes import run_on_ranks
from resume.runs import RunConfig


class ChangeStaticGraphType(L.Callback):
    def on_fit_start(self, trainer, model):
        trainer.strategy.model.static_graph = None


def fit_with_changed_ddp(run):
    trainer, model, data = run.create_components(ChangeStaticGraphType())
    trainer.fit(model, datamodule=data)


def test_changed_ddp_attribute_raises_with_torch_version(tmp_path):
    error = run_on_ranks(2, fit_with_changed_ddp, RunConfig(tmp_path, world_size=2))[0].error
    assert "RuntimeError: Exact resume needs `DistributedDataParallel.static_graph`" in error
    assert f"torch {torch.__version__} has" in error
