"""The training corpora as phases see them: their segments under any batching mode, at any earlier size."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from lit_seq.batching.batch_sampler import BatchSampler
from lit_seq.batching.epoch_plan import Batching
from lit_seq.batching.mixture import Mixture, Weights
from lit_seq.batching.phases.settings import CorpusSettings, PhaseSettings
from lit_seq.batching.segments import CorpusIndex


class TrainingCorpora:
    """Resolves the settings of phases against the corpora that the run has now.

    Args:
        example_counts: The examples of each corpus, by name.
        mixture: The DataModule's mixture, if there is one.
        create_template: Returns a `BatchSampler` of all corpora that was created with ``plan=False``.
        hash_prefix: Returns the fingerprint of a corpus's first examples, given its index and their number.
        seed: The seed of the run.
        fields_key: Identifies the settings of the fields, in the keys of cached arrays.

    Attributes:
        get_template: The memoized ``create_template``.
        get_index: The memoized `BatchSampler.create_index`, with the batching mode as its first argument.
    """

    def __init__(
        self,
        example_counts: Mapping[str, int],
        mixture: Mixture | None,
        create_template: Callable[[Batching], BatchSampler],
        hash_prefix: Callable[[int, int], str],
        seed: int,
        fields_key: str,
    ) -> None:
        self._names, self._example_counts = list(example_counts), list(example_counts.values())
        self._mixture, self._hash_prefix = mixture, cache(hash_prefix)
        self.seed, self.fields_key = seed, fields_key
        self.get_template = cache(create_template)
        self.get_index = cache(self._create_index)

    def __len__(self) -> int:
        return len(self._names)

    @property
    def has_pass_limit(self) -> bool:
        """Whether any corpus has `Mixture.max_passes`."""
        return self._mixture is not None and self._mixture.has_pass_limit

    def resolve_settings(self, batching: Batching, weights: Weights | None = None) -> PhaseSettings:
        """Return the settings of a phase. Without ``weights``, it has those of the mixture."""
        mixture = self._mixture
        return self.describe_mixture(
            batching, mixture.with_weights(weights) if mixture and weights else mixture
        )

    def describe_mixture(self, batching: Batching, mixture: Mixture | None) -> PhaseSettings:
        """Return the settings of a phase that samples ``mixture``, which names some of the corpora."""
        sources = [self._names.index(name) for name in mixture.corpora] if mixture else [0]
        indexes = [self.get_index(batching, source, self._example_counts[source], None) for source in sources]
        sample_counts, order = self.get_template(batching).resolve_mixture(
            dict(zip(sources, indexes, strict=True)), mixture
        )
        limits = mixture.get_max_passes() if mixture else [math.inf]
        corpora = tuple(
            CorpusSettings(
                self._names[source],
                self._example_counts[source],
                self._hash_prefix(source, self._example_counts[source]),
                sample_count,
                None if limit == math.inf else limit,
                index.is_banded,
                index.corpus.min_size,
            )
            for source, index, sample_count, limit in zip(
                sources, indexes, sample_counts, limits, strict=True
            )
        )
        has_weights = mixture is not None and (mixture.weights is not None or mixture.temperature is not None)
        return PhaseSettings(batching, corpora, has_weights, order)

    def find_sources(self, corpora: Sequence[CorpusSettings]) -> list[int | None]:
        """Return the index of the corpus that starts with the examples of each of ``corpora``, or None.

        A corpus may have been renamed. Its name only decides between corpora with the same examples.
        """
        sources: list[int | None] = [None] * len(corpora)
        for requires_name in (True, False):
            for index, corpus in enumerate(corpora):
                for source, name in enumerate(self._names):
                    if (
                        sources[index] is None
                        and source not in sources
                        and (name == corpus.name or not requires_name)
                        and corpus.example_count <= self._example_counts[source]
                        and self._hash_prefix(source, corpus.example_count) == corpus.fingerprint
                    ):
                        sources[index] = source
        return sources

    def _create_index(
        self, batching: Batching, source: int, example_count: int, min_size: int | None
    ) -> CorpusIndex:
        return self.get_template(batching).create_index(source, example_count, min_size)
