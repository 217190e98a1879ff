"""Load the scores of a Unigram model from JSON exactly.

The JSON parser of ``tokenizers`` and tokie rounds a decimal fraction twice, which changes the last bit of a
quarter of T5's scores. That bit decides between two orders of the same pieces, as in ``-------``.
"""

import json
from functools import lru_cache
from typing import Any, Final

import numpy as np

_SCALE: Final = 2.0**55
_UNKNOWN_PENALTY: Final = 10.0
_UNUSED_PIECE: Final = "\U0010ffff"  # a Unicode noncharacter


def restore_scores(backend: Any, content: str) -> None:
    """Give ``backend``, a ``tokenizers.Tokenizer`` loaded from ``content``, its exact scores, if any."""
    if type(backend.model).__name__ == "Unigram":
        model = json.loads(content)["model"]
        pieces = list(map(tuple, model["vocab"]))
        backend.model = type(backend.model)(pieces, model["unk_id"], model["byte_fallback"])


@lru_cache(1)  # each instance of an engine needs it
def scale_scores(content: str) -> str:
    """Return a tokenizer with the same ids as ``content`` and integer scores, which any parser reads exactly.

    Multiplying by a power of two changes the rounding of no sum.

    Raises:
        ValueError: A scaled score is not a 64-bit integer.
    """
    if '"type":"Unigram"' not in content:
        return content
    config = json.loads(content)
    pieces, scores = zip(*config["model"]["vocab"], strict=True)
    # An unknown character scores a constant less than the lowest piece, so a new piece scales that penalty.
    scaled = np.array([*scores, min(scores) - _UNKNOWN_PENALTY]) * _SCALE
    if not ((scaled % 1 == 0) & (np.abs(scaled) < 2.0**63)).all():
        raise ValueError(f"The scores from {min(scores)} to {max(scores)} do not scale to 64-bit integers.")
    config["model"]["vocab"] = list(
        zip((*pieces, _UNUSED_PIECE), scaled.astype(np.int64).tolist(), strict=True)
    )
    return json.dumps(config)
