"""`replay`: reproduce the batches and masks of one optimizer step, on every rank."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from lit_seq.batch import Batch
from lit_seq.batching.phases import PhasedBatchSampler
from lit_seq.checkpoint import Checkpoint, DataState, FitInterval, find_differences, format_differences
from lit_seq.core.validation import check_integer
from lit_seq.datamodule import SequenceDataModule
from lit_seq.inspection import elements
from lit_seq.inspection.decoded_rows import BatchDecoder, DecodedSegment
from lit_seq.inspection.elements import Element, Heading, Paragraph, format_count, format_parallelism
from lit_seq.inspection.epoch_statistics import compute_batch_shapes
from lit_seq.inspection.fit_intervals import create_initial_interval, find_interval, seek_to_step
from lit_seq.inspection.report import Report
from lit_seq.inspection.row_rendering import build_excerpt, build_legend
from lit_seq.restoration import restore_file_order


@dataclass(frozen=True)
class ReplayedBatch:
    """One batch of one rank.

    Attributes:
        rank: The data-parallel rank.
        batch_idx: The index that ``training_step`` received.
        shapes: The number of rows and the width of each field with a length.
        tokens: The number of real tokens.
        targets: The number of targets.
        loss_weight: The batch's ``loss_weight``.
        fillers: The number of padding segments, which contain no example and have no loss.
        rows: The other segments.
        tensors: A function that returns the batch as ``training_step`` received it, on the CPU.
    """

    rank: int
    batch_idx: int
    shapes: dict[str, tuple[int, int]]
    tokens: int
    targets: int
    loss_weight: float
    fillers: int
    rows: list[DecodedSegment]
    tensors: Callable[[], Batch] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Replay(Report):
    """The result of `replay`.

    Attributes:
        step: The zero-based optimizer step.
        epoch: The zero-based epoch of the sampler.
        ranks: The world size at that step.
        accumulation: The ``accumulate_grad_batches`` at that step.
        assumption: The condition under which the run had these batches. None if the checkpoint proves it.
        batches: The batches, ordered by rank and then by ``batch_idx``.
    """

    step: int
    epoch: int
    ranks: int
    accumulation: int
    assumption: str | None
    batches: list[ReplayedBatch]

    def build_elements(self) -> Iterator[Element]:
        yield Heading(f"Step {self.step:,}", 1)
        parallelism = format_parallelism(self.ranks, self.accumulation)
        yield elements.KeyValueList([("epoch", f"{self.epoch:,}"), ("parallelism", parallelism)])
        if self.assumption:
            yield Paragraph([(self.assumption, "warning")])
        header = "rank", "batch", "shape", "examples", "tokens", "targets", "loss weight"
        yield elements.Table(header, list(map(_format_table_row, self.batches)))
        segments = [segment for batch in self.batches for segment in batch.rows]
        is_mixture = any(segment.corpus != "train" for segment in segments)
        yield from build_legend(segments)
        for batch in self.batches:
            yield Heading(f"rank {batch.rank}, batch {batch.batch_idx:,}", 2)
            for segment in batch.rows:
                yield build_excerpt(segment, prefix=f"row {segment.row}: ", show_corpus=is_mixture)
            if batch.fillers:
                yield Paragraph([(f"{format_count(batch.fillers, 'padding row')} without loss", "secondary")])


def _format_table_row(batch: ReplayedBatch) -> tuple[str, ...]:
    counts = (f"{count:,}" for count in (len(batch.rows), batch.tokens, batch.targets))
    shapes = " ".join(f"{row_count}×{width}" for row_count, width in batch.shapes.values())
    return str(batch.rank), f"{batch.batch_idx:,}", shapes, *counts, f"{batch.loss_weight:.3f}"


def replay(
    data: SequenceDataModule,
    step: int | None = None,
    *,
    checkpoint: Checkpoint | None = None,
    ranks: int | None = None,
    accumulation: int | None = None,
    limit_train_batches: int | float | None = None,
) -> Replay:
    """Reproduce the batches of one optimizer step. The cost does not depend on the step; no model is needed.

    Args:
        data: A DataModule with the run's files and settings.
        step: The value of ``trainer.global_step`` during the step, from 0, as loggers show it. The default
            is the step at which ``checkpoint`` resumes.
        checkpoint: A checkpoint of the run, preferably the latest. It records the parallel configuration of
            every earlier step. Its vocabularies are loaded into ``data``.
        ranks: Without a checkpoint, the run's world size. The default is 1.
        accumulation: Without a checkpoint, the run's ``accumulate_grad_batches``. The default is 1.
        limit_train_batches: Without a checkpoint, the run's ``limit_train_batches``, if it had one.

    Returns:
        A report with the batches of every rank, which can be printed or saved.

    Raises:
        ValueError: The arguments are out of range or conflict, ``data`` differs from ``checkpoint``, or
            ``checkpoint`` does not determine the batches of ``step``.
    """
    for name, value, minimum in (("step", step, 0), ("ranks", ranks, 1), ("accumulation", accumulation, 1)):
        check_integer(name, value, minimum, optional=True)
    if checkpoint is None:
        if step is None:
            raise ValueError("`step` must be set when there is no checkpoint, got None. Steps count from 0.")
        limit = 1.0 if limit_train_batches is None else limit_train_batches
        interval = create_initial_interval(data, ranks or 1, accumulation or 1, limit)
        assumption = "With no checkpoint, this assumes that the settings and parallelism never changed."
        return _load_step(data, step, interval, assumption)
    if (ranks, accumulation, limit_train_batches) != (None, None, None):
        raise ValueError(
            "`ranks`, `accumulation` and `limit_train_batches` must be None when `checkpoint` is set, got "
            f"{ranks=}, {accumulation=}, {limit_train_batches=}. They are read from the checkpoint."
        )
    state = DataState.from_checkpoint(checkpoint)
    if state.progress is None:
        raise ValueError(
            "`checkpoint` must record the run's progress, got one with only weights, or saved without exact "
            "resume. Use a full checkpoint, or pass `step`, `ranks` and `accumulation` without one."
        )
    settings = restore_file_order(data.pipeline, state).describe_inputs(data.seed)
    if differences := format_differences(find_differences(state.settings, settings)):
        raise ValueError(f"`data` must have the checkpoint's files and settings, got:{differences}")
    data.load_state_dict(state.to_dict())
    next_step = state.progress["step"]
    step = next_step if step is None else step
    assumption = f"The checkpoint precedes step {next_step:,}. This assumes an unchanged parallelism."
    interval = find_interval(data, state.progress, step)
    return _load_step(data, step, interval, assumption if step >= next_step else None)


def _load_step(data: SequenceDataModule, step: int, interval: FitInterval, assumption: str | None) -> Replay:
    world_size, batches = interval["world_size"], []
    for rank in range(world_size):
        loader, epoch, start = seek_to_step(data, interval, step, rank)
        sampler = cast(PhasedBatchSampler, loader.rank_sampler)
        accumulation = sampler.config.for_epoch(epoch).accumulate_grad_batches
        batch_count = (
            sampler.get_batch_count(epoch) if sampler.has_schedule else interval["batches_per_epoch"]
        )
        stop = min(start + accumulation, batch_count)
        # The shapes come from the sampler, because a field's entry in the batch can have any structure.
        steps = next(sampler.iterate_steps(epoch, start, stop, all_ranks=False))
        phase_loader = loader.for_batching(steps.phase.batching) if steps.phase else loader
        row_counts, widths = compute_batch_shapes(phase_loader, steps.segments)
        for index, batch in zip(range(stop - start), loader.batches(epoch, start, batch_count), strict=False):
            pipeline = data.pipeline.for_batch(batch)
            decoder = BatchDecoder(pipeline, phase_loader.dataset, list(pipeline.sources["train"]), batch)
            replayed = ReplayedBatch(
                rank=rank,
                batch_idx=start + index,
                shapes={name: (int(row_counts[index]), int(widths[name][index])) for name in widths},
                tokens=batch["meta"]["tokens"],
                targets=batch["meta"]["targets"],
                loss_weight=float(batch["loss_weight"]),
                fillers=len(batch["index"]) - len(decoder.real_segments),
                rows=list(map(decoder.decode_segment, decoder.real_segments)),
                # Deferred, because the attention mask of a packed batch is much larger than its ids.
                tensors=partial(data.on_after_batch_transfer, batch, 0),
            )
            batches.append(replayed)
    return Replay(step, epoch, world_size, accumulation, assumption, batches)
