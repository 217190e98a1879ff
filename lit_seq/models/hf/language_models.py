"""Pretrained causal, masked and sequence-to-sequence language models."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import Metric
from torchmetrics.text import SacreBLEUScore

from lit_seq.batch import Batch
from lit_seq.labels import select_labels
from lit_seq.models.hf.base import HFModel
from lit_seq.models.hf.metrics import Perplexity
from lit_seq.models.predictions import DecodedPrediction, concatenate_ids, select_rows


class _LanguageModel(HFModel):
    """A model with a logit for each token of the vocabulary, which it computes only at labeled positions."""

    def compute_logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        indices, labels = select_labels(batch, self.task.text, shift=self.task.kind == "next")
        return self._compute_logits_at(indices, self.get_inputs(batch)), labels

    def create_metrics(self) -> dict[str, Metric]:
        return {"perplexity": Perplexity()} | super().create_metrics()

    def update_metrics(self, metrics: Any, batch: Batch, logits: Tensor, labels: Tensor) -> None:
        super().update_metrics(metrics, batch, logits, labels)
        target_count = batch["meta"]["targets"]
        metrics["perplexity"].update(self.sum_losses(logits, labels) / max(target_count, 1), target_count)

    def _compute_logits_at(self, indices: Tensor, inputs: dict[str, Any]) -> Tensor:
        """Return the logits [N, vocabulary] at ``indices`` [N] into the flattened positions.

        A hook shortens the input of the output layer, so the model still scales or caps its logits.
        """
        is_selected = False

        def select_states(layer: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            nonlocal is_selected
            is_selected = True
            return arguments[0].flatten(0, 1).index_select(0, indices)[None]

        with self.model.get_output_embeddings().register_forward_pre_hook(select_states):
            logits: Tensor = self(**inputs).logits.flatten(0, 1)
        # MobileBERT multiplies by the layer's weight instead of calling it.
        return logits if is_selected else logits.index_select(0, indices)

    def _generate_texts(self, input_ids: Tensor, attention_mask: Tensor) -> list[str]:
        """Return the text that the model generates for each row, without sampling and up to an end token."""
        ids = self.model.generate(
            input_ids=input_ids,
            attention_mask=attention_mask.long(),
            max_new_tokens=self.hparams["max_new_tokens"],
            do_sample=False,
        )
        ids = ids[:, 1 if self.task.kind == "sequence" else input_ids.shape[1] :]
        is_end = torch.isin(ids, ids.new_tensor(self.model.generation_config.eos_token_id or []))
        return list(map(self.target_encoder.decode, select_rows(ids, is_end.cumsum(1) == 0)))


class HFCausalLM(_LanguageModel):
    """Predict the next token of texts, answers or chats. The metrics are ``perplexity`` and ``accuracy``."""

    auto_class = "AutoModelForCausalLM"
    task_kind, required_data = "next", "one text field and the objective CausalLM (augment=causal)"

    def get_inputs(self, batch: Batch) -> dict[str, Any]:
        return super().get_inputs(batch) | {"use_cache": False}

    def predict_step(self, batch: Batch, batch_idx: int) -> list[str]:
        """Return the continuation of each prompt, from as much of its end as fits the model."""
        # The batch has only a segment of a long prompt, and the end token after a plain text.
        column = self.trainer.datamodule.store("predict").columns[self.task.text]  # type: ignore[attr-defined]
        encoder, limit = self.text_encoder, self._get_prompt_limit()
        prefix_length, suffix_length = len(encoder.prefix), 0 if encoder.is_joined else len(encoder.suffix)
        is_first = (batch["meta"]["start"] == 0) & (batch["index"] >= 0)
        prompts = []
        for index in batch["index"][is_first].tolist():
            stored = column.values[column.offsets[index] : column.offsets[index + 1]]
            ids = stored[prefix_length : len(stored) - suffix_length][prefix_length - limit :]
            prompts.append(torch.tensor([*encoder.prefix, *ids.tolist()], dtype=torch.int64))
        texts = []
        if prompts:
            padded = pad_sequence(prompts, True, padding_value=-1, padding_side="left").to(self.device)
            texts = self._generate_texts(padded.masked_fill(padded < 0, encoder.pad), padded >= 0)
        remaining = iter(texts)
        return [next(remaining) if has_text else "" for has_text in is_first.tolist()]

    def join_segments(self, segments: list[str]) -> str:
        """Return the continuation of a long prompt, which is the prediction for its first segment."""
        return segments[0]

    def _get_prompt_limit(self) -> int:
        position_count: int = getattr(self.model.config, "max_position_embeddings", None) or 2**31
        max_new_tokens: int = self.hparams["max_new_tokens"]
        if position_count - max_new_tokens <= len(self.text_encoder.prefix):
            raise ValueError(
                f"`max_new_tokens` must leave room for a prompt in the model's {position_count} positions, "
                f"got {max_new_tokens}."
            )
        return position_count - max_new_tokens


class HFMaskedLM(_LanguageModel):
    """Predict masked tokens. The metrics are ``perplexity`` and ``accuracy``."""

    auto_class = "AutoModelForMaskedLM"
    task_kind, required_data = "token", "one text field and a masking objective, such as augment=mask"

    def predict_step(self, batch: Batch, batch_idx: int) -> list[DecodedPrediction]:
        """Return each text of a padded ``batch``, with the most probable token in place of each mask."""
        inputs, encoder = self.get_inputs(batch), self.text_encoder
        ids = inputs["input_ids"]
        is_masked = ids == encoder.vocabulary.roles["mask"]
        logits = self._compute_logits_at(is_masked.flatten().nonzero()[:, 0], inputs)[:, : self.task.outputs]
        logits[:, list(encoder.special_ids)] = -torch.inf
        rows = select_rows(ids.masked_scatter(is_masked, logits.argmax(1)), inputs["attention_mask"])
        return [DecodedPrediction.from_ids(encoder, row) for row in rows]

    def join_segments(self, segments: list[DecodedPrediction]) -> DecodedPrediction:
        """Return the text of an example that was split over rows."""
        return DecodedPrediction.from_ids(self.text_encoder, concatenate_ids(segments))


class HFSeq2SeqLM(_LanguageModel):
    """Generate a target text from a source with an encoder-decoder.

    The metrics are ``perplexity`` and ``accuracy``. A test also generates, and gives ``bleu`` in [0, 1].
    """

    auto_class = "AutoModelForSeq2SeqLM"
    task_kind, required_data = "sequence", "the objective SeqToSeq (augment=seq2seq), or augment=t5 or bart"

    def compute_logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        targets = batch[self.task.text]["labels"]
        if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            decoder_ids = self.model.prepare_decoder_input_ids_from_labels(labels=targets)
        else:
            decoder_ids = F.pad(targets, (1, -1), value=self.model.config.decoder_start_token_id)
            decoder_ids = decoder_ids.masked_fill(decoder_ids < 0, self.target_encoder.pad)
        indices, labels = select_labels(batch, self.task.text)
        inputs = self.get_inputs(batch) | {"decoder_input_ids": decoder_ids, "use_cache": False}
        return self._compute_logits_at(indices, inputs), labels

    def create_metrics(self) -> dict[str, Metric]:
        return super().create_metrics() | ({"bleu": SacreBLEUScore()} if self.trainer.testing else {})

    def update_metrics(self, metrics: Any, batch: Batch, logits: Tensor, labels: Tensor) -> None:
        super().update_metrics(metrics, batch, logits, labels)
        if "bleu" in metrics:
            references = self.target_encoder.decode(batch[self.task.text]["labels"])
            rows = zip(self.predict_step(batch, 0), references, batch["index"].tolist(), strict=True)
            pairs = [(text, [reference]) for text, reference, index in rows if index >= 0]
            metrics["bleu"].update([text for text, _ in pairs], [reference for _, reference in pairs])

    def predict_step(self, batch: Batch, batch_idx: int) -> list[str]:
        """Return the generated text for each source."""
        source = batch[self.task.text]
        return self._generate_texts(source["input_ids"], source["attention_mask"])
