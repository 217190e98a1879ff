"""Padding-free attention for ``transformers``, under the name ``"lit_seq_varlen"``.

Shapes use T for tokens, H for heads and D for the head size.
"""

import inspect
import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

VARLEN_IMPLEMENTATION: Final = "lit_seq_varlen"
_KERNEL_DEVICE_TYPE: Final = "cuda"
# Ignoring one would change the unpacked outputs too, so the verification could not detect it.
_UNSUPPORTED_ARGUMENTS: Final = ("position_bias", "indices", "block_indices", "sinks")


def register_varlen_attention() -> None:
    """Make ``attn_implementation="lit_seq_varlen"`` available in ``transformers``."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(VARLEN_IMPLEMENTATION, _compute_attention)
    AttentionMaskInterface.register(VARLEN_IMPLEMENTATION, _create_mask)


def _cache_as_constant[T](function: Callable[..., T]) -> Callable[..., T]:
    """Decorate ``function`` to cache its results, which ``torch.compile`` uses without tracing it."""
    cached = cache(function)

    def call_cached(*args: Any) -> T:  # Dynamo would unwrap `cached` itself, and ignore the annotation.
        return cached(*args)

    return torch.compiler.assume_constant_result(call_cached)  # type: ignore[no-any-return,no-untyped-call]


@dataclass(frozen=True)
class _Options:
    scale: float | None
    causal: bool
    window: int | None = None
    """A query attends to keys that are fewer than this many positions away."""
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None


class _LazyMask:
    """The dense mask of a single row, which is built only if no segment boundaries arrive with it."""

    ndim = 4

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments

    @cached_property
    def dense(self) -> Any:
        from transformers.masking_utils import eager_mask

        return eager_mask(**self.arguments)


def _create_mask(**arguments: Any) -> Any:
    if isinstance(arguments.get("attention_mask"), _LazyMask):  # `generate` built it for a static cache
        return arguments["attention_mask"]
    mask = _LazyMask(arguments)
    may_be_flat = arguments["batch_size"] == 1 and arguments.get("attention_mask") is None
    return mask if may_be_flat and arguments["q_length"] == arguments["kv_length"] else mask.dense


def _compute_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    cu_seq_lens_q: Tensor | None = None,
    max_length_q: int = 0,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Attend within each segment of a flat row, or under the model's mask if there are no boundaries.

    The inputs are [rows, H, T, D], and the output is [rows, T, H, D].
    """
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options = _Options(scaling, causal, sliding_window, dropout, softcap, s_aux)
    for name in _UNSUPPORTED_ARGUMENTS:
        if arguments.get(name) is not None:
            raise ValueError(f"{VARLEN_IMPLEMENTATION} does not support `{name}`. Use `sdpa` attention.")
    if cu_seq_lens_q is None:
        mask = attention_mask.dense if isinstance(attention_mask, _LazyMask) else attention_mask
        options = replace(options, causal=causal and mask is None and query.shape[2] > 1, window=None)
        return _attend_dense(query, key, value, mask, options).transpose(1, 2).contiguous(), None
    if len(query) != 1 or isinstance(attention_mask, Tensor):
        raise ValueError(
            f"`cu_seq_lens_q` needs one row and no `attention_mask`, got {len(query)} rows and "
            f"a mask of type {type(attention_mask).__name__}."
        )
    if sliding_window is None and attention_mask and (size := attention_mask.arguments.get("local_size")):
        # Some models state a window only in their mask.
        options = replace(options, window=size + (not causal))
        if size < max_length_q and getattr(module.config, "attention_chunk_size", None):
            raise ValueError(
                f"{VARLEN_IMPLEMENTATION} does not support chunked attention. Use `sdpa` attention."
            )
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if (padding := key.shape[-1] - value.shape[-1]) > 0:  # latent attention; the kernels need one head size
        output = _attend_varlen(query, key, F.pad(value, (0, padding)), cu_seq_lens_q, max_length_q, options)
        return output[None, ..., :-padding].contiguous(), None
    return _attend_varlen(query, key, value, cu_seq_lens_q, max_length_q, options)[None], None


def _attend_varlen(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_length: int, options: _Options
) -> Tensor:
    """Attend within each segment of [T, H, D] inputs, with a fused kernel where one applies."""
    if torch.is_autocast_enabled(query.device.type):  # rotary embeddings leave the query in float32
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = (states.to(dtype) for states in (query, key, value))
    if options.window is not None and options.window >= max_length:
        options = replace(options, window=None)
    if query.device.type == _KERNEL_DEVICE_TYPE and options.softcap is None and options.sinks is None:
        kernel = _attend_flash_with_dropout if options.dropout else _attend_flash
        # `operator.index` specializes the sizes that `torch.compile` treats as dynamic.
        sizes = tuple(map(operator.index, (query.shape[1], key.shape[1], query.shape[2], value.shape[2])))
        has_window = options.window is not None
        error = _find_kernel_error(kernel, query.device, query.dtype, sizes, options.causal, has_window)
        if error is None:
            # The kernels' output has the strides of the query, and some models call `view` on it.
            output: Tensor = kernel(query, key, value, cu_seqlens, max_length, options).contiguous()
            return output
        # Not only on first use, which is usually by a `ModelProbe` with warnings suppressed.
        warnings.warn(
            f"{VARLEN_IMPLEMENTATION} runs one segment at a time, which is slow, because the fused "
            f"kernel of torch {torch.__version__} fails for {query.dtype}, head size {sizes[2]}: {error}",
            stacklevel=1,
        )
    return _attend_each_segment(query, key, value, cu_seqlens, max_length, options)


