"""Encode each distinct word once with ``tokenizers``. Unlike an engine, this also finds the word boundaries.

A *packed token* is one integer: twice the id, plus 1 if the token starts a word.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lit_seq.core.strings import STRING, get_utf8_buffers, view_strings
from lit_seq.core.types import Ints
from lit_seq.fields.encoded_chunk import EncodedChunk, concat_chunks, encode_by_mask
from lit_seq.fields.tokenization.pretokenization import split_bytes
from lit_seq.fields.tokenization.pretrained import copy_backend, import_hf_module
from lit_seq.fields.tokenization.split_points import UNSAFE_END_PATTERN, SplitRules, is_byte_level
from lit_seq.ops.windows import compute_offsets

_SEPARATOR: Final = "\U0010fffe"  # a Unicode noncharacter
_WORDS_PER_CALL: Final = 128
_WORD_CACHE_BYTES = 8 << 20


class WordCache:
    """The tokens of recently encoded words. It is thread-safe."""

    def __init__(self) -> None:
        self._entries = pa.array([], STRING), EncodedChunk(np.zeros(0, np.int32), np.zeros(1, np.int64))
        self._lock = threading.Lock()

    def get_tokens(self, words: pa.Array, encode: Callable[[pa.Array], EncodedChunk]) -> EncodedChunk:
        """Return one row for each of ``words``, and call ``encode`` for those that are not cached."""
        cached_words, cached_tokens = self._entries
        indices = pc.index_in(words, value_set=cached_words).fill_null(-1).to_numpy()
        new_words = words.filter(indices < 0)
        new_tokens = encode(new_words)
        tokens = encode_by_mask(
            indices < 0, lambda _: new_tokens, lambda rows: cached_tokens.take_rows(indices[rows])
        )
        with self._lock:
            cached_words, cached_tokens = self._entries
            if cached_words.nbytes < _WORD_CACHE_BYTES:
                all_words = pa.concat_arrays([cached_words, new_words])
                self._entries = all_words, concat_chunks([cached_tokens, new_tokens])
            else:
                self._entries = words, tokens
        return tokens


class SubstringEncoder:
    """Splits texts where that changes no id, and encodes each distinct substring once. It is thread-safe.

    Args:
        backend: The ``tokenizers.Tokenizer``.
        rules: The result of `infer_split_rules`.
    """

    def __init__(self, backend: Any, rules: SplitRules) -> None:
        copy = copy_backend(backend)  # its added token separates the substrings within a call
        copy.add_tokens([import_hf_module("tokenizers").AddedToken(_SEPARATOR, normalized=False)])
        self._backend, self._joining_backend, self._rules = backend, copy, rules
        self._cache = WordCache()

    def encode(self, strings: pa.Array, *, word_ids: bool) -> EncodedChunk:
        """Return the ids of each of ``strings``, with the layer ``word_ids`` if that is set."""
        return unpack_tokens(self._encode_packed(strings), word_ids=word_ids)

    def _encode_packed(self, strings: pa.Array) -> EncodedChunk:
        data, offsets = get_utf8_buffers(strings)
        is_start = self._rules.find_starts(data)
        is_start[offsets] = True
        substrings = split_bytes(data, is_start, offsets)
        distinct = self._cache.get_tokens(substrings.local_vocab, self._encode_joined)
        tokens = distinct.take_rows(substrings.values).merge_rows(substrings.bounds)

        has_unsafe_end = pc.match_substring_regex(substrings.local_vocab, UNSAFE_END_PATTERN)
        if not has_unsafe_end.true_count:
            return tokens
        is_unsafe = has_unsafe_end.to_numpy(zero_copy_only=False)[substrings.values]
        is_unsafe[substrings.bounds[1:][substrings.lengths > 0] - 1] = False  # no split follows the last one
        is_unsafe_row = np.diff(compute_offsets(is_unsafe)[substrings.bounds]) > 0
        return encode_by_mask(
            is_unsafe_row, lambda rows: encode_packed(self._backend, strings.take(rows)), tokens.take_rows
        )

    def _encode_joined(self, substrings: pa.Array) -> EncodedChunk:
        """Compute `encode_packed` for many short strings, which are much faster to encode when joined."""
        empty, separator = pa.scalar("", STRING), pa.scalar(_SEPARATOR, STRING)
        data, offsets = get_utf8_buffers(pc.binary_join_element_wise(substrings, empty, separator))
        groups = view_strings(data, np.append(offsets[:-1:_WORDS_PER_CALL], offsets[-1]))
        tokens = encode_packed(self._joining_backend, groups).values
        is_separator = tokens >> 1 == self._joining_backend.token_to_id(_SEPARATOR)
        if is_separator.sum() != len(substrings):  # a substring contains it, or a token has the same id
            return encode_packed(self._backend, substrings)
        ends = np.flatnonzero(is_separator) - np.arange(len(substrings))
        return EncodedChunk(tokens[~is_separator], np.append(0, ends))


def encode_packed(backend: Any, strings: pa.Array) -> EncodedChunk:
    """Return the packed tokens that ``backend`` gives each of ``strings``, without special tokens."""
    return _pack_tokens(backend.encode_batch(strings.to_pylist(), add_special_tokens=False))[0]


def encode_pretokenized(backend: Any, words: pa.Array) -> EncodedChunk:
    """Return the ids of each of ``words``, as ``is_split_into_words`` does, which encodes them separately."""
    texts = words.to_pylist()
    if is_byte_level(backend):  # such a model marks the start of a word with the preceding space
        texts = [text if text.startswith(" ") or not text else f" {text}" for text in texts]
    groups = [texts[start : start + _WORDS_PER_CALL] for start in range(0, len(texts), _WORDS_PER_CALL)]
    tokens, word_ids = _pack_tokens(
        backend.encode_batch(groups, is_pretokenized=True, add_special_tokens=False)
    )
    word_ids += np.repeat(np.arange(len(groups)) * _WORDS_PER_CALL, tokens.lengths)
    return EncodedChunk(tokens.values >> 1, compute_offsets(np.bincount(word_ids, minlength=len(texts))))


def unpack_tokens(tokens: EncodedChunk, *, word_ids: bool) -> EncodedChunk:
    """Return the ids of the packed ``tokens``, with the layer ``word_ids`` if that is set."""
    chunk = replace(tokens, values=tokens.values >> 1)
    if not word_ids:
        return chunk
    word_counts = np.cumsum(tokens.values & 1, dtype=np.int32)
    is_nonempty = tokens.lengths > 0
    word_counts -= np.repeat(word_counts[tokens.bounds[:-1][is_nonempty]], tokens.lengths[is_nonempty])
    return chunk.with_layer("word_ids", word_counts)


def _pack_tokens(encodings: Sequence[Any]) -> tuple[EncodedChunk, Ints]:
    """Return one row of packed tokens for each of ``encodings``, and the word ids [tokens]."""
    offsets = compute_offsets(np.fromiter(map(len, encodings), np.int64, len(encodings)))
    ids = np.fromiter(chain.from_iterable(each.ids for each in encodings), np.int32, offsets[-1])
    word_ids = np.fromiter(chain.from_iterable(each.word_ids for each in encodings), np.int64, offsets[-1])
    is_start = np.append(np.diff(word_ids, prepend=-1) != 0, True)
    is_start[offsets] = True
    return EncodedChunk(2 * ids + is_start[:-1], offsets), word_ids
