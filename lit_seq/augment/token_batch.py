"""One text field of a batch, with the operations that transforms apply to it."""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_seq.augment.segments import SegmentLayout
from lit_seq.core.types import IGNORE
from lit_seq.ops.random_bits import select_where, take_flat


class Tokens(NamedTuple):
    """The immutable tokens of S segments in R rows of width W. Each operation returns a new instance.

    A ``where`` argument is bool [R, W], and an ``ids`` argument is int64 [R, W] or one id. Operations that
    replace or delete tokens skip padding, special tokens and inactive segments.
    """

    ids: Tensor
    """int64 [R, W]: the model's input."""
    clean: Tensor
    """int64 [R, W]: the ids without noise, from which objectives take their labels."""
    segments: SegmentLayout
    non_special: Tensor
    """bool [R, W]: false on padding, on special tokens, and on tokens that an objective has masked."""
    scored: Tensor
    """bool [R, W]: the loss mask, true on the tokens that may have a label."""
    word_ids: Tensor | None
    """int64 [R, W], for subword fields: the index of each token's word, or -1."""
    metadata: dict[str, Tensor]
    """Per-segment values, [S], that transforms add to ``batch["meta"]``."""
    labels: Tensor | None = None
    """int64 [R, W]: per-token labels, which move with their tokens."""
    decoder_labels: Tensor | None = None
    """int64 [R, any width]: the target sequence of each row."""
    active: Tensor | None = None
    """bool [S]: the segments to which the current transform applies. None means all."""
    source_index: Tensor | None = None
    """int64 [R, W]: the index of each token in the flattened original batch. None if no token has moved."""

    @property
    def editable(self) -> Tensor:
        """The tokens that a noise transform may modify: bool [R, W]."""
        return self._restrict_to_active(self.non_special)

    @property
    def maskable(self) -> Tensor:
        """The tokens that an objective may mask: bool [R, W]."""
        return self.editable if self.scored is self.segments.mask else self.editable & self.scored

    @property
    def targets(self) -> Tensor | None:
        """`labels` or `decoder_labels`, whichever an objective has set."""
        return self.decoder_labels if self.labels is None else self.labels

    def _restrict_to_active(self, where: Tensor) -> Tensor:
        return where if self.active is None else where & self.segments.spread(self.active)

    def corrupt(self, where: Tensor, ids: Tensor | int) -> "Tokens":
        """Replace the model's input with ``ids`` at ``where``. Labels still use the original ids."""
        return self._replace(ids=select_where(where & self.editable, ids, self.ids))

    def rewrite(self, where: Tensor, ids: Tensor | int) -> "Tokens":
        """Replace both the input and `clean` with ``ids`` at ``where``. Earlier noise stays in the input."""
        where = where & self.editable
        input_ids = select_where(where & (self.ids == self.clean), ids, self.ids)
        return self._replace(ids=input_ids, clean=select_where(where, ids, self.clean))

    def mask_tokens(self, where: Tensor, ids: Tensor | int) -> "Tokens":
        """Replace the model's input with ``ids`` at ``where``, and exclude it from later transforms."""
        where = where & self.editable
        return self._replace(ids=select_where(where, ids, self.ids), non_special=self.non_special ^ where)

    def label(self, where: Tensor, labels: Tensor) -> "Tokens":
        """Assign ``labels``, int64 [R, W], to the tokens at ``where`` that are in the loss mask."""
        where, previous = self._restrict_to_active(where & self.scored), self.labels
        return self._replace(labels=select_where(where, labels, IGNORE if previous is None else previous))

    def set_decoder_labels(self, where: Tensor, labels: Tensor) -> "Tokens":
        """Assign ``labels`` at ``where`` as the target sequences. Both are [R, any width]."""
        where, previous = self._restrict_to_active(where), self.decoder_labels
        if previous is None:
            return self._replace(decoder_labels=torch.where(where, labels, IGNORE))
        # Another member of the same OneOf has labeled other segments.
        width = max(labels.shape[1], previous.shape[1])
        where, labels = _pad_right(where, width, 0), _pad_right(labels, width)
        return self._replace(decoder_labels=torch.where(where, labels, _pad_right(previous, width)))

    def set_metadata(self, name: str, values: Tensor) -> "Tokens":
        """Set ``batch["meta"][name][field]`` to ``values``, [S]. Inactive segments default to 0."""
        if self.active is not None:
            values = torch.where(self.active, values, self.metadata.get(name, torch.zeros_like(values)))
        return self._replace(metadata={**self.metadata, name: values})

    def gather_tokens(self, index: Tensor, segments: SegmentLayout) -> "Tokens":
        """Gather the tokens at the flat ``index``, int64 [R, W], into the layout ``segments``.

        Labels, tags and other per-token values move with their tokens. The caller must keep special tokens
        and inactive segments in position.
        """
        labels = None if self.labels is None else take_flat(self.labels, index)
        return self._replace(
            labels=None if labels is None else select_where(segments.mask, labels, IGNORE),
            ids=take_flat(self.ids, index),
            clean=take_flat(self.clean, index),
            segments=segments,
            non_special=take_flat(self.non_special, index) & segments.mask,
            scored=take_flat(self.scored, index) & segments.mask,
            word_ids=None if self.word_ids is None else take_flat(self.word_ids, index),
            source_index=index if self.source_index is None else take_flat(self.source_index, index),
        )

    def reorder(self, columns: Tensor, segments: SegmentLayout | None = None) -> "Tokens":
        """Gather the tokens at ``columns``, int64 [R, W], within each row, optionally into a new layout."""
        row_count, width = self.ids.shape
        offsets = torch.arange(row_count, device=columns.device)[:, None] * width
        return self.gather_tokens(columns + offsets, self.segments if segments is None else segments)

    def delete(self, where: Tensor) -> "Tokens":
        """Remove the tokens at ``where`` and compact each row. The width W is unchanged."""
        segments, columns = self.segments.repeat_tokens((self.segments.mask ^ (where & self.editable)).long())
        return self.reorder(columns, segments)


def _pad_right(values: Tensor, width: int, fill_value: int = IGNORE) -> Tensor:
    return torch.nn.functional.pad(values, (0, width - values.shape[1]), value=fill_value)
