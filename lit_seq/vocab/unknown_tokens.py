"""Count the out-of-vocabulary tokens of a corpus."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from lit_seq.ops.nesting import is_container
from lit_seq.vocab.token_conversion import iter_token_lists, to_list
from lit_seq.vocab.vocabulary import Vocabulary


@dataclass(frozen=True)
class UnknownStats:
    """Counts of unknown tokens. Instances accumulate with ``+``.

    Attributes:
        unknown: The number of tokens that are not in the vocabulary.
        total: The number of all tokens.
        mostly_unknown: The number of examples of at least four tokens of which over 75% are unknown.
    """

    unknown: int = 0
    total: int = 0
    mostly_unknown: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.unknown + other.unknown, self.total + other.total, self.mostly_unknown + other.mostly_unknown
        )

    @property
    def rate(self) -> float:
        """The fraction of tokens that are unknown, or 0 if there are no tokens."""
        return self.unknown / max(self.total, 1)


def unknown_stats(vocab: Vocabulary, examples: Iterable[Any]) -> UnknownStats:
    """Count the tokens of ``examples`` that are not in ``vocab``, in one pass.

    Args:
        vocab: The vocabulary to look the tokens up in.
        examples: Lists of tokens, which may be nested.

    Raises:
        TypeError: An example is a single value, such as an untokenized string.

    >>> unknown_stats(Vocabulary(["a", "b"]), [["a", "z"], ["b"]])
    UnknownStats(unknown=1, total=3, mostly_unknown=0)
    """
    unknown = total = mostly_unknown = 0
    for example in examples:
        if not is_container(example):
            raise TypeError(f"`examples` must contain lists of tokens, got {example!r}. Tokenize the text.")
        unknown_count = length = 0
        for tokens in iter_token_lists(to_list(example)):
            unknown_count += len(tokens) - vocab.count_known(tokens)
            length += len(tokens)
        unknown += unknown_count
        total += length
        mostly_unknown += length >= 4 and 4 * unknown_count > 3 * length
    return UnknownStats(unknown, total, mostly_unknown)
