from unittest import mock

import pyarrow as pa
from hypothesis import example, given
from hypothesis import strategies as st

from lit_seq.preprocessing import distinct_strings

# Strings with the same first and last 8 bytes have the same hash.
STRINGS = st.text("aé\0", max_size=6) | st.text("ab", max_size=2).map("12345678{}12345678".format)


@given(st.lists(STRINGS, min_size=1, max_size=60), st.integers(0, 3))
@example(["", ""], 0)
def test_strings_are_numbered_by_first_occurrence(strings, offset):
    array = pa.array(["sliced off"] * offset + strings, pa.large_string())[offset:]
    with mock.patch.object(distinct_strings, "_MIN_STRING_COUNT", 1):
        distinct, indices = distinct_strings.encode_distinct(array)
    expected = list(dict.fromkeys(strings))
    assert (distinct.to_pylist(), indices.tolist()) == (expected, list(map(expected.index, strings)))
