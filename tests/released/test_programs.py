"""The Python blocks of a release's docs, and its example Hydra app, still run."""

import runpy
import shutil
import sys
from pathlib import Path

from released.scenarios import preserve_global_state
from torch.optim.optimizer import register_optimizer_step_post_hook


def test_docs_program_runs(docs_program):
    shutil.copy(docs_program, "page.py")
    runpy.run_path("page.py", run_name="__main__")


def test_hydra_app_trains(release_directory, copy_fixtures, monkeypatch):
    copy_fixtures()
    app = str(Path(shutil.copytree(release_directory / "hydra_app", "app"), "app.py").resolve())
    overrides = ["data.train=corpus.txt", "augment=[word_dropout,mask]", "hydra.run.dir=output"]
    monkeypatch.setattr(sys, "argv", [app, *overrides, "trainer.accelerator=cpu", "trainer.max_steps=2"])
    optimizer_steps = []
    with preserve_global_state(), register_optimizer_step_post_hook(lambda *_: optimizer_steps.append(None)):
        runpy.run_path(app, run_name="__main__")
    assert len(optimizer_steps) == 2
