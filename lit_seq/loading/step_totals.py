"""The tokens and passes that each optimizer step takes from each corpus, over all ranks."""

from collections.abc import Callable

import numpy as np

from lit_seq.batching import SampledSteps, SegmentTable
from lit_seq.core.types import Ints
from lit_seq.loading.gather import Mask


def count_by_corpus(table: SegmentTable, batch_groups: Ints, corpus_count: int) -> Ints:
    """Return [2, groups, corpora]: the real tokens and the real segments in each group of batches.

    Args:
        table: N batches.
        batch_groups: [N]: the group of each batch, ascending from 0.
        corpus_count: The number of corpora.
    """
    values: tuple[Ints, Ints | Mask] = table.token_counts, table.is_real
    if corpus_count == 1:  # Consecutive values are summed several times as fast as they are binned.
        cells, values = batch_groups, (table.sum_per_batch(values[0]), table.sum_per_batch(values[1]))
    else:
        cells = (batch_groups * corpus_count).repeat(np.diff(table.batch_offsets)) + table.source
    counts = [np.bincount(cells, weights, (batch_groups[-1] + 1) * corpus_count) for weights in values]
    return np.array(counts, np.int64).reshape(2, -1, corpus_count)


class StepTotals:
    """Computes ``meta["step_tokens"]`` and ``meta["step_passes"]`` for a rank's batches in ``steps``.

    Args:
        steps: Consecutive training steps. Without ``all_segments``, only this rank's batches are counted.
        segment_counts: [corpora]: the segments of one pass over each corpus.
    """

    def __init__(self, steps: SampledSteps, segment_counts: Ints) -> None:
        self._step_indices, self._segment_counts = steps.global_steps - steps.global_steps[0], segment_counts
        rank_count = steps.config.world_size if steps.all_segments else 1
        table, batch_steps = steps.all_segments or steps.segments, self._step_indices.repeat(rank_count)
        self._counts = count_by_corpus(table, batch_steps, len(segment_counts))

    def compute_metadata(self, all_reduce: Callable[[Ints], Ints] | None = None) -> list[dict[str, object]]:
        """Return the two entries for each batch. ``all_reduce`` sums the counts of the ranks, if needed."""
        tokens, segments = self._counts if all_reduce is None else all_reduce(self._counts)
        totals: list[dict[str, object]] = [
            {"step_tokens": tuple(step_tokens), "step_passes": tuple(step_passes)}
            for step_tokens, step_passes in zip(
                tokens.tolist(), (segments / self._segment_counts).tolist(), strict=True
            )
        ]
        return [totals[index] for index in self._step_indices.tolist()]
