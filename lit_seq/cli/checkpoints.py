"""The callback that saves the checkpoint from which ``lit-seq train`` resumes."""

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_seq.core.remote_path import check_no_credentials, parse_path


class LastCheckpoint(ModelCheckpoint):
    """Save ``last.ckpt`` periodically and at the end of training. The DataModule makes each save atomic.

    Args:
        dirpath: The run's checkpoint directory, as a path or a URL.
        every_n_train_steps: The number of optimizer steps between saves.
        save_top_k: The number of numbered checkpoints to keep as well: 0, 1, or -1 for all.

    Attributes:
        path: The path of ``last.ckpt``.
    """

    def __init__(self, dirpath: str, every_n_train_steps: int, save_top_k: int = 0) -> None:
        check_no_credentials("dirpath", dirpath)
        super().__init__(
            dirpath,
            filename="{step}",
            save_last=True,
            save_top_k=save_top_k,
            every_n_train_steps=every_n_train_steps,
            enable_version_counter=False,
        )
        self.path = parse_path(dirpath) / f"{self.CHECKPOINT_NAME_LAST}{self.FILE_EXTENSION}"

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The base class would omit the steps since the last multiple of `every_n_train_steps`.
        trainer.save_checkpoint(str(self.path), weights_only=False)
