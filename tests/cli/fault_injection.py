"""A model that raises, and a callback that kills its job."""

import os
import resource
import signal

import torch
from lightning import Callback, LightningModule


def kill_job(*_):
    os.killpg(os.getpgrp(), signal.SIGKILL)


class FailingModel(LightningModule):
    def training_step(self, batch):
        raise ValueError("injected model error")

    def configure_optimizers(self):
        return torch.optim.SGD([torch.zeros(1, requires_grad=True)])


class KillCallback(Callback):
    """Kill the job at a step that an environment variable sets, so that the job's config is unchanged."""

    def on_train_batch_start(self, trainer, *_):
        if os.environ.get("KILL_AT_STEP") == str(trainer.global_step):
            trainer.strategy.barrier()
            kill_job()

    def on_save_checkpoint(self, trainer, *_):
        if os.environ.get("KILL_WHILE_SAVING") == str(trainer.global_step):
            # The kernel sends SIGXFSZ when the checkpoint reaches this size.
            signal.signal(signal.SIGXFSZ, kill_job)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