def _get_window_size(options: _Options) -> tuple[int, int]:
    reach = -1 if options.window is None else options.window - 1
    return reach, 0 if options.causal else reach


def _attend_flash(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_length: int, options: _Options
) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    arguments: dict[str, Any] = {"scale": options.scale, "window_size": _get_window_size(options)}
    if _supports_grouped_queries():
        arguments["enable_gqa"] = True
    elif (group_size := query.shape[1] // key.shape[1]) > 1:
        key, value = (states.repeat_interleave(group_size, 1) for states in (key, value))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would build a plan for each new token count
        return varlen_attn(query, key, value, cu_seqlens, cu_seqlens, max_length, max_length, **arguments)


@_cache_as_constant
def _supports_grouped_queries() -> bool:
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


def _attend_flash_with_dropout(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_length: int, options: _Options
) -> Any:
    """Call the operator behind ``varlen_attn``, which does not expose its dropout."""
    left, right = _get_window_size(options) if options.window else (None, None)
    return torch.ops.aten._flash_attention_forward(
        *(query, key, value, cu_seqlens, cu_seqlens, max_length, max_length),
        *(options.dropout, options.causal, False),
        scale=options.scale,
        window_size_left=left,
        window_size_right=right,
    )[0]


@_cache_as_constant
def _find_kernel_error(
    kernel: Callable[..., Tensor],
    device: torch.device,
    dtype: torch.dtype,
    sizes: tuple[int, ...],
    causal: bool,
    has_window: bool,
) -> str | None:
    """Return why ``kernel`` does not give the output and gradients of the reference, or None if it does."""
    query_heads, key_heads, key_size, value_size = sizes
    shapes = [
        (query_heads, key_size),
        (key_heads, key_size),
        (key_heads, value_size),
        (query_heads, value_size),
    ]
    generator = torch.Generator().manual_seed(0)
    options = _Options(key_size**-0.5 / 2, causal, 3 if has_window else None)
    try:
        # The identity hooks hide this graph from activation checkpointing, which may be recording.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor),
        ):
            query, key, value, gradient = (
                torch.randn(16, *shape, generator=generator, device="cpu").to(device, dtype).requires_grad_()
                for shape in shapes
            )
            inputs = query, key, value
            cu_seqlens = torch.tensor([0, 9, 10, 16], dtype=torch.int32, device=device)
            outputs = [attend(*inputs, cu_seqlens, 9, options) for attend in (kernel, _attend_each_segment)]
            actual, expected = ([each, *torch.autograd.grad(each, inputs, gradient)] for each in outputs)
        torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05)
    except Exception as error:  # an unsupported type, head size or torch version
        return f"{type(error).__name__}: {error}"
    return None


def _attend_each_segment(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_length: int, options: _Options
) -> Tensor:
    lengths = cu_seqlens.diff().tolist()
    segments = (torch.split(states.transpose(0, 1)[None], lengths, dim=2) for states in (query, key, value))
    outputs = [_attend_dense(q, k, v, None, options) for q, k, v in zip(*segments, strict=True)]
    return torch.cat(outputs, dim=2)[0].transpose(0, 1).contiguous()


def _attend_dense(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: _Options
) -> Tensor:
    """Attend over [rows, H, T, D] inputs, under an additive ``mask`` or else the limits in ``options``."""
    has_fused_form = options.softcap is None and options.sinks is None
    if mask is None and (options.window or (options.causal and not has_fused_form)):
        positions = torch.arange(query.shape[2], device=query.device)
        distances = positions[:, None] - positions
        is_hidden = (distances.abs() >= (options.window or len(positions))) | (
            (distances < 0) & options.causal
        )
        mask = torch.zeros_like(distances, dtype=query.dtype).masked_fill_(is_hidden, -torch.inf)
    # With a mask or in float32, `enable_gqa` would select the CUDA backend that stores all scores.
    if (group_size := query.shape[1] // key.shape[1]) > 1:
        key, value = (states.repeat_interleave(group_size, 1) for states in (key, value))
    if has_fused_form:
        is_causal = options.causal and mask is None
        return F.scaled_dot_product_attention(
            query, key, value, mask, options.dropout, is_causal, scale=options.scale
        )
    scores = query @ key.mT * (options.scale or query.shape[-1] ** -0.5)
    if options.softcap is not None:
        scores = (scores / options.softcap).tanh() * options.softcap
    if mask is not None:
        scores = scores + mask
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]].to(value.dtype)
    return F.dropout(weights, options.dropout) @ value
