"""A cache in object storage: its files and entries, range reads of its shards, and their local copies."""

from lit_seq.store.remote.storage import RemoteStorage

__all__ = ["RemoteStorage"]
