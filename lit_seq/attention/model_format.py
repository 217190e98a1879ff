"""Choose the batch format for the ``transformers`` models in a module, and verify it on them."""

import inspect
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import product
from textwrap import shorten
from typing import Any, Literal

import torch
from torch import nn

from lit_seq.attention.architecture_hooks import install_packing_hooks
from lit_seq.attention.packed_batch import LocalAttention, PackedFormat
from lit_seq.attention.probe import (
    ModelProbe,
    get_position_count,
    get_text_config,
    get_vocab_size,
    preserve_model_state,
)
from lit_seq.attention.varlen import VARLEN_IMPLEMENTATION, register_varlen_attention
from lit_seq.batch import Batch
from lit_seq.batching import Packing

type _Attention = Literal["mask", "flex", "positions", "varlen"]


@dataclass(frozen=True)
class ModelFormat:
    """What a model needs of its batches.

    Attributes:
        packed: The format of a packed batch, or None for the one that the settings alone give.
        shift_labels: Whether causal labels must be shifted, because the model's loss does not shift them.
        position_shift: The number to add to the position ids of a text that is padded on the left. None
            if the padding would change the outputs anyway.
        dtype: The type to which a Trainer casts inputs, for the mask of the format that the settings give.
    """

    packed: PackedFormat | None = None
    shift_labels: bool = False
    position_shift: int | None = 0
    dtype: torch.dtype | None = None

    def adapt_left_padding(self, batch: Batch, name: str) -> Batch:
        """Return ``batch`` with the model's position ids in the text ``name``, which is padded on the left.

        Raises:
            ValueError: The batch has padding, and that would change the model's outputs.
        """
        text = batch[name]
        if self.position_shift is None and 0 < batch["meta"]["tokens"] < text["input_ids"].numel():
            raise ValueError(
                f"Field {name!r} is padded on the left, which changes the outputs of this model. Pad on the "
                "right with `pad_left=False`, or to generate text, set `batching=Buckets(None, 1)`."
            )
        if not self.position_shift:
            return batch
        return batch | {name: text | {"position_ids": text["position_ids"] + self.position_shift}}


def select_model_format(
    models: Sequence[Any], packing: Packing | None, causal: bool | None, first_position: int | None
) -> ModelFormat:
    """Return a format with which ``models`` give their unpacked outputs.

    Their weights, buffers and modes, and the random state, are unchanged afterwards. For the format
    "varlen", a model without FlashAttention is switched to ``"lit_seq_varlen"`` if it supports that.

    Args:
        models: The result of `find_text_models`, which must not be empty.
        packing: The batching mode, if it packs.
        causal: Whether the objective predicts the next token. None if there is no objective.
        first_position: The position id of the text's first token, if it is padded on the left.

    Raises:
        ValueError: No format is correct, or the explicit settings of ``packing`` are not.
    """
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        register_varlen_attention()  # a model that was pickled in another process may use it already
        for model in models:
            if packing:
                install_packing_hooks(model)
            stack.enter_context(preserve_model_state(model))
            # A nested autocast of another type would read the weights that the outer one has cached.
            is_float32 = model.dtype == torch.float32 and not torch.is_autocast_enabled("cuda")
            if "flash" in _get_implementation(model) and model.device.type == "cuda" and is_float32:
                stack.enter_context(torch.autocast("cuda", torch.bfloat16))  # the kernels take no float32
        probes = [ModelProbe(model) for model in models]
        packed_format = _select_packed_format(probes, packing, causal) if packing else None
        shift_labels = False
        if causal:
            with suppress(Exception):  # a model without a loss has nothing to shift
                shift_labels = not probes[0].shifts_labels() and probes[0].is_causal
        position_shift = 0 if first_position is None else _select_position_shift(probes, first_position)
        return ModelFormat(packed_format, shift_labels, position_shift)


def find_text_models(module: nn.Module) -> list[Any]:
    """Return the ``transformers`` models in ``module`` that receive the batch, trainable ones first.

    A frozen model of another architecture and vocabulary size, such as the scorer of a metric, is assumed to
    take other ids. The size alone is not enough, because Qwen and Gemma pad it differently in each model.
    """
    if "transformers.modeling_utils" not in sys.modules:
        return []
    models = list(filter(_takes_text_batches, _iterate_pretrained_models(module)))
    trainable = [model for model in models if any(each.requires_grad for each in model.parameters())]
    sizes = {get_vocab_size(model) for model in trainable or models}
    model_types = {get_text_config(model).model_type for model in trainable}
    frozen = [model for model in models if model not in trainable]
    return trainable + [
        model
        for model in frozen
        if get_vocab_size(model) in sizes or get_text_config(model).model_type in model_types
    ]


