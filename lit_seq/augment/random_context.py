"""The random streams of one transform on one batch."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_seq.augment.field_info import TextFieldInfo
from lit_seq.augment.ratios import Ratio, Schedule
from lit_seq.augment.segments import SegmentLayout, spread_values
from lit_seq.augment.token_batch import Tokens
from lit_seq.ops.random_bits import RATIO_SCALE, generate_bits, sample_below, scale_counts, use_numpy_on_cpu

_PRIME = 2**63 - 25
_MULTIPLIER = 0x4F1BBCDCBFA53E0B  # Decorrelates the hashes of names that differ in one character.


def _hash_stream(stream: str) -> int:
    # torch.compile cannot trace `hash_to_key`, nor in torch 2.11 `int.from_bytes` or a loop over bytes.
    if torch.compiler.is_compiling():
        number = sum(byte << 8 * index for index, byte in enumerate(list(stream.encode())))
    else:
        number = int.from_bytes(stream.encode(), "little")
    return number * _MULTIPLIER % _PRIME


def generate_stream_bits(keys: Tensor, stream: str) -> Tensor:
    """Return int64 [S] random bits for the segments' ``keys``, independent for each ``stream`` name."""
    return generate_bits(keys, _hash_stream(stream))


@use_numpy_on_cpu
def _generate_token_bits(keys: Tensor, salt: int, segment_ids: Tensor | None, positions: Tensor, /) -> Tensor:
    # XOR suffices: the keys are already hashes, and folding in the position mixes all their bits.
    return generate_bits(spread_values(keys ^ salt, segment_ids), positions)


@use_numpy_on_cpu
def _sample_counts(
    keys: Tensor, salt: int, totals: Tensor, ratio: Tensor | int, at_least_one: bool, /
) -> Tensor:
    # Rounding reads only the top bits, and an odd multiplier makes those of a hash independent.
    return scale_counts(totals, ratio, keys * (salt | 1), at_least_one)


@dataclass(frozen=True)
class Context:
    """The random streams, lookup tables and field information that `Transform.apply` receives.

    A ``purpose`` string names a stream: equal strings give equal samples, and different strings independent
    ones. Samples depend on the segment, the field and the transform, never on the rest of the batch.
    """

    field: TextFieldInfo
    tables: Mapping[str, Tensor]
    """The result of `Transform.prepare`, on the batch's device."""
    texts: Mapping[str, Tokens]
    """The current tokens of every text field. Empty in `Objective.count_targets`."""
    keys: Tensor
    """int64 [S]: the random key of each segment."""
    step: Tensor | int
    """The optimizer step, for a `Schedule`."""
    stream: str
    """The name of the transform's random stream."""
    index: Tensor | None = None
    """int64 [S]: ``batch["index"]``, which is -1 in a padding row. None in `Objective.count_targets`."""
    first_rows: Tensor | None = None
    """int64 [S], in a stack of several batches: the first row of each segment's batch."""

    def bits(self, purpose: str) -> Tensor:
        """Return 64 random bits for each segment from the stream ``purpose``: int64 [S]."""
        return generate_stream_bits(self.keys, f"{self.stream}/{purpose}")

    def token_bits(self, purpose: str, segments: SegmentLayout) -> Tensor:
        """Return 64 random bits for each token of ``segments`` from the stream ``purpose``: int64 [R, W]."""
        salt = _hash_stream(f"{self.stream}/{purpose}")
        return _generate_token_bits(self.keys, salt, segments.ids, segments.positions)

    def integers(self, purpose: str, low: int, high: int) -> Tensor:
        """Return a uniform integer in [low, high) for each segment from the stream ``purpose``: int64 [S]."""
        return low + sample_below(self.bits(purpose), high - low)

    def resolve_ratio(self, ratio: Ratio) -> Tensor | int:
        """Return the fixed-point ``ratio`` of each segment: int64 [S], or an int if it is constant."""
        if isinstance(ratio, Schedule):
            return ratio.compute_ratios(torch.zeros_like(self.keys) + self.step)
        if isinstance(ratio, tuple):
            return self.integers("ratio", round(ratio[0] * RATIO_SCALE), round(ratio[1] * RATIO_SCALE) + 1)
        return round(ratio * RATIO_SCALE)

    def sample_counts(self, totals: Tensor, ratio: Ratio | Tensor, at_least_one: bool = False) -> Tensor:
        """Return ``ratio`` of each segment's total, rounded stochastically: int64 [S].

        Args:
            totals: int64 [S].
            ratio: A `Ratio`, or the tensor that `resolve_ratio` returned for it.
            at_least_one: Whether a positive product is never rounded to 0.
        """
        ratios = ratio if isinstance(ratio, Tensor) else self.resolve_ratio(ratio)
        return _sample_counts(self.keys, _hash_stream(f"{self.stream}/count"), totals, ratios, at_least_one)

    def choose(self, segments: SegmentLayout, eligible: Tensor, ratio: Ratio) -> Tensor:
        """Sample exactly ``ratio`` of each segment's ``eligible`` tokens. Both masks are bool [R, W]."""
        counts = self.sample_counts(segments.total(eligible), ratio)
        return segments.sample_tokens(self.token_bits("choose", segments), eligible, counts)
