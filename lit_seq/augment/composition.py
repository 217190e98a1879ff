"""Groups of transforms, and their flattening into transforms bound to a field, splits and a random stream."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, repeat
from math import inf
from typing import Any

from torch import Tensor

from lit_seq.augment.base import Transform, TransformBase
from lit_seq.augment.frame_masking import FrameMasking
from lit_seq.augment.random_context import generate_stream_bits
from lit_seq.core.config import to_container
from lit_seq.core.types import Split
from lit_seq.ops.hashing import hash_to_key
from lit_seq.ops.random_bits import RATIO_SCALE, sample_below

type Transforms = TransformBase | Sequence[TransformBase | None] | Mapping[str, TransformBase | None] | None


def _parse_transforms(name: str, transforms: Transforms) -> tuple[TransformBase, ...]:
    if isinstance(transforms, Mapping):
        transforms = list(transforms.values())
    elif isinstance(transforms, str) or not isinstance(transforms, Iterable):
        transforms = [transforms]
    members = tuple(member for member in transforms if member is not None)
    for member in members:
        if not isinstance(member, Transform | FrameMasking | Chain):
            raise TypeError(f"`{name}` must contain transforms such as MaskTokens(0.15), got {member!r}.")
    return members


@dataclass(frozen=True)
class Chain(TransformBase):
    """A group that applies its transforms in order, with one ``p`` for all of them.

    Its ``field`` and ``splits`` are the defaults of its members.

    Args:
        transforms: A sequence or a name-to-transform mapping. None entries are skipped.

    Raises:
        TypeError: If a member is neither a transform nor a group.
    """

    transforms: Transforms

    def __post_init__(self) -> None:
        super().__post_init__()
        members = _parse_transforms(self._qualify_name("transforms"), to_container(self.transforms))
        self._set_argument("transforms", members)


@dataclass(frozen=True)
class OneOf(Chain):
    """A group that applies one of its transforms to each segment.

    Args:
        weights: The relative probability of each transform; by default uniform.

    Raises:
        ValueError: If ``transforms`` is empty, or ``weights`` is not one non-negative number per transform.
    """

    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (count := len(_get_members(self))):
            raise ValueError("`OneOf.transforms` must contain at least one transform, got none.")
        weights = (1.0,) * count if self.weights is None else tuple(self.weights)
        if len(weights) != count or not all(0 <= weight < inf for weight in weights) or not sum(weights):
            raise ValueError(
                f"`OneOf.weights` must be {count} finite non-negative numbers with a positive sum,"
                f" one per transform, got {weights!r}."
            )
        self._set_argument("weights", weights)


@dataclass(frozen=True)
class SegmentSelector:
    """A filter for the segments whose sample from ``stream``, below `RATIO_SCALE`, is in [low, high)."""

    stream: str
    low: int
    high: int


@dataclass(frozen=True)
class BoundTransform[T: TransformBase]:
    """A transform with the field, splits, random stream and selectors resolved from its enclosing groups."""

    transform: T
    field: str
    splits: tuple[Split, ...]
    stream: str
    selectors: tuple[SegmentSelector, ...]

    @property
    def name(self) -> str:
        """The class name of the transform."""
        return type(self.transform).__name__

    def select_segments(self, keys: Tensor) -> Tensor | None:
        """Return which segments, with int64 [S] ``keys``, to transform: bool [S], or None for all."""
        active = None
        for selector in self.selectors:
            samples = sample_below(generate_stream_bits(keys, selector.stream), RATIO_SCALE)
            selected = (samples >= selector.low) & (samples < selector.high)
            active = selected if active is None else active & selected
        return active

    def can_overlap(self, other: "BoundTransform[Any]") -> bool:
        """Return whether this transform and ``other`` can both apply to one segment."""
        return not any(a.stream == b.stream and a != b for a in self.selectors for b in other.selectors)


def bind_transforms(
    transforms: Transforms, text_names: tuple[str, ...], frame_names: tuple[str, ...] = ()
) -> list[BoundTransform[Any]]:
    """Flatten ``transforms`` into the order of application.

    A stream's name is a hash of the transform's class, its field, and the number of earlier transforms with
    the same class and field. Adding other transforms, or passing a mapping for a list, does not change it.

    Args:
        transforms: A transform, a sequence or a name-to-transform mapping. None entries are skipped.
        text_names: The names of all text fields.
        frame_names: The names of all fields of float frames.

    Raises:
        TypeError: If an entry is neither a transform nor a group.
        ValueError: If a transform's field is ambiguous, or is not of the type that it transforms.
    """
    occurrences: Counter[str] = Counter()

    def get_signature(node: TransformBase, field: str | None) -> str:
        if isinstance(node, Transform | FrameMasking):
            return f"{type(node).__name__}:{_resolve_field(node, field, text_names, frame_names)}"
        signatures = (get_signature(member, node.field or field) for member in _get_members(node))
        return f"{type(node).__name__}({','.join(signatures)})"

    def bind_node(
        node: TransformBase,
        field: str | None = None,
        splits: tuple[Split, ...] | None = None,
        selectors: tuple[SegmentSelector, ...] = (),
    ) -> Iterator[BoundTransform[Any]]:
        signature = get_signature(node, field)
        stream = f"{hash_to_key(signature, occurrences[signature]):x}"
        occurrences[signature] += 1
        splits = splits if node.splits is None else node.splits
        if node.p < 1:
            selectors = (*selectors, SegmentSelector(f"{stream}:p", 0, round(node.p * RATIO_SCALE)))
        if isinstance(node, Transform | FrameMasking):
            splits = node.default_splits if splits is None else splits
            name = _resolve_field(node, field, text_names, frame_names)
            yield BoundTransform(node, name, splits, stream, selectors)
        for member, choice in zip(_get_members(node), _build_member_selectors(node, stream), strict=False):
            yield from bind_node(member, node.field or field, splits, selectors + choice)

    return [bound for node in _parse_transforms("augment", transforms) for bound in bind_node(node)]


def contains_transform(transforms: Transforms, cls: type[Transform]) -> bool:
    """Return whether ``transforms`` or one of its groups contains an instance of ``cls``."""
    nodes = _parse_transforms("augment", transforms)
    return any(isinstance(node, cls) or contains_transform(_get_members(node), cls) for node in nodes)


def _get_members(node: TransformBase) -> tuple[TransformBase, ...]:
    return _parse_transforms("transforms", node.transforms) if isinstance(node, Chain) else ()


def _build_member_selectors(node: TransformBase, stream: str) -> Iterable[tuple[SegmentSelector, ...]]:
    """Return the selectors that ``node`` adds to each member: one in a `OneOf`, otherwise none."""
    if not isinstance(node, OneOf):
        return repeat(())
    totals = list(accumulate(node.weights or (), initial=0.0))
    bounds = pairwise(round(total / totals[-1] * RATIO_SCALE) for total in totals)
    return [(SegmentSelector(f"{stream}:choice", low, high),) for low, high in bounds]


def _resolve_field(
    transform: Transform | FrameMasking,
    group_field: str | None,
    text_names: tuple[str, ...],
    frame_names: tuple[str, ...],
) -> str:
    if isinstance(transform, Transform):
        field_type, names, default = "text", text_names, transform.get_default_field(text_names)
    else:
        field_type, names, default = "Frames", frame_names, frame_names[0] if len(frame_names) == 1 else None
    field = transform.field or group_field or default
    if field is None or field not in names:
        name = f"{type(transform).__name__}.field"
        raise ValueError(f"`{name}` must be one of the {field_type} fields {list(names)}, got {field!r}.")
    return field
