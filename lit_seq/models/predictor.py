"""Decode the reference model's hidden states to one line of text per example.

In shapes, R is the number of rows, W their padded width and D the hidden size. Predicted ids are padded with
`IGNORE`.
"""

from collections.abc import Callable
from functools import partial
from statistics import mode

import torch
from lightning import LightningModule
from torch import Tensor
from torch.nn import functional as F

from lit_seq.batch import Batch
from lit_seq.core.types import IGNORE
from lit_seq.core.validation import check_integer
from lit_seq.fields import FieldEncoders
from lit_seq.models.predictions import DecodedPrediction, concatenate_ids, find_word_starts, select_rows
from lit_seq.models.reference import ReferenceModel

_MAX_LOGIT_COUNT = 2**24


class Predictor(LightningModule):
    """Decode greedily, so that a prediction does not depend on the other examples in its batch.

    Args:
        model: A trained model.
        encoders: The fitted fields with which it was trained.
        max_new_tokens: The maximum number of tokens to generate for an example.

    Raises:
        ValueError: ``max_new_tokens`` is not a positive integer.
    """

    def __init__(self, model: ReferenceModel, encoders: FieldEncoders, max_new_tokens: int) -> None:
        super().__init__()
        check_integer("max_new_tokens", max_new_tokens, 1)
        self.model, self._task, self._max_new_tokens = model, model.task, max_new_tokens
        self._text_encoder, self._target_encoder = encoders[model.task.text], encoders[model.task.target]
        self._ids_by_role = self._target_encoder.vocabulary.roles
        self._suppressed_ids = list(self._target_encoder.special_ids) if model.task.kind == "token" else []

    def predict_step(self, batch: Batch, batch_idx: int) -> list[DecodedPrediction]:
        """Return the prediction for each row of a padded ``batch``."""
        text = batch[self._task.text]
        input_ids, token_mask = text["input_ids"], text["attention_mask"]
        word_ids = input_ids[:, :0]
        match self._task.kind:
            case "token":
                predicted_ids = self._fill_masks(input_ids, token_mask)
            case "next":
                predicted_ids = self._continue_prompts(input_ids, token_mask)
            case "sequence":
                run_decoder = partial(self.model.compute_decoder_states, input_ids, token_mask)
                predicted_ids = self._generate_ids(lambda ids: run_decoder(ids)[:, -1], input_ids)
            case "label":
                predicted_ids = self._predict_classes(self.model.pool_segments(batch))[:, None]
            case _:
                predicted_ids, word_ids = self._tag_tokens(batch, input_ids, token_mask)
        rows = (select_rows(ids, ids != IGNORE) for ids in (predicted_ids, word_ids))
        return list(map(self._decode_ids, *rows))

    def join_segments(self, segments: list[DecodedPrediction]) -> DecodedPrediction:
        """Return the prediction for an example that was split over rows, from those of its ``segments``."""
        if self._task.kind == "next":
            return segments[-1]
        ids = concatenate_ids(segments)
        return self._decode_ids([mode(ids)] if self._task.kind == "label" else ids, [])

    def _fill_masks(self, input_ids: Tensor, token_mask: Tensor) -> Tensor:
        """Return ``input_ids`` with each mask or unknown token replaced by the most probable token."""
        mask_id = self._ids_by_role.get("mask", self._ids_by_role.get("unk", IGNORE))
        unknown_id = self._ids_by_role.get("unk", mask_id)
        is_masked = token_mask & ((input_ids == mask_id) | (input_ids == unknown_id))
        states = self.model.encode_padded(input_ids.masked_fill(is_masked, mask_id), token_mask)
        filled_ids = input_ids.masked_scatter(is_masked, self._predict_classes(states[is_masked]))
        return filled_ids.masked_fill(~token_mask, IGNORE)

    def _tag_tokens(self, batch: Batch, input_ids: Tensor, token_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return a class for each token or first subword between the prefix and suffix, and its word id."""
        token_counts, word_ids = token_mask.cumsum(1), input_ids[:, :0]
        prefix_length = len(self._text_encoder.prefix)
        suffix_start = token_counts[:, -1:] - len(self._text_encoder.suffix)
        is_tagged = token_mask & (token_counts > prefix_length) & (token_counts <= suffix_start)
        if self._task.kind == "tags" and "word_ids" in batch["meta"]:
            word_ids = batch["meta"]["word_ids"][self._task.text]
            is_tagged &= find_word_starts(word_ids)
            word_ids = word_ids.masked_fill(~is_tagged, IGNORE)
        class_ids = self._predict_classes(self.model(batch)[is_tagged])
        return torch.full_like(input_ids, IGNORE).masked_scatter(is_tagged, class_ids), word_ids

    def _continue_prompts(self, input_ids: Tensor, token_mask: Tensor) -> Tensor:
        # A prompt that is joined with an answer is encoded without the end token, but a plain text has it.
        if not self._text_encoder.field.is_joined:
            token_counts = token_mask.cumsum(1)
            prompt_lengths = (token_counts[:, -1:] - len(self._text_encoder.suffix)).clamp(min=1)
            token_mask = token_mask & (token_counts <= prompt_lengths)

        def compute_last_state(generated_ids: Tensor) -> Tensor:
            extended_mask = F.pad(token_mask, (0, generated_ids.shape[1]), value=True)
            states = self.model.encode_padded(torch.cat([input_ids, generated_ids], dim=1), extended_mask)
            return states[torch.arange(len(input_ids)), extended_mask.cumsum(1).argmax(1)]

        return self._generate_ids(compute_last_state, input_ids)

    def _generate_ids(self, compute_last_state: Callable[[Tensor], Tensor], input_ids: Tensor) -> Tensor:
        """Generate up to the end token. ``compute_last_state`` maps the ids so far [R, T] to [R, D]."""
        generated_ids = input_ids[:, :0]
        is_finished = generated_ids.bool()
        for _ in range(self._max_new_tokens):
            next_ids = self._predict_classes(compute_last_state(generated_ids))
            generated_ids = torch.cat([generated_ids, next_ids[:, None]], dim=1)
            is_finished = (generated_ids == self._ids_by_role.get("eos", IGNORE)).cumsum(1) > 0
            if is_finished[:, -1].all():
                break
        return generated_ids.masked_fill(is_finished, IGNORE)

    def _predict_classes(self, states: Tensor) -> Tensor:
        """Return the most probable class [N] for ``states`` [N, D], in chunks that bound the memory use."""
        class_ids = []
        for chunk in torch.split(states, max(_MAX_LOGIT_COUNT // self._task.outputs, 1)):
            log_probs = self.model.output(chunk)
            log_probs[:, self._suppressed_ids] = -torch.inf
            class_ids.append(log_probs.argmax(-1))
        return torch.cat(class_ids)

    def _decode_ids(self, ids: list[int], word_ids: list[int]) -> DecodedPrediction:
        encoder = None if self._task.kind == "replaced" else self._target_encoder
        return DecodedPrediction.from_ids(encoder, ids, word_ids)
