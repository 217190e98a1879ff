"""Sample an exact number of tokens in spans whose lengths follow a distribution."""

import math
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from lit_seq.augment.random_context import Context
from lit_seq.augment.segments import SegmentLayout
from lit_seq.core.validation import check_choice
from lit_seq.ops.hashing import top_bits
from lit_seq.ops.random_bits import sample_below, select_where, take_flat

type Distribution = Literal["geometric", "poisson"]

_QUANTILE_BITS = 14
_MAX_MEAN = 1000


def check_span_arguments(class_name: str, distribution: str, mean: float) -> None:
    """Raise `ValueError` unless ``distribution`` and ``mean`` define a distribution of span lengths."""
    check_choice(f"{class_name}.distribution", distribution, get_args(Distribution.__value__))
    if isinstance(mean, bool) or not isinstance(mean, int | float) or not 1 <= mean <= _MAX_MEAN:
        raise ValueError(f"`{class_name}.mean_length` must be a number from 1 to {_MAX_MEAN}, got {mean!r}.")


def build_length_table(distribution: Distribution, mean: float, allow_empty: bool = False) -> Tensor:
    """Return evenly spaced quantiles of the span length, int64 [2**14], for inverse transform sampling.

    Args:
        distribution: The distribution of span lengths.
        mean: Its mean.
        allow_empty: Whether a Poisson length may be 0.
    """
    lengths = np.arange(math.ceil(20 * mean))
    if distribution == "geometric":
        weights = np.append(0, (1 - 1 / mean) ** lengths[:-1])
    else:
        log_weights = np.cumsum(np.append(0, np.log(mean / lengths[1:])))
        weights = np.exp(log_weights - log_weights.max()) * (allow_empty | (lengths > 0))
    quantiles = (np.arange(2**_QUANTILE_BITS) + 0.5) / 2**_QUANTILE_BITS
    return torch.from_numpy(np.searchsorted(np.cumsum(weights) / weights.sum(), quantiles))


def sample_spans(
    segments: SegmentLayout, eligible: Tensor, counts: Tensor, context: Context
) -> tuple[Tensor, Tensor]:
    """Cover ``counts[s]`` eligible tokens of each segment ``s`` with non-adjacent spans.

    Lengths are sampled until they reach the count, and the last is truncated. The spans are inserted into
    distinct gaps between the uncovered tokens, and the result is rotated by a random offset, so that every
    position is equally likely to be covered. If there are too few gaps, the last span covers the remainder.

    Args:
        segments: The layout of the batch.
        eligible: bool [R, W], the tokens that a span may cover.
        counts: int64 [S].
        context: The random streams, with the result of `build_length_table` as ``tables["lengths"]``.

    Returns:
        The covered tokens, and the uncovered tokens that precede an empty span. Both are bool [R, W].
    """
    # Before the rotation, position i of a segment represents its i-th span or its i-th uncovered token.
    width, totals = eligible.shape[1], segments.total(eligible)
    covered_counts, uncovered_counts = segments.spread(counts), segments.spread(totals - counts)
    is_uncovered = (segments.positions < uncovered_counts) & segments.mask
    bits = context.token_bits("spans", segments)
    lengths = take_flat(context.tables["lengths"], top_bits(bits, _QUANTILE_BITS))
    offsets = segments.sum_preceding(lengths * is_uncovered)
    span_counts = segments.total((offsets < covered_counts) & is_uncovered)

    precedes_span = segments.sample_tokens(bits, is_uncovered, span_counts)
    index, num_spans = segments.sum_preceding(precedes_span), segments.spread(span_counts)
    shifts = select_where(index < num_spans, segments.gather_values(offsets, index), covered_counts)
    is_empty = precedes_span & (segments.gather_values(lengths, index) == 0) & (index + 1 < num_spans)
    # An uncovered token shifts by the length of the spans before it. Other positions go to an extra column.
    columns = select_where(is_uncovered, segments.columns + shifts, width)
    # State 0 is covered, 1 is uncovered, and 2 is uncovered and followed by an empty span.
    states = columns.new_zeros(len(columns), width + 1).scatter_(1, columns, is_empty + 1)

    rotated = segments.sum_preceding(eligible) + segments.spread(sample_below(context.bits("turn"), totals))
    period = covered_counts + uncovered_counts
    rotated -= (rotated >= period) * period
    states = segments.gather_values(states, rotated)
    return eligible & (states == 0), eligible & (states == 2)
