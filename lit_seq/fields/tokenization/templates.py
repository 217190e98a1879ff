"""Join texts and special tokens into one row: single texts, pairs, and prompts with answers."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Final, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.strings import STRING
from lit_seq.core.types import Ints
from lit_seq.fields.encoded_chunk import WORD_STARTS, EncodedChunk, concat_rowwise
from lit_seq.fields.tokenization.pretokenization import to_strings
from lit_seq.ops.windows import compute_offsets, concat_ranges

type Tokenize = Callable[[pa.Array], EncodedChunk]

EXCLUDED: Final = "excluded"
"""The layer that is true where a chat starts or ends with messages without loss. It is not stored."""


@dataclass(frozen=True)
class SpecialTokenTemplate:
    """The special tokens around the one or two texts of an example.

    Attributes:
        ids: The ids before the first text, then those after each text.
        type_ids: The ``token_type_ids`` of each list of ``ids``, with that of each text in between. Empty or
            None if the model takes none.
    """

    ids: list[list[int]]
    type_ids: list[list[int]] | None = None

    @classmethod
    def from_encoding(
        cls, ids: Sequence[int], type_ids: Sequence[int], sequence_ids: Sequence[int | None], text_count: int
    ) -> Self:
        """Infer the template from an encoding of ``text_count`` texts. Special tokens have no sequence id."""
        special_ids: list[list[int]] = [[] for _ in range(text_count + 1)]
        part_type_ids: list[list[int]] = [[] for _ in range(2 * text_count + 1)]
        part = 0
        for token_id, type_id, sequence_id in zip(ids, type_ids, sequence_ids, strict=False):
            if sequence_id is None:
                special_ids[part].append(token_id)
                part_type_ids[2 * part].append(type_id)
            else:
                part, part_type_ids[2 * sequence_id + 1] = sequence_id + 1, [type_id]
        return cls(special_ids, part_type_ids)

    @property
    def length(self) -> int:
        """The number of special tokens."""
        return sum(map(len, self.ids))

    def with_bos_eos(self, bos_id: int | None, eos_id: int | None) -> Self:
        """Return a template that starts with ``bos_id`` and ends with ``eos_id``, unless they are None."""
        ids, type_ids = deepcopy((self.ids, self.type_ids))
        if bos_id is not None and ids[0][:1] != [bos_id]:
            ids[0].insert(0, bos_id)
            if type_ids:
                type_ids[0].insert(0, type_ids[1][0])
        if eos_id is not None and ids[-1][-1:] != [eos_id]:
            ids[-1].append(eos_id)
            if type_ids:
                type_ids[-1].append(type_ids[-2][0])
        return type(self)(ids, type_ids)

    def apply(self, chunk: EncodedChunk, has_end: NDArray[np.bool_]) -> EncodedChunk:
        """Return one row for each example.

        Args:
            chunk: The texts. For pairs, all first texts and then all second ones.
            has_end: For each text, false if its end was truncated, so that its suffix takes no loss.
        """
        layers = dict(chunk.layers)
        if (is_excluded := layers.pop(EXCLUDED, None)) is not None:  # the suffix ends the last message
            has_end = has_end & ~np.append(False, is_excluded)[chunk.bounds[1:]]
            chunk = replace(chunk, layers=layers)
        text_count = len(self.ids) - 1
        if text_count == 1 and not self.length:
            return chunk
        row_count = len(chunk.lengths) // text_count
        if self.type_ids:
            text_types = np.array([type_id for (type_id,) in self.type_ids[1::2]], np.int8)
            chunk = chunk.with_layer("token_type_ids", text_types.repeat(row_count).repeat(chunk.lengths))
        parts = []
        for index, ids in enumerate(self.ids):
            chunk, local_ids = chunk.register_global_ids(ids)
            fills: dict[str, Any] = {"word_ids": -1, WORD_STARTS: False, "scored": False}
            if index and "scored" in chunk.layers:
                fills["scored"] = has_end.reshape(text_count, -1)[index - 1].repeat(len(ids))
            if self.type_ids:
                fills["token_type_ids"] = np.tile(self.type_ids[2 * index], row_count)
            values = np.tile(np.array(local_ids, np.min_scalar_type(max(local_ids, default=0))), row_count)
            parts.append(EncodedChunk(values, np.arange(row_count + 1) * len(ids), layers=fills))
            if index < text_count:
                parts.append(chunk.slice_rows(index * row_count, (index + 1) * row_count))
        return concat_rowwise(parts, like=chunk)


def truncate_rows(chunk: EncodedChunk, max_tokens: int, *, text_count: int, keep_end: bool) -> EncodedChunk:
    """Truncate each example of ``chunk`` to ``max_tokens``.

    Args:
        chunk: The texts, in the order that `SpecialTokenTemplate.apply` expects.
        max_tokens: The limit for all texts of an example together.
        text_count: 1, or 2 for pairs, whose longer text is truncated first.
        keep_end: Remove tokens from the start instead of the end.
    """
    lengths = chunk.lengths.reshape(text_count, -1)
    excess = np.maximum(lengths.sum(axis=0) - max_tokens, 0)
    if not excess.any():
        return chunk
    if text_count == 1:
        new_lengths = np.minimum(lengths[0], max_tokens)
    else:
        shorter = np.minimum(lengths.min(axis=0), max_tokens // 2)
        longer = np.minimum(lengths.max(axis=0), max_tokens - shorter)
        new_lengths = np.where(lengths[0] > lengths[1], [longer, shorter], [shorter, longer]).ravel()
    chunk = chunk.gather_ranges(
        chunk.bounds[1:] - new_lengths if keep_end else chunk.bounds[:-1], new_lengths
    )
    return chunk.with_statistic("truncated", (excess > 0).sum()).with_statistic(
        "truncated_tokens", excess.sum()
    )


def encode_prompt_answer(
    tokenize: Tokenize, prompts: pa.Array, separator: str, answers: pa.Array | None
) -> EncodedChunk:
    """Tokenize each prompt, ``separator`` and answer as one text. The layer ``scored`` marks the answer."""
    prefixes = _concat_strings(to_strings(prompts), pa.scalar(separator, STRING))
    prefix_tokens = tokenize_prefixes(tokenize, prefixes)
    if answers is None:
        return prefix_tokens
    chunk = tokenize(_concat_strings(prefixes, to_strings(answers)))
    answer_starts = count_common_prefix(prefix_tokens, chunk, np.arange(len(prefixes)))
    return chunk.with_layer("scored", concat_ranges(0, chunk.lengths) >= answer_starts.repeat(chunk.lengths))


def tokenize_prefixes(tokenize: Tokenize, prefixes: pa.Array) -> EncodedChunk:
    """Tokenize ``prefixes`` without trailing spaces, which belong to the first token of the continuation."""
    return tokenize(pc.utf8_rtrim(prefixes, " "))


def count_common_prefix(prefixes: EncodedChunk, texts: EncodedChunk, rows: Ints) -> Ints:
    """Return how many leading tokens row ``i`` of ``prefixes`` shares with row ``rows[i]`` of ``texts``."""
    lengths = np.minimum(prefixes.lengths, texts.lengths[rows])
    offsets = compute_offsets(lengths)
    prefix_ids = replace(prefixes, layers={}).gather_ranges(prefixes.bounds[:-1], lengths).values
    text_ids = replace(texts, layers={}).gather_ranges(texts.bounds[rows], lengths).values
    if texts.local_vocab is not None:  # each chunk has its own ids, and may have several for one string
        strings = pa.concat_arrays([prefixes.local_vocab, texts.local_vocab])
        shared_ids = strings.dictionary_encode().indices.to_numpy()
        prefix_ids, text_ids = shared_ids[prefix_ids], shared_ids[len(prefixes.local_vocab) :][text_ids]
    mismatches = np.append(np.flatnonzero(prefix_ids != text_ids), offsets[-1])
    starts: Ints = offsets[:-1]
    next_mismatches: Ints = mismatches.take(mismatches.searchsorted(starts))
    counts: Ints = np.minimum(next_mismatches - starts, lengths)
    return counts


def flag_outer_tokens(chunk: EncodedChunk) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return two masks [tokens]: before the first position of each row's loss mask, and after the last."""
    counts = compute_offsets(chunk.layers["scored"])
    row_counts, lengths = counts[chunk.bounds], chunk.lengths
    return counts[1:] == row_counts[:-1].repeat(lengths), counts[:-1] == row_counts[1:].repeat(lengths)


def _concat_strings(left: pa.Array, right: pa.Array | pa.Scalar) -> pa.Array:
    return pc.binary_join_element_wise(left, right, pa.scalar("", STRING))
