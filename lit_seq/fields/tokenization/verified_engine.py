"""Use an engine for exactly the texts on which it agrees with the user's tokenizer.

Engines differ from ``tokenizers`` in their Unicode tables and in their handling of added tokens. A sample
of the corpus would miss both, so each added token, and each character when it first occurs, is probed.
"""

import logging
import threading
import unicodedata
from collections.abc import Sequence
from functools import partial
from itertools import chain, compress
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.strings import STRING, get_utf8_buffers, view_strings
from lit_seq.fields.encoded_chunk import EncodedChunk
from lit_seq.fields.tokenization import probes
from lit_seq.fields.tokenization.engines import ENGINES, Encode, EngineError, LoadEngine, create_engine
from lit_seq.fields.tokenization.pretokenization import decode_code_points
from lit_seq.fields.tokenization.split_points import is_byte_level
from lit_seq.ops.windows import compute_offsets

type _Mask = NDArray[np.bool_]

_UNVERIFIED, _SUPPORTED, _UNSUPPORTED = range(3)
_CODE_POINT_COUNT: Final = 0x110000
_logger = logging.getLogger("lit_seq")


class VerifiedEngine:
    """An engine, and the characters and added tokens that it does not support. It is thread-safe.

    Args:
        load: Loads the engine.
        content: The tokenizer's JSON.
        backend: The ``tokenizers.Tokenizer`` of ``content``, which is the reference.

    Attributes:
        encode: Gives the reference's ids for the strings that `find_unsupported` does not mark.

    Raises:
        EngineError: The engine cannot load the tokenizer, or differs in more than characters and tokens.
    """

    def __init__(self, load: LoadEngine, content: str, backend: Any) -> None:
        self.encode: Encode = create_engine(load, content)
        self.encode(pa.array([""], STRING))
        self._compare = self._compare_boundaries = partial(_find_mismatches, self.encode, backend)
        if is_byte_level(backend):
            tokenizer = probes.create_boundary_tokenizer(backend)
            self._compare_boundaries = partial(
                _find_mismatches, create_engine(load, tokenizer.to_str()), tokenizer
            )
        self._normalizes = backend.normalizer is not None
        self._lock = threading.Lock()
        self._status = np.full(_CODE_POINT_COUNT, _UNVERIFIED, np.uint8)
        self._verify_characters(np.arange(128))
        substrings = [*map(chr, np.flatnonzero(self._status == _UNSUPPORTED)), *self._verify_tokens(backend)]
        self._unsupported_pattern = "|".join(map(_escape_pattern, substrings))

        texts = probes.create_general_probes(backend)
        texts = list(compress(texts, ~self.find_unsupported(pa.array(texts, STRING))))
        if (differs := self._compare(texts) | self._compare_boundaries(texts)).any():
            raise EngineError(f"It gives other ids for {texts[differs.argmax()]!r}")

    def find_unsupported(self, strings: pa.Array) -> _Mask:
        """Return a mask [strings] of those that contain an unsupported character or added token."""
        is_unsupported = np.zeros(len(strings), bool)
        data, offsets = get_utf8_buffers(strings)
        # A search has a cost for each string, so the first one is over all of them.
        pattern, text = self._unsupported_pattern, view_strings(data, offsets[[0, -1]])
        if pattern and pc.match_substring_regex(text, pattern).true_count:
            is_unsupported |= np.asarray(pc.match_substring_regex(strings, pattern))
        if data.max(initial=0) < 128:
            return is_unsupported
        code_points = decode_code_points(data[data >= 128])
        if not (is_suspect := self._status.take(code_points) != _SUPPORTED).any():
            return is_unsupported
        with self._lock:
            self._verify_characters(np.unique(code_points[self._status.take(code_points) == _UNVERIFIED]))
        is_suspect &= self._status.take(code_points) == _UNSUPPORTED
        if is_suspect.any():
            positions = np.flatnonzero(data >= 0xC0)[is_suspect]  # the first byte of each character
            is_unsupported[np.searchsorted(offsets, positions, "right") - 1] = True
        return is_unsupported

    def _verify_characters(self, code_points: NDArray[Any]) -> None:
        # A probe would lack the compositions of a character that this Python does not know.
        characters = [each for each in map(chr, code_points.tolist()) if unicodedata.category(each) != "Cn"]
        texts = probes.create_character_probes(characters, normalizes=self._normalizes)
        differs = self._compare_boundaries(texts)
        if self._compare is not self._compare_boundaries:  # the real vocabulary may lack a byte
            differs |= self._compare(characters)
        is_supported = np.isin(code_points, list(map(ord, compress(characters, ~differs))))
        self._status[code_points] = np.where(is_supported, _SUPPORTED, _UNSUPPORTED)

    def _verify_tokens(self, backend: Any) -> list[str]:
        """Return the added tokens that the engine does not support."""
        tokens = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        pairs = probes.create_token_probes(list(tokens))
        failed = {content for content, _ in compress(pairs, self._compare([text for _, text in pairs]))}
        # These options depend on the class of any adjacent character, which no probe covers.
        failed |= {key for key, token in tokens.items() if token.lstrip or token.rstrip or token.single_word}
        for content in failed:
            if self._normalizes and tokens[content].normalized:  # a text may contain it in another spelling
                raise EngineError(f"It does not support the added token {content!r}")
        return sorted(failed)


def select_engine(content: str, backend: Any) -> VerifiedEngine | None:
    """Return the first engine that supports the tokenizer, if any. See `VerifiedEngine` for the arguments."""
    for load in ENGINES.get(type(backend.model).__name__, ()):
        try:
            return VerifiedEngine(load, content, backend)
        except (EngineError, pa.ArrowInvalid) as error:  # the latter: too many tokens for one pattern
            _logger.debug(f"The engine of {load.__name__} is skipped. {error}")
    return None


def encode_with_backend(backend: Any, texts: Sequence[str]) -> EncodedChunk:
    """Return the ids that a ``tokenizers.Tokenizer`` gives each of ``texts``, without special tokens."""
    rows = [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
    offsets = compute_offsets(np.fromiter(map(len, rows), np.int64, len(rows)))
    return EncodedChunk(np.fromiter(chain.from_iterable(rows), np.int32, offsets[-1]), offsets)


def _find_mismatches(encode: Encode, backend: Any, texts: Sequence[str]) -> _Mask:
    """Return a mask [texts] of those for which ``encode`` and ``backend`` differ, or either raises."""
    if not texts:
        return np.zeros(0, bool)
    try:
        actual, expected = encode(pa.array(texts, STRING)), encode_with_backend(backend, texts)
    except Exception:  # the class that `tokenizers` raises
        if len(texts) == 1:
            return np.ones(1, bool)
        halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
        return np.concatenate([_find_mismatches(encode, backend, half) for half in halves])
    differs: _Mask = actual.lengths != expected.lengths
    rows = np.flatnonzero(~differs)
    actual, expected = actual.take_rows(rows), expected.take_rows(rows)
    differs[rows.repeat(actual.lengths)[actual.values != expected.values]] = True
    return differs


def _escape_pattern(text: str) -> str:
    return "".join(f"\\x{{{ord(character):X}}}" for character in text)
