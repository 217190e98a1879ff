"""Sample several training corpora at chosen rates."""

import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any, Literal, Self

import numpy as np

from lit_seq.core.validation import check_choice

_MAX_SAMPLES_PER_EPOCH = 2**42

type Weights = Mapping[str, float] | Sequence[float]
"""A number for each corpus, by name or in order."""


@dataclass(frozen=True)
class Mixture:
    """Several training corpora with one vocabulary.

    An epoch samples each corpus at least as many times as it has segments. A corpus whose weight requires
    more samples is oversampled: it is reshuffled when exhausted, and its iteration continues across epochs.
    ``meta["source"]`` is the index in ``corpora`` of each segment's corpus.

    Args:
        corpora: Maps each name to anything that ``train`` accepts.
        weights: Each corpus's fraction of the mixture, by name or in order. They need not sum to 1.
        temperature: Instead of ``weights``, makes the fractions proportional to size ** (1 / temperature).
        unit: What the fractions and the sizes count. With "tokens", the batches are also ordered so that any
            run of consecutive steps has nearly these fractions.
        max_passes: The maximum number of passes over a corpus in the run, for all corpora or by name. A
            corpus that reaches it gets less than its fraction, and the others keep their proportions. The run
            ends when all have reached it.

    Raises:
        ValueError: ``corpora`` is empty, ``weights`` or ``max_passes`` does not match it, a number is out of
            range, or both ``weights`` and ``temperature`` are set.
    """

    corpora: Mapping[str, Any]
    weights: Weights | None = None
    _: KW_ONLY
    temperature: float | None = None
    unit: Literal["segments", "tokens"] = "segments"
    max_passes: float | Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.corpora, Mapping) or not self.corpora:
            raise ValueError(f"`Mixture.corpora` must map one or more names to files, got {self.corpora!r}.")
        check_choice("Mixture.unit", self.unit, ("segments", "tokens"))
        self._check_max_passes()
        if self.temperature is not None and not _is_positive(self.temperature):
            raise ValueError(
                f"`Mixture.temperature` must be a finite number above 0, got {self.temperature!r}. "
                "Use 1 to sample in proportion to size, and more to oversample small corpora."
            )
        if self.weights is None:
            return
        if self.temperature is not None:
            raise ValueError(
                f"`Mixture.temperature` must be None when `weights` is set, got {self.temperature!r}."
            )
        for name, weight in self._map_weights(self.weights).items():
            if not _is_positive(weight):
                raise ValueError(
                    f"`Mixture.weights[{name!r}]` must be a finite number above 0, got {weight!r}. "
                    "To exclude a corpus, remove it from `corpora`."
                )

    def with_weights(self, weights: Weights) -> Self:
        """Return this mixture with ``weights``, and without the corpora whose weight is 0.

        Raises:
            ValueError: ``weights`` does not match ``corpora``, or has no value above 0 or an invalid one.
        """
        nonzero = {name: weight for name, weight in self._map_weights(weights).items() if weight != 0}
        if not nonzero:
            raise ValueError(f"`weights` must have at least one value above 0, got {weights}.")
        max_passes = self.max_passes
        if isinstance(max_passes, Mapping):
            max_passes = {name: limit for name, limit in max_passes.items() if name in nonzero}
        corpora = {name: self.corpora[name] for name in nonzero}
        return replace(self, corpora=corpora, weights=nonzero, temperature=None, max_passes=max_passes)

    def get_settings(self) -> dict[str, Any]:
        """Return the settings that determine the sampling rates. Defaults of later releases are omitted."""
        settings: dict[str, Any] = {"weights": self._get_weights(), "temperature": self.temperature}
        if self.unit != "segments":
            settings["unit"] = self.unit
        if self.has_pass_limit:
            settings["max_passes"] = [None if limit == math.inf else limit for limit in self.get_max_passes()]
        return settings

    @property
    def has_pass_limit(self) -> bool:
        """Whether ``max_passes`` applies to any corpus."""
        return min(self.get_max_passes()) < math.inf

    def get_max_passes(self) -> list[float]:
        """Return each corpus's maximum number of passes, which is infinite without a limit."""
        return [math.inf if limit is None else float(limit) for limit in self._map_max_passes().values()]

    def compute_sample_counts(
        self, segment_counts: Sequence[int], token_counts: Sequence[float] = ()
    ) -> list[int]:
        """Return each corpus's samples per epoch.

        Args:
            segment_counts: The distinct segments of each corpus.
            token_counts: The tokens in those segments. Required only if ``unit`` is "tokens".

        Raises:
            ValueError: An epoch would need more than 2**42 samples.
        """
        sizes = token_counts if self.unit == "tokens" else segment_counts
        weights = self._get_weights() or [(n / max(sizes)) ** (1 / (self.temperature or 1)) for n in sizes]
        pairs = list(zip(sizes, weights, strict=True))
        scale = max(size / weight if weight else math.inf for size, weight in pairs)
        counts = [
            min(scale * weight * (segment_count / size), float(np.floor(limit * segment_count)))
            for (size, weight), segment_count, limit in zip(
                pairs, segment_counts, self.get_max_passes(), strict=True
            )
        ]
        if not sum(counts) <= _MAX_SAMPLES_PER_EPOCH:
            raise ValueError(
                f"`Mixture.weights` must need at most {_MAX_SAMPLES_PER_EPOCH:,} samples per epoch, got "
                f"{weights} for sizes {list(sizes)}. Use more similar weights, or a higher temperature."
            )
        return [max(size, round(count)) for size, count in zip(segment_counts, counts, strict=True)]

    def _get_weights(self) -> list[float]:
        return [] if self.weights is None else list(self._map_weights(self.weights).values())

    def _map_weights(self, weights: Weights) -> dict[str, float]:
        """Return ``weights`` by name, in the order of ``corpora``."""
        if isinstance(weights, Mapping):
            if set(weights) == set(self.corpora):
                return {name: weights[name] for name in self.corpora}
        elif isinstance(weights, Sized) and len(weights) == len(self.corpora):
            return dict(zip(self.corpora, weights, strict=True))
        raise ValueError(
            f"`Mixture.weights` must have one value for each of {list(self.corpora)}, got {weights}."
        )

    def _map_max_passes(self) -> dict[str, float | None]:
        limits = self.max_passes
        return {name: limits.get(name) if isinstance(limits, Mapping) else limits for name in self.corpora}

    def _check_max_passes(self) -> None:
        if isinstance(self.max_passes, Mapping) and not set(self.max_passes) <= set(self.corpora):
            raise ValueError(
                f"`Mixture.max_passes` must have only the keys {list(self.corpora)}, got {self.max_passes}."
            )
        for limit in self._map_max_passes().values():
            if limit is not None and not (_is_positive(limit) and limit >= 1):
                raise ValueError(
                    f"`Mixture.max_passes` must be a finite number of at least 1, or map names to such "
                    f"numbers, got {self.max_passes!r}. A run makes at least one pass over each corpus."
                )


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf
