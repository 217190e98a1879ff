"""The base of fields whose values are classes from a closed set."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_seq.core.strings import STRING
from lit_seq.core.types import IGNORE, Ints
from lit_seq.fields.base import (
    UNKNOWN_ID,
    EncodeOptions,
    Field,
    FieldEncoder,
    FitInputs,
    FittedState,
    TokenFrequencies,
    get_column,
    to_lists,
)
from lit_seq.fields.encoded_chunk import EncodedChunk
from lit_seq.fields.tokenization.pretokenization import is_list
from lit_seq.vocab import Vocabulary

_UNLABELED: Final = str(IGNORE)
_MAX_UNSEEN_FRACTION: Final = 0.05
_NUMBER_PATTERN: Final = re.compile(r"-?[0-9]{1,18}(\.[0-9]+)?")


@dataclass(frozen=True, kw_only=True)
class CategoricalField(Field):
    """A field whose vocabulary lists classes.

    Attributes:
        classes: The names in id order. The default is those of a ``ClassLabel`` column, or else those of the
            training corpus, sorted, numbers by value.
        target: False makes the field an input.
    """

    classes: Sequence[str | int] | None = None
    target: bool = True

    fit_settings = ("classes",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classes is None:
            return
        if isinstance(self.classes, str | int):
            raise TypeError(f"`classes` must be a list of names, got {self.classes!r}.")
        names = tuple(str(name).lower() if isinstance(name, bool) else str(name) for name in self.classes)
        if not names or len(set(names)) < len(names):
            raise ValueError(f"`classes` must be one or more distinct names, got {list(names)}.")
        object.__setattr__(self, "classes", names)

    @property
    def is_target(self) -> bool:
        return self.target

    def initialize_encoder(self, name: str, inputs: FitInputs) -> FieldEncoder[Any]:
        names = list(inputs.class_names)
        # `classes` may list the ids of a ClassLabel instead of its names.
        lists_ids = self.classes is not None and {*self.classes} - {*names} and _are_numbers(self.classes)
        if names and not lists_ids:
            return self.create_encoder(name, self.create_vocab(self.classes or names), {"class_names": names})
        return self.create_encoder(name, self.create_vocab(self.classes or ()), {})

    def create_vocab(self, classes: Sequence[str | int], counts: Any = None) -> Vocabulary:
        """Return the vocabulary of ``classes``, which occur ``counts`` times."""
        return Vocabulary(pa.array(classes, STRING), counts)


class CategoricalEncoder[C: CategoricalField](FieldEncoder[C]):
    """A fitted `CategoricalField`. `encode` must return class names in a local vocabulary.

    The fitted state has ``class_names`` if the training split has a ``ClassLabel``.
    """

    is_categorical = True

    def __init__(self, name: str, field: C, vocab: Vocabulary | None, state: FittedState) -> None:
        super().__init__(name, field, vocab, state)
        self.role = "target" if field.target else "input"
        self.pad, self.special_ids = self.vocabulary.special_id("pad", IGNORE), self.vocabulary.special_ids

    @property
    def requires_fitting(self) -> bool:
        return self.field.classes is None

    @property
    def classes(self) -> list[str]:
        """The class names in id order, without the special tokens that follow them."""
        return list(self.vocabulary.spellings[: len(self.vocabulary) - len(self.special_ids)].to_pylist())

    @property
    def names_column(self) -> str:
        """The column in which the build provides the names of a ``ClassLabel``'s ids."""
        return f"\0{self.name}"

    def read_column(self, table: pa.Table) -> pa.Array:
        has_names = self.names_column in table.column_names
        return get_column(table, self.names_column) if has_names else super().read_column(table)

    def name_ids(self, names: Sequence[str]) -> list[str]:
        """Return the class of each id of a ``ClassLabel`` with ``names``, then those of -100 and -1."""
        classes = self.classes
        if "class_names" in self.fitted_state or not _are_numbers(classes):
            return [*names, _UNLABELED, _UNLABELED]
        return [*map(str, range(len(names))), _UNLABELED, "-1" if "-1" in classes else _UNLABELED]

    def get_encoding_state(self) -> Any:
        return super().get_encoding_state() if self.fitted_state else None

    def fit(self, frequencies: TokenFrequencies) -> FieldEncoder[Any]:
        assert frequencies.tokens is not None
        classes = self.classes
        if self.requires_fitting:
            names = frequencies.tokens.filter(frequencies.counts > 0)
            if "class_names" in self.fitted_state:  # other files of the split may add classes
                new_names = names.filter(self.lookup_ids(names) == UNKNOWN_ID).to_pylist()
                classes += _merge_spellings({*new_names} - {_UNLABELED})
            else:
                held_out = set(frequencies.list_held_out_tokens()) - {""}
                classes = self._select_classes([*classes, *held_out, *names.to_pylist()])
            if frequencies.statistics["_floats"]:
                self._check_distinct_numbers(classes)
        encoder = self.field.create_encoder(self.name, self.field.create_vocab(classes), self.fitted_state)
        ids = encoder.lookup_ids(frequencies.tokens)
        counts = np.bincount(ids[ids >= 0], frequencies.counts[ids >= 0], len(classes)).astype(np.int64)
        vocab = self.field.create_vocab(classes, counts.tolist())
        return self.field.create_encoder(self.name, vocab, self.fitted_state)

    def lookup_ids(self, tokens: pa.Array) -> NDArray[Any]:
        """Return the id of each of ``tokens``. One that is no class may be another spelling of one."""
        ids = super().lookup_ids(tokens).astype(np.int32)
        if not len(unknown := np.flatnonzero(ids == UNKNOWN_ID)):
            return ids
        aliases = {normalize_class_name(name): index for index, name in enumerate(self.classes)}
        names = self.fitted_state.get("class_names", ())
        if names and not any(map(_NUMBER_PATTERN.fullmatch, names)):  # so a plain number is a ClassLabel id
            exact_ids = super().lookup_ids(pa.array(names, STRING)).tolist()
            aliases = {str(index): each for index, each in enumerate(exact_ids)} | {"-1": IGNORE} | aliases
        aliases = {_UNLABELED: IGNORE} | aliases
        if self.role != "target":
            aliases = {name: index for name, index in aliases.items() if index != IGNORE}
        unknown_names = map(normalize_class_name, tokens.take(unknown).to_pylist())
        ids[unknown] = [aliases.get(name, UNKNOWN_ID) for name in unknown_names]
        return ids

    def can_ignore_unknown(self, tokens: pa.Array, counts: Ints, ids: NDArray[Any]) -> bool:
        """Return whether unseen classes are rare, and differ from known ones beyond case and punctuation."""
        if self.role != "target" or not self.requires_fitting:
            return False
        is_unseen = (ids == UNKNOWN_ID) & (counts > 0)
        unseen_count, total = counts[is_unseen].sum(), counts[ids != IGNORE].sum()
        if not 0 < unseen_count <= max(_MAX_UNSEEN_FRACTION * total, total > 2):
            return False
        return _fold_names(self.classes).isdisjoint(_fold_names(tokens.filter(is_unseen).to_pylist()) - {""})

    def is_outdated(self, inputs: FitInputs) -> bool:
        if not self.requires_fitting:
            return False
        classes = self.classes
        return self._select_classes([*classes, *_read_held_out_classes(self, inputs)]) != classes

    def decode(self, ids: Any) -> Any:
        """Return the class name of each id, nested as ``ids`` is, without padding."""
        ids = to_lists(ids)
        if not isinstance(ids, list):
            return None if ids == IGNORE else self.vocabulary.decode(ids)
        return [self.decode(item) for item in ids if item != self.pad]

    def _check_distinct_numbers(self, classes: Iterable[str]) -> None:
        """Raise `ValueError` if two of ``classes`` differ only in trailing zeros, which a float lacks."""
        spellings: dict[str, str] = {}
        for name in classes:
            if (other := spellings.setdefault(_strip_trailing_zeros(name), name)) != name:
                raise ValueError(
                    f"The field {self.name!r} must have one spelling of each number, got {other!r} and "
                    f"{name!r} from columns of floats and of text. Use one column type in all files."
                )

    def _select_classes(self, names: Iterable[str]) -> list[str]:
        is_target = self.role == "target"
        return _merge_spellings({x for x in names if not is_target or normalize_class_name(x) != _UNLABELED})


