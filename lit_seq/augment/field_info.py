"""The static properties of a text field that transforms can read before the first batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from lit_seq.batch import FieldSpec
from lit_seq.ops.random_bits import IdRange, group_into_ranges, use_numpy_on_cpu
from lit_seq.vocab import Vocabulary


@use_numpy_on_cpu
def exclude_id_ranges(ids: Tensor, mask: Tensor, ranges: tuple[tuple[int, int], ...], /) -> Tensor:
    """Return ``mask`` set to false where ``ids``, of the same shape, is in any of the ``ranges``."""
    for start, stop in ranges:
        if start == 0:
            mask = mask & (ids >= stop)
        else:
            mask = mask & (ids != start if stop == start + 1 else (ids < start) | (ids >= stop))
    return mask


@dataclass(frozen=True)
class TextFieldInfo:
    """A text field's special ids, its padding and its relations to other fields."""

    name: str
    pad: int
    pad_left: bool
    first_position: int
    suffix: tuple[int, ...]
    special_ids: tuple[int, ...]
    """The special ids of the field and of its vocabulary, which are never sampled."""
    special_ranges: tuple[tuple[int, int], ...]
    """The field's special ids, which are never modified, as half-open ranges."""
    roles: dict[str, int]
    """The id of each special role, such as ``"mask"``."""
    sentinel_ids: tuple[int, ...]
    non_special_ids: IdRange | None
    """The other ids of the vocabulary. None if there are none, or if there is no vocabulary."""
    vocab: Vocabulary | None
    aligned_fields: dict[str, FieldSpec]
    """The fields that have one value per token of this field."""
    text_names: tuple[str, ...]
    """The names of all text fields of a batch, in order."""
    packed: bool

    @classmethod
    def from_specs(
        cls, name: str, specs: Mapping[str, FieldSpec], vocab: Vocabulary | None, packed: bool
    ) -> Self:
        """Describe the text field ``name``.

        Args:
            name: A key of ``specs``.
            specs: Every field of a batch.
            vocab: The field's vocabulary, if it has one.
            packed: Whether a row contains several segments.
        """
        spec = specs[name]
        special_ids = tuple(sorted({*spec.special_ids, *(() if vocab is None else vocab.special_ids)}))
        size = 0 if vocab is None else len(vocab)
        has_non_special = size > sum(token_id < size for token_id in special_ids)
        return cls(
            name=name,
            pad=spec.pad,
            pad_left=spec.pad_left,
            first_position=spec.first_position,
            suffix=tuple(spec.suffix),
            special_ids=special_ids,
            # The loader counts maskable tokens from `spec.special_ids` alone, and the counts must agree.
            special_ranges=tuple(group_into_ranges(spec.special_ids)),
            roles={} if vocab is None else dict(vocab.roles),
            sentinel_ids=() if vocab is None else vocab.sentinel_ids,
            non_special_ids=IdRange(0, size, special_ids) if has_non_special else None,
            vocab=vocab,
            aligned_fields={other: specs[other] for other in specs if specs[other].follows == name},
            text_names=tuple(other for other in specs if specs[other].role == "text"),
            packed=packed,
        )

    def require_non_special_ids(self, transform: object) -> IdRange:
        """Return the ids that ``transform`` samples from, or raise `ValueError` if there are none."""
        if self.non_special_ids is None:
            raise ValueError(
                f"{type(transform).__name__} samples random tokens, but field {self.name!r} has no vocabulary"
                " with non-special tokens. Set the field's `vocab`, or lower its `min_count`."
            )
        return self.non_special_ids

    def require_role(self, role: str, transform: object) -> None:
        """Raise `ValueError` if the vocabulary has no token for the ``role`` that ``transform`` needs."""
        if role not in self.roles:
            raise ValueError(
                f"{type(transform).__name__} needs a {role!r} token, but the vocabulary of field"
                f" {self.name!r} has none. Use a vocabulary or tokenizer that has one."
            )

    def require_unpacked(self, transform: object, reason: str) -> None:
        """Raise `ValueError` if rows are packed. ``reason`` explains why ``transform`` fails on them."""
        if self.packed:
            name = type(transform).__name__
            raise ValueError(f"{name} does not support Packing: {reason}. Use Buckets or Windows.")