def _iterate_pretrained_models(module: nn.Module) -> Iterator[Any]:
    from transformers import PreTrainedModel

    # A PEFT wrapper is probed as a whole, because some methods add tokens to the input.
    if isinstance(module, PreTrainedModel) or hasattr(type(module), "get_base_model"):
        yield module
    else:
        for child in module.children():
            yield from _iterate_pretrained_models(child)


def _takes_text_batches(model: Any) -> bool:
    """Return whether ``model`` has the interface of a text model, which a user's own subclass may lack."""
    parameters = inspect.signature(model.forward).parameters
    try:
        if type(model).__module__.startswith("transformers."):
            has_interface = "input_ids" in parameters
        else:
            has_interface = model.get_input_embeddings() is not None and (
                "position_ids" in parameters
                or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
            )
        return has_interface and model.main_input_name == "input_ids" and get_vocab_size(model) > 2
    except (AttributeError, NotImplementedError, TypeError):
        return False


def _get_implementation(model: Any) -> str:
    return get_text_config(model)._attn_implementation or ""


def _uses_varlen_kernel(model: Any) -> bool:
    return "flash" in _get_implementation(model) or _get_implementation(model) == VARLEN_IMPLEMENTATION


def _get_layer_limits(model: Any, causal: bool, length: int) -> dict[str, LocalAttention] | None:
    """Return the limit of each type of layer, or nothing if no limit is shorter than ``length``.

    The result is None if masks cannot describe the layers.
    """
    config = get_text_config(model)
    # The indexer of a sparse attention would index a mask out of bounds, which is fatal on CUDA.
    if any(
        re.search("indexed|sparse|compressed", each) for each in getattr(config, "layer_types", None) or ()
    ):
        return None
    try:
        window, chunk_size = (
            getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size")
        )
    except RuntimeError:  # each layer has its own value
        return None
    limits = {}
    if isinstance(window, int) and 0 < window < length:
        # A causal window counts the query, and a bidirectional one is the reach to each side.
        limits["sliding_attention"] = LocalAttention(max_distance=window - causal)
    if chunk_size and chunk_size < length:
        limits["chunked_attention"] = LocalAttention(chunk_size=chunk_size)
    layer_types = dict.fromkeys(getattr(config, "layer_types", None) or limits)
    if limits.keys().isdisjoint(layer_types):
        return {}
    return {layer_type: limits.get(layer_type, LocalAttention()) for layer_type in layer_types}


def _has_recurrent_layers(model: Any) -> bool:
    layer_types = set(getattr(get_text_config(model), "layer_types", None) or ())
    return bool(getattr(model, "_is_stateful", False)) or not all(
        layer_type.endswith("attention") and "linear" not in layer_type for layer_type in layer_types
    )


def _list_first_positions(model: Any) -> list[int]:
    # RoBERTa and its descendants count positions from after the pad id. A large one is out of bounds.
    pad_id = getattr(get_text_config(model), "pad_token_id", None) or 0
    return [0, pad_id + 1] if pad_id < (get_position_count(model) or 0) // 2 else [0]


def _select_position_shift(probes: Sequence[ModelProbe], first_position: int) -> int | None:
    try:
        for position in dict.fromkeys([first_position, *_list_first_positions(probes[0].model)]):
            if all(probe.supports_left_padding(position) for probe in probes):
                return position - first_position
    except Exception:  # an encoder-decoder or a pooling head has no outputs to compare
        return 0
    return None


