"""Metrics that are exact for any batching mode and world size."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric
from torchmetrics.utilities import dim_zero_cat

_PREFIXES = ("B-", "I-", "E-", "S-", "L-", "U-", "M-")


class Perplexity(MeanMetric):
    """The exponential of a weighted mean of cross-entropies."""

    def compute(self) -> Tensor:
        return super().compute().exp()


def has_span_tags(tags: Sequence[str]) -> bool:
    """Return whether ``tags`` mark spans, in the IOB1, IOB2, BIOES, BILOU or BMES scheme."""
    return any(tag != "O" for tag in tags) and all(tag == "O" or f"{tag}-"[:2] in _PREFIXES for tag in tags)


class SpanF1(Metric):
    """The micro-averaged F1 of spans with the correct type and boundaries, as ``conlleval`` computes it.

    The tags are kept until `compute`, so that a span may cross the segments of a long example.

    Args:
        tags: The name of each class id. They must satisfy `has_span_tags`.
    """

    words: list[Tensor]

    def __init__(self, tags: Sequence[str]) -> None:
        super().__init__()
        self.add_state("words", [], dist_reduce_fx="cat")
        span_types = sorted({tag[2:] for tag in tags})
        self._type_ids = torch.tensor([-1 if tag == "O" else span_types.index(tag[2:]) for tag in tags])
        self._opens_span = torch.tensor([tag[0] in "BSU" for tag in tags])
        self._closes_span = torch.tensor([tag[0] in "ESLU" for tag in tags])

    def update(self, example_indices: Tensor, starts: Tensor, predicted: Tensor, expected: Tensor) -> None:
        """Add the class ids [N] of words in order, each with the example and the start of its segment."""
        self.words.append(torch.stack([example_indices, starts, predicted, expected], dim=1))

    def compute(self) -> Tensor:
        words = dim_zero_cat(self.words).cpu()
        order = (words[:, 0] << 32 | words[:, 1]).argsort(stable=True)
        example_indices, _, *class_ids = words[order].unbind(1)
        predicted, expected = (self._find_spans(example_indices, ids) for ids in class_ids)
        correct_count = ((predicted == expected).all(1) & (expected[:, 0] >= 0)).sum()
        span_count = (predicted[:, 0] >= 0).sum() + (expected[:, 0] >= 0).sum()
        return (2 * correct_count / span_count.clamp(min=1)).to(self.device)

    def _find_spans(self, example_indices: Tensor, class_ids: Tensor) -> Tensor:
        """Return [N, 2]: the type and length of the span that starts at each word, or a type of -1."""
        type_ids = self._type_ids[class_ids]
        is_start = self._opens_span[class_ids]
        is_start[:1] = True
        is_start[1:] |= (type_ids.diff() != 0) | (example_indices.diff() != 0)
        is_start[1:] |= self._closes_span[class_ids[:-1]]
        run_ids = is_start.cumsum(0) - 1
        return torch.stack([type_ids.masked_fill(~is_start, -1), run_ids.bincount()[run_ids]], dim=1)
