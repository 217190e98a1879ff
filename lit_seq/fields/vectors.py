"""Convert Arrow columns of numeric vectors, or of sequences of them, to arrays."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_seq.fields.encoded_chunk import EncodedChunk, RecordError
from lit_seq.fields.tokenization.pretokenization import flatten_lists, is_list


def parse_vectors(column: pa.Array, size: int | None) -> NDArray[Any]:
    """Return [rows, size]: the vector in each cell of ``column``. A single number is a vector of size 1.

    Args:
        column: Numbers, lists of numbers or one-dimensional tensors.
        size: The size of every vector. None means that of the first.

    Raises:
        RecordError: A cell is not a numeric vector of that size.
    """
    column = _convert_tensors(column)
    items, offsets = flatten_lists(column) if is_list(column) else (column, np.arange(len(column) + 1))
    sizes = np.diff(offsets)
    size = size or int(sizes[:1].max(initial=1))
    is_numeric = pa.types.is_integer(items.type) or pa.types.is_floating(items.type)
    if len(items) and not (is_numeric or pa.types.is_boolean(items.type)):
        row = int(np.argmax(sizes > 0))
        raise RecordError(row, f"expected a vector of numbers, got {column[row].as_py()!r:.80}.")
    if (is_invalid := sizes != size).any():
        row = int(is_invalid.argmax())
        raise RecordError(row, f"a vector must have {size} numbers, got {sizes[row]}. Correct the record.")
    values = items.to_numpy(zero_copy_only=False) if len(items) else np.zeros(0, np.int64)
    return values.reshape(len(column), size)


def parse_vector_sequences(column: pa.Array, size: int | None) -> EncodedChunk:
    """Return the sequence of vectors in each cell of ``column``, with values [positions, size].

    Args:
        column: Lists of what `parse_vectors` accepts, or tensors [length, size].
        size: The size of every vector. None means that of the first.

    Raises:
        RecordError: A cell is not such a sequence.
    """
    column = _convert_tensors(column)
    if not is_list(column):
        raise RecordError(0, f"expected a list of vectors, got a value of type {column.type}.")
    vectors, offsets = flatten_lists(column)
    try:
        return EncodedChunk(parse_vectors(vectors, size), offsets)
    except RecordError as error:
        raise RecordError(np.searchsorted(offsets, error.row, "right") - 1, error.message) from None


def _convert_tensors(column: pa.Array) -> pa.Array:
    """Return a column of Arrow tensors or ``datasets`` arrays as nested lists, and any other unchanged."""
    if isinstance(column, pa.FixedShapeTensorArray):
        shape = (len(column), *column.type.shape)
        numbers, _ = flatten_lists(column.storage)
        array = numbers.to_numpy(zero_copy_only=False).reshape(shape)
        if column.type.permutation:
            array = array.transpose(0, *np.add(column.type.permutation, 1))
        column = pa.array(array.ravel())
        for size in reversed(array.shape[1:]):
            column = pa.LargeListArray.from_arrays(np.arange(0, len(column) + 1, size), column)
    return column.storage if isinstance(column, pa.ExtensionArray) else column
