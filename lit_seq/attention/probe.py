"""Run a ``transformers`` model on a few random examples, to observe how it treats a packed batch."""

import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import batched
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from lit_seq.attention.packed_batch import PackedFormat, build_packed_attention
from lit_seq.batch import Batch
from lit_seq.core.types import IGNORE

type _Rows = Sequence[list[int]]  # the lengths of the examples in each row

_COMPARED_FEATURES: Final = 512
_SHORT_ROW_WIDTH: Final = 16
_MAX_FLEX_WIDTH: Final = 1024
_MAX_FLAT_WIDTH: Final = 16384


class ModelProbe:
    """Random examples, and a model's outputs for them. Use it inside `preserve_model_state`.

    Args:
        model: A ``PreTrainedModel``, or a PEFT wrapper around one.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._device = model.device
        self._generator = torch.Generator().manual_seed(0)

    @cached_property
    def is_causal(self) -> bool:
        """Whether the model's own mask hides later tokens."""
        ids = self._draw_ids(4)
        changed = torch.cat([ids[:2], self._draw_ids(2, avoid=ids[2:])])
        first, second = (self._run({"input_ids": each[None]})[0, :2] for each in (ids, changed))
        return _measure_error(first, second) <= self._get_leak_tolerance()

    def shifts_labels(self) -> bool:
        """Return whether the model's loss scores a label with the logits of the position before it."""
        ids = self._draw_ids(4)[None]
        # Counted from the end, because prompt tuning prepends positions.
        previous, current = self.model(input_ids=ids).logits[0, -2:].float()
        gaps = current - previous
        tokens = torch.stack([gaps.argmin(), gaps.argmax()])
        first, second = (
            self.model(input_ids=ids, labels=F.pad(token.view(1, 1), (3, 0), value=IGNORE)).loss
            for token in tokens
        )
        # The difference of two losses is the difference of two logits, whatever else the loss contains.
        previous_error, current_error = (
            (first - second - each[tokens].diff()).abs() for each in (previous, current)
        )
        return not current_error < previous_error / 2

    def supports_left_padding(self, first_position: int) -> bool:
        """Return whether padding before an example, with position ids, leaves its outputs unchanged."""
        ids, columns = self._draw_ids(8), torch.arange(16, device=self._device)
        inputs = {
            "input_ids": F.pad(ids, (8, 0), value=getattr(self._config, "pad_token_id", None) or 0)[None],
            "attention_mask": columns[None] >= 8,
            "position_ids": (columns[None] - 8).clamp(min=0) + first_position,
        }
        expected = self._run({"input_ids": ids[None]})[0]
        return _measure_error(self._run(inputs)[0, 8:], expected) <= self._tolerance

    def find_error(self, format: PackedFormat, length: int, row_count: int) -> str | None:
        """Return why the packed outputs differ from the unpacked ones, if they do.

        Args:
            format: The format to verify.
            length: The width of the real rows.
            row_count: Their number in a batch. FlashAttention reads the position ids only if it is 1.
        """
        width = max(min(length, _SHORT_ROW_WIDTH), 4)
        short = width // 4
        # Examples at the start, in the middle and at the end of a row, and one row with padding.
        rows = [[short + 1, short, width - 2 * short - 1], [short, short + 1]][:row_count]
        if not self._isolates_examples(rows, format):
            return "examples affect each other"
        if format.causal != self.is_causal:  # then only examples within any window show wrong position ids
            native_format = replace(format, causal=self.is_causal)
            if self._compare_with_unpacked([[2] * (width // 2)], native_format) > self._tolerance:
                return f"its position ids do not start at {format.first_position}"
        for each in (rows, *self._create_full_rows(format, length, row_count)):
            if (error := self._compare_with_unpacked(each, format)) > self._tolerance:
                return f"in rows of {sum(each[0])} tokens, they differ from the unpacked by {error:.2%}"
        if self._takes_labels:  # the loss of some heads fails on a pairwise mask
            self._compute_loss(self._pack(self._draw_examples(rows), rows, format)["text"])
        return None

    def _create_full_rows(self, format: PackedFormat, length: int, row_count: int) -> Iterable[_Rows]:
        """Return batches that are long enough to show windows, and a dependence on the column."""
        # Uncompiled flex attention stores all scores, and the reference for a flat row has a dense mask.
        length = min(
            length, {"flex": _MAX_FLEX_WIDTH, "varlen": _MAX_FLAT_WIDTH}.get(format.attention, length)
        )
        limit = max((get_position_count(self.model) or math.inf) - format.first_position, 1)
        rows = [[max(length // 4, 1), length - length // 4], [length]]
        if format.attention == "varlen":  # the rows of a batch become one
            rows += [[length]] * (min(row_count, _MAX_FLAT_WIDTH // length) - 2)
        rows = [[int(min(size, limit)) for size in row] for row in rows]
        return batched(rows, row_count if format.attention == "varlen" else 1)

    @cached_property
    def _takes_labels(self) -> bool:
        try:
            self._compute_loss({"input_ids": self._draw_ids(4)[None]})
        except Exception:
            return False
        return True

    def _compute_loss(self, inputs: Mapping[str, Any]) -> Any:
        return self.model(**inputs, labels=torch.zeros_like(inputs["input_ids"])).loss

    def _draw_examples(self, rows: _Rows) -> list[Tensor]:
        examples = [self._draw_ids(length) for row in rows for length in row]
        mask_id = getattr(self._config, "mask_token_id", None)
        if mask_id is not None and mask_id < get_vocab_size(self.model) and len(examples[0]) > 1:
            examples[0][0] = mask_id  # ESM scales an example by its fraction of mask tokens
        return examples

    def _isolates_examples(self, rows: _Rows, format: PackedFormat) -> bool:
        """Return whether each example's output is unchanged when the tokens of its neighbours change."""
        examples, tolerance = self._draw_examples(rows), self._get_leak_tolerance(format.has_seq_idx)
        outputs = self._run_packed(examples, rows, format)
        for kept, replaced in ((0, 1), (1, 0)):
            changed_examples = list(examples)
            changed_examples[replaced::2] = [self._draw_ids(len(ids), ids) for ids in examples[replaced::2]]
            changed = self._run_packed(changed_examples, rows, format)
            if max(map(_measure_error, outputs[kept::2], changed[kept::2])) > tolerance:
                return False
        return True

    def _compare_with_unpacked(self, rows: _Rows, format: PackedFormat) -> float:
        examples = self._draw_examples(rows)
        if format.causal == self.is_causal:
            expected = [self._run({"input_ids": ids[None]})[0] for ids in examples]
        else:  # the mask overrides the model's causality on purpose
            expected = [self._run_packed([ids], [[len(ids)]], format)[0] for ids in examples]
        return _measure_error(torch.cat(self._run_packed(examples, rows, format)), torch.cat(expected))

    @property
    def _tolerance(self) -> float:
        """The difference to accept between the outputs for one example in batches of different shapes."""
        return max(4 * self._rounding_noise, 1e-4)

    def _get_leak_tolerance(self, has_recurrent_layers: bool = False) -> float:
        """Return the change to accept in an output when only tokens that it must not depend on change.

        It is about zero, which detects a small leak even in half precision. The exception is a mixture of
        experts, where the tokens determine the shapes and so the rounding. A recurrent model gets no
        allowance for that, because it leaks less than a rounding error before it is trained.
        """
        has_experts = any(
            re.fullmatch(r"(num|n)_\w*experts", key) and value for key, value in vars(self._config).items()
        )
        allowance = 2 * self._rounding_noise if has_experts and not has_recurrent_layers else 0
        return max(8 * self._batch_noise, allowance, 2e-6)

    @cached_property
    def _batch_noise(self) -> float:
        """The change in the outputs of some rows when the other rows of their batch change."""
        ids = self._draw_ids(16)
        first, second = (
            self._run({"input_ids": torch.cat([ids, self._draw_ids(16)]).view(8, 4)})[:4] for _ in range(2)
        )
        return _measure_error(first, second)

    @cached_property
    def _rounding_noise(self) -> float:
        """The median change in an output from one rounding error in the embeddings, or that error if larger.

        A deep pretrained model amplifies it several times.
        """
        dtype = self.model.dtype
        if torch.is_autocast_enabled(self._device.type):
            dtype = torch.get_autocast_dtype(self._device.type)
        elif dtype == torch.float32 and self._device.type == "cuda":
            dtype = torch.float16  # TF32 has the same precision
        epsilon = torch.finfo(dtype).eps

        def perturb_output(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
            return output * (1 + epsilon * torch.randn(output.shape, generator=self._generator)).to(output)

        inputs = {"input_ids": self._draw_ids(32).view(8, 4)}
        expected = self._run(inputs)
        with ExitStack() as hooks:
            for module in self.model.modules():
                if isinstance(module, nn.Embedding):
                    hooks.enter_context(module.register_forward_hook(perturb_output))
            return max(_measure_error(self._run(inputs), expected, torch.median), epsilon)

    @property
    def _config(self) -> Any:
        return get_text_config(self.model)

    def _draw_ids(self, count: int, avoid: Tensor | None = None) -> Tensor:
        """Draw token ids other than the pad id, which RoBERTa gives no position, and other than ``avoid``."""
        pad_id = getattr(self._config, "pad_token_id", None)
        candidates = [token for token in range(min(get_vocab_size(self.model), 1000)) if token != pad_id]
        order = torch.randperm(len(candidates), generator=self._generator)
        choices = torch.tensor(candidates)[order].repeat(count // len(order) + 2).to(self._device)
        ids = choices[:count]
        return ids if avoid is None else torch.where(ids == avoid, choices[1 : count + 1], ids)

    def _run(self, inputs: Mapping[str, Any]) -> Tensor:
        """Return float32 [R, W, features]: some of the final hidden states or logits of each token."""
        outputs = []

        def capture_states(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            if not args or args[0].shape[:-1] != inputs["input_ids"].shape:
                return args
            outputs.append(args[0])
            return args[0][:, :1], *args[1:]  # the logits of a long row may not fit in memory

        with ExitStack() as hooks:
            if (head := self.model.get_output_embeddings()) is not None:
                hooks.enter_context(head.register_forward_pre_hook(capture_states))
            outputs.append(self.model(**inputs))
        output = outputs[0] if isinstance(outputs[0], Tensor) else outputs[0][0]
        if output.ndim != 3 or output.shape[:2] != inputs["input_ids"].shape:
            raise ValueError(
                f"the output must have one vector for each token, got the shape {list(output.shape)}. A head "
                "that pools a row, or a prompt that is added to it, cannot serve several examples"
            )
        features: Tensor = output[..., :_COMPARED_FEATURES].to(torch.float32, copy=True)
        return features

    def _run_packed(self, examples: list[Tensor], rows: _Rows, format: PackedFormat) -> list[Tensor]:
        batch = self._pack(examples, rows, format)
        features = self._run(batch["text"])[batch["meta"]["segment_ids"] >= 0]
        return list(torch.split(features, [len(ids) for ids in examples]))

    def _pack(self, examples: list[Tensor], rows: _Rows, format: PackedFormat) -> Batch:
        lengths = [len(ids) for ids in examples]

        def pack(values: list[Tensor], fill: int) -> Tensor:
            row_values = torch.split(torch.cat(values).to(self._device), [sum(row) for row in rows])
            return pad_sequence(list(row_values), batch_first=True, padding_value=fill)

        segment_ids = pack([torch.full((length,), index) for index, length in enumerate(lengths)], -1)
        meta = {
            "lengths": {"text": torch.tensor(lengths, device=self._device)},
            "segment_ids": segment_ids,
            "positions": pack([torch.arange(length) for length in lengths], 0),
            "packed_size": (sum(lengths), max(lengths)),
        }
        text = {"input_ids": pack(examples, 0), "attention_mask": segment_ids >= 0}
        return build_packed_attention({"text": text, "meta": meta, "loss_weight": torch.ones(())}, format)


def get_text_config(model: Any) -> Any:
    """Return the config of ``model``, or of its text part if it is multimodal."""
    return model.config.get_text_config()


def get_vocab_size(model: Any) -> int:
    """Return the number of token ids. A model without a vocabulary, such as CANINE, takes code points."""
    return int(getattr(get_text_config(model), "vocab_size", 256))


def get_position_count(model: Any) -> int | None:
    """Return the number of position ids that ``model`` supports, if its config has a limit."""
    config = get_text_config(model)
    counts = (getattr(config, key, None) for key in ("max_position_embeddings", "max_target_positions"))
    return next((count for count in counts if count and count > 0), None)


def _measure_error(
    actual: Tensor, expected: Tensor, reduce: Callable[[Tensor], Tensor] = torch.mean
) -> float:
    """Return the average relative error of [..., features] outputs, which is infinite if one is NaN."""
    error = reduce((actual - expected).norm(dim=-1)) / reduce(expected.norm(dim=-1)).clamp(min=1e-12)
    return float(error.nan_to_num(torch.inf))


def _is_zero_matrix(weight: Tensor) -> bool:
    # A sharded weight is a subclass, and a copy of it could outlive the probe.
    return type(weight) is Tensor and weight.ndim == 2 and weight.is_floating_point() and not weight.any()


@contextmanager
def preserve_model_state(model: nn.Module) -> Iterator[None]:
    """Run ``model`` in evaluation mode without gradients, then restore modes, buffers and random state.

    Meanwhile, trainable matrices that are all zero are random, because they would hide a leak until trained.
    """
    device = next(model.parameters()).device
    modes = {module: module.training for module in model.modules()}
    # Observers of quantization update their buffers in evaluation mode too.
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if buffer.numel() < 2**20]
    zero_weights = [
        each.data for each in model.parameters() if each.requires_grad and _is_zero_matrix(each.data)
    ]
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with (
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            torch.inference_mode(False),  # a tensor that the model caches must be usable in training
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            for module in modes:
                module.training = False  # `eval` would merge some adapters into the weights
            for weight in zero_weights:
                weight.normal_(std=0.02)
            yield
    finally:
        for weight in zero_weights:
            weight.zero_()
        torch.clear_autocast_cache()
        for module, training in modes.items():
            module.training = training
        for buffer, saved in buffers:
            if buffer.shape == saved.shape and not buffer.equal(saved):
                buffer.data.copy_(saved)
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
