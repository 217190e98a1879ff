"""Split Arrow strings into words, characters or items, without a Python loop over tokens."""

import unicodedata
from dataclasses import dataclass, replace
from typing import Any, Final, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.strings import STRING, count_bytes, get_utf8_buffers, view_strings
from lit_seq.core.types import Ints
from lit_seq.fields.encoded_chunk import EncodedChunk, RecordError
from lit_seq.ops.windows import compute_offsets

type UnicodeForm = Literal["NFC", "NFD", "NFKC", "NFKD"]

_SENTENCE_SAMPLE_SIZE: Final = 1000
# A list of strings or of integers, as pandas writes it to a CSV file.
_LIST_REPR_PATTERN: Final = r"""(?s)^\s*\[(['"].*['"]|[-\d\s]*\d,?\s[-\d,\s]*\d)\]\s*$"""


@dataclass(frozen=True)
class Normalizer:
    """Unicode normalization to ``form``, followed by ``str.lower`` if ``lowercase`` is set."""

    form: UnicodeForm | None = None
    lowercase: bool = False

    def __call__(self, strings: pa.Array) -> pa.Array:
        if not self.form and not self.lowercase:
            return strings
        # Arrow's kernels differ from Python's outside ASCII, as for the final sigma.
        is_non_ascii = pc.invert(pc.string_is_ascii(strings))
        texts = strings.filter(is_non_ascii).to_pylist()
        if self.form:
            texts = [unicodedata.normalize(self.form, text) for text in texts]
        if self.lowercase:
            texts, strings = list(map(str.lower, texts)), pc.ascii_lower(strings)
        return pc.replace_with_mask(strings, is_non_ascii, pa.array(texts, STRING)) if texts else strings


def is_list(column: pa.Array) -> bool:
    """Return whether the cells of ``column`` are lists."""
    return bool(pa.types.is_large_list(column.type) or pa.types.is_list(column.type))


def is_empty(column: pa.Array) -> NDArray[Any]:
    """Return a mask [rows] that is true for an empty list, and for a string of only whitespace."""
    if is_list(column):
        return np.asarray(pc.list_value_length(column).to_numpy() == 0)
    if column.type == STRING:
        return np.equal(count_bytes(clear_whitespace_only(column)), 0)
    return np.zeros(len(column), bool)


def contains_sentences(column: pa.Array) -> bool:
    """Return whether ``column`` has lists of strings, and most of their first items have several words."""
    if not is_list(column) or column.type.value_type not in (STRING, pa.string()):
        return False
    items = column.flatten()[:_SENTENCE_SAMPLE_SIZE]
    return bool(2 * pc.match_substring_regex(items, r"\S\s+\S").true_count > len(items))


def flatten_lists(lists: pa.Array) -> tuple[pa.Array, Ints]:
    """Return the concatenated items of ``lists``, and offsets [rows + 1] into them.

    Raises:
        RecordError: A list contains a null.
    """
    items, offsets = lists.flatten(), compute_offsets(pc.list_value_length(lists).fill_null(0).to_numpy())
    if items.null_count:
        position = pc.index(items.is_null(), True).as_py()
        raise RecordError(np.searchsorted(offsets, position, "right") - 1, "the list contains a null.")
    return items, offsets


def to_strings(column: pa.Array) -> pa.Array:
    """Cast a ``column`` of strings, numbers or bools to `STRING`. Other types raise `RecordError`."""
    try:
        return column.cast(STRING)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise RecordError(0, f"expected text, got a value of type {column.type}.") from None


def join_words(column: pa.Array) -> pa.Array:
    """Return ``column`` as strings, with the items of a list joined by spaces."""
    if is_list(column):
        return pc.binary_join(column.cast(pa.large_list(STRING)), pa.scalar(" ", STRING))
    return to_strings(column)


def clear_whitespace_only(strings: pa.Array) -> pa.Array:
    """Replace each of ``strings`` that contains only whitespace with an empty string."""
    is_space = pc.utf8_is_space(strings)
    return pc.if_else(is_space, pa.scalar("", STRING), strings) if is_space.true_count else strings


