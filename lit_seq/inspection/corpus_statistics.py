"""Exact statistics of the stores of a split: sizes, lengths, unknown tokens and class counts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_seq.batching import OverflowCounts
from lit_seq.core.types import IGNORE, Ints
from lit_seq.loading import SequenceDataLoader
from lit_seq.store import Column
from lit_seq.vocab import Vocabulary

_CHUNK_SIZE = 2**20
_BIN_COUNT = 16


@dataclass(frozen=True)
class FieldStats:
    """The counts that the build recorded for one field of one corpus.

    Attributes:
        tokens: The number of tokens.
        unknown: The number of unknown tokens.
        unknown_rate: ``unknown / tokens``.
        commonest_unknown: The most frequent unknown tokens and their counts. Empty for pretrained tokenizers.
        notes: The other nonzero counters, such as the number of ``truncated`` texts.
    """

    tokens: int
    unknown: int
    unknown_rate: float
    commonest_unknown: list[tuple[str, int]]
    notes: dict[str, int]


@dataclass(frozen=True)
class CorpusStats:
    """The statistics of one corpus of a split.

    Attributes:
        name: The name of the corpus.
        files: The names of its files.
        examples: The number of examples.
        tokens: The number of tokens in all fields with a length, including special tokens.
        blanks: The number of empty records, which were skipped.
        overflows: The counts of examples that are too long for a row.
        draws: The number of segments that an epoch samples from it.
        passes: How many times an epoch iterates over it. Only a mixture makes this exceed 1.
        fields: The statistics of each field that has tokens.
    """

    name: str
    files: list[str]
    examples: int
    tokens: int
    blanks: int
    overflows: OverflowCounts
    draws: int
    passes: float
    fields: dict[str, FieldStats]


@dataclass(frozen=True)
class LengthStats:
    """The distribution of a field's lengths before the batching cuts any, including special tokens.

    Attributes:
        edges: [bins + 1]: bin ``i`` contains the lengths from ``edges[i]`` to ``edges[i + 1] - 1``.
        counts: [bins]: the number of examples in each bin.
    """

    shortest: int
    median: int
    mean: float
    percentile_99: int
    longest: int
    edges: list[int]
    counts: list[int]


def compute_corpus_stats(loader: SequenceDataLoader, corpus_names: Sequence[str]) -> list[CorpusStats]:
    """Return the statistics of each corpus of ``loader``, named by ``corpus_names``."""
    dataset, sampler = loader.dataset, loader.rank_sampler.batch_sampler
    fields = [name for name, spec in dataset.fields.items() if spec.role != "target" and spec.special_ids]
    return [
        CorpusStats(
            name=corpus_names[index],
            files=list(dataset.file_names[index]),
            examples=len(store),
            tokens=sum(len(store.columns[name].values) for name in dataset.dataset_lengths[index].fields),
            blanks=len(store.blanks),
            overflows=sampler.overflows[index],
            draws=sampler.sample_counts[index],
            passes=sampler.sample_counts[index] / sampler.dataset_sizes[index],
            fields={name: _parse_field_stats(**store.info["fields"][name]) for name in fields},
        )
        for index, store in enumerate(dataset.stores)
    ]


def _parse_field_stats(
    tokens: int, unknown: int, commonest_unknown: list[Any], **counters: int
) -> FieldStats:
    notes = {name: count for name, count in counters.items() if count}
    return FieldStats(tokens, unknown, unknown / max(tokens, 1), list(map(tuple, commonest_unknown)), notes)


def compute_length_stats(columns: Sequence[Column]) -> LengthStats:
    """Return the length distribution of one field, whose column in each corpus is in ``columns``."""
    frequencies: Counter[int] = Counter()
    for offsets in (column.offsets for column in columns if column.offsets is not None):
        for starts, stops in zip(_split_chunks(offsets[:-1]), _split_chunks(offsets[1:]), strict=True):
            lengths, counts = np.unique(stops - starts, return_counts=True)
            frequencies.update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))
    lengths, counts = np.array(sorted(frequencies.items())).T
    quantiles = np.quantile(lengths, [0, 0.5, 0.99, 1], weights=counts, method="inverted_cdf")
    shortest, median, percentile_99, longest = map(int, quantiles)
    mean, edges = float(np.average(lengths, weights=counts)), _compute_bin_edges(shortest, median, longest)
    bin_counts = np.histogram(lengths, edges, weights=counts)[0]
    return LengthStats(shortest, median, mean, percentile_99, longest, edges.tolist(), bin_counts.tolist())


def _compute_bin_edges(shortest: int, median: int, longest: int) -> Ints:
    """Return linear edges, or geometric ones if a long tail would put most examples in the first bins."""
    if longest <= max(8 * median, _BIN_COUNT):
        width = -(-(longest + 1 - shortest) // _BIN_COUNT)
        return np.arange(shortest, longest + width + 1, width)
    return np.unique(np.geomspace(shortest, longest + 1, _BIN_COUNT + 1).round().astype(np.int64))


def count_classes(vocab: Vocabulary, columns: Sequence[Column]) -> dict[str, float]:
    """Return the count or summed score in ``columns`` of each class of ``vocab``, most frequent first."""
    totals = sum(
        values.sum(axis=0, dtype=np.float64, where=values != IGNORE)
        if values.ndim == 2
        else np.bincount(values[values >= 0], minlength=len(vocab))
        for column in columns
        for values in _split_chunks(column.values)
    )
    counts = np.asarray(totals).tolist()
    order = sorted(set(range(len(vocab))) - set(vocab.special_ids), key=lambda index: (-counts[index], index))
    return {str(vocab.decode(index)): counts[index] for index in order}


def _split_chunks(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    return (array[start : start + _CHUNK_SIZE] for start in range(0, len(array), _CHUNK_SIZE))
