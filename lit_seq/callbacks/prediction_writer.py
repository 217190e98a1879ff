"""Write the predictions of all ranks to one file, in input order."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from lit_seq.batch import Batch, is_packed
from lit_seq.callbacks.distributed import gather_on_rank_zero, get_data_parallel_rank
from lit_seq.callbacks.prediction_formats import write_predictions
from lit_seq.callbacks.prediction_inputs import PredictionInputs
from lit_seq.callbacks.prediction_joining import TokenOutputs, join_predictions, slice_token_outputs
from lit_seq.core.validation import check_choice

type _SegmentPredictions = list[tuple[int, int, int, Any]]
"""The example index, the start offset, the length and the prediction of each segment."""


class PredictionWriter(Callback):
    """Write the prediction for input record N on line N, for any batching mode and world size.

    ``predict_step`` returns one item for each entry of ``batch["index"]``: a tensor, an array or a list, or
    a mapping or tuple of those. Dummy batches and padding rows are skipped. An empty record gets an empty
    line, or ``null``. Global rank 0 gathers the predictions in memory and writes the file, so no shared file
    system is needed.

    Args:
        path: The output file. A name that ends in ``.jsonl`` gets a JSON value on each line. In any other
            file, line breaks in strings become spaces. A ``.csv``, ``.tsv`` or ``.tab`` file has one cell
            per row, and ``'`` precedes text that a spreadsheet would evaluate as a formula. On a terminal,
            unprintable characters are escaped.
        per_token: A field that has a length. Tensors of two or more dimensions must then be [R, W, ...],
            the field's rows and padded width, and each example gets the entries of its real tokens. A field
            without an ``attention_mask`` must be padded on the right.
        join: Combines the predictions for the segments of a long example, which it receives in order. The
            default concatenates lists, collects numbers in a list, and joins strings as the tokenizer joins
            the input, or with a space if they are labels or tags. It takes a ``per_token`` output that is in
            several windows from the first.

    Raises:
        ValueError: During prediction, if the data is not one corpus of a `SequenceDataModule`, or the output
            of ``predict_step`` does not match the batch.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        per_token: str | None = None,
        join: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        self.path, self.per_token, self.join = Path(path), per_token, join
        self._predictions: _SegmentPredictions = []

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        PredictionInputs(trainer)  # fail before the first batch
        self._predictions = []

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if batch["meta"]["examples"]:
            indices, starts = batch["index"].tolist(), batch["meta"]["start"].tolist()
            lengths = next(iter(batch["meta"]["lengths"].values()), batch["index"] * 0).tolist()
            segments = zip(indices, starts, lengths, self._split_by_segment(outputs, batch), strict=True)
            self._predictions += (segment for segment in segments if segment[0] >= 0)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The ranks of a tensor-parallel group have the same predictions, and the dict keeps one copy.
        by_rank = dict(gather_on_rank_zero(trainer, (get_data_parallel_rank(trainer)[0], self._predictions)))
        self._predictions = []
        self._write_rows(trainer, list(chain.from_iterable(by_rank.values())))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Lightning calls no prediction hook if there are no batches.
        if stage == "predict" and not any(trainer.num_predict_batches) and trainer.limit_predict_batches:
            self._write_rows(trainer, [])

    def _split_by_segment(self, outputs: Any, batch: Batch) -> Sequence[Any]:
        if isinstance(outputs, Mapping):
            rows = self._split_by_segment(tuple(outputs.values()), batch)
            return [dict(zip(outputs, row, strict=True)) for row in rows]
        if isinstance(outputs, tuple):
            return list(zip(*(self._split_by_segment(column, batch) for column in outputs), strict=True))
        if self.per_token and isinstance(outputs, Tensor) and outputs.ndim > 1:
            return _split_token_outputs(outputs, batch, self.per_token)
        items = outputs.tolist() if isinstance(outputs, Tensor | np.ndarray) else outputs
        if not isinstance(items, list) or len(items) != len(batch["index"]):
            actual = f"{len(items)} items" if isinstance(items, list) else f"a {type(items).__name__}"
            raise ValueError(
                f"`predict_step` must return one item for each of the {len(batch['index'])} entries of "
                f'batch["index"], got {actual}. For one item per token, set `per_token` on PredictionWriter.'
            )
        return items

    def _write_rows(self, trainer: Trainer, segments: _SegmentPredictions) -> None:
        if trainer.is_global_zero:
            inputs = PredictionInputs(trainer)
            row_indices, row_count = inputs.locate_examples()
            rows: list[Any] = [None] * row_count
            for example_index, group in groupby(sorted(segments, key=itemgetter(0, 1)), itemgetter(0)):
                rows[row_indices[example_index]] = self._join_segments(list(group), inputs)
            write_predictions(self.path, rows)
        trainer.strategy.barrier()  # the file must exist when `predict` returns on any rank

    def _join_segments(self, segments: _SegmentPredictions, inputs: PredictionInputs) -> Any:
        items = [item for *_, item in segments]
        if len(items) == 1:
            return items[0]
        if self.join:
            return self.join(items)
        spans = [segment[1:3] for segment in segments]
        items = list(map(slice_token_outputs, items, inputs.compute_unique_slices(spans)))
        text = inputs.get_segmented_text(segments[0][0], spans)
        return join_predictions(items, text.join_strings if text else " ".join)


def _split_token_outputs(outputs: Tensor, batch: Batch, field: str) -> list[Any]:
    """Split ``outputs`` [R, W, ...] into one list per segment, without the padding of ``field``."""
    meta, entry = batch["meta"], batch.get(field)
    check_choice("per_token", field, list(meta["lengths"]))
    lengths = meta["lengths"][field].cpu()
    if is_packed(meta, field):
        mask = meta["segment_ids"] >= 0
    elif isinstance(entry, Mapping) and "attention_mask" in entry:
        mask = entry["attention_mask"].bool()
    else:
        mask = torch.arange(max(outputs.shape[1], int(lengths.max()))) < lengths[:, None]
    if outputs.shape[:2] != mask.shape:
        raise ValueError(
            f"With `per_token={field!r}`, a tensor from `predict_step` must start with the field's shape "
            f"{tuple(mask.shape)}, got {tuple(outputs.shape)}. Return one value per example as a list."
        )
    segments = torch.split(outputs[mask.to(outputs.device)].cpu(), lengths.tolist())
    return [TokenOutputs(segment.tolist()) for segment in segments]
