"""The resolved settings of a phase, in the form that checkpoints store."""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, get_args

import numpy as np

from lit_seq.batching.epoch_plan import Batching, SampleOrder
from lit_seq.batching.packing import Packing
from lit_seq.checkpoint import describe_settings
from lit_seq.core.types import Ints

_BATCHING_MODES: dict[str, type[Batching]] = {mode.__name__: mode for mode in get_args(Batching.__value__)}


@dataclass(frozen=True)
class CorpusSettings:
    """One corpus of a phase.

    Attributes:
        name: Its name in the `Mixture`, or "train".
        example_count: The number of examples.
        fingerprint: Identifies those examples, also after others were appended.
        sample_count: The samples of a complete epoch.
        max_passes: The limit on the passes of the run, if there is one.
        is_banded: `SegmentIndex.is_banded`.
        min_size: `DatasetLengths.min_size`.
    """

    name: str
    example_count: int
    fingerprint: str
    sample_count: int
    max_passes: float | None
    is_banded: bool
    min_size: int


@dataclass(frozen=True)
class PhaseSettings:
    """Everything that determines the batches of a phase, apart from the seed and the preceding phases.

    Attributes:
        batching: The batching mode.
        corpora: The corpora whose weight is above 0.
        has_weights: Whether the sample counts follow weights or a temperature.
        order: `BatchSampler.order`.
    """

    batching: Batching
    corpora: tuple[CorpusSettings, ...]
    has_weights: bool
    order: SampleOrder

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Read the result of `to_dict`."""
        corpora = tuple(CorpusSettings(**each) for each in stored["corpora"])
        return cls(parse_batching(stored["batching"]), corpora, stored["has_weights"], stored["order"])

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values."""
        corpora = list(map(asdict, self.corpora))
        return vars(self) | {"batching": describe_settings(self.batching), "corpora": corpora}

    @property
    def has_pass_limit(self) -> bool:
        """Whether any corpus has ``max_passes``."""
        return any(each.max_passes for each in self.corpora)

    def requires_new_phase(self, other: Self) -> bool:
        """Return whether ``other`` samples differently, so that a run cannot adopt it within a phase."""
        return self._get_sampling_key() != other._get_sampling_key()

    def _get_sampling_key(self) -> object:
        batching = self.batching
        if isinstance(batching, Packing):
            attention: Any = "varlen" if batching.attention == "varlen" else "auto"
            batching = replace(batching, attention=attention, causal=None, first_position=None)
        corpora = [
            (each.fingerprint, each.sample_count, each.max_passes, each.min_size) for each in self.corpora
        ]
        return batching, corpora, self.order == "balanced"


def parse_batching(described: Mapping[str, Any]) -> Batching:
    """Return the batching mode for a result of `describe_settings`, or for that of a `DataState`."""
    return _BATCHING_MODES[described["kind"]](
        **{key: described[key] for key in described.keys() - {"kind", "loss_unit"}}
    )


def encode_groups(groups: Ints) -> str:
    """Return `Remainder.groups` as text. As lists, their many integers would slow down every save."""
    return base64.b64encode(zlib.compress(groups.T.astype("<i8").tobytes(), 1)).decode()


def decode_groups(text: str) -> Ints:
    """Invert `encode_groups`."""
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8").reshape(4, -1).T
