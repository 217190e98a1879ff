"""Decode a batch: each segment's source location, its tokens, and the changes made by the transforms."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor

from lit_seq.batch import Batch
from lit_seq.core.types import IGNORE, Ints
from lit_seq.data_pipeline import DataPipeline
from lit_seq.fields import FieldEncoder
from lit_seq.loading import SplitDataset
from lit_seq.ops.windows import compute_offsets

type Mark = Literal["masked", "replaced", "kept", "target", "unknown", "special", "plain"]


@dataclass(frozen=True)
class SourceLocation:
    """The file and line at which an example starts. Without lines, ``line`` is the record's number."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class DecodedField:
    """One text field of a segment, after the transforms.

    Attributes:
        ids: The id of each token that the model receives.
        tokens: The string form of each token.
        stored: The string form of each token before the transforms.
        marks: For each token: "masked" or "replaced" if a transform changed it, "kept" if it is an unchanged
            target of a bidirectional objective, and "target" if it has any other label.
        tags: For each field that is aligned to this one, its value at each token, or None.
        answer: The decoder's target tokens, if there are any.
        text: The decoded stored text, if it cannot be read from ``stored``.
        joined: Whether the tokens are displayed without spaces between them.
        omitted: The number of tokens that were left out at the end.
        swapped_from: The example from which a transform took the text, if it is another one.
    """

    ids: list[int]
    tokens: list[str]
    stored: list[str]
    marks: list[Mark]
    tags: dict[str, list[str | None]]
    answer: list[str] | None
    text: str | None
    joined: bool
    omitted: int
    swapped_from: SourceLocation | None


@dataclass(frozen=True)
class DecodedSegment:
    """A segment of a batch: an example, a piece of one, or a window. A packed row has several.

    Attributes:
        row: Its row in the batch's tensors.
        corpus: The name of its corpus.
        example: The index of its example in that corpus, which is its ``index`` in the batch.
        start: The offset of its first token in the example.
        origin: The location of its example.
        end: The location of its last example, if it is a window across several.
        texts: The text fields.
        values: The decoded fields with one value per example, and the length of other sequence fields.
    """

    row: int
    corpus: str
    example: int
    start: int
    origin: SourceLocation
    end: SourceLocation | None
    texts: dict[str, DecodedField]
    values: dict[str, str]


def locate_example(dataset: SplitDataset, corpus: int, example: int) -> SourceLocation:
    """Return the location of the example with index ``example`` in the corpus with index ``corpus``."""
    files, lines = dataset.stores[corpus].origins([example])
    return SourceLocation(dataset.file_names[corpus][files[0]], int(lines[0]))