def count_floats(labels: EncodedChunk, column: pa.Array) -> EncodedChunk:
    """Return ``labels`` with the statistic ``_floats`` if ``column``, their origin, contains floats."""
    if not pa.types.is_floating(column.type.value_type if is_list(column) else column.type):
        return labels
    return replace(labels, statistics=labels.statistics + Counter(_floats=len(labels.values)))


def normalize_class_name(name: str) -> str:
    """Return the spelling that an integer or a bool has in JSON, whichever format it was read from.

    >>> [normalize_class_name(name) for name in ["1.0", "True", "1.10", "007"]]
    ['1', 'true', '1.10', '007']
    """
    if name in ("True", "TRUE", "False", "FALSE"):
        return name.lower()
    match = re.fullmatch(r"(0|-?[1-9][0-9]*)\.0+", name)
    return match[1] if match else name


def _merge_spellings(names: Collection[str]) -> list[str]:
    """Sort ``names``, with the normalized name in place of several spellings of one class."""
    normalized = {name: normalize_class_name(name) for name in names}
    spelling_counts = Counter(normalized.values())
    classes = sorted({name if spelling_counts[key] == 1 else key for name, key in normalized.items()})
    return sorted(classes, key=float) if _are_numbers(classes) else classes


def _are_numbers(names: Iterable[str | int]) -> bool:
    return all(_NUMBER_PATTERN.fullmatch(str(name)) for name in names)


def _fold_names(names: Iterable[str]) -> set[str]:
    return {re.sub(r"[\s_-]", "", _strip_trailing_zeros(name).casefold()) for name in names}


def _strip_trailing_zeros(name: str) -> str:
    return re.sub(r"^(-?[0-9]+\.[0-9]*[1-9])0+$", r"\1", name)


def _read_held_out_classes(encoder: FieldEncoder[Any], inputs: FitInputs) -> list[str]:
    """Return the classes in the records that a fraction holds out of the training corpus."""
    names: set[str] = set()
    with suppress(ValueError):  # the build of the held-out split reports it, with the line
        for table in inputs.read_held_out_tables():
            chunk = encoder.encode(table, EncodeOptions(predict=True))
            names.update(chunk.local_vocab.take(np.unique(chunk.values)).to_pylist())
    return sorted(names - {""})
