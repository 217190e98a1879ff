"""The schema of a batch, and the protocols between the stages that produce one.

Shapes use R for rows, W for a field's padded width and S for segments. A segment is a complete example, a
part of a long example, a window, or one sequence of a preference pair. S equals R unless the batch is packed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Final, Literal, NotRequired, Protocol, TypedDict

from lit_seq.core.types import Overflow, Split

if TYPE_CHECKING:
    from torch import Tensor

type Batch = dict[str, Any]
"""Each field under its name, then ``index`` (int64 [S]), ``loss_weight`` (a scalar) and ``meta``."""

type LossUnit = Literal["token", "example"]
"""What ``loss_weight`` counts: ``meta["targets"]`` or ``meta["examples"]``."""

SEQUENCE_STARTS: Final = "sequence_starts"
"""The stored layer that is true at the first token of each of the two sequences of a preference pair."""


class TextBatch(TypedDict):
    """A text field, with the argument names of Hugging Face models. All tensors are [R, W]."""

    input_ids: Tensor
    attention_mask: Tensor
    """True at real tokens. In a packed batch it is replaced after the transforms: see `PackedFormat`."""
    labels: NotRequired[Tensor]
    token_type_ids: NotRequired[Tensor]
    position_ids: NotRequired[Tensor]


class Meta(TypedDict):
    """The position of a batch in the run, and the origin of its segments."""

    split: Split
    epoch: int
    step: int
    """The optimizer step, counted from the start of the run; 0 outside training."""
    position: int
    """Identifies the batch within its epoch, independently of the rank."""
    phase: NotRequired[int]
    """In a training run with a schedule or a change on resume: the number of preceding phases."""
    batching: NotRequired[str]
    """The ``repr`` of the phase's batching mode, if that is not the DataModule's."""
    examples: int
    """The number of real segments. It is 0 in a dummy batch."""
    targets: int
    """The number of targets, from which ``loss_weight`` is computed unless its unit is the example."""
    tokens: int
    """The number of real positions in the fields that have a length."""
    step_tokens: NotRequired[tuple[int, ...]]
    """In training: the ``tokens`` that the optimizer step takes from each corpus, over all ranks."""
    step_passes: NotRequired[tuple[float, ...]]
    """In training: the segments that it takes from each corpus, divided by the number that the corpus has."""
    key: Tensor
    """int64 [S]: the hash of (seed, split, source, pass, example, start), which seeds the transforms."""
    source: Tensor
    """int64 [S]: the index of the corpus in its mixture."""
    start: Tensor
    """int64 [S]: the token offset of the segment in its example."""
    lengths: dict[str, Tensor]
    """int64 [S], for each field that has a length. A packed field is the first."""
    scored: NotRequired[dict[str, Tensor]]
    """bool [R, W]: the loss mask of each field that excludes prompts, window overlaps or padding rows."""
    word_ids: NotRequired[dict[str, Tensor]]
    """int64 [R, W], for subword fields: the index of each token's word in its example, or -1."""
    ratio: NotRequired[dict[str, Tensor]]
    """float32 [S], for each masked field: the masking ratio of each segment."""
    swapped: NotRequired[dict[str, Tensor]]
    """bool [R], for each field that was swapped between rows: true where the row's value was replaced."""
    segment_ids: NotRequired[Tensor]
    """int64 [R, W], when packed: each token's segment, ascending in row-major order; -1 at padding."""
    positions: NotRequired[Tensor]
    """int64 [R, W], when packed: each token's zero-based position in its segment."""
    packed_size: NotRequired[tuple[int, int]]
    """When packed: the sum and the maximum of ``lengths``, on the host."""
    has_shifted_labels: NotRequired[bool]
    """Present if each causal label was moved to the position that predicts it, as BART's decoder expects."""
    cu_seqlens: NotRequired[Tensor]
    """int32 [S + 1], when packed: the segment offsets among the real tokens, in row-major order."""


def is_packed(meta: Mapping[str, Any], name: str) -> bool:
    """Return whether ``meta["segment_ids"]`` describes the field ``name``. Others have a row per segment."""
    return "segment_ids" in meta and name == next(iter(meta["lengths"]))


class FieldSpec(Protocol):
    """How the stored values of a field become an entry of a batch."""

    role: Literal["text", "target", "input"]
    """Transforms apply to a text, which collates to a `TextBatch`. Targets determine ``loss_weight``."""
    has_length: bool
    """Whether each example is a sequence with its own positions, which count towards ``max_tokens``."""
    follows: str | None
    """The field with a length to which this one is aligned, with one value per position."""
    pad: int
    """The value at padding positions."""
    prefix: tuple[int, ...]
    """The ids that start every stored text, such as ``[CLS]``, and every segment of a split text."""
    suffix: tuple[int, ...]
    """The ids that end them."""
    special_ids: tuple[int, ...]
    """The ids that transforms leave unchanged."""
    max_length: int | None
    """The maximum length of a row, prefix and suffix included."""
    overflow: Overflow | None
    """The policy for a longer example. None means "split" for a single field, and "error" otherwise."""
    supports_packing: bool
    """Whether a field that is not text collates to a dict with an ``attention_mask``."""
    target_size: int | None
    """If each element of a vector is a separate target, the size of the vector."""
    pad_left: bool
    first_position: int
    """The position id of a text's first token: 2 for RoBERTa."""
    truncate_left: bool
    """Whether truncation removes the start of a sequence instead of its end."""
    is_joined: bool
    """Whether a row consists of several texts, and so must not be split."""
    rows_per_record: int
    """The number of separately encoded texts in a stored row: 2 for a pair."""
    is_multi_label: bool
    """Whether each example stores any number of class ids, which collate to one row."""

    def collate(self, values: Tensor, mask: Tensor | None) -> Any:
        """Return the field's entry in a batch.

        Args:
            values: Padded, [R, W, ...]; or [S, ...] for a field with one value per example.
            mask: bool [R, W], true at real positions. None unless `has_length` is true.
        """


class TokenCounts(Protocol):
    """Per-segment counts in one text field, each int64 [S] on the CPU, computed without reading tokens."""

    @property
    def length(self) -> Tensor:
        """The real tokens."""

    @property
    def scored(self) -> Tensor:
        """The tokens in the loss mask."""

    @property
    def continuations(self) -> Tensor:
        """The tokens in the loss mask, except the segment's first token."""

    @property
    def maskable(self) -> Tensor:
        """The non-special tokens in the loss mask."""


class TargetCounter(Protocol):
    """The interface of a run's transforms that the dataloader uses to compute ``loss_weight``."""

    @property
    def causal(self) -> bool | None:
        """Whether the objective predicts each token from the preceding ones; None without an objective."""

    def has_objective(self, split: Split) -> bool:
        """Return whether any objective applies in ``split``."""

    def count_targets(
        self, split: Split, counts: dict[str, TokenCounts], key: Tensor, step: Tensor
    ) -> Tensor | None:
        """Return each segment's target count, or None if only a replay gives it. Tensors are int64 [S]."""

    def count_targets_by_replay(self, batch: Batch) -> int:
        """Return the number of targets that the CPU ``batch`` has after the transforms."""
