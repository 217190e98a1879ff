"""Predictions that keep their ids, so that those for the segments of a long example can be joined."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from lit_seq.fields import FieldEncoder


class DecodedPrediction(str):
    """A decoded prediction with its ids, because the segments of a long text join correctly only as ids.

    Attributes:
        ids: The predicted token or class ids.
        word_ids: The word that each id tags, if words are split into subwords. A word may span two segments.
    """

    ids: Sequence[int]
    word_ids: Sequence[int]

    @classmethod
    def from_ids(
        cls, encoder: FieldEncoder[Any] | None, ids: Sequence[int], word_ids: Sequence[int] = ()
    ) -> Self:
        """Decode ``ids`` with ``encoder``. Tags, and ids without an encoder, are separated by spaces."""
        decoded = ids if encoder is None else encoder.decode(ids)
        prediction = cls(decoded if isinstance(decoded, str) else " ".join(map(str, decoded)))
        prediction.ids, prediction.word_ids = ids, word_ids
        return prediction


def concatenate_ids(segments: Sequence[DecodedPrediction]) -> list[int]:
    """Return the ids of consecutive ``segments``. A word that spans two keeps its first id."""
    ids = list(segments[0].ids)
    for previous, segment in pairwise(segments):
        continues_word = segment.word_ids and previous.word_ids[-1:] == segment.word_ids[:1]
        ids += segment.ids[1:] if continues_word else segment.ids
    return ids


def find_word_starts(word_ids: Tensor) -> Tensor:
    """Return whether each position of ``word_ids`` [R, W] is the first subword of a word."""
    return (word_ids >= 0) & (word_ids != F.pad(word_ids, (1, -1), value=-1))


def select_rows(values: Tensor, mask: Tensor) -> list[list[int]]:
    """Return each row of ``values`` [R, W] as a list of its entries at which ``mask`` is true."""
    return [row.tolist() for row in torch.split(values[mask].cpu(), mask.sum(1).tolist())]