def decode_code_points(data: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """Return the code point of each character in the UTF-8 bytes ``data``."""
    return np.frombuffer(str(data.data, "utf-8").encode("utf-32-le"), "<u4")


def dictionary_encode(strings: pa.Array, offsets: Ints | None = None) -> EncodedChunk:
    """Return a chunk with the rows ``offsets``, whose local vocabulary is the distinct ``strings``."""
    encoded = strings.dictionary_encode()
    return EncodedChunk(encoded.indices.to_numpy(), offsets, encoded.dictionary)


def split_bytes(data: NDArray[np.uint8], is_start: NDArray[np.bool_], offsets: Ints) -> EncodedChunk:
    """Split ``data`` into substrings without a copy, and dictionary-encode them.

    Args:
        data: [bytes].
        is_start: [bytes + 1], true where a substring starts and at the end. Earlier bytes are dropped.
        offsets: [rows + 1]. A substring belongs to the row in which it starts.
    """
    starts = np.flatnonzero(is_start)
    return dictionary_encode(view_strings(data, starts), np.searchsorted(starts, offsets))


def split_words(column: pa.Array, normalize: Normalizer = Normalizer()) -> EncodedChunk:
    r"""Split each string of ``column`` as ``str.split`` does. A list is read as already split.

    >>> chunk = split_words(pa.array([" a  B", "", "a\u3000b"], STRING), Normalizer(lowercase=True))
    >>> chunk.local_vocab.take(chunk.values).to_pylist(), chunk.offsets.tolist()
    (['a', 'b', 'a', 'b'], [0, 2, 2, 4])
    """
    if is_list(column):
        items, offsets = flatten_lists(column)
        chunk = dictionary_encode(to_strings(items), offsets)
        return replace(chunk, local_vocab=normalize(chunk.local_vocab))
    # Arrow's split decodes every character, so it gets only the distinct substrings between ASCII spaces.
    data, offsets = get_utf8_buffers(to_strings(column))
    is_space = (data == 32) | (data - np.uint8(9) < 5)
    is_start = np.ones(len(data) + 1, bool)
    is_start[1:] = is_space
    is_start[offsets] = True
    is_start[:-1] &= ~is_space
    substrings = split_bytes(data, is_start, offsets)
    trimmed = pc.utf8_trim_whitespace(normalize(substrings.local_vocab))
    text = str(get_utf8_buffers(trimmed)[0].data, "utf-8")
    if count_bytes(trimmed).all() and len(text.split(maxsplit=1)) < 2:
        return replace(substrings, local_vocab=trimmed)
    words, word_offsets = flatten_lists(pc.utf8_split_whitespace(trimmed))
    # An empty substring splits into one empty word.
    word_counts = np.diff(word_offsets) * (count_bytes(trimmed) > 0)
    chunk = EncodedChunk(np.arange(len(words), dtype=np.int32), local_vocab=words)
    chunk = chunk.gather_ranges(word_offsets.take(substrings.values), word_counts.take(substrings.values))
    return chunk.merge_rows(substrings.bounds)


def split_characters(strings: pa.Array) -> EncodedChunk:
    """Split each of ``strings`` into code points.

    >>> chunk = split_characters(pa.array(["añ", "中a"], STRING))
    >>> chunk.local_vocab.take(chunk.values).to_pylist(), chunk.offsets.tolist()
    (['a', 'ñ', '中', 'a'], [0, 2, 4])
    """
    data, offsets = get_utf8_buffers(strings)
    if data.max(initial=0) < 128:
        return EncodedChunk(data, offsets, pa.array(map(chr, range(128)), STRING))
    code_points = decode_code_points(data)
    is_used = np.zeros(code_points.max() + 1, bool)
    is_used[code_points] = True
    local_ids = np.cumsum(is_used, dtype=np.int32) - 1
    local_vocab = pa.array(map(chr, np.flatnonzero(is_used).tolist()), STRING)
    offsets = compute_offsets(pc.utf8_length(strings).to_numpy())
    return EncodedChunk(local_ids[code_points], offsets, local_vocab)


def split_items(column: pa.Array, separator: str | None) -> EncodedChunk:
    """Return the items of each list or string in ``column``.

    Args:
        column: Lists, or strings to split.
        separator: None splits at whitespace, and "" into characters.

    Raises:
        RecordError: A string is the ``repr`` of a list.
    """
    if is_list(column):
        chunk = split_words(column)
        return replace(chunk, local_vocab=pc.utf8_trim_whitespace(chunk.local_vocab))
    strings = to_strings(column)
    if separator == "":
        return split_characters(strings)
    if (row := pc.index(pc.match_substring_regex(strings, _LIST_REPR_PATTERN), True).as_py()) >= 0:
        raise RecordError(
            row,
            f"{strings[row].as_py()[:60]!r} is a list that was saved as text. Save the data as JSON Lines or "
            "Parquet, or join the items with the field's `separator`.",
        )
    if separator is None:
        return split_words(strings)
    items, offsets = flatten_lists(pc.split_pattern(strings, separator))
    items = pc.utf8_trim_whitespace(items)
    is_nonempty = count_bytes(items) > 0
    return dictionary_encode(items.filter(is_nonempty), compute_offsets(is_nonempty)[offsets])
