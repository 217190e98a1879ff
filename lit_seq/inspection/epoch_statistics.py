"""Statistics of the batch shapes of an epoch, computed from the sampler without reading any token."""

from dataclasses import dataclass

import numpy as np

from lit_seq.batching import EpochSharding, SegmentTable
from lit_seq.core.types import Ints
from lit_seq.loading import SequenceDataLoader

_SEGMENTS_PER_CHUNK = 2**16
_MAX_MEASURED_SEGMENTS = 2**22  # a larger epoch is measured on a random sample of its batches
_MIN_MEASURED_BATCHES = 64


@dataclass(frozen=True)
class EpochStats:
    """The first epoch of a split, for one parallel configuration.

    Attributes:
        steps: The number of optimizer steps. Outside training, the number of batches per rank.
        batches: The number of batches, over all ranks.
        bucket_edges: The maximum row length of each bucket, ascending.
        measured: The number of batches from which the attributes below are computed: all, or a sample.
        padding: For each field with a length, the fraction of rows × width that is padding.
        tokens_per_step: The mean number of real tokens in a step, over all ranks and fields.
        fewest_rows: The minimum number of rows in a batch.
        most_rows: The maximum number of rows in a batch.
        shapes: The number of distinct batch shapes.
        fillers: The number of padding rows, which contain no example.
        token_shares: Each corpus's fraction of the tokens.
    """

    steps: int
    batches: int
    bucket_edges: list[int]
    measured: int
    padding: dict[str, float]
    tokens_per_step: float
    fewest_rows: int
    most_rows: int
    shapes: int
    fillers: int
    token_shares: list[float]


def compute_batch_shapes(loader: SequenceDataLoader, table: SegmentTable) -> tuple[Ints, dict[str, Ints]]:
    """Return the row count [N] and each field's width [N] of the N batches of ``loader`` in ``table``."""
    row_counts = (
        np.diff(table.batch_offsets) if table.row is None else table.row[table.batch_offsets[1:] - 1] + 1
    )
    return row_counts, {name: np.maximum(table.widths[name], loader.min_width) for name in table.lengths}


def compute_epoch_stats(loader: SequenceDataLoader) -> EpochStats:
    """Return the statistics of epoch 0, over all ranks of the parallel configuration of ``loader``."""
    sampler = loader.rank_sampler.batch_sampler
    sharding = EpochSharding(sampler, 0, loader.rank_sampler.config.batches_per_step)
    batch_count = sharding.step_count * sharding.batches_per_step
    sample_size = max(_MAX_MEASURED_SEGMENTS * batch_count // sampler.segment_count, _MIN_MEASURED_BATCHES)
    rng = np.random.default_rng(0)
    indices = np.sort(rng.choice(batch_count, min(sample_size, batch_count), replace=False))

    fields = list(loader.dataset.dataset_lengths[0].fields)
    token_counts, padded_sizes = np.zeros((2, len(fields)), np.int64)
    tokens_by_corpus, padding_row_count = np.zeros(len(sampler.sample_counts)), 0
    shapes: set[tuple[int, ...]] = set()
    chunk_size = max(_SEGMENTS_PER_CHUNK * batch_count // sampler.segment_count, 1)
    for start in range(0, len(indices), chunk_size):
        segments = sampler.get_segments(0, sharding.get_micro_batches(indices[start : start + chunk_size]))
        row_counts, widths = compute_batch_shapes(loader, segments)
        lengths = np.array([segments.lengths[name] for name in fields]) * segments.is_real
        token_counts += lengths.sum(axis=1)
        # Only the first field can be packed.
        segment_counts = np.diff(segments.batch_offsets)
        padded_sizes += [
            widths[name] @ (segment_counts if i else row_counts) for i, name in enumerate(fields)
        ]
        tokens_by_corpus += np.bincount(segments.source, lengths.sum(axis=0), len(tokens_by_corpus))
        shapes.update(zip(row_counts.tolist(), *(each.tolist() for each in widths.values()), strict=True))
        padding_row_count += int(np.minimum(segments.sum_per_batch(~segments.is_real), row_counts).sum())
    return EpochStats(
        steps=sharding.step_count,
        batches=batch_count,
        bucket_edges=np.unique(sampler.layout.widths).tolist(),
        measured=len(indices),
        padding=dict(zip(fields, (1 - token_counts / padded_sizes).tolist(), strict=True)),
        tokens_per_step=float(token_counts.sum() / len(indices) * sharding.batches_per_step),
        fewest_rows=min(shapes)[0],
        most_rows=max(shapes)[0],
        shapes=len(shapes),
        fillers=padding_row_count,
        token_shares=(tokens_by_corpus / tokens_by_corpus.sum()).tolist(),
    )
