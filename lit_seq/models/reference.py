"""The reference model: a small Transformer whose task is inferred from its data.

In shapes, R is the number of rows, W their padded width and D the hidden size.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional as F

from lit_seq.batch import Batch
from lit_seq.core.types import IGNORE
from lit_seq.core.validation import check_integer
from lit_seq.datamodule import SequenceDataModule
from lit_seq.models.evaluation_sets import get_metric_prefixes
from lit_seq.models.task import Task, infer_task
from lit_seq.models.transformer import AdaptiveSoftmax, Transformer


class ReferenceModel(LightningModule):
    """Predict masked, next or replaced tokens, a target sequence, tags or a label, padded or packed.

    It logs ``train/loss``, ``val/loss`` and ``test/loss``, or ``val/NAME/loss`` for each of several sets.
    Checkpoints store the names of its arguments and submodules.

    Args:
        width: The hidden size D.
        layers: The number of Transformer blocks.
        heads: The number of attention heads in a block.
        dropout: The dropout probability.
        learning_rate: The peak learning rate of AdamW.
        warmup_steps: The number of steps to the peak. The rate then decays with the inverse square root of
            the step, which is independent of ``max_steps``, so a finished run can be extended exactly.
        weight_decay: The weight decay of AdamW.
        task: The attributes of a `Task`, as stored in a checkpoint. By default, inferred from the DataModule.

    Raises:
        ValueError: An argument is out of range, or ``width`` is not a multiple of ``2 * heads``.
    """

    task: Task

    def __init__(
        self,
        width: int = 64,
        layers: int = 2,
        heads: int = 2,
        dropout: float = 0.1,
        learning_rate: float = 0.003,
        warmup_steps: int = 50,
        weight_decay: float = 0.01,
        task: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        for name in ("width", "layers", "heads", "warmup_steps"):
            check_integer(name, self.hparams[name], 1)
        for name in ("dropout", "learning_rate", "weight_decay"):
            if type(value := self.hparams[name]) not in (int, float) or not 0 <= value < 1:
                raise ValueError(f"`{name}` must be a number in [0, 1), got {value!r}.")
        if width % (2 * heads):
            raise ValueError(f"`width` must be a multiple of 2 * `heads` = {2 * heads}, got {width}.")
        self.transformer = Transformer(width, layers, heads, dropout)
        if task is not None:
            self._create_task_layers(Task(**task))

    def configure_task(self, data: SequenceDataModule) -> None:
        """Create the embeddings and the output layer for the task of ``data``, unless they exist.

        Raises:
            ValueError: The fields and objectives of ``data`` do not define exactly one supported task.
        """
        if self.hparams["task"] is None:
            self._create_task_layers(infer_task(data))

    def check_architecture(self, saved_hparams: Mapping[str, Any]) -> None:
        """Raise `ValueError` if a checkpoint with ``saved_hparams`` has weights of another architecture."""
        for name in ("width", "layers", "heads", "task"):
            if (saved := saved_hparams.get(name)) != self.hparams[name]:
                raise ValueError(f"`{name}` must be {saved} as in the checkpoint, got {self.hparams[name]}.")

    def setup(self, stage: str) -> None:
        self.configure_task(self.trainer.datamodule)  # type: ignore[attr-defined]

    def forward(self, batch: Batch) -> Tensor:
        """Return the hidden states [R, W, D] of the text. None depends on padding or on another example."""
        text, meta = batch[self.task.text], batch["meta"]
        if "segment_ids" not in meta:
            return self.encode_padded(text["input_ids"], text["attention_mask"])
        # `segment_ids` is present for every value of `Packing.attention`.
        same_segment = meta["segment_ids"][:, :, None] == meta["segment_ids"][:, None, :]
        return self._encode_tokens(text["input_ids"], meta["positions"], same_segment)

    def encode_padded(self, input_ids: Tensor, token_mask: Tensor) -> Tensor:
        """Return the hidden states [R, W, D] of ``input_ids`` [R, W]. ``token_mask`` is false at padding."""
        return self._encode_tokens(input_ids, token_mask.cumsum(1) - 1, token_mask[:, None])

    def compute_decoder_states(self, input_ids: Tensor, token_mask: Tensor, target_ids: Tensor) -> Tensor:
        """Run the model as a prefix LM: a target token attends to the source and to earlier target tokens.

        Args:
            input_ids: The source [R, W].
            token_mask: Bool [R, W], false at the source's padding.
            target_ids: The target so far [R, T].

        Returns:
            The hidden states [R, T + 1, D] that predict each of ``target_ids`` and the next token.
        """
        decoder_ids = F.pad(target_ids, (1, 0), value=self.task.outputs)  # the start token's id
        embeddings = torch.cat([self.embed(input_ids), self.embed_written(decoder_ids)], dim=1)
        decoder_positions = torch.arange(decoder_ids.shape[1], device=input_ids.device).expand_as(decoder_ids)
        causal_order = torch.cat([torch.full_like(input_ids, -1), decoder_positions], dim=1)
        key_mask = F.pad(token_mask, (0, decoder_ids.shape[1]), value=True)
        attention_mask = (causal_order[:, :, None] >= causal_order[:, None]) & key_mask[:, None]
        position_ids = torch.cat([token_mask.cumsum(1) - 1, decoder_positions], dim=1)
        states: Tensor = self.transformer(embeddings, position_ids, attention_mask)
        return states[:, input_ids.shape[1] :]

    def pool_segments(self, batch: Batch) -> Tensor:
        """Return the mean hidden state [S, D] of each of the S segments of ``batch``."""
        text, meta = batch[self.task.text], batch["meta"]
        token_mask = meta["segment_ids"] >= 0 if "segment_ids" in meta else text["attention_mask"]
        lengths = meta["lengths"][self.task.text]
        states: Tensor = self(batch)[token_mask].float()
        segment_ids = torch.repeat_interleave(lengths, output_size=len(states))
        sums = states.new_zeros(len(lengths), states.shape[1]).index_add(0, segment_ids, states)
        return sums.div(lengths.clamp(min=1)[:, None]).to(self.output.head.weight.dtype)

    def compute_target_states(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the hidden states [N, D] that predict the N targets of ``batch``, and the targets [N]."""
        kind, text = self.task.kind, batch[self.task.text]
        labels = batch[self.task.target] if kind in ("tags", "label") else text["labels"]
        if kind == "sequence":
            target_ids = labels[:, :-1].clamp(min=0)
            states = self.compute_decoder_states(text["input_ids"], text["attention_mask"], target_ids)
        elif kind == "next":
            states, labels = self(batch)[:, :-1], labels[:, 1:]
        else:
            states = self.pool_segments(batch) if kind == "label" else self(batch)
        is_target = labels != IGNORE
        return states[is_target], labels[is_target]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss: Tensor = self.output.compute_loss(*self.compute_target_states(batch)) * batch["loss_weight"]
        self.log("train/loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._log_metrics(batch, dataloader_idx)

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._log_metrics(batch, dataloader_idx)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        learning_rate, weight_decay = self.hparams["learning_rate"], self.hparams["weight_decay"]
        optimizer = torch.optim.AdamW(self.parameters(), learning_rate, weight_decay=weight_decay)
        lr_lambda = partial(_compute_lr_factor, self.hparams["warmup_steps"])
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lr_lambda)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _create_task_layers(self, task: Task) -> None:
        self.task, self.hparams["task"] = task, asdict(task)
        hidden_size = self.hparams["width"]
        self.embed = _create_embedding(task.inputs, hidden_size)
        if task.kind == "sequence":  # the decoder's embedding, with one more row for the start token
            self.embed_written = _create_embedding(task.outputs + 1, hidden_size)
        self.output = AdaptiveSoftmax(hidden_size, task.outputs)

    def _encode_tokens(self, input_ids: Tensor, position_ids: Tensor, attention_mask: Tensor) -> Tensor:
        if self.task.kind == "next":
            attention_mask = attention_mask.expand(-1, input_ids.shape[1], -1).tril()
        states: Tensor = self.transformer(self.embed(input_ids), position_ids, attention_mask)
        return states

    def _log_metrics(self, batch: Batch, dataloader_idx: int) -> None:
        states, targets = self.compute_target_states(batch)
        metrics = {"loss": self.output.compute_loss(states, targets)}
        if self.task.kind in ("replaced", "tags", "label"):
            metrics["accuracy"] = (self.output(states).argmax(-1) == targets).sum() / max(len(targets), 1)
        prefix = get_metric_prefixes(self.trainer)[dataloader_idx]
        for name, value in metrics.items():
            self.log(
                f"{prefix}/{name}", value, batch_size=len(targets), sync_dist=True, add_dataloader_idx=False
            )


def _create_embedding(num_embeddings: int, hidden_size: int) -> nn.Embedding:
    embedding = nn.Embedding(num_embeddings, hidden_size)
    nn.init.normal_(embedding.weight, std=hidden_size**-0.5)
    return embedding


def _compute_lr_factor(warmup_steps: int, step: int) -> float:
    progress = (step + 1) / warmup_steps
    return min(progress, 1 / math.sqrt(progress))
