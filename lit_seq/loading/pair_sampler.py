"""Sample preference pairs as units, and return the two sequences of each as consecutive segments."""

from dataclasses import replace
from typing import cast

import numpy as np

from lit_seq.batch import SEQUENCE_STARTS
from lit_seq.batching import Batching, BatchSampler, Buckets, DatasetLengths, Mixture, Packing, SegmentTable
from lit_seq.batching.batch_sampler import MicroBatchRanges
from lit_seq.batching.segments import SegmentSpans
from lit_seq.core.types import Ints
from lit_seq.loading.dataset import SplitDataset, get_cached_arrays
from lit_seq.loading.gather import gather_values
from lit_seq.ops.hashing import fold_in, hash_to_key
from lit_seq.ops.windows import compute_offsets
from lit_seq.store import Store


class PairSampler(BatchSampler):
    """A `BatchSampler` that plans with pairs, so that no batch, rank or resume separates their sequences.

    Under `Buckets`, a pair is planned as one row with the length of its longer sequence, within half of each
    limit. Under `Packing`, it is one item with the sum of both lengths. The other arguments are those of
    `BatchSampler`.

    Args:
        dataset: A dataset that has a ``pair_field``.

    Raises:
        ValueError: A pair is too long and ``overflow`` is not "drop", or a batch cannot have two rows.
    """

    def __init__(
        self,
        dataset: SplitDataset,
        batching: Batching,
        split: str,
        seed: int,
        mixture: Mixture | None = None,
        *,
        plan: bool = True,
    ) -> None:
        self._name = cast(str, dataset.pair_field)
        self._lengths = [_read_sequence_lengths(store, self._name) for store in dataset.stores]
        pair_batching = _halve_limits(batching) if isinstance(batching, Buckets) else cast(Packing, batching)
        corpora = [
            _measure_pairs(corpus, lengths, pair_batching)
            for corpus, lengths in zip(dataset.dataset_lengths, self._lengths, strict=True)
        ]
        super().__init__([corpus for corpus, _ in corpora], pair_batching, split, seed, mixture, plan=plan)
        if plan:
            self.overflows = [
                replace(overflows, omitted_tokens=token_count)
                for overflows, (_, token_count) in zip(self.overflows, corpora, strict=True)
            ]

    def get_segments(self, epoch: int, ranges: MicroBatchRanges) -> SegmentTable:
        """Return the chosen and then the rejected sequence of each pair in the micro-batches ``ranges``."""
        pairs = super().get_segments(epoch, ranges)
        lengths = gather_values(self._lengths, pairs.source, pairs.example)
        start, is_padding = (lengths[:, :1] * [0, 1]).ravel(), pairs.is_padding.repeat(2)
        loss_range = pairs.loss_range
        return replace(
            pairs,
            batch_offsets=pairs.batch_offsets * 2,
            row=None if pairs.row is None else pairs.row.repeat(2),
            source=pairs.source.repeat(2),
            example=pairs.example.repeat(2),
            start=start,
            lengths={self._name: np.where(is_padding, 1, lengths.ravel())},
            loss_range=loss_range and (loss_range[0].repeat(2), loss_range[1].repeat(2)),
            key=fold_in(pairs.key.repeat(2), start),
            is_real=pairs.is_real.repeat(2),
            is_padding=is_padding,
        )

    def _count_tokens(self, source: int, spans: SegmentSpans) -> Ints:
        token_counts: Ints = self._lengths[source][spans.example].sum(axis=1)
        return token_counts


def _read_sequence_lengths(store: Store, name: str) -> Ints:
    """Return [pairs, 2]: the lengths of the chosen and the rejected sequences in the field ``name``."""
    is_start = store.columns[name].layers[SEQUENCE_STARTS]
    arrays = get_cached_arrays(
        store,
        f"pair-lengths-{hash_to_key(name) % 2**64:016x}",
        lambda: {"lengths": np.diff(np.flatnonzero(is_start), append=len(is_start))},
    )
    return arrays["lengths"].reshape(-1, 2)


def _halve_limits(buckets: Buckets) -> Buckets:
    for name, minimum in (("max_rows", 2), ("max_tokens", 2 * max(buckets.pad_to_multiple_of, 2))):
        if (value := getattr(buckets, name)) is not None and value < minimum:
            raise ValueError(
                f"`Buckets.{name}` must be at least {minimum} for preference pairs, got {value}. A pair has "
                "two rows."
            )
    max_tokens, max_rows = (limit and limit // 2 for limit in (buckets.max_tokens, buckets.max_rows))
    return replace(buckets, max_tokens=max_tokens, max_rows=max_rows)


def _measure_pairs(
    corpus: DatasetLengths, lengths: Ints, batching: Buckets | Packing
) -> tuple[DatasetLengths, int]:
    """Return ``corpus`` with the size of each pair as its length, and the token count of dropped pairs."""
    ((name, field),) = corpus.fields.items()
    longest = lengths.max(axis=1)
    exceeds_max_length = longest > (field.max_length or np.inf)
    if isinstance(batching, Packing):
        sizes, limit, setting = lengths.sum(axis=1), batching.length, "Packing.length"
        # The sampler drops a pair by its size, to which `max_length` does not apply.
        sizes = np.where(exceeds_max_length, limit + 1, sizes)
        max_length, rule = None, f"at most {limit:,} tokens together"
    else:
        sizes, limit, setting = longest, batching.max_tokens or int(longest.max()), "Buckets.max_tokens"
        limit -= limit % batching.pad_to_multiple_of if batching.max_tokens else 0
        max_length, rule = field.max_length, f"at most {limit:,} tokens each"
    too_long = np.flatnonzero(exceeds_max_length | (sizes > limit))
    if len(too_long) and field.overflow != "drop":
        example = int(too_long[0])
        if exceeds_max_length[example]:
            rule, setting = f"at most {field.max_length:,} tokens each", "max_length"
        raise ValueError(
            f"{corpus.get_location(example)}: the two sequences of the field {name!r} must have {rule}, got "
            f"{lengths[example].tolist()} ({len(too_long):,} of {len(lengths):,} pairs are too long). "
            f"Increase `{setting}`, set overflow='drop', or set overflow='truncate' with a `max_length` that "
            "fits."
        )
    field = replace(
        field, offsets=compute_offsets(sizes), max_length=max_length, overflow="drop", truncate_left=False
    )
    # The key of a cached index does not identify these sizes, which depend on the batching mode.
    corpus = replace(
        corpus, fields={name: field}, get_cached_arrays=lambda _, compute: compute(), counts_tokens=False
    )
    return corpus, int(lengths[too_long].sum())