def _iterate_candidates(probe: ModelProbe, packing: Packing, causal: bool) -> Iterator[PackedFormat]:
    """Yield the formats that might be correct for a model, best first."""
    model = probe.model
    limits = _get_layer_limits(model, causal, packing.length)
    mask_type: _Attention = "flex" if _get_implementation(model) == "flex_attention" else "mask"
    attention_types: Sequence[_Attention]
    if packing.attention != "auto":
        attention_types = [packing.attention]
    elif _uses_varlen_kernel(model):
        attention_types = ["varlen"]
    elif _has_recurrent_layers(model):
        attention_types = ["positions", "varlen"]
    elif limits and causal == probe.is_causal and "chunked_attention" not in limits:
        attention_types = ["positions", mask_type, "varlen"]  # the model's own masks keep any window
    else:
        attention_types = [mask_type, "positions", "varlen"]
    first_positions = (
        _list_first_positions(model) if packing.first_position is None else [packing.first_position]
    )
    for attention, first_position in product(attention_types, first_positions):
        candidate = PackedFormat(
            attention,
            causal,
            first_position,
            model.dtype,
            limits or {},
            _has_recurrent_layers(model),
        )
        yield candidate
        if attention == "mask":
            yield replace(candidate, mask_dtype=torch.bool)


def _find_error(probe: ModelProbe, candidate: PackedFormat, packing: Packing) -> str | None:
    has_mask = candidate.attention in ("mask", "flex")
    try:
        if candidate.causal != probe.is_causal and not has_mask:
            return f"only a mask can apply causal={candidate.causal}"
        if has_mask and candidate.layer_limits != _get_layer_limits(
            probe.model, candidate.causal, packing.length
        ):
            return "the masks do not describe the windows or the sparse attention of every layer"
        if candidate.attention != "varlen" and getattr(
            get_text_config(probe.model), "output_router_logits", False
        ):
            return "the load-balancing loss of its experts would count the padding"
        if packing.attention == "varlen" and not _uses_varlen_kernel(probe.model):
            return "its attention cannot be replaced"
        return probe.find_error(candidate, packing.length, packing.max_tokens // packing.length)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model rejects a format with any type of exception
        return shorten(f"{type(error).__name__}: {error}", 200)


def _verify_candidate(probes: Sequence[ModelProbe], candidate: PackedFormat, packing: Packing) -> str | None:
    """Return why ``candidate`` is wrong for a model. If it is correct, the models stay switched for it."""

    def find_first_error() -> str | None:
        return next(filter(None, (_find_error(probe, candidate, packing) for probe in probes)), None)

    models = [probe.model for probe in probes if not _uses_varlen_kernel(probe.model)]
    if candidate.attention != "varlen" or not models:
        return find_first_error()
    with ExitStack() as on_error:
        for model in models:
            on_error.callback(model.set_attn_implementation, _get_implementation(model))
            model.set_attn_implementation(VARLEN_IMPLEMENTATION)
        if (reason := find_first_error()) is None:
            on_error.pop_all()
    # A sparse attention, as in DeepSeek-V3.2, reads `cu_seq_lens_q` under its own implementation.
    return find_first_error() if reason and packing.attention == "auto" else reason


def _select_packed_format(
    probes: Sequence[ModelProbe], packing: Packing, causal: bool | None
) -> PackedFormat:
    names = " and ".join(type(probe.model).__name__ for probe in probes)
    remedy = "Use `Buckets`, which is correct with every model"
    if any(getattr(probe.model.config, "attention_type", None) == "block_sparse" for probe in probes):
        # A short probe would switch BigBird to full attention for good.
        raise ValueError(f"`Packing` does not support the block-sparse attention of {names}. {remedy}.")
    try:
        is_model_causal = probes[0].is_causal
    except Exception as error:
        raise ValueError(
            f"`Packing` cannot be verified on {names}, which fails on `input_ids` alone with "
            f"{type(error).__name__}: {str(error).rstrip('.')}. {remedy}."
        ) from error
    if packing.causal is None and causal not in (None, is_model_causal):
        raise ValueError(
            f"The objective needs a {'causal' if causal else 'bidirectional'} model, but {names} is not one. "
            f"Change the objective or the model, or override its mask with `Packing(causal={causal})`."
        )
    errors: dict[str, str] = {}
    for candidate in _iterate_candidates(
        probes[0], packing, is_model_causal if packing.causal is None else packing.causal
    ):
        if (reason := _verify_candidate(probes, candidate, packing)) is None:
            return candidate
        errors.setdefault(candidate.attention, reason)
    if packing != Packing(packing.length, packing.max_tokens):
        remedy += ", or leave `attention`, `causal` and `first_position` at their defaults"
    details = "".join(f"\n  attention={attention!r}: {reason}" for attention, reason in errors.items())
    raise ValueError(
        f"`Packing` must give the unpacked outputs, but with {names} it does not:{details}\n{remedy}."
    )
