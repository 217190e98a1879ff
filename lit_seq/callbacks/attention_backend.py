"""Select the attention backend for the duration of a Trainer call."""

from contextlib import ExitStack

from lightning import Callback, LightningModule, Trainer

from lit_seq.attention import disable_cudnn_attention
from lit_seq.callbacks.protocols import get_datamodule


class AttentionBackend(Callback):
    """Disable cuDNN attention if the shapes of the batches vary, and restore the setting afterwards."""

    def __init__(self) -> None:
        self._contexts = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if (data := get_datamodule(trainer)) and not data.has_static_shapes:
            self._contexts.enter_context(disable_cudnn_attention())

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._contexts.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._contexts.close()
