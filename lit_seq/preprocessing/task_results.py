"""Cache the result of each task of a build, so that a later or a concurrent build does not repeat it."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final

from lit_seq.core.hashing import hash_json
from lit_seq.store import DamagedError, Storage
from lit_seq.store.shard import Shard

RESULTS_DIR: Final = "tasks"


@dataclass(frozen=True)
class TaskResult:
    """The ``shards`` that the task with the cache key ``key`` wrote, and their ``metadata`` as JSON."""

    key: str
    shards: Sequence[Shard]
    metadata: Any

    @property
    def file_names(self) -> list[str]:
        """The names of its files in the `Storage`."""
        return [_get_file_name(self.key), *(shard.name for shard in self.shards)]

    def save(self, storage: Storage) -> None:
        """Record the result. Its shards must be complete."""
        body = json.dumps({"shards": [vars(shard) for shard in self.shards], "metadata": self.metadata})
        storage.write(_get_file_name(self.key), [f"{hash_json(body)}\n{body}".encode()], sync=False)


def load_result(storage: Storage, key: str) -> TaskResult | None:
    """Return the result of the task ``key``, or None unless it and all its shards are intact."""
    with suppress(FileNotFoundError, DamagedError):
        checksum, _, body = storage.read(_get_file_name(key)).decode(errors="replace").partition("\n")
        if checksum == hash_json(body):
            value = json.loads(body)
            shards = [Shard.from_json(each).check(storage) for each in value["shards"]]
            return TaskResult(key, shards, value["metadata"])
    return None


def load_or_run(
    storage: Storage, key: str, run: Callable[[], TaskResult], *, wait: bool
) -> TaskResult | None:
    """Lock the task ``key``, and return its cached result, or else call ``run`` and save its result.

    Without ``wait``, return None if another process is running the task.
    """
    result = None
    with storage.lock(key, wait=wait) as has_lock:
        if has_lock and not (result := load_result(storage, key)):
            (result := run()).save(storage)
    return result


def _get_file_name(key: str) -> str:
    return f"{RESULTS_DIR}/{key[:2]}/{key}"
