"""Read nulls in a column of numeric targets as missing targets, instead of rejecting them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lit_seq.core.types import IGNORE


class TargetColumn(str):
    """The name of a column that is requested as numeric targets, so that a null number becomes -100."""

    __slots__ = ()


def fill_missing_numbers(table: pa.Table, columns: Sequence[str]) -> pa.Table:
    """Replace the null numbers in each `TargetColumn` of ``columns``. pandas converts NaN to null."""
    for name in columns:
        if isinstance(name, TargetColumn):
            filled = _fill_nulls(table[name].combine_chunks())
            table = table.set_column(table.column_names.index(name), name, filled)
    return table


def _fill_nulls(array: pa.Array) -> pa.Array:
    if isinstance(array.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        offsets = np.append(0, np.cumsum(pc.list_value_length(array).fill_null(0)))
        return pa.LargeListArray.from_arrays(offsets, _fill_nulls(array.flatten()), mask=array.is_null())
    if not array.null_count:
        return array
    if pa.types.is_floating(array.type):
        return array.fill_null(IGNORE)
    is_integer = pa.types.is_integer(array.type) or array.type in (pa.bool_(), pa.null())
    return array.cast(pa.int64()).fill_null(IGNORE) if is_integer else array
