"""Convert spans of characters to a mask of tokens."""

import re
from collections.abc import Sequence
from typing import Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.strings import STRING
from lit_seq.core.types import Ints
from lit_seq.fields.encoded_chunk import EncodedChunk
from lit_seq.fields.tokenization.templates import Tokenize, count_common_prefix
from lit_seq.ops.windows import compute_offsets
from lit_seq.vocab import Vocabulary

# A byte-level vocabulary spells each unprintable byte with a character from U+0100 on.
_UNPRINTABLE_BYTES: Final = [*range(33), *range(127, 161), 173]
_BYTE_TABLE: Final = dict(enumerate(_UNPRINTABLE_BYTES, 256))
_BYTE_FALLBACK_PATTERN: Final = re.compile("<0x[0-9A-F]{2}>")
_PREFIXES_PER_CALL: Final = 1024


def tokenize_with_mask(
    tokenize: Tokenize, vocab: Vocabulary, texts: Sequence[str], spans: Sequence[Sequence[tuple[int, int]]]
) -> EncodedChunk:
    """Tokenize ``texts``. The layer ``scored`` marks each token that ends within one of its text's ``spans``.

    Spaces before the start of a span belong to it, as they do to the first token of an answer.
    """
    strings = pa.array(texts, STRING)
    chunk = tokenize(strings)
    rows = np.repeat(np.arange(len(texts)), [2 * len(each) for each in spans])
    ends = [end for each in spans for span in each for end in span]

    def get_prefix(index: int) -> str:
        return texts[int(rows[index])][: ends[index]].rstrip(" ")

    boundaries, is_exact = np.zeros(len(rows), np.int64), np.zeros(len(texts), bool)
    if chunk.local_vocab is None and len(chunk.values):
        offsets, is_exact = _compute_byte_offsets(chunk, vocab, strings)
        sizes = np.fromiter((len(get_prefix(index).encode()) for index in range(len(rows))), np.int64)
        boundaries = np.searchsorted(offsets, offsets[chunk.bounds[rows]] + sizes, "right") - 1
    # Where the tokenizer normalizes the text, each prefix is tokenized, which is slower.
    remaining = np.flatnonzero(~is_exact[rows])
    for start in range(0, len(remaining), _PREFIXES_PER_CALL):
        indices = remaining[start : start + _PREFIXES_PER_CALL]
        prefixes = tokenize(pa.array(map(get_prefix, indices.tolist()), STRING))
        boundaries[indices] = chunk.bounds[rows[indices]] + count_common_prefix(
            prefixes, chunk, rows[indices]
        )
    size = len(chunk.values) + 1
    deltas = np.bincount(boundaries[0::2], minlength=size) - np.bincount(boundaries[1::2], minlength=size)
    return chunk.with_layer("scored", np.cumsum(deltas)[:-1] > 0)


def _compute_byte_offsets(
    chunk: EncodedChunk, vocab: Vocabulary, strings: pa.Array
) -> tuple[Ints, NDArray[np.bool_]]:
    """Return the byte offsets [tokens + 1], and a mask [rows] of the ``strings`` that their tokens spell."""
    ids = pa.array(chunk.values).dictionary_encode()
    spellings = vocab.spellings.take(ids.dictionary).to_pylist()
    is_byte_level = (vocab.lookup(pa.array(["Ġ", "Ċ", "Ā"], STRING), -1) >= 0).all() and not any(
        each.startswith("▁") for each in spellings
    )
    convert = _decode_byte_level if is_byte_level else _decode_sentencepiece
    tokens = pa.array(map(convert, spellings), pa.large_binary()).take(ids.indices)
    joined = pc.binary_join(pa.LargeListArray.from_arrays(chunk.bounds, tokens), pa.scalar(b"", tokens.type))
    is_exact = pc.equal(joined, strings.cast(tokens.type)).to_numpy(zero_copy_only=False)
    return compute_offsets(pc.binary_length(tokens).to_numpy()), is_exact


def _decode_byte_level(spelling: str) -> bytes:
    try:
        return spelling.translate(_BYTE_TABLE).encode("latin-1")
    except UnicodeEncodeError:  # an added token is spelled literally
        return spelling.encode()


def _decode_sentencepiece(spelling: str) -> bytes:
    is_byte = _BYTE_FALLBACK_PATTERN.fullmatch(spelling)
    return bytes.fromhex(spelling[3:5]) if is_byte else spelling.replace("▁", " ").encode()
