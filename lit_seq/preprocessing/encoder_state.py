"""Save the state of fitted encoders as an entry of the cache.

Vocabularies and tokenizers are strings of megabytes, which JSON is slow to escape and to parse. So they
follow the JSON as plain UTF-8, and the manifest lists the path and the size of each.
"""

import json
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, Final

import numpy as np

from lit_seq.store import open_arrays
from lit_seq.store.arrays import SHARDED_VERSION, write_arrays

_MIN_PLAIN_LENGTH: Final = 1 << 16

type _KeyPath = tuple[str | int, ...]


def save_state(directory: Path, state: Mapping[str, Any], info: Mapping[str, Any]) -> None:
    """Create the entry ``directory`` with a `FieldEncoders.state`, and with ``info`` in its manifest."""
    strings: dict[_KeyPath, bytes] = {}

    def extract_strings(value: Any, path: _KeyPath) -> Any:
        if isinstance(value, dict):
            return {key: extract_strings(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, str) and len(value) >= _MIN_PLAIN_LENGTH:
            strings[path] = value.encode()
            return None
        return value

    fields = [extract_strings(entry, ("fields", index)) for index, entry in enumerate(state["fields"])]
    content = json.dumps({**state, "fields": fields}, ensure_ascii=False).encode()
    with write_arrays(directory.parent) as writer:
        for data in (content, *strings.values()):
            writer.append("state", np.frombuffer(data, np.uint8))
        sizes = [[path, len(data)] for path, data in strings.items()]
        writer.commit(directory, {"info": info, "strings": sizes}, SHARDED_VERSION)


def load_state(directory: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the ``state`` and the ``info`` of `save_state`. The exceptions are those of `open_arrays`."""
    arrays, metadata = open_arrays(directory)
    data, sizes = arrays["state"].data, metadata.get("strings", ())
    position = len(data) - sum(size for _, size in sizes)
    state = json.loads(bytes(data[:position]))
    for (*path, key), size in sizes:
        reduce(getitem, path, state)[key] = str(data[position : position + size], "utf-8")
        position += size
    return state, metadata["info"]
