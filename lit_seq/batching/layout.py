"""The slots that an epoch fills. They depend on neither the seed nor the order of the samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from lit_seq.core.types import Ints
from lit_seq.ops.windows import compute_offsets


class PackedRows(Protocol):
    """The contents of rows that contain several segments."""

    def get_slots(self, key: int, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """Return the segment count of each of ``rows``, then each segment's pool and sample index.

        Args:
            key: The epoch's shuffle key.
            rows: Row indices in the epoch.
        """


@dataclass(frozen=True)
class BatchLayout:
    """Buckets of rows. A batch is a range of one bucket's rows, and only a bucket's last batch is partial.

    Attributes:
        pool_offsets: [pools + 1]: the offset of each shuffle pool among the sorted samples.
        row_counts: [buckets]: the rows of each bucket.
        rows_per_batch: [buckets]: the rows of a full batch.
        widths: [buckets]: the maximum length of a row.
        has_fixed_widths: Whether rows are padded to the bucket's width instead of the batch's longest row.
        padded_row_counts: [buckets]: the rows of every batch, padding rows included. None adds no rows.
        width_multiple: Widths are rounded up to a multiple of this.
        packed_rows: The contents of the rows. If None, row r of bucket b is sample r of pool b.
        batches_per_gather: Each batch of the layout is divided into this many device batches.
        added_batch_counts: [buckets]: batches beyond the fewest that the rows need. See `add_batches`.
    """

    pool_offsets: Ints
    row_counts: Ints
    rows_per_batch: Ints
    widths: Ints
    has_fixed_widths: bool = False
    padded_row_counts: Ints | None = None
    width_multiple: int = 1
    packed_rows: PackedRows | None = None
    batches_per_gather: int = 1
    added_batch_counts: Ints | None = None

    @property
    def batch_counts(self) -> Ints:
        """[buckets]: the batches of each bucket."""
        counts: Ints = -(-self.row_counts // self.rows_per_batch)
        return counts if self.added_batch_counts is None else counts + self.added_batch_counts

    def get_row_ranges(self, buckets: Ints, ordinals: Ints) -> tuple[Ints, Ints]:
        """Return the first row and the row count of device batch ``ordinals[i]`` of bucket ``buckets[i]``."""
        totals = self.row_counts[buckets]
        if self.batches_per_gather == 1 and self.added_batch_counts is None:
            first_rows = ordinals * self.rows_per_batch[buckets]
            return first_rows, np.minimum(self.rows_per_batch[buckets], totals - first_rows)
        # The rows are divided evenly, because a partial last batch might have fewer rows than devices.
        counts = self.batch_counts[buckets] * self.batches_per_gather
        first_rows = totals * ordinals // counts
        return first_rows, totals * (ordinals + 1) // counts - first_rows

    def add_batches(self, count: int) -> Self:
        """Return a layout with ``count`` more batches if it has the rows. Each bucket is divided evenly."""
        spare_rows = compute_offsets((self.row_counts // self.batches_per_gather - self.batch_counts).clip(0))
        if not 0 < count <= spare_rows[-1]:
            return self
        return replace(self, added_batch_counts=np.diff(spare_rows * count // spare_rows[-1]))

    def check_gather_rows(self) -> None:
        """Raise `ValueError` if a device batch would have no row."""
        if (row_count := (self.row_counts // self.batch_counts).min()) < self.batches_per_gather:
            raise ValueError(
                f"`Buckets.batches_per_gather` must be at most {row_count}, the rows of the smallest "
                f"gather, got {self.batches_per_gather}. A small corpus or bucket, or a frequent value in "
                "`unique_by`, limits them."
            )


def concat_layouts(layouts: Sequence[BatchLayout]) -> BatchLayout:
    """Return a layout with the pools and buckets of all ``layouts``, whose rows must not be packed."""
    names = ("row_counts", "rows_per_batch", "widths", "padded_row_counts")
    arrays = {name: [getattr(layout, name) for layout in layouts] for name in names}
    merged: dict[str, Any] = {
        name: np.concatenate(parts) for name, parts in arrays.items() if parts[0] is not None
    }
    return replace(layouts[0], pool_offsets=compute_offsets(merged["row_counts"]), **merged)


def round_up(widths: Ints, multiple: int) -> Ints:
    """Return the smallest positive multiple of ``multiple`` that is at least each of ``widths``."""
    rounded: Ints = -(-np.maximum(widths, 1) // multiple) * multiple
    return rounded
