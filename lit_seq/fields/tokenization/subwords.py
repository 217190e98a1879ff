"""Run a Hugging Face tokenizer on a chunk, by the fastest method that gives its ids."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lit_seq.fields.base import FittedState
from lit_seq.fields.encoded_chunk import EncodedChunk, encode_by_mask
from lit_seq.fields.tokenization.engines import Encode, EngineError
from lit_seq.fields.tokenization.pretrained import LoadedState, load_backend
from lit_seq.fields.tokenization.split_points import infer_split_rules
from lit_seq.fields.tokenization.verified_engine import VerifiedEngine, encode_with_backend, select_engine
from lit_seq.fields.tokenization.word_cache import (
    SubstringEncoder,
    WordCache,
    encode_packed,
    encode_pretokenized,
    unpack_tokens,
)
from lit_seq.ops.windows import compute_offsets, concat_ranges

# The input sizes from which each method repays its setup: of one call, and of all calls so far.
_MIN_WORD_CACHE_BYTES = 16 << 10
_MIN_ENGINE_BYTES = 512 << 10
_SAMPLE_ROWS: Final = 4
_SAMPLE_CHARACTERS: Final = 200


class IdMismatchError(RuntimeError):
    """An accelerated method gives a sample other ids than the tokenizer, so none of its results is valid."""


class SubwordTokenizer:
    """The tokenizer that `serialize_tokenizer` returned as ``state``. It adds no special tokens.

    A text goes to the first of these that supports it: a `VerifiedEngine`, a `SubstringEncoder`, and the
    tokenizer itself. ``is_target`` selects the target language's model, if there is one for each language.
    """

    def __init__(self, state: FittedState, *, is_target: bool = False) -> None:
        self.state, self.is_target = state, is_target
        self._word_cache, self._byte_count = WordCache(), 0
        self._lock = threading.Lock()  # so that concurrent calls load each cached property once

    @cached_property
    def backend(self) -> Any:
        """The ``tokenizers.Tokenizer``."""
        state = self.state
        backend = state.backend if isinstance(state, LoadedState) else load_backend(state["json"])
        backend.encode_special_tokens = state["plain_specials"]
        return backend

    def encode_texts(
        self, strings: pa.Array, *, word_ids: bool = False, accelerate: bool = True
    ) -> EncodedChunk:
        """Return the ids of each of ``strings``, with the layer ``word_ids`` if that is set.

        Raises:
            IdMismatchError: Discard the earlier results, and call again with ``accelerate=False``.
        """
        if not accelerate:
            return self._encode_with_tokenizer(strings, word_ids=word_ids)
        with self._lock:
            self._byte_count += strings.nbytes
            engine = self._engine if self._byte_count >= _MIN_ENGINE_BYTES and not word_ids else None
        if engine is not None:
            with suppress(EngineError):
                return self._encode_checked(partial(self._encode_with_engine, engine), strings)
        return self._encode_without_engine(strings, word_ids=word_ids)

    def encode_words(self, words: EncodedChunk, fallback_id: int | None, *, word_ids: bool) -> EncodedChunk:
        """Return the ids of pretokenized texts.

        Args:
            words: The result of `split_words`.
            fallback_id: The id of a word that produces no token. With None, such a word has no id.
            word_ids: Add the layer ``word_ids``, which indexes the words of each text.
        """
        distinct = self._word_cache.get_tokens(words.local_vocab, self._encode_pretokenized)
        has_no_tokens = distinct.lengths == 0
        if fallback_id is not None and has_no_tokens.any():
            values = np.insert(distinct.values, distinct.bounds[:-1][has_no_tokens], fallback_id)
            distinct = EncodedChunk(values, compute_offsets(distinct.lengths + has_no_tokens))
        tokens = distinct.take_rows(words.values)
        chunk = tokens.merge_rows(words.bounds)
        if word_ids:
            word_indices = concat_ranges(0, words.lengths).astype(np.int32)
            chunk = chunk.with_layer("word_ids", word_indices.repeat(tokens.lengths))
        return chunk.with_statistic("words_without_tokens", has_no_tokens[words.values].sum())

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of ``ids``, including special tokens."""
        return str(self.backend.decode(ids, skip_special_tokens=False))

    @cached_property
    def _engine(self) -> VerifiedEngine | None:
        return select_engine(self.state["json"], self.backend)

    @cached_property
    def _substring_encoder(self) -> SubstringEncoder | None:
        rules = infer_split_rules(self.backend)
        return SubstringEncoder(self.backend, rules) if rules else None

    def _encode_with_engine(self, engine: VerifiedEngine, strings: pa.Array) -> EncodedChunk:
        if not (is_unsupported := engine.find_unsupported(strings)).any():
            return engine.encode(strings)
        return encode_by_mask(
            is_unsupported,
            lambda rows: self._encode_without_engine(strings.take(rows), word_ids=False),
            lambda rows: engine.encode(strings.take(rows)),
        )

    def _encode_without_engine(self, strings: pa.Array, *, word_ids: bool) -> EncodedChunk:
        with self._lock:
            encoder = self._substring_encoder if strings.nbytes >= _MIN_WORD_CACHE_BYTES else None
        if encoder is None:
            return self._encode_with_tokenizer(strings, word_ids=word_ids)
        return self._encode_checked(partial(encoder.encode, word_ids=word_ids), strings)

    def _encode_with_tokenizer(self, strings: pa.Array, *, word_ids: bool) -> EncodedChunk:
        with self._lock:
            backend = self.backend
        if word_ids:
            return unpack_tokens(encode_packed(backend, strings), word_ids=True)
        return encode_with_backend(backend, strings.to_pylist())

    def _encode_checked(self, encode: Encode, strings: pa.Array) -> EncodedChunk:
        """Return ``encode(strings)``, or raise `IdMismatchError` if a sample has other ids."""
        sample = strings.take(np.arange(0, len(strings), len(strings) // _SAMPLE_ROWS + 1))
        sample = pc.utf8_slice_codeunits(sample, 0, _SAMPLE_CHARACTERS)
        chunk = encode(pa.concat_arrays([strings, sample]))
        actual = chunk.slice_rows(len(strings), len(strings) + len(sample))
        if np.array_equal(actual.values, encode_with_backend(self.backend, sample.to_pylist()).values):
            return chunk.slice_rows(0, len(strings))
        raise IdMismatchError(
            f"An accelerated encoding of {sample.to_pylist()} differs from the tokenizer's, so the tokenizer "
            "itself encodes all texts again, which is slower. Please report this."
        )

    def _encode_pretokenized(self, words: pa.Array) -> EncodedChunk:
        with self._lock:
            backend = self.backend
        return encode_pretokenized(backend, words)
