"""Find the rows of one table in another by exact equality, in bounded memory."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_seq.core.types import Ints

type BinaryColumns = Sequence[pa.Array | pa.ChunkedArray]
"""The ``large_binary`` columns of a table, which may be memory-mapped."""

_HASH_TABLE_BYTES = 2**27
_ROW_OVERHEAD_BYTES = 64  # in the hash table
_ROWS_PER_PROBE = 2**23


def match_rows(queries: BinaryColumns, references: BinaryColumns) -> tuple[Ints, NDArray[np.bool_]]:
    """Join the Q rows of ``queries`` with the R rows of ``references`` on all columns.

    >>> create_table = lambda *values: [pa.array(values, pa.large_binary())]
    >>> match_rows(create_table(b"b", b"c", b"b"), create_table(b"a", b"b", b"b"))
    (array([ 1, -1,  1]), array([False,  True,  True]))

    Returns:
        [Q]: the first reference that equals each query, or -1. [R]: whether a reference equals any query.
    """
    reference_count = len(references[0])
    first_match, is_matched = np.full(len(queries[0]), -1), np.zeros(reference_count, bool)
    row_ends = np.cumsum(sum(np.asarray(pc.binary_length(each)) for each in queries) + _ROW_OVERHEAD_BYTES)
    partition_starts = np.flatnonzero(np.diff(row_ends // _HASH_TABLE_BYTES, prepend=-1)).tolist()
    for start, stop in pairwise([*partition_starts, len(row_ends)]):
        partition = [column[start:stop] for column in queries]
        earliest = np.full(stop - start, reference_count)
        for offset in range(0, reference_count, _ROWS_PER_PROBE):
            indices = _find_rows([each[offset : offset + _ROWS_PER_PROBE] for each in references], partition)
            hits = np.flatnonzero(indices >= 0)
            is_matched[offset + hits] = True
            np.minimum.at(earliest, indices[hits], offset + hits)
        earliest[earliest == reference_count] = -1
        first_match[start:stop] = earliest[_find_rows(partition, partition)]
    return first_match, is_matched


def _find_rows(rows: BinaryColumns, table: BinaryColumns) -> Ints:
    """Return the index of the first row of ``table`` that equals each of ``rows``, or -1."""
    indices = _find_values(rows[0], table[0])
    if len(rows) == 1:
        return indices
    # Replace each value with the index of its first occurrence, so that two columns combine into one key.
    other_columns, radix = table[1:], len(table[0]) + 1
    keys = _find_values(table[0], table[0]) * radix + _find_rows(other_columns, other_columns)
    return _find_values(indices * radix + _find_rows(rows[1:], other_columns), pa.array(keys))


def _find_values(values: object, value_set: object) -> Ints:
    return np.asarray(pc.index_in(values, value_set).fill_null(-1), np.int64)
