"""Request the ranges of remote stores that upcoming batches will read."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Final

from lit_seq.batching import SampledSteps, SegmentTable
from lit_seq.core.types import Ints
from lit_seq.loading.dataset import SplitDataset
from lit_seq.store import Store

REMOTE_SEGMENTS_PER_CHUNK: Final = 2**10
"""The first batch of a chunk may wait for all its segments, to count their targets."""
_PREFETCHED_CHUNK_COUNT: Final = 4


def prefetch_steps(
    chunks: Iterator[SampledSteps], get_dataset: Callable[[SampledSteps], SplitDataset]
) -> Iterator[SampledSteps]:
    """Yield each of ``chunks`` once its ranges and those of the next few have been requested."""
    pending: deque[SampledSteps] = deque()
    for steps in chunks:
        request_segments(get_dataset(steps), steps.segments)
        pending.append(steps)
        if len(pending) > _PREFETCHED_CHUNK_COUNT:
            yield pending.popleft()
    yield from pending


def request_segments(dataset: SplitDataset, table: SegmentTable) -> None:
    """Start loading all that collating ``table`` reads from the stores of ``dataset``."""
    ranges = {name: offsets.get_ranges() for name, offsets in dataset.locate_segments(table).items()}
    # The values of examples come first, because a table's first batch waits for all of them.
    for name, spec in sorted(dataset.fields.items(), key=lambda item: item[1].has_length):
        for source, store in enumerate(dataset.stores):
            selected = table.source == source
            if sequence_ranges := ranges.get(spec.follows or name):
                starts, lengths = (each[selected].ravel() for each in sequence_ranges)
                _request_rows(store, name, starts, starts + lengths)
                continue
            examples, offsets = table.example[selected], store.columns[name].offsets
            bounds = (examples, examples + 1)
            _request_rows(store, name, *(bounds if offsets is None else map(offsets.take, bounds)))


def _request_rows(store: Store, name: str, starts: Ints, stops: Ints) -> None:
    column = store.columns[name]
    if column.inner is None:
        store.prefetch(column.values, starts, stops)
    else:
        store.prefetch(column.values, column.inner[starts], column.inner[stops])
    for layer in column.layers.values():
        store.prefetch(layer, starts, stops)
