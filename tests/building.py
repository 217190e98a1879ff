"""Build small stores, and read them back as lists."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from lit_seq.build import Builder, get_cache_dir
from lit_seq.sources import Records, as_source


def create_source(data):
    return as_source(data, get_cache_dir()) if isinstance(data, str | Path) else Records(data)


def fit_fields(fields, data):
    """Return the encoders and the store of one corpus, which is a path or records."""
    encoders, (store,) = Builder(fields).fit([create_source(data)])
    return encoders, store


def encode_split(encoders, data, **options):
    return Builder(encoders.fields).encode(create_source(data), encoders, **options)


def read_rows(store, name="text", layer=None):
    """Return the values of the field ``name``, or its ``layer``, as one list for each example."""
    column = store.columns[name]
    items = (column.layers[layer] if layer else column.values).tolist()
    for offsets in (column.inner, column.offsets):
        if offsets is not None:
            items = [items[start:stop] for start, stop in pairwise(offsets.tolist())]
    return items


def read_tokens(encoders, store, name="text"):
    """Return `read_rows` as strings."""
    return [list(map(str, row)) for row in encoders[name].vocab.decode(read_rows(store, name))]


def describe_store(store):
    """Return all that ``store`` contains."""
    files, lines = store.origins(np.arange(len(store)))
    columns = {
        name: [read_rows(store, name, layer) for layer in (None, *column.layers)]
        for name, column in store.columns.items()
    }
    return columns, files.tolist(), lines.tolist(), store.blanks.tolist(), store.info, store.key
