"""Split two complete texts or chats into their shared prompt and two completions."""

from typing import Final

import numpy as np
import pyarrow as pa

from lit_seq.core.strings import get_utf8_buffers, view_strings
from lit_seq.core.types import Ints
from lit_seq.fields.chat import parse_chat
from lit_seq.fields.encoded_chunk import EncodedChunk
from lit_seq.fields.tokenization.pretokenization import to_strings
from lit_seq.fields.tokenization.templates import count_common_prefix
from lit_seq.sources.messages import pack_messages, to_python

_MAX_CONTINUATION_BYTES: Final = 3  # of a UTF-8 character


def split_texts(chosen: pa.Array, rejected: pa.Array) -> list[pa.Array]:
    """Return the common prefix of each pair of texts, then both remainders, which keep a character."""
    first, second = (EncodedChunk(*get_utf8_buffers(to_strings(each))) for each in (chosen, rejected))
    sizes = count_common_prefix(first, second, np.arange(len(chosen)))
    sizes = np.minimum(sizes, np.minimum(first.lengths, second.lengths) - 1).clip(0)
    is_continuation = np.append(first.values >> 6 == 0b10, False)
    for _ in range(_MAX_CONTINUATION_BYTES):
        sizes -= is_continuation[first.bounds[:-1] + sizes]
    remainders = [_slice_strings(each, sizes, each.lengths) for each in (first, second)]
    return [_slice_strings(first, 0, sizes), *remainders]


def split_chats(chosen: pa.Array, rejected: pa.Array) -> list[pa.Array]:
    """Return the common messages of each pair of chats, then both remainders, which keep a message."""
    columns: tuple[list[object], ...] = [], [], []
    for row, cells in enumerate(zip(to_python(chosen), to_python(rejected), strict=True)):
        (first, tools), (second, _) = (parse_chat(row, cell) for cell in cells)
        size = next(
            (i for i, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]), None
        )
        size = max(min(len(first), len(second)) - 1, 0) if size is None else size
        for column, messages in zip(columns, (first[:size], first[size:], second[size:]), strict=True):
            column.append(pack_messages(messages, tools))
    return list(map(pa.array, columns))


def _slice_strings(strings: EncodedChunk, starts: Ints | int, stops: Ints) -> pa.Array:
    """Return the bytes from ``starts`` to ``stops`` of each row of ``strings``."""
    parts = strings.gather_ranges(strings.bounds[:-1] + starts, stops - starts)
    return view_strings(parts.values, parts.bounds)
