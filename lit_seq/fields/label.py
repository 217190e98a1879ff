"""Class labels: one for each example, several, or a score for each class."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.strings import STRING
from lit_seq.core.types import IGNORE
from lit_seq.fields.base import EncodeOptions, FieldEncoder, FitInputs, FittedState, get_column, to_lists
from lit_seq.fields.categorical import (
    CategoricalEncoder,
    CategoricalField,
    count_floats,
    normalize_class_name,
)
from lit_seq.fields.encoded_chunk import EncodedChunk, RecordError
from lit_seq.fields.tokenization.pretokenization import (
    dictionary_encode,
    flatten_lists,
    is_empty,
    is_list,
    split_items,
    to_strings,
)
from lit_seq.ops.windows import compute_offsets
from lit_seq.vocab import Vocabulary

if TYPE_CHECKING:
    from torch import Tensor

_MAX_DENSE_CLASSES: Final = 256
_INDICATOR_VALUES: Final = {"0": 0.0, "false": 0.0, "1": 1.0, "true": 1.0, "-1": -1, "-100": IGNORE}


@dataclass(frozen=True, kw_only=True)
class Label(CategoricalField):
    """The class id of each example. With ``multiple`` or scores, a float for each class instead.

    A column of mappings, such as ``{"pos": 0.7, "neg": 0.3}``, is read as scores.

    Attributes:
        classes: The names in id order. The default is those of a ``ClassLabel`` column, or else those of the
            training corpus, sorted, numbers by value.
        multiple: An example has any number of labels, in a list or with ``separator`` between them. If all
            training examples have equally many zeros and ones, these are multi-hot vectors.
        scores: The column of each example's scores, in the order in which ``column`` lists the classes.
        target: False makes the label an input.
    """

    multiple: bool = False
    separator: str | None = ","
    scores: str | None = None

    def create_encoder(self, name: str, vocab: Vocabulary | None, state: FittedState) -> FieldEncoder[Any]:
        return LabelEncoder(name, self, vocab, state)

    def initialize_encoder(self, name: str, inputs: FitInputs) -> FieldEncoder[Any]:
        width = None if inputs.class_names else _find_vector_width(name, self, inputs)
        if width is None:
            return super().initialize_encoder(name, inputs)
        classes = self.classes or list(map(str, range(width)))
        return self.create_encoder(name, self.create_vocab(classes), {"is_multi_hot": True})

    def get_columns(self, name: str) -> tuple[str, ...]:
        return (*super().get_columns(name), *([self.scores] if self.scores else []))


class LabelEncoder(CategoricalEncoder[Label]):
    """A fitted `Label`. With many classes, ``multiple`` stores ids, which `collate` expands."""

    def __init__(self, name: str, field: Label, vocab: Vocabulary | None, state: FittedState) -> None:
        super().__init__(name, field, vocab, state)
        self.is_multi_label = field.multiple or bool(field.scores)

    @property
    def revision(self) -> int:
        return int(self._is_sparse)

    @property
    def _is_sparse(self) -> bool:
        return self.field.multiple and not self.field.scores and len(self.vocabulary) > _MAX_DENSE_CLASSES

    def is_outdated(self, inputs: FitInputs) -> bool:
        return _find_vector_width(self.name, self.field, inputs) is not None or super().is_outdated(inputs)

    def encode(self, table: pa.Table, options: EncodeOptions) -> EncodedChunk:
        column = self.read_column(table)
        if self.fitted_state.get("is_multi_hot"):
            return self._encode_vectors(split_items(column, self.field.separator), options)
        if pa.types.is_struct(column.type):
            return _encode_structs(column)
        if pa.types.is_map(column.type):
            pairs, offsets = flatten_lists(pa.ListArray.from_arrays(column.offsets, column.values))
            return _add_scores(dictionary_encode(to_strings(pairs.field(0)), offsets), pairs.field(1))
        if self.field.scores:
            labels = split_items(column, self.field.separator)
            score_lists = get_column(table, self.field.scores)
            if not is_list(score_lists):
                raise RecordError(0, f"scores must be a list of numbers, got {score_lists.type}.")
            scores, offsets = flatten_lists(score_lists)
            if (differs := np.diff(offsets) != labels.lengths).any():
                row = int(differs.argmax())
                raise RecordError(
                    row, f"got {np.diff(offsets)[row]} scores for {labels.lengths[row]} labels."
                )
            return _add_scores(labels, scores)
        if self.field.multiple:
            return count_floats(split_items(column, self.field.separator), column)
        if is_list(column):
            raise RecordError(0, "expected one label, got a list. Set multiple=True, or use Tags.")
        names = pc.utf8_trim_whitespace(to_strings(column))
        if not options.predict and (empty := is_empty(names)).any():
            raise RecordError(empty.argmax(), "the label is empty. Provide one, or remove the record.")
        return count_floats(dictionary_encode(names), column)

    def finalize(self, chunk: EncodedChunk, options: EncodeOptions) -> EncodedChunk:
        if chunk.offsets is None:
            return super().finalize(chunk, options)
        is_known = chunk.values >= 0
        is_unlabeled = (chunk.lengths > 0) & (_count_per_row(is_known, chunk) == 0)
        if self._is_sparse and "scores" not in chunk.layers:
            is_kept = is_known | is_unlabeled.repeat(chunk.lengths)
            return EncodedChunk(chunk.values[is_kept], compute_offsets(is_kept)[chunk.offsets])
        index = np.repeat(np.arange(len(chunk.lengths)), chunk.lengths)[is_known], chunk.values[is_known]
        dense = np.zeros((len(chunk.lengths), len(self.vocabulary)), np.float32)
        dense[index] = 1
        if "scores" in chunk.layers:
            if (invalid := (chunk.lengths != dense.shape[1]) | ~dense.all(axis=1)).any():
                row = int(invalid.argmax())
                provided = self.decode(chunk.slice_rows(row, row + 1).values)
                missing = [name for name in self.vocabulary if name not in provided]
                raise RecordError(
                    row, f"each class must have exactly one score, got {provided}; missing: {missing}."
                )
            scores: NDArray[Any] = chunk.layers["scores"][is_known]
            dense[index] = scores
        dense[is_unlabeled] = IGNORE
        return replace(chunk, values=dense, offsets=None, layers={})

    def collate(self, values: "Tensor", mask: "Tensor | None") -> Any:
        if values.ndim == 1 or values.is_floating_point():
            return values
        # Each row of ids is padded with -1, which indexes the extra column. A padding row is all -100.
        import torch

        dense = torch.zeros(len(values), len(self.vocabulary) + 1)
        dense[torch.arange(len(values))[:, None], values.clamp(min=-1)] = 1
        dense[values[:, 0] == IGNORE] = IGNORE
        return dense[:, :-1].contiguous()

    def decode(self, ids: Any) -> Any:
        """Return the class name of each id. With ``multiple``, return the classes whose value exceeds 0.5."""
        ids = to_lists(ids)
        if not isinstance(ids, list):
            return super().decode(ids)
        if not ids or isinstance(ids[0], list):
            return list(map(self.decode, ids))
        if self.field.multiple:
            return [name for name, score in zip(self.vocabulary, ids, strict=True) if score > 0.5]
        if isinstance(ids[0], float):
            return dict(zip(self.vocabulary, ids, strict=True))
        return [None if index == IGNORE else self.vocabulary.decode(index) for index in ids]

    def _encode_vectors(self, items: EncodedChunk, options: EncodeOptions) -> EncodedChunk:
        """Return the classes at which each multi-hot vector of ``items`` is 1."""
        values, width = _parse_indicators(items), len(self.vocabulary)
        is_invalid = (items.lengths != width) & ((items.lengths > 0) | (not options.predict))
        is_invalid |= _count_per_row((values != 0) & (values != 1), items) > 0
        is_unlabeled = (_count_per_row(values == IGNORE, items) == items.lengths) & (self.role == "target")
        is_invalid &= ~is_unlabeled | (items.lengths == 0)
        if is_invalid.any():
            row = int(is_invalid.argmax())
            cell = items.local_vocab.take(items.slice_rows(row, row + 1).values).to_pylist()
            raise RecordError(row, f"a multi-hot vector must have {width} zeros or ones, got {cell!s:.80}.")
        positions = np.arange(len(values)) - items.bounds[:-1].repeat(items.lengths)
        ids = np.where(values == IGNORE, width, positions)[values != 0]
        names = pa.concat_arrays([self.vocabulary.spellings, pa.array([str(IGNORE)], STRING)])
        return EncodedChunk(ids, compute_offsets(values != 0)[items.bounds], names)


def _count_per_row(mask: NDArray[Any], items: EncodedChunk) -> NDArray[Any]:
    return np.diff(compute_offsets(mask)[items.bounds])


def _parse_indicators(items: EncodedChunk) -> NDArray[Any]:
    """Return each value of ``items`` as 0, 1, -1 or -100, or as NaN if it is none of these."""
    names = map(normalize_class_name, items.local_vocab.to_pylist())
    return np.asarray(np.take([_INDICATOR_VALUES.get(name, np.nan) for name in names], items.values))


def _find_vector_width(name: str, field: Label, inputs: FitInputs) -> int | None:
    """Return the width of the training split's multi-hot vectors, or None if its cells list classes.

    Raises:
        ValueError: The cells are vectors of fractions, which name no classes.
    """
    if not field.multiple or field.scores:
        return None
    widths: Counter[int] = Counter()
    has_fractions = has_classes = False
    vector_count = 0
    with suppress(ValueError):  # there is no training split, or the build reports the record with its line
        for table in inputs.read_tables():
            items = split_items(get_column(table, field.get_columns(name)[0]), field.separator)
            values = _parse_indicators(items)
            others = items.local_vocab.take(items.values[np.isnan(values)])
            is_fraction = pc.match_substring_regex(others, r"^(0\.\d+|\d(\.\d+)?e-\d+)$")
            has_fractions |= is_fraction.true_count > 0
            has_classes |= is_fraction.false_count > 0
            widths.update(items.lengths[_count_per_row(values != IGNORE, items) > 0].tolist())
            has_others = _count_per_row(np.isnan(values), items) > 0
            vector_count += int(((_count_per_row(values >= 0, items) > 2) & ~has_others).sum())
            # If most rows are vectors, another value is an error, which the build reports with its line.
            if has_classes and 2 * vector_count < widths.total():
                return None
    # A list of the classes 0 and 1 has at most two items, and not always two.
    is_vector = list(widths) == [2] or (max(widths, default=0) > 2 and not has_fractions)
    if has_fractions and len(widths) == 1 and max(widths) > 1 and not field.classes:
        raise ValueError(
            f"The field {name!r} must contain classes or multi-hot vectors, got vectors of fractions. Use "
            "mappings from class to score, set `scores`, or list the fractions in `classes`."
        )
    if not is_vector or has_fractions or (field.classes and len(field.classes) != 2 == max(widths)):
        return None
    return widths.most_common(1)[0][0]


def _encode_structs(column: pa.StructArray) -> EncodedChunk:
    names = pa.array([member.name for member in column.type], STRING)
    members = [_to_float32(member) for member in column.flatten()]
    is_valid = np.stack([member.is_valid().to_numpy(zero_copy_only=False) for member in members], axis=1)
    scores = np.stack([member.fill_null(0).to_numpy() for member in members], axis=1)
    labels = EncodedChunk(np.nonzero(is_valid)[1], compute_offsets(is_valid.sum(axis=1)), names)
    return _add_scores(labels, pa.array(scores[is_valid]))


def _add_scores(labels: EncodedChunk, numbers: pa.Array) -> EncodedChunk:
    scores = _to_float32(numbers).to_numpy(zero_copy_only=False)
    if (invalid := ~np.isfinite(scores)).any():
        row = labels.find_row(invalid.argmax())
        raise RecordError(row, f"scores must be finite, got {scores[invalid][0]}.")
    return labels.with_layer("scores", scores)


def _to_float32(numbers: pa.Array) -> pa.Array:
    try:
        return numbers.cast(pa.float32(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise RecordError(0, f"scores must be numbers, here or in a later record: {error}") from None
