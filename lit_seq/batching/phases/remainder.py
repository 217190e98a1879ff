"""What earlier phases left of a corpus, as a sequence of draws with random access."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, cast

import numpy as np
from numpy.typing import NDArray

from lit_seq.batching.phases.draw_counts import Counts, DrawCounts, iterate_chunks
from lit_seq.batching.segment_arrays import OverflowCounts
from lit_seq.batching.segments import CorpusIndex, SegmentSpans, merge_spans
from lit_seq.core.types import Arrays, Ints
from lit_seq.ops.hashing import fold_in, top_bits
from lit_seq.ops.permutation import PermutedRanges, count_images, permute
from lit_seq.ops.windows import compute_offsets, locate_in_groups

_BLOCK_SIZE = 2**16  # an offset in a block fits uint16
_CELL_BITS = 9  # members per entry of the table that finds their block


@dataclass(frozen=True, eq=False)
class Remainder:
    """The passes that a corpus has yet to make: the incomplete ones, then complete ones without end.

    The *members* are the segments of each incomplete pass, then all segments, then the fragments. A *group*
    is a range of members with one pass and one size. The groups alone determine the batches' shapes, so they
    suffice to replay the order of a mixture from which the corpus was removed.

    Attributes:
        groups: [groups, 4]: the pass, size, member count and token count. The last pass is complete.
        pass_count: `DrawCounts.pass_count`.
        epoch_start: `DrawCounts.epoch_start`.
        index: The corpus's segments, or None if it was removed.
        arrays: ``is_pending``, a bitmap of the segments of each incomplete pass, and the ``fragments`` and
            ``dropped`` of `DrawCounts`.
    """

    groups: Ints
    pass_count: int = 0
    epoch_start: float = 0.0
    index: CorpusIndex | None = None
    arrays: Arrays = field(default_factory=dict)

    @classmethod
    def from_arrays(cls, index: CorpusIndex, arrays: Arrays) -> Self:
        """Create the remainder from the result of `compute_arrays`."""
        return cls(
            arrays["groups"], int(arrays["pass_count"][0]), float(arrays["epoch_start"][0]), index, arrays
        )

    @staticmethod
    def compute_arrays(index: CorpusIndex, draws: DrawCounts | None) -> dict[str, NDArray[np.generic]]:
        """Return the stored form of the remainder after ``draws`` from ``index``, or before any for None."""
        draws = draws or DrawCounts(index, np.zeros(0, np.uint8))
        bitmaps, member_counts, offsets = [np.zeros(0, np.uint8)], [], compute_offsets(index.counts).tolist()
        for pass_index in range(max(draws.counts.max(initial=0), draws.fragments[:, 0].max(initial=-1) + 1)):
            is_pending = draws.counts <= pass_index
            bitmaps.append(np.packbits(is_pending))
            member_counts.append([np.count_nonzero(each) for each in np.split(is_pending, offsets[1:-1])])
        counts = np.array([*member_counts, index.counts])
        passes, sizes = np.broadcast_arrays(np.arange(len(counts))[:, None], index.sizes)
        fragments = draws.fragments
        fragment_sizes = fragment_lengths = np.full(len(fragments), index.sizes[0])
        if len(fragments) and (index.is_sorted or index.is_concatenated):  # otherwise a size is only a limit
            fragment_lengths = fragments[:, 2] - fragments[:, 1] + index.field.special_token_count
            fragment_sizes = fragment_lengths if index.is_sorted else fragment_sizes
        radix = int(fragment_sizes.max(initial=0)) + 1
        keys: Ints = fragments[:, 0] * radix + fragment_sizes
        order = keys.astype(np.min_scalar_type(keys.max(initial=0))).argsort(kind="stable")  # a radix sort
        keys = keys.take(order)
        bounds: Ints = np.flatnonzero(np.diff(keys, prepend=-1, append=-1))
        distinct_keys, fragment_counts = keys.take(bounds[:-1]), np.diff(bounds)
        fragment_tokens = np.add.reduceat(fragment_lengths.take(order), bounds[:-1])
        del keys, fragment_sizes, fragment_lengths
        segment_groups = np.stack([passes, sizes, counts, sizes * counts], axis=2)[counts > 0]
        fragment_groups = np.column_stack(
            [*np.divmod(distinct_keys, radix), fragment_counts, fragment_tokens]
        )
        return {
            "groups": np.concatenate([segment_groups, fragment_groups]),
            "pass_count": np.array([draws.pass_count]),
            "epoch_start": np.array([draws.epoch_start], np.float64),
            "is_pending": np.concatenate(bitmaps),
            "fragments": fragments.take(order, axis=0),
            "dropped": draws.dropped,
        }

    @cached_property
    def pass_sizes(self) -> Ints:
        """[passes]: the members of each incomplete pass, then of the complete one."""
        return self._sum_by_pass(2)

    @property
    def pass_token_counts(self) -> Ints:
        """[passes]: the tokens of each pass, at least 1."""
        return self._sum_by_pass(3).clip(min=1)

    @cached_property
    def member_offsets(self) -> Ints:
        """[groups + 1]: the first member of each group."""
        return compute_offsets(self.groups[:, 2])

    def count_members(self, draw_count: int, key: int) -> Ints:
        """Return [groups]: how many of the first ``draw_count`` draws each group has.

        The counts never decrease with ``draw_count``. Their sum is exact at the end of a pass.
        """
        passes, _, member_counts, _ = self.groups.T
        pass_draws: Ints = np.maximum(draw_count - compute_offsets(self.pass_sizes[:-1]), 0)
        progress = pass_draws / np.maximum(self.pass_sizes, 1)  # the fragments may leave a pass empty
        incomplete = progress[:-1]
        incomplete.clip(max=1, out=incomplete)
        # Without a random offset, the groups of one member would all come at the end of their pass.
        rounding = top_bits(fold_in(np.array([key]), np.arange(len(passes))), 8) / 2**8
        counts: Ints = (progress[passes] * member_counts + rounding).astype(np.int64)
        return counts

    def count_member_draws(self, draw_count: int, key: int) -> Counts:
        """Return [members]: how often the first ``draw_count`` draws contain each member."""
        keys = _compute_group_keys(key, np.arange(len(self.groups)))
        return count_images(keys, self.groups[:, 2], self.count_members(draw_count, key))

    def get_spans(self, members: Ints, keys: Ints) -> SegmentSpans:
        """Return the segments or fragments at the indices ``members``."""
        index, fragments = cast(CorpusIndex, self.index), self.arrays["fragments"]
        first_fragment = self.member_offsets[-1] - len(fragments)
        if not (is_fragment := members >= first_fragment).any():
            return index.get_spans(self._select_segments(members), keys)
        groups = [np.flatnonzero(~is_fragment), np.flatnonzero(is_fragment)]
        spans = [
            index.get_spans(self._select_segments(members[groups[0]]), keys[groups[0]]),
            index.get_range_spans(*fragments[members[groups[1]] - first_fragment, 1:].T),
        ]
        return merge_spans(spans, groups)

    def add_draws(self, member_draws: Counts, epoch_start: float) -> DrawCounts:
        """Return the draws of the corpus, given those of each member since this remainder."""
        index, fragments = cast(CorpusIndex, self.index), self.arrays["fragments"]
        segment_count, start = int(self.pass_sizes[-1]), 0
        maximum = 2 * len(self.pass_sizes) + int(member_draws.max())
        counts = np.zeros(segment_count, np.min_scalar_type(maximum))
        for bitmap in self._bitmaps:
            for chunk in iterate_chunks(segment_count):
                is_pending = _unpack_bits(bitmap, chunk)
                counts[chunk] += ~is_pending
                pending = np.flatnonzero(is_pending)
                counts[chunk][pending] += member_draws[start : start + len(pending)]
                start += len(pending)
        counts += member_draws[start : start + segment_count]
        fragments = fragments[member_draws[start + segment_count :] == 0]
        return DrawCounts(
            index, counts, self.pass_count, epoch_start, fragments, self.arrays["dropped"]
        ).normalize()

    def release_memory(self) -> None:
        """Free the lookup table of `get_spans`, which has two bytes for each pending segment."""
        vars(self).pop("_segment_table", None)

    def _sum_by_pass(self, column: int) -> Ints:
        passes: Ints = self.groups[:, 0]
        values: Ints = self.groups[:, column]
        return np.bincount(passes, values).astype(np.int64)

    @property
    def _bitmaps(self) -> NDArray[np.uint8]:
        return self.arrays["is_pending"].reshape(len(self.pass_sizes) - 1, -(-self.pass_sizes[-1] // 8))

    @cached_property
    def _segment_table(self) -> tuple[Ints, NDArray[np.uint16], Ints]:
        """Each block's first member, each member's offset in its block, and each cell's first block."""
        block_starts = range(0, self.pass_sizes[-1], _BLOCK_SIZE)
        offsets = np.empty(np.bitwise_count(self._bitmaps).sum(), np.uint16)
        first_members = [0]
        for bitmap in self._bitmaps:
            for start in block_starts:
                pending = np.flatnonzero(_unpack_bits(bitmap, slice(start, start + _BLOCK_SIZE)))
                offsets[first_members[-1] :][: len(pending)] = pending
                first_members.append(first_members[-1] + len(pending))
        block_offsets: Ints = np.array(first_members)
        cell_starts = np.arange(0, len(offsets), 1 << _CELL_BITS)
        return block_offsets, offsets, locate_in_groups(block_offsets, cell_starts)[0]

    def _select_segments(self, members: Ints) -> Ints:
        first_members, offsets, cell_blocks = self._segment_table
        segments: Ints = members - len(offsets)  # correct for the complete pass
        pending = np.flatnonzero(segments < 0)
        members = members.take(pending)
        # A binary search for every member would be a large part of the loading time.
        blocks: Ints = cell_blocks.take(members >> _CELL_BITS)
        later = np.flatnonzero(members >= first_members[1:].take(blocks))
        blocks[later] = locate_in_groups(first_members, members[later])[0]
        block_count = -(-int(self.pass_sizes[-1]) // _BLOCK_SIZE)
        block_starts: Ints = np.arange(len(first_members)) % block_count * _BLOCK_SIZE
        segments[pending] = block_starts.take(blocks) + offsets.take(members)
        return segments


class RemainderIndex:
    """The `SegmentIndex` of the draws ``start`` to ``stop`` of ``remainder``, shuffled by ``key``.

    It has one segment for each draw, so a segment of the corpus occurs once for each pass in the range.
    """

    overflows = OverflowCounts()

    def __init__(self, remainder: Remainder, start: int, stop: int, key: int, is_banded: bool) -> None:
        self.is_banded, self._remainder = is_banded, remainder
        # The sizes are all that is known of a removed corpus.
        self.has_exact_sizes = remainder.index is None or remainder.index.has_exact_sizes
        starts, stops = (remainder.count_members(bound, key) for bound in (start, stop))
        _, sizes, member_counts, _ = remainder.groups.T
        draw_counts: Ints = stops - starts
        order: Ints = np.argsort(-sizes, kind="stable")
        groups: Ints = order.compress(draw_counts.take(order) > 0)
        counts: Ints = draw_counts.take(groups)
        self._ranges = PermutedRanges(
            input_offsets=compute_offsets(counts)[:-1],
            counts=counts,
            starts=starts[groups],
            keys=_compute_group_keys(key, groups),
            sizes=member_counts[groups],
            output_offsets=remainder.member_offsets[groups],
        )
        # A group that is drawn exactly once needs no shuffle, and keeps the order of its band.
        self._is_shuffled = (starts[groups] > 0) | (counts != member_counts[groups])
        negated_sizes, first_groups = np.unique(-sizes[groups], return_index=True)
        self.sizes: Ints = -negated_sizes
        self.counts: Ints = np.diff(compute_offsets(counts)[np.append(first_groups, len(groups))])

    def get_spans(self, indices: Ints, keys: Ints) -> SegmentSpans:
        """Return the segments at ``indices``. ``keys`` seeds their random crops."""
        ranges = self._ranges
        groups, ordinals = locate_in_groups(ranges.input_offsets, indices)
        if len(shuffled := np.flatnonzero(self._is_shuffled[groups])):
            selected: Ints = groups.take(shuffled)
            sizes: Ints = ranges.sizes.take(selected)
            draws: Ints = ranges.starts.take(selected) + ordinals.take(shuffled)
            passes, positions = np.divmod(draws, sizes)
            ordinals[shuffled] = permute(fold_in(ranges.keys[selected], passes), sizes, positions)
        return self._remainder.get_spans(ranges.output_offsets[groups] + ordinals, keys)

    def add_member_draws(self, draws: Counts, member_draws: Counts) -> None:
        """Add ``draws`` [segments of this index] to ``member_draws`` [members of the remainder]."""
        self._ranges.select(self._is_shuffled).add_values(draws, member_draws)
        ordered = self._ranges.select(~self._is_shuffled)
        for source, target, count in zip(
            ordered.input_offsets.tolist(),
            ordered.output_offsets.tolist(),
            ordered.counts.tolist(),
            strict=True,
        ):
            member_draws[target : target + count] += draws[source : source + count]


def _compute_group_keys(key: int, groups: Ints) -> Ints:
    return fold_in(fold_in(np.array([key]), -1), groups)


def _unpack_bits(bitmap: NDArray[np.uint8], bits: slice) -> NDArray[np.bool_]:
    """Return the flags ``bits`` of ``bitmap``. The slice must start at a multiple of 8."""
    return np.unpackbits(bitmap[bits.start // 8 :], count=bits.stop - bits.start).view(np.bool_)
