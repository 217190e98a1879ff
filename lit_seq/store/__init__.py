"""The on-disk formats: memory-mapped arrays with a manifest, shards, record files and single objects."""

from typing import TYPE_CHECKING, Any

from lit_seq.core.lazy_imports import import_export
from lit_seq.store.arrays import DamagedError, open_arrays, save_arrays, write_arrays
from lit_seq.store.column import Column
from lit_seq.store.sharded_array import ShardedArray
from lit_seq.store.storage import Storage
from lit_seq.store.store import Store
from lit_seq.store.writer import StoreWriter

if TYPE_CHECKING:
    from lit_seq.store.object_io import load_object, save_object
    from lit_seq.store.record_file import RecordFile, RecordList, merge_records, write_records

__all__ = [
    "Column",
    "DamagedError",
    "RecordFile",
    "RecordList",
    "ShardedArray",
    "Storage",
    "Store",
    "StoreWriter",
    "load_object",
    "merge_records",
    "open_arrays",
    "save_arrays",
    "save_object",
    "write_arrays",
    "write_records",
]


def __getattr__(name: str) -> Any:
    # On first use, because these two import torch.
    return import_export(__name__, ("object_io", "record_file"), name)
