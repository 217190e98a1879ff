"""Special tokens: strings that are identified by their role, not by their text."""

import re
from typing import Self

from lit_seq.core.validation import check_integer

_SPELLINGS = {
    "unk": "<unk>",
    "pad": "<pad>",
    "bos": "<s>",
    "eos": "</s>",
    "list_start": "<list>",
    "list_end": "</list>",
    "mask": "<mask>",
    "byte_start": "^",
    "byte_end": "#",
    "byte_space": " ",
}
_NUMBERED_ROLE = re.compile(r"(sentinel|extra)_(0|[1-9][0-9]*)")


class Special(str):
    """A token with a role. Two instances are equal if their roles are, and none equals a plain string.

    Args:
        role: ``unk``, ``pad``, ``bos``, ``eos``, ``list_start``, ``list_end``, ``mask``, ``byte_start``,
            ``byte_end`` or ``byte_space``; ``sentinel_N`` for span corruption; or ``extra_N`` for any other
            control token. ``N`` counts from 0.
        spelling: The string form. Each role has a default, such as ``<pad>``.

    Raises:
        ValueError: ``role`` is not one of these.

    >>> pad = Special("pad", "[PAD]")
    >>> " ".join(["a", pad]), pad == PAD, pad == "[PAD]"
    ('a [PAD]', True, False)
    """

    role: str

    def __new__(cls, role: str, spelling: str | None = None) -> Self:
        """Create the special token for ``role``."""
        if role not in _SPELLINGS and not _NUMBERED_ROLE.fullmatch(role):
            raise ValueError(
                f"`role` must be one of {', '.join(_SPELLINGS)}, sentinel_N or extra_N, got {role!r}."
            )
        token = super().__new__(cls, _SPELLINGS.get(role, f"<{role}>") if spelling is None else spelling)
        token.role = role
        return token

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Special) and self.role == other.role

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((Special, self.role))

    def __repr__(self) -> str:
        return f"Special({self.role!r}, {str(self)!r})"

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.role, str(self))


UNK = Special("unk")
PAD = Special("pad")
BOS = Special("bos")
EOS = Special("eos")
LIST_START = Special("list_start")
LIST_END = Special("list_end")
MASK = Special("mask")
BYTE_START = Special("byte_start")
BYTE_END = Special("byte_end")
BYTE_SPACE = Special("byte_space")


def special_tokens(
    *, bos: bool = False, eos: bool = False, lists: bool = False, mask: bool = False, sentinels: int = 0
) -> tuple[Special, ...]:
    """Return `UNK`, `PAD` and the enabled special tokens, in the order of the arguments.

    Args:
        bos: Whether to include `BOS`.
        eos: Whether to include `EOS`.
        lists: Whether to include `LIST_START` and `LIST_END`.
        mask: Whether to include `MASK`.
        sentinels: The number of sentinel tokens.

    >>> print(*special_tokens(eos=True, mask=True, sentinels=2))
    <unk> <pad> </s> <mask> <sentinel_0> <sentinel_1>
    """
    check_integer("sentinels", sentinels, 0)
    optional_tokens = {BOS: bos, EOS: eos, LIST_START: lists, LIST_END: lists, MASK: mask}
    sentinel_tokens = (Special(f"sentinel_{index}") for index in range(sentinels))
    return (UNK, PAD, *(token for token, enabled in optional_tokens.items() if enabled), *sentinel_tokens)
