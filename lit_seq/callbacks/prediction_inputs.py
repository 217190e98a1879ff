"""Relate the examples of the predict split to the rows and the text of its input."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Protocol, cast

import numpy as np
from lightning import Trainer

from lit_seq.batch import FieldSpec
from lit_seq.callbacks.prediction_joining import SegmentedText
from lit_seq.callbacks.protocols import SizedStore, get_datamodule
from lit_seq.core.types import Ints, Split

_LINE_BITS = 40  # a file index and a line number form one sort key


class _Store(SizedStore, Protocol):
    columns: Mapping[str, Any]

    def origins(self, examples: Ints, /) -> tuple[Ints, Ints]: ...


class _Source(Protocol):
    def find_empty_rows(self) -> list[Ints]: ...


class _Encoder(FieldSpec, Protocol):
    def decode(self, ids: list[int], /) -> Any: ...


class _Pipeline(Protocol):
    sources: Mapping[Split, Mapping[str, _Source]]
    encoders: Mapping[str, _Encoder]

    def get_stores(self, split: Split, /) -> Mapping[str, _Store]: ...


class PredictionInputs:
    """The predict split of the DataModule of ``trainer``.

    Raises:
        ValueError: The split is not one corpus of a `SequenceDataModule`.
    """

    def __init__(self, trainer: Trainer) -> None:
        pipeline = cast(_Pipeline | None, getattr(get_datamodule(trainer), "pipeline", None))
        if pipeline is None or len(pipeline.sources.get("predict", ())) != 1:
            raise ValueError(
                "PredictionWriter needs the batches of one SequenceDataModule corpus. Pass the DataModule "
                "as `datamodule=`, with one corpus as its `predict`."
            )
        (self._store,) = pipeline.get_stores("predict").values()
        (self._source,) = pipeline.sources["predict"].values()
        self._encoders = pipeline.encoders

    def locate_examples(self) -> tuple[Ints, int]:
        """Return the index of each example's input row, and the number of rows, including empty ones."""
        store = self._store
        record_count = len(store) + len(store.blanks)
        record_indices = np.delete(np.arange(record_count), store.blanks)
        # Formats such as CSV skip empty rows before the build, so `blanks` does not include them.
        by_file = enumerate(self._source.find_empty_rows())
        skipped = np.concatenate([file << _LINE_BITS | lines for file, lines in by_file])
        files, lines = store.origins(np.arange(len(store)))
        skip_counts = np.searchsorted(skipped, files.astype(np.int64) << _LINE_BITS | lines)
        return record_indices + skip_counts, record_count + len(skipped)

    def get_segmented_text(self, example: int, segments: Sequence[tuple[int, int]]) -> SegmentedText | None:
        """Return the text of ``example``, given the start offset and the length of its ``segments``.

        Returns None if the input is not text, or if a target field shows that labels or tags are predicted.
        """
        name = self._get_segmented_field()
        encoder, column = self._encoders[name], self._store.columns[name]
        has_target = any(other.role == "target" for other in self._encoders.values())
        if has_target or encoder.role != "text" or not isinstance(encoder.decode([]), str):
            return None
        ids = column.values[column.offsets[example] + len(encoder.prefix) : column.offsets[example + 1]]
        special_count = len(encoder.prefix) + len(encoder.suffix)
        ranges = [(start, start + length - special_count) for start, length in segments]
        return SegmentedText(ids.tolist(), ranges, encoder.decode)

    def compute_unique_slices(self, segments: Sequence[tuple[int, int]]) -> list[slice]:
        """Return the positions to keep of each segment, given its start offset and its length.

        Where two windows overlap, this omits the repeated tokens and the special tokens between them.
        """
        encoder = self._encoders[self._get_segmented_field()]
        starts, stops = [0] * len(segments), [length for _, length in segments]
        for index, ((start, length), (next_start, _)) in enumerate(pairwise(segments)):
            first_new = start + length - len(encoder.suffix) - next_start
            if first_new > len(encoder.prefix):
                stops[index], starts[index + 1] = length - len(encoder.suffix), first_new
        return list(map(slice, starts, stops))

    def _get_segmented_field(self) -> str:
        return next(name for name in self._store.columns if self._encoders[name].has_length)
