"""Combine the predictions for the segments of a long example."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from os.path import commonprefix
from typing import Any


@dataclass(frozen=True)
class SegmentedText:
    """The input text of an example that was split into segments.

    Attributes:
        ids: Its token ids, without the prefix and the suffix.
        ranges: The start and stop offset of each segment in ``ids``.
        decode: Converts token ids to text.
    """

    ids: list[int]
    ranges: Sequence[tuple[int, int]]
    decode: Callable[[list[int]], str]

    def join_strings(self, strings: list[str]) -> str:
        """Join one string per segment as the tokenizer joins the input at the same boundaries."""
        inputs = [self.decode(self.ids[start:stop]) for start, stop in self.ranges]
        if strings == inputs:
            return self.decode(self.ids[self.ranges[0][0] : self.ranges[-1][1]])
        token_counts = [stop - start for start, stop in self.ranges]
        has_item_per_token = [string.count(" ") + 1 for string in strings] == token_counts
        if has_item_per_token and "".join(strings).lower() != "".join(inputs).lower():
            return " ".join(strings)  # such as a tag for each character
        parts = strings[:1]
        for index, ((start, _), (_, stop)) in enumerate(pairwise(self.ranges), 1):
            joined = self.decode(self.ids[start:stop])
            tail, head, infix = _diff_boundary(inputs[index - 1], inputs[index], joined)
            string = strings[index]
            if parts[-1].endswith(tail) and string[: len(head)].lower() == head.lower():
                parts[-1:] = [parts[-1].removesuffix(tail), infix, string[len(head) :]]
            else:
                parts += [" ", string]
        return "".join(parts)


class TokenOutputs(list[Any]):
    """The prediction for one segment, with one item per token, special tokens included."""


def slice_token_outputs(item: Any, kept: slice) -> Any:
    """Apply ``kept`` to each `TokenOutputs` in ``item``, and recurse into dicts and tuples."""
    match item:
        case TokenOutputs():
            return item[kept]
        case dict():
            return {name: slice_token_outputs(value, kept) for name, value in item.items()}
        case tuple():
            return tuple(slice_token_outputs(value, kept) for value in item)
    return item


def join_predictions(items: list[Any], join_strings: Callable[[list[str]], str]) -> Any:
    """Concatenate lists, combine strings with ``join_strings``, and recurse into dicts and tuples."""
    match items[0]:
        case str():
            return join_strings(items)
        case list():
            return list(chain.from_iterable(items))
        case dict():
            return {name: join_predictions([item[name] for item in items], join_strings) for name in items[0]}
        case tuple():
            return tuple(join_predictions(list(column), join_strings) for column in zip(*items, strict=True))
    return items


def _diff_boundary(left: str, right: str, joined: str) -> tuple[str, str, str]:
    """Return the tail of ``left`` and the head of ``right`` that ``joined`` replaces, and their replacement.

    >>> _diff_boundary("a b", "c", "a b c"), _diff_boundary("play", "##ing", "playing")
    (('', '', ' '), ('', '##', ''))
    """
    prefix_length = len(commonprefix([left, joined]))  # noqa: RUF071 (these are not paths)
    rest = joined[prefix_length:]
    suffix_length = len(commonprefix([right[::-1], rest[::-1]]))  # noqa: RUF071
    return left[prefix_length:], right[: len(right) - suffix_length], rest[: len(rest) - suffix_length]
