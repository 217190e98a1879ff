"""Pretrained models that classify each example or each word."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric
from torchmetrics.classification import MulticlassF1Score, MultilabelF1Score

from lit_seq.batch import Batch
from lit_seq.core.types import IGNORE
from lit_seq.fields import FieldEncoder, Label
from lit_seq.fields.tokenization.pretrained import import_hf_module
from lit_seq.models.hf.base import HFModel
from lit_seq.models.hf.metrics import SpanF1, has_span_tags
from lit_seq.models.predictions import DecodedPrediction, concatenate_ids, find_word_starts, select_rows


def get_class_settings(encoder: FieldEncoder[Any]) -> dict[str, Any]:
    """Return the attributes of a ``transformers`` config that describe the classes of ``encoder``."""
    names = list(map(str, encoder.vocabulary))
    settings = {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
    if not isinstance(encoder.field, Label):
        return settings
    return settings | {
        "problem_type": f"{'multi' if encoder.field.multiple else 'single'}_label_classification"
    }


class _ClassificationModel(HFModel):
    """A model whose head has one output for each class of the data."""

    def get_head_settings(self) -> dict[str, Any]:
        return get_class_settings(self.target_encoder) | {"ignore_mismatched_sizes": True}

    def adapt_pretrained_head(self, model: Any) -> None:
        """Reorder the outputs of a head that was trained on the same class names in another order."""
        auto_config = import_hf_module("transformers").AutoConfig
        config = auto_config.from_pretrained(model.name_or_path, trust_remote_code=False)
        pretrained_ids = {str(name).lower(): index for index, name in config.id2label.items()}
        order = [pretrained_ids.get(str(name).lower(), -1) for name in self.target_encoder.vocabulary]
        if sorted(order) == list(range(config.num_labels)):
            layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
            output_layer = [each for each in layers if each.out_features == len(order)][-1]
            for parameter in output_layer.parameters():
                parameter.data = parameter.data[order]


class HFClassifier(_ClassificationModel):
    """Classify each text or pair of texts by a `Label`: one class, several, or scores.

    The metrics are ``accuracy`` and ``macro_f1``, or ``micro_f1`` and ``macro_f1`` for several classes.
    """

    auto_class = "AutoModelForSequenceClassification"
    task_kind, required_data = "label", "one text field, one Label and no objective"

    @property
    def _is_multi_label(self) -> bool:
        return bool(self.model.config.problem_type == "multi_label_classification")

    def compute_logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self(**self.get_inputs(batch)).logits, batch[self.task.target]

    def sum_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if labels.ndim == 1:
            return super().sum_losses(logits, labels)
        is_labeled = labels != IGNORE
        logits, scores = logits.float(), labels.float() * is_labeled
        if not self._is_multi_label:
            return F.cross_entropy(logits, scores, reduction="sum")
        return (
            F.binary_cross_entropy_with_logits(logits, scores, is_labeled.float(), reduction="none")
            .mean(1)
            .sum()
        )

    def create_metrics(self) -> dict[str, Metric]:
        class_count = self.task.outputs
        if self._is_multi_label:
            return {
                "micro_f1": MultilabelF1Score(class_count, average="micro", ignore_index=IGNORE),
                "macro_f1": MultilabelF1Score(class_count, average="macro", ignore_index=IGNORE),
            }
        return super().create_metrics() | {"macro_f1": MulticlassF1Score(class_count, ignore_index=IGNORE)}

    def update_metrics(self, metrics: Any, batch: Batch, logits: Tensor, labels: Tensor) -> None:
        if self._is_multi_label:
            for metric in metrics.values():
                metric.update(
                    (logits > 0).long(), (labels > 0.5).long().masked_fill(labels == IGNORE, IGNORE)
                )
            return
        if labels.ndim > 1:
            labels = labels.argmax(1).masked_fill(labels.amax(1) <= 0, IGNORE)
        super().update_metrics(metrics, batch, logits, labels)
        metrics["macro_f1"].update(logits.argmax(1), labels)

    def predict_step(self, batch: Batch, batch_idx: int) -> Any:
        """Return the class name of each text, or the list of its classes."""
        logits = self(**self.get_inputs(batch)).logits
        return self.target_encoder.decode((logits > 0).float() if self._is_multi_label else logits.argmax(1))

    def join_segments(self, segments: list[Any]) -> Any:
        """Return the prediction for the start of a text that was split, as truncation would."""
        return segments[0]


class HFTagger(_ClassificationModel):
    """Tag each word by a `Tags` field, from the word's first subword.

    The metrics are ``accuracy``, and ``f1`` over complete spans if the tags are like ``B-LOC`` and ``O``.
    """

    auto_class = "AutoModelForTokenClassification"
    task_kind, required_data = "tags", "one text field, one Tags field and no objective"

    def compute_logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self(**self.get_inputs(batch)).logits.flatten(0, 1), batch[self.task.target].flatten()

    def create_metrics(self) -> dict[str, Metric]:
        tags = list(map(str, self.target_encoder.vocabulary))
        return super().create_metrics() | ({"f1": SpanF1(tags)} if has_span_tags(tags) else {})

    def update_metrics(self, metrics: Any, batch: Batch, logits: Tensor, labels: Tensor) -> None:
        super().update_metrics(metrics, batch, logits, labels)
        if "f1" in metrics:
            meta, indices = batch["meta"], (labels != IGNORE).nonzero()[:, 0]
            width = batch[self.task.target].shape[1]
            segments = meta["segment_ids"].flatten()[indices] if "segment_ids" in meta else indices // width
            class_ids = logits[indices].argmax(1), labels[indices]
            metrics["f1"].update(batch["index"][segments], meta["start"][segments], *class_ids)

    def predict_step(self, batch: Batch, batch_idx: int) -> list[DecodedPrediction]:
        """Return the tags of each row of a padded ``batch``, separated by spaces."""
        word_ids = batch["meta"]["word_ids"][self.task.text]
        class_ids, is_start = self(**self.get_inputs(batch)).logits.argmax(-1), find_word_starts(word_ids)
        rows = zip(select_rows(class_ids, is_start), select_rows(word_ids, is_start), strict=True)
        return [DecodedPrediction.from_ids(self.target_encoder, *row) for row in rows]

    def join_segments(self, segments: list[DecodedPrediction]) -> DecodedPrediction:
        """Return the tags of an example that was split over rows."""
        return DecodedPrediction.from_ids(self.target_encoder, concatenate_ids(segments))
