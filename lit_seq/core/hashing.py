"""Hash settings into cache keys."""

import hashlib
import json


def hash_json(value: object) -> str:
    """Return the SHA-256 hex digest of a JSON value. The order of a mapping's keys does not affect it."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
