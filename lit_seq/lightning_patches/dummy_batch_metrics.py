"""Exclude dummy batches from the model's torchmetrics.

In training, a dummy batch is a copy of a real example, which would count twice. In evaluation its labels are
-100, which a metric without ``ignore_index``, such as a squared error, would treat as real.
"""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric

from lit_seq.callbacks.protocols import get_batch_metadata


class DummyBatchMetricFilter(Callback):
    """Reverts each metric after a dummy batch. The step still runs, so the ranks stay synchronized."""

    def __init__(self) -> None:
        self._saved_states: list[tuple[Metric, str, Any]] = []

    def _save_states(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        meta = get_batch_metadata(batch)
        self._saved_states = [
            (metric, name, state.clone() if isinstance(state, Tensor) else list(state))
            for metric in (pl_module.modules() if meta and not meta["examples"] else ())
            if isinstance(metric, Metric)
            for name, state in metric.metric_state.items()
        ]

    def _restore_states(self, *_: Any, **__: Any) -> None:
        for metric, name, state in self._saved_states:
            if not metric.update_called:
                continue  # the step has reset it
            if isinstance(state, list):
                # Keep empty tensors: a rank without a real batch needs their dtype and shape to gather.
                added = getattr(metric, name)[len(state) :]
                state += [(item if item.ndim else item[None])[:0] for item in added if torch.is_tensor(item)]
            setattr(metric, name, state)
            metric._computed = None
        self._saved_states = []

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = _save_states
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = _restore_states
