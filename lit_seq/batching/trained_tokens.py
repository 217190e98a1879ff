"""The running total of the tokens that a run has trained on, which a sampler state records."""

from collections import deque
from collections.abc import Callable

_RETAINED_STEPS = 4  # a Trainer saves the state of a step after it has fetched the next one


class TrainedTokens:
    """The sum of ``meta["tokens"]`` over all ranks, at the last step boundaries of each iteration.

    The lengths determine it too, but only in time proportional to the corpora, and while they all exist.

    Attributes:
        totals: Maps an epoch and a rank's batch index to the total before the preceding step, and after it.
    """

    def __init__(self) -> None:
        self.totals: dict[tuple[int, int], tuple[int, int]] = {(0, 0): (0, 0)}

    def track_iteration(self, epoch: int, start: int, stop: int) -> Callable[[int, int], None]:
        """Return a function that records a step, given the batch index after it and its tokens.

        It records nothing if the total at the batch index ``start`` is unknown.
        """
        totals, boundaries = self.totals, deque[tuple[int, int]]()
        if (latest := totals.get((epoch, start))) is None:
            return lambda *_: None
        if start >= stop:
            totals[epoch + 1, 0] = latest
        total = latest[1]

        def record_step(batch_idx: int, token_count: int) -> None:
            nonlocal total
            totals[epoch, batch_idx] = entry = total, total + token_count
            total += token_count
            if batch_idx == stop:
                totals[epoch + 1, 0] = entry
            boundaries.append((epoch, batch_idx))
            if len(boundaries) > _RETAINED_STEPS:
                totals.pop(boundaries.popleft(), None)

        return record_step