class BatchDecoder:
    """Apply the transforms to a loaded batch, and decode its segments.

    Args:
        pipeline: Provides the encoders and the transforms.
        dataset: The dataset from which ``batch`` was loaded.
        corpus_names: The name of each corpus of ``dataset``.
        batch: The batch before the transforms.

    Attributes:
        real_segments: The indices of the segments that are not padding.
    """

    def __init__(self, pipeline: DataPipeline, dataset: SplitDataset, corpus_names: list[str], batch: Batch):
        self._encoders, self._transforms = pipeline.encoders, pipeline.transforms
        self._dataset, self._corpus_names, self._batch = dataset, corpus_names, batch
        self._meta, self._traces = batch["meta"], pipeline.transforms.transform_texts(batch)
        self._loaded, self._transformed = {}, {}
        for name, trace in self._traces.items():
            self._loaded[name] = _SegmentPositions(batch[name]["attention_mask"], self._meta["lengths"][name])
            self._transformed[name] = _SegmentPositions(trace.segments.mask, trace.segments.lengths)
        # The last segment up to each packed row. Segment ids ascend in row-major order.
        segment_ids = self._meta.get("segment_ids")
        self._row_ends = None if segment_ids is None else np.maximum.accumulate(segment_ids.numpy().max(1))
        self.real_segments: list[int] = np.flatnonzero(batch["index"] >= 0).tolist()

    def decode_segment(self, segment: int, max_tokens: int | None = None) -> DecodedSegment:
        """Return the segment with index ``segment``, with at most ``max_tokens`` tokens of each text."""
        meta, columns = self._meta, self._dataset.columns
        (corpus, example), start = self._get_example(segment), int(meta["start"][segment])
        lengths = {name: int(values[segment]) for name, values in meta["lengths"].items()}
        name, length = next(iter(lengths.items()))
        offsets = self._dataset.dataset_lengths[corpus].fields[name].offsets
        last_example = int(np.searchsorted(offsets, offsets[example] + start + length)) - 1
        values = {name: f"length {lengths[name]:,}" for name in lengths if name not in self._traces}
        for name, entry in self._batch.items():
            if name in columns and columns[name][0].offsets is None and isinstance(entry, Tensor):
                values[name] = _format_value(self._encoders[name], entry[segment])
        return DecodedSegment(
            row=segment if self._row_ends is None else int(np.searchsorted(self._row_ends, segment)),
            corpus=self._corpus_names[corpus],
            example=example,
            start=start,
            origin=locate_example(self._dataset, corpus, example),
            end=locate_example(self._dataset, corpus, last_example) if last_example > example else None,
            texts={name: self._decode_field(name, segment, max_tokens) for name in self._traces},
            values=values,
        )

    def _get_example(self, segment: int) -> tuple[int, int]:
        """Return the index of the segment's corpus, and that of its example in the corpus."""
        return int(self._meta["source"][segment]), int(self._batch["index"][segment])

    def _decode_field(self, name: str, segment: int, max_tokens: int | None) -> DecodedField:
        encoder, trace, batch = self._encoders[name], self._traces[name], self._batch
        all_positions = self._transformed[name].get_positions(segment)
        positions, loaded_ids = all_positions[:max_tokens], batch[name]["input_ids"].numpy()
        sources = positions if trace.source_index is None else trace.source_index.numpy().take(positions)
        owner = self._loaded[name].find_segment(int(sources[0])) if len(positions) else segment
        ids, stored_ids = trace.ids.numpy().take(positions), loaded_ids.take(sources)
        labels = np.full_like(ids, IGNORE) if trace.labels is None else trace.labels.numpy().take(positions)
        original_ids = loaded_ids.take(self._loaded[name].get_positions(owner)[:max_tokens])
        is_readable = not encoder.fitted_state and np.array_equal(original_ids, stored_ids)
        answer, is_swapped = None, owner != segment
        if trace.decoder_labels is not None:
            targets = trace.decoder_labels[segment].numpy()
            label_encoder = self._encoders[self._transforms.get_label_field(self._meta["split"], name)]
            answer = _convert_ids_to_tokens(label_encoder, targets[targets != IGNORE][:max_tokens])
        return DecodedField(
            ids=ids.tolist(),
            tokens=_convert_ids_to_tokens(encoder, ids),
            stored=_convert_ids_to_tokens(encoder, stored_ids),
            marks=_compute_marks(encoder, ids, stored_ids, labels, self._transforms.causal is False),
            tags={
                other: _format_tags(self._encoders[other], batch[other].numpy().take(sources))
                for other, spec in self._dataset.fields.items()
                if spec.follows == name and isinstance(batch[other], Tensor) and batch[other].ndim == 2
            },
            answer=answer,
            text=None if is_readable else str(encoder.decode(original_ids)),
            joined=getattr(encoder.field, "tokenizer", None) in ("chars", "bytes"),
            omitted=len(all_positions) - len(positions),
            swapped_from=locate_example(self._dataset, *self._get_example(owner)) if is_swapped else None,
        )


class _SegmentPositions:
    """The positions of each segment's tokens in a flattened [R, W] tensor, padded or packed."""

    def __init__(self, mask: Tensor, lengths: Tensor) -> None:
        self._positions, self._offsets = np.flatnonzero(mask), compute_offsets(lengths.numpy())

    def get_positions(self, segment: int) -> Ints:
        return self._positions[self._offsets[segment] : self._offsets[segment + 1]]

    def find_segment(self, position: int) -> int:
        return int(np.searchsorted(self._offsets, np.searchsorted(self._positions, position), "right")) - 1


def _convert_ids_to_tokens(encoder: FieldEncoder[Any], ids: Ints) -> list[str]:
    return list(map(str, ids) if encoder.vocab is None else encoder.vocab.spellings.take(ids).to_pylist())


def _compute_marks(
    encoder: FieldEncoder[Any], ids: Ints, stored_ids: Ints, labels: Ints, is_bidirectional: bool
) -> list[Mark]:
    is_changed, is_special = ids != stored_ids, np.isin(ids, encoder.special_ids)
    is_unknown = ids == (-1 if encoder.vocab is None else encoder.vocab.special_id("unk", -1))
    conditions: dict[Mark, Any] = {
        "masked": is_changed & is_special & ~is_unknown,
        "replaced": is_changed,
        "kept": (labels == ids) & ~is_special & is_bidirectional,
        "target": labels != IGNORE,
        "unknown": is_unknown,
        "special": is_special,
    }
    return list(np.select(list(conditions.values()), list(conditions), "plain").tolist())


def _format_tags(encoder: FieldEncoder[Any], values: Any) -> list[str | None]:
    return [None if value == encoder.pad else _format_value(encoder, value) for value in values]


def _format_value(encoder: FieldEncoder[Any], value: Any) -> str:
    if encoder.vocab is not None and value.tolist() == IGNORE:
        return "unknown"  # a label in the predict split need not be a known class
    decoded = encoder.decode(value)
    if isinstance(decoded, dict):
        return ", ".join(f"{name} {_format_scalar(score)}" for name, score in decoded.items())
    return ", ".join(map(str, decoded)) if isinstance(decoded, list) else _format_scalar(decoded)


def _format_scalar(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
