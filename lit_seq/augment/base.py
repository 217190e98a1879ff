"""The base classes of noise transforms and objectives, which user-defined ones subclass too."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

from torch import Tensor

from lit_seq.augment.field_info import TextFieldInfo
from lit_seq.augment.random_context import Context
from lit_seq.augment.ratios import parse_ratio
from lit_seq.augment.token_batch import Tokens
from lit_seq.batch import TokenCounts
from lit_seq.core.config import ConfigBase
from lit_seq.core.types import Split
from lit_seq.core.validation import check_choice
from lit_seq.ops.random_bits import to_fixed_point

type ChangeType = Literal["ids", "order", "length"]
type PredictionType = Literal["token", "next", "replaced", "sequence"]

SPLITS: tuple[Split, ...] = get_args(Split.__value__)


@dataclass(frozen=True, kw_only=True)
class TransformBase(ConfigBase):
    """The arguments common to transforms and groups of transforms.

    Args:
        field: The name of the field to transform. Optional if there is only one of its type.
        p: The probability of applying the transform, sampled for each segment.
        splits: The splits in which it applies. By default, noise applies in ``train`` and objectives in all
            splits except ``predict``.

    Raises:
        ValueError: If ``p`` is outside [0, 1], or a split is unknown.
    """

    field: str | None = None
    p: float = 1.0
    splits: tuple[Split, ...] | None = None

    def __post_init__(self) -> None:
        to_fixed_point(self._qualify_name("p"), self.p)
        if self.splits is not None:
            self._set_argument("splits", (self.splits,) if isinstance(self.splits, str) else (*self.splits,))
            for split in self.splits:
                check_choice(self._qualify_name("splits"), split, SPLITS)

    def _qualify_name(self, argument: str) -> str:
        return f"{type(self).__name__}.{argument}"

    def _set_argument(self, argument: str, value: object) -> None:
        object.__setattr__(self, argument, value)

    def _set_ratio(self, ratio: object) -> None:
        self._set_argument("ratio", parse_ratio(self._qualify_name("ratio"), ratio))


@dataclass(frozen=True, kw_only=True)
class Transform(TransformBase, ABC):
    """A seeded modification of one text field. Subclass it as a frozen dataclass and implement `apply`.

    The class name seeds the transform's random stream, so renaming a subclass changes its results.
    """

    default_splits: ClassVar[tuple[Split, ...]] = ("train",)
    changes: ClassVar[ChangeType] = "ids"
    """The strongest change that `apply` makes. The pipeline uses it to validate tags and count targets."""

    def get_default_field(self, text_names: tuple[str, ...]) -> str | None:
        """Return the one of ``text_names`` to transform when ``field`` is None, or None if ambiguous."""
        return text_names[0] if len(text_names) == 1 else None

    def prepare(self, field: TextFieldInfo) -> dict[str, Tensor]:
        """Validate ``field`` and build lookup tables. Runs once, before the first batch.

        Returns:
            CPU tensors by name. `apply` receives them on the batch's device as ``context.tables``.

        Raises:
            ValueError: If the transform does not support ``field``.
        """
        return {}

    @abstractmethod
    def apply(self, tokens: Tokens, context: Context) -> Tokens:
        """Return the transformed ``tokens``. Every random number must come from ``context``."""


@dataclass(frozen=True, kw_only=True)
class Objective(Transform):
    """A transform that sets ``labels``. ``loss_weight`` is computed from their count."""

    default_splits: ClassVar[tuple[Split, ...]] = ("train", "val", "test")
    predicts: ClassVar[PredictionType] = "token"
    """The meaning of a label: the token at its position (``"token"``, or ``"next"`` for a causal model),
    whether that token was ``"replaced"``, or a token of a decoder's output ``"sequence"``."""

    def get_target_field(self, field: TextFieldInfo) -> str:
        """Return the name of the text field that provides the labels of ``field``."""
        return field.name

    def get_label_width(self, field: TextFieldInfo, width: int) -> int:
        """Return the width of the labels of ``field`` in a batch where the target field has ``width``."""
        return width

    def count_targets(self, counts: TokenCounts, context: Context) -> Tensor | None:
        """Return the exact number of labels that `apply` sets in each segment.

        Args:
            counts: The token counts of the field that `get_target_field` names.
            context: The random streams that `apply` will receive.

        Returns:
            int64 [S], or None if the count depends on the token ids. Each rank then also transforms its
            batches on the CPU, to compute the loss weights.
        """
        return None
