"""Stand-alone operations on sequences, tensors and text. They need torch and NumPy, and not Lightning."""

from typing import TYPE_CHECKING, Any

from lit_seq.core.lazy_imports import import_export

if TYPE_CHECKING:
    from lit_seq.ops.clustering import bucket_bounds, kmeans
    from lit_seq.ops.indexing import batch_ranges, expand_index, map_chunks, shard
    from lit_seq.ops.masks import lengths_from_padding, lengths_to_mask, mask_renormalize
    from lit_seq.ops.nesting import is_container
    from lit_seq.ops.packed_sequence import step_sizes, time_steps, transpose_packed
    from lit_seq.ops.padding import pad, pad_lists, pad_time_major, pad_with_mask
    from lit_seq.ops.score_alignment import align_batch_scores, align_scores
    from lit_seq.ops.selection import mask_tokens, randomize_tokens
    from lit_seq.ops.shuffling import derangement, window_batches
    from lit_seq.ops.stripes import diagonal_stripe, expanded_stripe, stripe
    from lit_seq.ops.text import (
        PUNCTUATION_TAGS,
        is_digits,
        is_full_width,
        is_latin,
        is_punctuation,
        to_half_width,
        to_nfkc,
    )

__all__ = [
    "PUNCTUATION_TAGS",
    "align_batch_scores",
    "align_scores",
    "batch_ranges",
    "bucket_bounds",
    "derangement",
    "diagonal_stripe",
    "expand_index",
    "expanded_stripe",
    "is_container",
    "is_digits",
    "is_full_width",
    "is_latin",
    "is_punctuation",
    "kmeans",
    "lengths_from_padding",
    "lengths_to_mask",
    "map_chunks",
    "mask_renormalize",
    "mask_tokens",
    "pad",
    "pad_lists",
    "pad_time_major",
    "pad_with_mask",
    "randomize_tokens",
    "shard",
    "step_sizes",
    "stripe",
    "time_steps",
    "to_half_width",
    "to_nfkc",
    "transpose_packed",
    "window_batches",
]

_MODULE_NAMES = (
    *("text", "clustering", "indexing", "masks", "nesting", "packed_sequence"),
    *("padding", "score_alignment", "selection", "shuffling", "stripes"),
)


def __getattr__(name: str) -> Any:
    # On first use, because the build imports modules of this package and needs no torch.
    return import_export(__name__, _MODULE_NAMES, name)


def __dir__() -> list[str]:
    return __all__
