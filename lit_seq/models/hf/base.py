"""What the pretrained models of all tasks share: the task, the steps, the optimizer and the checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any, ClassVar, NoReturn, cast

import torch
from lightning import LightningModule
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MeanMetric, Metric

from lit_seq.attention.varlen import VARLEN_IMPLEMENTATION
from lit_seq.batch import Batch
from lit_seq.batching import Packing
from lit_seq.core.config import to_container
from lit_seq.core.types import IGNORE
from lit_seq.core.validation import check_integer
from lit_seq.datamodule import SequenceDataModule
from lit_seq.fields import FieldEncoder, Passthrough, Preference
from lit_seq.fields.token_field import BUILT_IN_TOKENIZERS, TokenEncoder, TokenField
from lit_seq.models.evaluation_sets import get_metric_prefixes
from lit_seq.models.hf.loading import ModelLoader, get_architecture
from lit_seq.models.hf.lora import Lora
from lit_seq.models.task import Task, TaskKind, find_tasks

MODEL_CLASS_KEY = "lit_seq_model_class"
"""The key under which a checkpoint names the class of an `HFModel`."""


class HFModel(LightningModule):
    """Fine-tune a pretrained ``transformers`` model on a `SequenceDataModule`. Each task is a subclass.

    It logs ``train/loss``, and the loss and the task's metrics under ``val/`` and ``test/``, or under
    ``val/NAME/`` for each of several sets. A checkpoint loads without the pretrained files.

    Args:
        name: A Hub name or a directory. Code from its repository is never run.
        learning_rate: The peak learning rate of AdamW. The default is 5e-5, or 3e-4 with LoRA.
        warmup_ratio: The fraction of the run in which the rate rises linearly. It then falls linearly to 0.
        weight_decay: The weight decay of matrices. Biases and normalization layers have none.
        lora: A `Lora` or its arguments. By default, all weights are trained.
        dtype: The type of the weights. ``"bfloat16"`` halves the memory of those that LoRA freezes.
        attention: The ``attn_implementation``. The default is padding-free for packed batches in half
            precision on CUDA, if the model allows it, and otherwise the model's.
        gradient_checkpointing: Recompute activations in the backward pass, to save memory.
        max_new_tokens: The generation limit of a causal or sequence-to-sequence model.
        architecture: The task and the model's configs, as stored in a checkpoint. If it is provided, the
            weights are left uninitialized for the checkpoint to replace.

    Attributes:
        model: The ``transformers`` model, in a ``peft`` wrapper with LoRA. `configure_task` creates it.
        task: The fields that it reads and predicts.

    Raises:
        ValueError: An argument is out of range.
    """

    auto_class: ClassVar[str]
    """The ``transformers`` class that loads the model."""
    task_kind: ClassVar[TaskKind]
    required_data: ClassVar[str]
    """Describes the DataModule that the task requires, for error messages."""

    model: Any
    task: Task
    text_encoder: TokenEncoder[Any]
    target_encoder: FieldEncoder[Any]

    def __init__(
        self,
        name: str,
        *,
        learning_rate: float | None = None,
        warmup_ratio: float = 0.1,
        weight_decay: float = 0.01,
        lora: Lora | Mapping[str, Any] | None = None,
        dtype: str = "float32",
        attention: str | None = None,
        gradient_checkpointing: bool = False,
        max_new_tokens: int = 64,
        architecture: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        lora = to_container(lora)
        self._lora = lora if isinstance(lora, Lora) else Lora(**lora or {})
        if learning_rate is None:
            learning_rate = 3e-4 if self._lora.rank else 5e-5
        # Plain values, so that a checkpoint loads with `weights_only=True`.
        self.hparams.update(name=str(name), lora=asdict(self._lora), learning_rate=learning_rate)
        for key in ("learning_rate", "warmup_ratio", "weight_decay"):
            if type(value := self.hparams[key]) not in (int, float) or not 0 <= value <= 1:
                raise ValueError(f"`{key}` must be a number in [0, 1], got {value!r}.")
        self._loader = ModelLoader(self.auto_class, dtype, attention)
        check_integer("max_new_tokens", max_new_tokens, 1)
        self.metrics = nn.ModuleList()
        if architecture is not None:
            self.task = Task(**architecture["task"])
            self._set_model(self._loader.create_uninitialized(architecture))

    def configure_task(self, data: SequenceDataModule) -> None:
        """Load the pretrained model with a head for ``data``, unless it exists. A Trainer calls this.

        Raises:
            ValueError: ``data`` does not define the task, or ``name`` cannot be loaded.
        """
        is_new = self.hparams["architecture"] is None
        if is_new:
            self.task = self._infer_task(data)
        self.text_encoder = cast(TokenEncoder[Any], data.pipeline.encoders[self.task.text])
        self.target_encoder = data.pipeline.encoders[self.task.target]
        if is_new:
            model = self._load_pretrained_model()
            self.hparams["architecture"] = {"task": asdict(self.task), **get_architecture(model)}
            self._set_model(model)

    def check_architecture(self, saved_hparams: Mapping[str, Any]) -> None:
        """Raise `ValueError` if a checkpoint with ``saved_hparams`` has weights of another architecture."""
        saved_task = (saved_hparams.get("architecture") or {}).get("task")
        for key, saved, current in [
            ("task", saved_task, asdict(self.task)),
            ("lora", saved_hparams.get("lora"), self.hparams["lora"]),
        ]:
            if saved != current:
                raise ValueError(f"`{key}` must be {saved} as in the checkpoint, got {current}.")

    def get_head_settings(self) -> dict[str, Any]:
        """Return the arguments of ``from_pretrained`` that fit the model's head to the data."""
        return {}

    def adapt_pretrained_head(self, model: Any) -> None:
        """Adapt the weights of the head of ``model`` to the data, before any adapters are added."""

    def compute_logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits [N, classes] for the targets of ``batch``, and their labels, or -100 for none."""
        raise NotImplementedError

    def sum_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the sum of the losses for the result of `compute_logits`."""
        return F.cross_entropy(logits.float(), labels, reduction="sum")

    def create_metrics(self) -> dict[str, Metric]:
        """Return the metrics of one evaluation set, by name."""
        return {"accuracy": MeanMetric()}

    def update_metrics(self, metrics: Any, batch: Batch, logits: Tensor, labels: Tensor) -> None:
        """Update the ``metrics`` from `create_metrics` with the result of `compute_logits`."""
        metrics["accuracy"].update(logits.argmax(-1) == labels, labels != IGNORE)

    def forward(self, **inputs: Any) -> Any:
        """Call `model`."""
        return self.model(**inputs)

    def get_inputs(self, batch: Batch) -> dict[str, Any]:
        """Return the model's arguments in ``batch``, without the labels."""
        return {key: value for key, value in batch[self.task.text].items() if key != "labels"}

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        self.configure_task(data)
        if self.hparams["attention"] is None and self._can_use_varlen_kernel(data):
            self.model.set_attn_implementation(VARLEN_IMPLEMENTATION)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.sum_losses(*self.compute_logits(batch)) / max(batch["meta"]["targets"], 1)
        weighted_loss: Tensor = loss * batch["loss_weight"]
        # Logging to the progress bar waits for the device.
        if (self.global_step + 1) % max(self.trainer.log_every_n_steps, 1) == 0:  # type: ignore[attr-defined]
            self.log("train/loss", weighted_loss, prog_bar=True, sync_dist=True)
        return weighted_loss

    def on_validation_epoch_start(self) -> None:
        metrics = (nn.ModuleDict(self.create_metrics()) for _ in get_metric_prefixes(self.trainer))
        self.metrics = nn.ModuleList(metrics).to(self.device)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        logits, labels = self.compute_logits(batch)
        loss = self.sum_losses(logits, labels) / max(batch["meta"]["targets"], 1)
        prefix = get_metric_prefixes(self.trainer)[dataloader_idx]
        self.log(
            f"{prefix}/loss",
            loss,
            batch_size=batch["meta"]["targets"],
            sync_dist=True,
            add_dataloader_idx=False,
        )
        self.update_metrics(self.metrics[dataloader_idx], batch, logits, labels)

    def on_validation_epoch_end(self) -> None:
        for prefix, metrics in zip(get_metric_prefixes(self.trainer), self.metrics, strict=True):
            for name, metric in metrics.named_children():
                value = cast(Metric, metric).compute()
                self.log(f"{prefix}/{name}", value, sync_dist=True, add_dataloader_idx=False)

    on_test_epoch_start, test_step = on_validation_epoch_start, validation_step
    on_test_epoch_end = on_validation_epoch_end

    def configure_optimizers(self) -> OptimizerLRScheduler:
        step_count = self.trainer.estimated_stepping_batches
        if not 0 <= step_count < math.inf:
            raise ValueError("The learning rate decays over the run, so set `max_steps` or `max_epochs`.")
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [each for each in parameters if each.ndim > 1]},
            {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0},
        ]
        # Lightning cannot clip the gradients that a fused optimizer unscales.
        is_fused = self.trainer.precision != "16-mixed"
        optimizer = torch.optim.AdamW(
            groups, self.hparams["learning_rate"], weight_decay=self.hparams["weight_decay"], fused=is_fused
        )
        warmup_steps = math.ceil(self.hparams["warmup_ratio"] * step_count)
        lr_lambda = partial(_compute_lr_factor, warmup_steps, int(step_count))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lr_lambda)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        plugin = self.trainer.precision_plugin
        if isinstance(plugin, MixedPrecision):
            # Its override rejects a fused optimizer even in bf16, where no gradient is scaled.
            algorithm = GradClipAlgorithmType(gradient_clip_algorithm or "norm")
            Precision.clip_gradients(plugin, optimizer, gradient_clip_val or 0, algorithm)
        else:
            super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[MODEL_CLASS_KEY] = f"{type(self).__module__}.{type(self).__qualname__}"

    def _infer_task(self, data: SequenceDataModule) -> Task:
        """Return the task of ``data``. What the settings alone rule out raises before the slow build."""
        for name, field in data.fields.items():
            if isinstance(field, Preference):
                self._raise_unsupported(f"the preference pairs of {name!r}")
            if isinstance(field, TokenField) and field.tokenizer in BUILT_IN_TOKENIZERS:
                raise ValueError(
                    f"`tokenizer` of the field {name!r} must be that of the pretrained model, got "
                    f"{field.tokenizer!r}. Set it to {self.hparams['name']!r}."
                )
        tasks = find_tasks(data)
        if [kind for kind, *_ in tasks] != [self.task_kind]:
            self._raise_unsupported(" and ".join(tasks.values()) or "no objective or target field")
        ((kind, text, target),) = tasks
        encoders = data.pipeline.encoders
        if not isinstance(encoders[text], TokenEncoder) or encoders[target].vocab is None:
            self._raise_unsupported(f"the input {text!r} and the target {target!r}")
        for name, field in data.fields.items():
            if name not in (text, target) and not isinstance(field, Passthrough):
                self._raise_unsupported(f"the additional field {name!r}")
        return Task(kind, text, target, len(data.vocab(text)), len(data.vocab(target)))

    def _raise_unsupported(self, actual: str) -> NoReturn:
        raise ValueError(f"The data of {type(self).__name__} must have {self.required_data}, got {actual}.")

    def _load_pretrained_model(self) -> Any:
        model = self._loader.load_pretrained(self.hparams["name"], self.get_head_settings())
        self.adapt_pretrained_head(model)
        if self.task.inputs > len(model.get_input_embeddings().weight):  # the tokenizer has added tokens
            model.resize_token_embeddings(self.task.inputs)
        roles = self.text_encoder.vocabulary.roles
        if getattr(model.config, "pad_token_id", None) is None and self.task.kind == "label":
            model.config.pad_token_id = roles["pad"]  # a decoder classifies the last token before it
        if model.can_generate():
            generation = model.generation_config
            eos_ids = generation.eos_token_id
            eos_ids = [*(eos_ids if isinstance(eos_ids, list) else [eos_ids]), roles.get("eos")]
            generation.eos_token_id = [each for each in dict.fromkeys(eos_ids) if each is not None] or None
            generation.pad_token_id = roles["pad"]
        return model

    def _set_model(self, model: Any) -> None:
        for name, parameter in model.named_parameters():
            # An export omits these, such as Marian's sinusoids, but `from_pretrained` unfreezes them.
            if name in (model._keys_to_ignore_on_save or ()):
                parameter.requires_grad_(False)
        if self.hparams["gradient_checkpointing"]:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        has_new_head = self.task.kind in ("label", "tags")
        # `from_pretrained` disables dropout, and Lightning keeps the mode of each submodule.
        self.model = self._lora.add_adapters(model, has_new_head).train(self.training)

    def _can_use_varlen_kernel(self, data: SequenceDataModule) -> bool:
        return (
            isinstance(data.batching, Packing)
            and data.batching.attention == "auto"
            and data.batching.causal is None
            and self.trainer.strategy.root_device.type == "cuda"
            and "16" in self.trainer.precision
            and self.model.is_backend_compatible()
        )


def _compute_lr_factor(warmup_steps: int, step_count: int, step: int) -> float:
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return max(step_count - step, 0) / max(step_count - warmup_steps, 1)
