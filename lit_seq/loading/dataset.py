"""The stores of one split, with the field settings that sampling and collation need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from lit_seq.batch import SEQUENCE_STARTS, FieldSpec
from lit_seq.batching import Batching, DatasetLengths, FieldLengths, Packing, SegmentTable, Windows
from lit_seq.core.types import Arrays
from lit_seq.loading.gather import Array, RaggedRows, gather_values
from lit_seq.loading.segment_offsets import SegmentOffsets
from lit_seq.loading.value_hashes import hash_values
from lit_seq.store import Column, Store

# Below this many items an index takes milliseconds to compute, so it is not written to the cache.
_CACHE_THRESHOLD = 2**19


class SplitDataset:
    """One store for each corpus of a split.

    Args:
        stores: They have the same columns: every field, or a subset in prediction.
        fields: How each field is collated.
        batching: The batching mode.
        file_names: The file names of each store, for error messages.
        causal: Whether the model predicts each token from the preceding ones.

    Attributes:
        fields: The ``fields`` that the stores contain.
        columns: Each field's column in each store.
        pair_field: The name of the field whose examples are preference pairs, if there is one.
        dataset_lengths: The input of the sampler, for each store.

    Raises:
        ValueError: ``batching`` or an ``overflow`` setting does not support this combination of fields.
    """

    def __init__(
        self,
        stores: Sequence[Store],
        fields: Mapping[str, FieldSpec],
        batching: Batching,
        file_names: Sequence[Sequence[str]],
        causal: bool = False,
    ) -> None:
        self.stores, self.file_names, self._batching = stores, file_names, batching
        self.fields = {name: spec for name, spec in fields.items() if name in stores[0].columns}
        self.columns = {name: [self._get_column(store, name) for store in stores] for name in self.fields}
        self._sequences = {name: spec for name, spec in self.fields.items() if spec.has_length}
        if isinstance(batching, Packing):  # the first field is packed
            self._sequences = dict(sorted(self._sequences.items(), key=lambda item: item[1].role == "text"))
        self.pair_field = next(
            (name for name in self._sequences if SEQUENCE_STARTS in self.columns[name][0].layers), None
        )
        self._check_fields()
        # Predicted tags can be concatenated again, but a label or a translation needs the complete text.
        field_count = sum(name in self.fields or spec.follows is None for name, spec in fields.items())
        self._default_overflow = "split" if field_count == 1 else "error"
        # A segment has one loss range, which cannot describe several sequences.
        self._causal = causal and len(self._sequences) == 1
        self.dataset_lengths = [
            DatasetLengths(
                len(store),
                {name: self._get_field_lengths(store, name) for name in self._sequences},
                partial(self._get_location, source),
                partial(get_cached_arrays, store),
                partial(hash_values, store.columns, self.fields),
            )
            for source, store in enumerate(stores)
        ]
        if isinstance(batching, Packing) and len(self._sequences) > 1:
            min_size = self._measure_unpacked_width(batching.length)
            self.dataset_lengths = [replace(corpus, min_size=min_size) for corpus in self.dataset_lengths]
        self._check_windows()

    def locate_segments(self, table: SegmentTable) -> dict[str, SegmentOffsets]:
        """Return the store offsets of the segments of ``table``, for each field that has a length."""
        return {
            name: SegmentOffsets(
                self._adapt_table(table, name),
                name,
                [lengths.fields[name] for lengths in self.dataset_lengths],
                spec.pad_left,
            )
            for name, spec in self._sequences.items()
        }

    def _measure_unpacked_width(self, max_length: int) -> int:
        """Return the widest row of the texts beside packed frames.

        If each example takes that much of a packed row, the padded texts stay within ``max_tokens``.
        """
        width = 2  # causal objectives pad to two tokens
        for corpus in self.dataset_lengths:
            for field in list(corpus.fields.values())[1:]:
                lengths, limit = np.diff(field.offsets), min(field.max_length or max_length, max_length)
                is_kept = (lengths <= limit) | (field.overflow != "drop")
                width = max(width, int(lengths.max(initial=0, where=is_kept).clip(max=limit)))
        return min(width, max_length)

    def _get_column(self, store: Store, name: str) -> Column:
        column = store.columns[name]
        if column.offsets is None or not self.fields[name].is_multi_label:
            return column
        return Column(cast(Array, RaggedRows(column.values, column.offsets)))

    def _adapt_table(self, table: SegmentTable, name: str) -> SegmentTable:
        """Return ``table`` for the field ``name``, because several fields are truncated independently."""
        corpora = [lengths.fields[name] for lengths in self.dataset_lengths]
        field = corpora[0]
        if len(self._sequences) == 1 or field.overflow != "truncate":
            return table
        offsets = [corpus.offsets for corpus in corpora]
        start, stop = (gather_values(offsets, table.source, table.example + step) for step in (0, 1))
        lengths = table.lengths[name]
        if field.truncate_left:
            return replace(table, start=stop - start - lengths)
        # A decoder must not learn to end its text at the truncation point.
        loss_stop = np.maximum(lengths - field.suffix_length * (stop - start > lengths), 0)
        return replace(table, loss_range=(np.zeros_like(lengths), loss_stop))

    def _get_location(self, source: int, example: int) -> str:
        files, lines = self.stores[source].origins(np.array([example]))
        return f"{self.file_names[source][files[0]]}, line {lines[0]}"

    def _get_field_lengths(self, store: Store, name: str) -> FieldLengths:
        spec, offsets = self.fields[name], store.columns[name].offsets
        assert offsets is not None
        overflow = spec.overflow or self._default_overflow
        truncate_left = overflow == "truncate" and spec.truncate_left
        lengths = FieldLengths(
            offsets,
            len(spec.prefix),
            len(spec.suffix),
            spec.max_length,
            overflow,
            self._causal,
            truncate_left,
        )
        # Concatenation leaves the special tokens at their stored positions, where they separate the texts.
        # Each sequence of a preference pair is stored with its own.
        is_contiguous = self._is_concatenated or name == self.pair_field
        return replace(lengths, prefix_length=0, suffix_length=0) if is_contiguous else lengths

    @property
    def _is_concatenated(self) -> bool:
        return isinstance(self._batching, Windows) and self._batching.concatenate

    def _check_windows(self) -> None:
        """Raise `ValueError` if a window would separate the texts of a pair, or an answer from its prompt."""
        if not isinstance(self._batching, Windows):
            return
        ((name, spec),) = self._sequences.items()
        if not spec.is_joined:
            return
        if self._is_concatenated:
            if spec.rows_per_record > 1:
                raise ValueError(
                    f"`Windows.concatenate` must be False for the pair {name!r}, got True. Use Packing."
                )
            return
        for corpus in self.dataset_lengths:
            lengths, limit = np.diff(corpus.fields[name].offsets), self._batching.length
            if lengths[example := int(np.argmax(lengths > limit))] > limit:
                raise ValueError(
                    f"{corpus.get_location(example)}: a pair, prompt or chat of the field {name!r} must fit "
                    f"one window of {limit} tokens, got {lengths[example]}. Increase `Windows.length`, or "
                    f"set max_length={limit} and overflow='truncate'."
                )

    def _check_fields(self) -> None:
        names = list(self._sequences)
        if self.pair_field and (len(names) > 1 or isinstance(self._batching, Windows)):
            raise ValueError(
                f"The preference pairs of {self.pair_field!r} must be the only field with a length, under "
                f"Buckets or Packing, got the fields {names} under {type(self._batching).__name__}."
            )
        is_transcribed = len(names) > 1 and [
            spec.supports_packing for spec in self._sequences.values() if spec.role != "text"
        ] == [True]
        if is_transcribed and isinstance(self._batching, Windows):
            raise ValueError(
                f"`batching` must be Buckets or Packing for frames beside a text, {names}, got Windows. A "
                "window cannot select its part of the text. For a label on each frame, use Tags."
            )
        if isinstance(self._batching, Packing | Windows) and len(names) != 1 and not is_transcribed:
            raise ValueError(
                f"`fields` must have exactly one field with a length under {type(self._batching).__name__}, "
                f"got {names}. Use Buckets, or join text columns into one field with Text(column=[...])."
            )
        if isinstance(self._batching, Packing) and not (
            self.fields[names[0]].role == "text" or self.fields[names[0]].supports_packing
        ):
            raise ValueError(
                f"`batching` must be Buckets or Windows for the field {names[0]!r}, which is not text, got "
                "Packing. Packing isolates examples through the attention mask of a text or of Frames."
            )
        for name, spec in self.fields.items():
            has_offsets = self.columns[name][0].offsets is not None
            if spec.has_length != (expected := has_offsets and spec.follows is None):
                raise ValueError(
                    f"`has_length` of the field {name!r} must be {expected}, got {spec.has_length}. A field "
                    "has a length if it stores a sequence for each example and follows no other field."
                )
            if spec.has_length and spec.overflow in ("split", "crop") and len(names) > 1:
                raise ValueError(
                    f"`overflow` of the field {name!r} must be 'truncate', 'drop' or 'error' when several "
                    f"fields have a length, got {spec.overflow!r}. It would misalign {names}."
                )
            if self._is_concatenated and not has_offsets:
                raise ValueError(
                    f"`Windows.concatenate` must be False when the field {name!r} has one value per example, "
                    "got True. Remove the field, or set concatenate=False."
                )


def get_cached_arrays(
    store: Store, name: str, compute: Callable[[], dict[str, Array]], item_count: int | None = None
) -> Arrays:
    """Return ``compute()``, cached under ``name`` if ``item_count`` (default: ``len(store)``) is large."""
    is_large = (item_count or len(store)) > _CACHE_THRESHOLD
    # A computation may read a complete field, which for a remote store is a download.
    return store.get_derived_arrays(name, compute) if is_large or store.is_remote else compute()
